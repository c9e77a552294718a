"""What the engine asks of a task."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from sparkhf.errors import RowError, UsageError

if TYPE_CHECKING:
    from torch import Tensor

    from sparkhf.tasks.parts import ModelParts

# An input's cells, none of them null.
Row = tuple[Any, ...]
Result = dict[str, Any]
Medium = Literal["text", "image", "audio"]
# What a task reads of the model: the head's output for the piece, for each token or for the token in focus; or the
# last layer's first or every token.
Reads = Literal["logits", "token_logits", "focus_logits", "first_token", "tokens"]
PER_TOKEN = ("token_logits", "tokens")
HEADLESS = ("first_token", "tokens")

# Cells that start with these are no text, as no UTF-8 has the first byte: a conversation as JSON, and a row's identity.
MESSAGES = b"\xffmessages"
ROW_KEY = b"\xffkey"

# What sparkhf reads of a chat message.
MESSAGE_FIELDS = ("role", "content")

# `fast` takes a precision whose mean error is at most this share of how much the model's outputs vary.
TOLERATED_ERROR = 0.1


@dataclass(frozen=True)
class Encoded:
    """A text, or a window of it, as the model takes it, without padding."""

    ids: list[int]
    type_ids: list[int] | None
    focus: int = 0
    nbytes: ClassVar[int] = 0

    @property
    def size(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class Arrays:
    """A picture or a stretch of sound, as the model's keyword arguments without their batch dimension."""

    inputs: dict[str, np.ndarray]
    size: int  # what it counts for in a batch's budget of tokens

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.inputs.values())


@dataclass(frozen=True, init=False)
class Prepared:
    """One input. Its pieces share batches with those of other inputs."""

    model_inputs: Sequence[Any]  # Encoded, or Arrays
    truncated: bool = False
    context: Any = None  # what the task needs again to decode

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
    """What a task is called with."""

    medium: Medium = "text"
    least: int = 1
    most: int = 1
    # A job that is not told its columns takes the first of these that the table has.
    usual: tuple[tuple[str, ...], ...] = (("text",),)
    takes_words: bool = False  # an array of them, which it joins with spaces
    takes_messages: bool = False  # an array of structs with role and content
    by_name: bool = False  # for a template, which has the `usual` names and takes values of any type

    def ordered(self, columns: Sequence[Any]) -> list[Any]:
        """A template's own names may be given in any order."""
        names = {column.lower(): column for column in columns if isinstance(column, str)}
        own = [name.lower() for name in self.usual[0]]
        return [names[name] for name in own] if self.by_name and sorted(names) == sorted(own) else list(columns)

    def check(self, task: str, count: int, trained: int | None = None) -> None:
        if not self.least <= count <= self.most:
            takes = f"{self.least} to {self.most} columns" if self.least < self.most else "one column"
            takes = f"two columns ({' and then '.join(self.usual[0])})" if self.least == 2 else takes
            takes = f"the template's columns ({', '.join(self.usual[0])})" if self.by_name else takes
            raise UsageError(f"{task} takes {takes}, and was given {count}.")
        if trained not in (None, count):
            raise UsageError(f"The model was trained on {trained} text column(s), and was given {count}.")


class Task(ABC):
    name: ClassVar[str]
    aliases: ClassVar[tuple[str, ...]] = ()
    Options: ClassVar[type]  # a dataclass; a field's metadata holds the arguments of pydantic's Field
    head: ClassVar[str] = ""  # part of the name of the model classes that are made for the task
    trainable: ClassVar[bool] = False
    problem: ClassVar[str | None] = None  # its objective, unless the labels decide
    objective: ClassVar[Any] = None
    label_reader: ClassVar[str] = "sparkhf.spark.labels.readers.classifier:ClassifierReader"
    usual_labels: ClassVar[tuple[str, ...]] = ("label",)
    has_fast: ClassVar[bool] = True  # whether probes can tell if a lower precision keeps its answers
    has_fast_int8: ClassVar[bool] = True
    generates: ClassVar[bool] = False

    samples = False  # so that in a job, each row has a result of its own
    repeats = True  # whether equal inputs give equal results
    columns = Columns()
    auto_class: str  # the transformers class that loads the model
    reads: Reads
    fields: dict[str, str]  # the result's own fields, with their Spark SQL types
    labels: Sequence[str] = ()  # that results can have
    max_length = 0
    trained_columns: int | None = None  # how many the model was trained on, if sparkhf trained it

    @abstractmethod
    def __init__(self, parts: ModelParts, options: Any, max_length: int | None) -> None:
        """Raises UsageError if the model or the options do not suit the task."""

    @classmethod
    def recognizes(cls, parts: ModelParts) -> bool:
        """Whether the model is meant for the task."""
        return bool(cls.head) and cls.head in parts.architecture

    @classmethod
    def options_in(cls, name: str, parts: ModelParts) -> dict[str, Any]:
        """What a name such as translation_en_to_de says besides the task."""
        return {}

    @classmethod
    def usual_length(cls, parts: ModelParts) -> int | None:
        """Where it is not the model's limit."""
        return None

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        """Returns, for each option, the value that gives the same results on this model as leaving the option out.

        An option that is spelled out at that value does not change the fingerprint.
        """
        return {}

    def check_head(self, parts: ModelParts, cure: str = "") -> None:
        if parts.architecture and self.head not in parts.architecture:
            raise UsageError(
                f"The model is a {parts.architecture}, which has no trained head for {self.name}, so its answers would "
                f"be random. Use a model that was fine-tuned for it{cure}."
            )

    @abstractmethod
    def prepare(self, rows: Sequence[Row]) -> Iterator[Prepared | RowError]:
        """One for each row, and not much ahead of the caller, so that memory stays bounded."""

    @abstractmethod
    def probe(self, number: int, text: str, other: str) -> Row:
        """An input to check the model on, made from any of these."""

    def forward(self, model: Any, inputs: dict[str, Tensor]) -> Tensor | list[Tensor]:
        """Runs a batch of Arrays. Gives one line for each piece, or a list with each piece's lines."""
        return model(**inputs).logits

    def reduce(self, outputs: Tensor, lengths: Tensor) -> Tensor:
        """On the model's device, makes its `lengths` lines for each piece smaller: as many lines, or one a piece."""
        return outputs

    def reduce_to_compare(self, outputs: Tensor, lengths: Tensor) -> Tensor:
        """For a task whose `reduce` makes choices, values that move smoothly instead."""
        return self.reduce(outputs, lengths)

    @abstractmethod
    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        """The result's fields. An input's values are its pieces' lines, one after another."""

    def tolerates(self, exact: np.ndarray, rough: np.ndarray) -> bool:
        """Whether a lower precision's lines are near enough to the exact ones for `fast` to use it."""
        return bool(np.abs(exact - rough).mean() <= TOLERATED_ERROR * exact.std(axis=0).mean())

    def margins(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> np.ndarray | None:
        """How far each input is from another decision, for tasks that take a second look at close calls."""
        return None

    def margin_errors(self, exact: np.ndarray, rough: np.ndarray) -> np.ndarray:
        """How far a lower precision moved each line, in the unit of `margins`."""
        return np.abs(exact - rough).max(axis=1)


def option(description: str, **limits: Any) -> Any:
    """A field of a task's Options. `limits` are pydantic's."""
    return field(default=None, metadata={"description": description, **limits})


def softmax(logits: np.ndarray) -> np.ndarray:
    return np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))
