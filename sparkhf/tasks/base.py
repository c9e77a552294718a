"""What the engine asks of a task, and the values that pass between the two.

A row goes through three steps. The task's `prepare` turns its cells into model inputs, a backend runs those in batches
with the inputs of other rows, and the task's `decode` turns their outputs into the row's result.

Users' own tasks build on this module, so its names stay as they are from release to release.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from sparkhf.errors import RowError, UsageError
from sparkhf.tasks.inputs.template import Template

if TYPE_CHECKING:
    from torch import Tensor

    from sparkhf.tasks.parts import ModelParts

# The cells of one row, none of them null.
Row = tuple[Any, ...]
# The fields of one row's result.
Result = dict[str, Any]
Medium = Literal["text", "image", "audio"]
# What a task reads of the model, for each model input:
#   "logits"         one vector of logits from the head
#   "token_logits"   a vector of logits for each token
#   "focus_logits"   the logits at the token `Encoded.focus`
#   "first_token"    the last hidden state of the first token
#   "tokens"         the last hidden state of each token
#   "features"       the embedding that the model itself pools and projects, as CLIP does
Reads = Literal["logits", "token_logits", "focus_logits", "first_token", "tokens", "features"]
PER_TOKEN = ("token_logits", "tokens")
HEADLESS = ("first_token", "tokens")

# Three kinds of cell hold no text, and start with a byte that UTF-8 never has.
# After this prefix comes a conversation, as JSON.
MESSAGES = b"\xffmessages"
# After this prefix comes what identifies the row, so that it draws samples of its own.
ROW_KEY = b"\xffkey"
# After this prefix comes why a document could not be read, on one line, and then what identifies the document.
UNREADABLE = b"\xffunreadable"
# The fields that every chat message has.
MESSAGE_FIELDS = ("role", "content")

TEMPLATE_HINT = 'To make one text of several columns, give a "template", as in "{subject}\\n{body}".'

# "fast" takes a precision whose mean error is at most this share of how much the model's outputs vary.
TOLERATED_ERROR = 0.1


@dataclass(frozen=True)
class Encoded:
    """A model input of text: the token ids of one sequence, with its special tokens and without padding.

    Attributes:
        type_ids: The token type ids, if the tokenizer gives any.
        focus: The position whose output is read, by a task that reads only one token's.
    """

    ids: list[int]
    type_ids: list[int] | None
    focus: int = 0
    nbytes: ClassVar[int] = 0

    @property
    def size(self) -> int:
        """What it counts for in a batch's budget of tokens."""
        return len(self.ids)


@dataclass(frozen=True)
class Arrays:
    """A model input of an image or of audio.

    Attributes:
        inputs: The model's keyword arguments, without their batch dimension.
        size: What it counts for in a batch's budget of tokens.
    """

    inputs: dict[str, np.ndarray]
    size: int

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.inputs.values())


@dataclass(frozen=True, init=False)
class Prepared:
    """One row, ready for the model.

    Attributes:
        model_inputs: What the model runs for this row, such as one `Encoded` for each window of a long text. The engine
            needs only that each has a `size` and `nbytes`.
        truncated: Whether some of the row was cut off.
        context: Whatever the task needs again in `decode`.
    """

    model_inputs: Sequence[Any]
    truncated: bool = False
    context: Any = None

    def __init__(
        self,
        model_inputs: Sequence[Any] = (),
        truncated: bool = False,
        context: Any = None,
        *,
        pieces: Sequence[Any] | None = None,
    ) -> None:
        """`pieces` is the name that sparkhf 0.1.0 has for `model_inputs`, and that users' tasks may still use."""
        object.__setattr__(self, "model_inputs", model_inputs if pieces is None else pieces)
        object.__setattr__(self, "truncated", truncated)
        object.__setattr__(self, "context", context)

    @property
    def pieces(self) -> Sequence[Any]:
        """The same as `model_inputs`, under its name in sparkhf 0.1.0."""
        return self.model_inputs


