"""The base class and the options of the tasks that read text."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sparkhf.errors import RowError, UsageError
from sparkhf.tasks.base import Prepared, Row, Task, option
from sparkhf.tasks.text import TextEncoder, as_text

# About this much text is tokenized in one call, because tokenizing takes over a hundred times the text's memory.
BYTES_AT_ONCE = 1 << 20
# Neighbouring windows share this many tokens in tasks whose results are spans of the text, such as entities.
OVERLAP = 128


@dataclass(frozen=True)
class TextOptions:
    """The options that tasks on text share. A task that has more declares them in a subclass.

    An option that the user did not set is None. The task applies `long_text` itself, by choosing between
    `TextEncoder.cut` and `TextEncoder.windows`.
    """

    long_text: Literal["truncate", "window"] | None = option(
        "for tasks that encode text: cut it at max_length, or read all of it in windows; by default window for "
        "entities and answers"
    )


class TextTask(Task):
    """A task whose input is one text or a pair of texts.

    This class turns cells into strings, tokenizes a bounded amount of text at a time, and gives a RowError for each row
    that cannot be read. A subclass sets the attributes that `Task` describes, and defines three methods:

    - `__init__` builds a `TextEncoder` and passes it to `use`.
    - `encode` turns rows of strings into model inputs, usually with the encoder's `cut` or `windows`.
    - `decode` turns the model's outputs into results.

    Example:
        class TopLogit(TextTask):
            name = "top-logit"
            Options = TextOptions
            auto_class = "AutoModelForSequenceClassification"
            reads = "logits"

            def __init__(self, parts, options, max_length):
                self.windowed = options.long_text == "window"
                self.use(TextEncoder(parts, max_length), needs_offsets=self.windowed)
                self.fields = {"logit": "float"}

            def encode(self, rows):
                return self.encoder.windows(rows) if self.windowed else self.encoder.cut(rows)

            def decode(self, inputs, values):
                return [{"logit": float(logits.max())} for logits in values]

    Attributes:
        encoder: The encoder that was passed to `use`.
        copies: How many times `encode` tokenizes each row, as zero-shot classification does once for each label. The
            higher it is, the fewer rows `encode` gets at a time.
    """

    encoder: TextEncoder
    copies = 1

    def use(self, encoder: TextEncoder, needs_offsets: bool) -> None:
        """Sets the task's `encoder`, and takes the task's `max_length` from it.

        Set `needs_offsets` if the task calls `encoder.windows`, or otherwise needs the tokens' character offsets. Only
        a fast tokenizer gives those, so UsageError is then raised for a slow one.
        """
        if needs_offsets and not encoder.tokenizer.is_fast:
            raise UsageError(
                'Windows and offsets need a fast tokenizer, with a tokenizer.json. Name one with "tokenizer".'
            )
        self.encoder = encoder
        self.max_length = encoder.max_length

    @abstractmethod
    def encode(self, rows: Sequence[Row]) -> Sequence[Prepared | RowError]:
        """Returns the model inputs of each row, in order. There is at least one row, and every cell is a string.

        For a row that cannot be scored, return a RowError in its place. Raising it would fail the other rows too.
        """

    def prepare(self, rows: Sequence[Row]) -> Iterator[Prepared | RowError]:
        """Yields each row's model inputs or its error, in order, calling `encode` on about BYTES_AT_ONCE at a time."""
        pending_rows: list[Row | RowError] = []
        pending_size = 0
        for row in rows:
            try:
                pending_rows.append(tuple(map(as_text, row)))
                pending_size += sum(map(len, row)) * self.copies
            except RowError as error:
                pending_rows.append(error)
            if pending_size >= BYTES_AT_ONCE:
                yield from self._encode_readable(pending_rows)
                pending_rows = []
                pending_size = 0
        yield from self._encode_readable(pending_rows)

    def _encode_readable(self, rows: list[Row | RowError]) -> Iterator[Prepared | RowError]:
        """Encodes the readable rows in one call, and yields them in order with the errors of the others."""
        readable_rows = [row for row in rows if not isinstance(row, RowError)]
        encoded_rows = iter(self.encode(readable_rows) if readable_rows else [])
        for row in rows:
            prepared = row if isinstance(row, RowError) else next(encoded_rows)
            if isinstance(prepared, Prepared) and self._has_token_outside_vocabulary(prepared):
                yield RowError("The text holds a token that was added to the tokenizer but not to the model.")
            else:
                yield prepared

    def _has_token_outside_vocabulary(self, prepared: Prepared) -> bool:
        return any(max(model_input.ids, default=0) >= self.encoder.vocabulary for model_input in prepared.model_inputs)

    def probe(self, number: int, text: str, other: str) -> Row:
        """Returns a calibration row: `text` alone, or `other` and then `text` if the task needs a pair."""
        return (other, text) if self.columns.least > 1 else (text,)


def mean_by_tokens(prepared: Prepared, lines: np.ndarray) -> np.ndarray:
    """Returns the mean of the outputs of a row's windows, each weighted by its number of tokens.

    Args:
        prepared: The row, with one model input for each window.
        lines: The model's outputs for the row, such as logits or embeddings, of shape (windows, features).

    Returns:
        An array of shape (features,).
    """
    if len(lines) == 1:
        return lines[0]
    token_counts = np.array([model_input.size for model_input in prepared.model_inputs], np.float32)
    return np.average(lines, axis=0, weights=token_counts)