@dataclass(frozen=True)
class Columns:
    """The input columns that a task takes.

    Attributes:
        medium: What the first column holds. Any others hold text.
        least: The fewest columns that it takes.
        most: The most columns that it takes.
        usual: Sets of column names. A job that is told no columns takes the first set that the table has.
        takes_words: Whether a cell may be an array of words, which is joined with spaces.
        takes_messages: Whether a cell may be an array of structs with a role and content.
        by_name: Whether the columns fill a template. It names them in `usual`, and they may have any type.
        template: The template of a task that does not generate. The task gets its text in place of those columns.
    """

    medium: Medium = "text"
    least: int = 1
    most: int = 1
    usual: tuple[tuple[str, ...], ...] = (("text",),)
    takes_words: bool = False
    takes_messages: bool = False
    by_name: bool = False
    template: Template | None = None

    def with_template(self, text: str, trained: int | None = None) -> Columns:
        """Returns the columns to read if a template makes the text or, for a task or model on pairs, the second one."""
        if self.medium != "text":
            raise UsageError(f'"template" makes a text, and the model reads {self.medium} files.')
        template = Template(text)
        reads_pairs = max(self.least, trained or 1) > 1
        names = (self.usual[0][0], *template.names) if reads_pairs else template.names
        return Columns(least=len(names), most=len(names), usual=(names,), by_name=True, template=template)

    @property
    def filled(self) -> Columns:
        """The columns that are left once any `template` is filled."""
        if self.template is None:
            return self
        count = self.least - len(self.template.names) + 1
        return Columns(least=count, most=count)

    def completed(self, columns: Sequence[Any]) -> list[Any]:
        """Returns the columns, followed by those that a template names if the user has left just those out."""
        if not self.by_name:
            return list(columns)
        names = self.template.names if self.template else self.usual[0]
        return [*columns, *names] if len(columns) + len(names) == self.least else list(columns)

    def ordered(self, columns: Sequence[Any]) -> list[Any]:
        """Returns the columns in the template's order, if they are just the names in a template; else as given."""
        given_by_name = {column.lower(): column for column in columns if isinstance(column, str)}
        template_names = [name.lower() for name in self.usual[0]]
        if self.by_name and sorted(given_by_name) == sorted(template_names):
            return [given_by_name[name] for name in template_names]
        return list(columns)

    def check(self, task: str, count: int, trained: int | None = None) -> None:
        """Raises UsageError unless the task takes `count` columns, and the model was `trained` on as many."""
        could_join = self.medium == "text" and not self.by_name and count > (trained or self.most)
        cure = f" {TEMPLATE_HINT}" if could_join else ""
        if not self.least <= count <= self.most:
            raise UsageError(f"{task} takes {self._describe()}, and was given {count}.{cure}")
        if trained not in (None, count) and self.template is None:
            raise UsageError(f"The model was trained on {trained} text column(s), and was given {count}.{cure}")

    def _describe(self) -> str:
        if self.by_name:
            return f"the template's columns ({', '.join(self.usual[0])})"
        if self.least == self.most == 2:
            return f"two columns ({' and then '.join(self.usual[0])})"
        if self.least == 2:
            return f"two columns ({' and then '.join(self.usual[0])}) or up to {self.most}"
        return f"{self.least} to {self.most} columns" if self.least < self.most else "one column"


class Task(ABC):
    """What a model is used for: which columns it reads, how they become model inputs, and what its outputs mean.

    A task knows nothing of Spark, batches or devices, and holds no weights. It is built on the driver, to check the
    settings, and again on each worker. Tasks on text start from `sparkhf.tasks.text_task.TextTask`.

    Below, the *values* of a row are a 2D array: the output vectors of its model inputs, one after another.
    """

    # The value of the setting "task", and other names for it.
    name: ClassVar[str]
    aliases: ClassVar[tuple[str, ...]] = ()
    # A dataclass of the task's own options, whose fields are made with `option`.
    Options: ClassVar[type]
    # A part of the name of the transformers classes that are made for the task, such as "TokenClassification".
    head: ClassVar[str] = ""
    # Whether the model writes new text, a token at a time.
    generates: ClassVar[bool] = False
    # Whether the calibration rows can tell if a lower precision keeps the answers, and if they can tell that of int8.
    has_fast: ClassVar[bool] = True
    has_fast_int8: ClassVar[bool] = True
    # The task is refused if it is unknown whether the model has one of these files, as it can be without the hub.
    deciding_files: ClassVar[tuple[str, ...]] = ()

    # Whether `train` and `evaluate` take the task. The next four matter only if they do.
    trainable: ClassVar[bool] = False
    # A name for the kind of labels, which is stored with a trained model. It is None if the label column decides.
    problem: ClassVar[str | None] = None
    # The subclass of `sparkhf.tasks.objectives.base.Objective` with the loss and metrics. None goes with no `problem`.
    objective: ClassVar[Any] = None
    # The subclass of `sparkhf.spark.labels.readers.base.LabelReader`, as "module:Class", since tasks import no Spark.
    label_reader: ClassVar[str] = "sparkhf.spark.labels.readers.classifier:ClassifierReader"
    # The names that a label column is looked for under, if the user gives none.
    usual_labels: ClassVar[tuple[str, ...]] = ("label",)

    # The rest may depend on the model and the options, and can be set in `__init__`.
    columns = Columns()
    # The name of the transformers class that loads the model, such as "AutoModel".
    auto_class: str
    reads: Reads
    # The result's fields, with their Spark SQL types. Every result also gets `truncated` and `error`.
    fields: dict[str, str]
    # The labels that results can have.
    labels: Sequence[str] = ()
    # The only texts that a task which generates may write, if the user has given "choices".
    allowed_texts: Sequence[str] = ()
    # The tokens that are read of one model input, or 0 if that does not apply.
    max_length = 0
    # Whether results are sampled, so that in a job each row gets its own even if its input equals another's.
    samples = False
    # Whether equal inputs always give equal results.
    repeats = True
    # How many columns the model was trained on, if sparkhf trained it.
    trained_columns: int | None = None
    # Whether the task would take a pair of texts, although nothing shows that the model was trained on pairs.
    doubts_pairs = False
    # Whether the chat template is given tools.
    uses_tools = False
    # What the user should know about the model or the options. The driver logs them.
    warnings: Sequence[str] = ()
    # Names for the fixes since 0.1.0 that change this model's results. They are in the fingerprint: rename none.
    corrections: Sequence[str] = ()
    # For a fix that changes the results of only some inputs: a regular expression, in Java's syntax, that finds those.
    # The scoring job marks their input hashes, so that it replaces what 0.1.0 stored for them, and for no others.
    corrected_inputs: str | None = None

    @abstractmethod
    def __init__(self, parts: ModelParts, options: Any, max_length: int | None) -> None:
        """Sets the task up for one model. Raises UsageError if the model or the options do not suit it."""

    @classmethod
    def recognizes(cls, parts: ModelParts) -> bool:
        """Returns whether the model is meant for this task, so that the user need not name the task."""
        return bool(cls.head) and cls.head in parts.architecture

    @classmethod
    def class_for(cls, parts: ModelParts) -> type[Task]:
        """Returns the class that performs the task with this model, if another kind of model needs another class."""
        return cls

    @classmethod
    def options_in(cls, name: str, parts: ModelParts) -> dict[str, Any]:
        """Returns the options that a longer name of the task implies, as translation_en_to_de implies a prefix."""
        return {}

    @classmethod
    def usual_length(cls, parts: ModelParts) -> int | None:
        """Returns the task's default for "max_length", or None if that is the model's own limit."""
        return None

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        """Returns, for each option, the value that gives the same results on this model as leaving the option out.

        An option that is spelled out at that value does not change the fingerprint.
        """
        return {}

    def column_warnings(self, count: int) -> list[str]:
        """Returns what the user should know about giving the model that many columns."""
        if not (self.doubts_pairs and count == 2):
            return []
        doubt = "The two columns are read as a pair, and nothing shows that the model was trained on pairs."
        return [f"{doubt} {TEMPLATE_HINT}"]

    def check_head(self, parts: ModelParts, cure: str = "") -> None:
        """Raises UsageError if the model lacks the task's `head`. `cure` ends the message, as in ", such as ..."."""
        if parts.architecture and self.head not in parts.architecture:
            raise UsageError(
                f"The model is a {parts.architecture}, which has no trained head for {self.name}, so its answers would "
                f"be random. Use a model that was fine-tuned for it{cure}."
            )

    @abstractmethod
    def prepare(self, rows: Sequence[Row]) -> Iterator[Prepared | RowError]:
        """Yields each row's model inputs, or its error. To bound memory, it should not work far ahead of its caller."""

    @abstractmethod
    def probe(self, number: int, text: str, other: str) -> Row:
        """Returns a calibration row: an input that backends and precisions are checked on.

        It may be made from any of the arguments, a seed and two sentences, and must be the same for the same ones.
        """

    def forward(self, model: Any, inputs: dict[str, Tensor]) -> Tensor | list[Tensor]:
        """Runs a batch of `Arrays`. Returns an output vector for each, or a list with a 2D tensor for each."""
        return model(**inputs).logits

    def reduce(self, outputs: Tensor, lengths: Tensor) -> Tensor:
        """Shrinks a batch's outputs before they leave the device, as pooling does.

        Each model input has as many of the output vectors as `lengths` says. The result has either the same number of
        vectors, or one for each model input.
        """
        return outputs

    def reduce_to_compare(self, outputs: Tensor, lengths: Tensor) -> Tensor:
        """Takes the place of `reduce` when backends are compared. Override it if `reduce` picks, as top-k does."""
        return self.reduce(outputs, lengths)

    @abstractmethod
    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        """Returns the `fields` of each row, from its values. A row that has no result gets {"error": message}."""

    def tolerates(self, exact: np.ndarray, rough: np.ndarray) -> bool:
        """Returns whether the outputs at a lower precision (`rough`) are near enough to fp32's for "fast"."""
        return bool(np.abs(exact - rough).mean() <= TOLERATED_ERROR * exact.std(axis=0).mean())

    def margins(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> np.ndarray | None:
        """Returns how far each row is from another decision, or None. "fast" runs close calls again in fp32."""
        return None

    def deciding_inputs(self, prepared: Prepared, outputs: np.ndarray, close_margin: float) -> list[int] | None:
        """Returns which model inputs of a close call could change its decision, or None for all of them.

        Only a task whose model inputs each give one vector of outputs may name some.
        """
        return None

    def margin_errors(self, exact: np.ndarray, rough: np.ndarray) -> np.ndarray:
        """Returns how far a lower precision moved each output vector, in the unit of `margins`."""
        return np.abs(exact - rough).max(axis=1)


def option(description: str, **limits: Any) -> Any:
    """Returns a field for a task's `Options`, whose default is None. `limits` go to pydantic's Field, as gt=0."""
    return field(default=None, metadata={"description": description, **limits})


def softmax(logits: np.ndarray) -> np.ndarray:
    return np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))
