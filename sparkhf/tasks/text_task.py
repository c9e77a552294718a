"""What the tasks on text share."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sparkhf.errors import RowError, UsageError
from sparkhf.tasks.base import Prepared, Row, Task, option
from sparkhf.tasks.text import TextEncoder, as_text

# Tokenizing takes over a hundred times a text's own memory.
BYTES_AT_ONCE = 1 << 20
# The tokens that neighbouring windows share, where a result is a place in the text.
OVERLAP = 128


@dataclass(frozen=True)
class TextOptions:
    long_text: Literal["truncate", "window"] | None = option(
        "cut text that is past max_length, or read all of it; by default window for entities and answers"
    )


class TextTask(Task):
    encoder: TextEncoder
    copies = 1  # how many times `encode` tokenizes each row

    def use(self, encoder: TextEncoder, needs_offsets: bool) -> None:
        if needs_offsets and not encoder.tokenizer.is_fast:
            raise UsageError(
                'Windows and offsets need a fast tokenizer, with a tokenizer.json. Name one with "tokenizer".'
            )
        self.encoder = encoder
        self.max_length = encoder.max_length

    @abstractmethod
    def encode(self, rows: Sequence[Row]) -> Sequence[Prepared | RowError]:
        """From rows of strings."""

    def prepare(self, rows: Sequence[Row]) -> Iterator[Prepared | RowError]:
        waiting: list[Row | RowError] = []
        size = 0
        for row in rows:
            try:
                waiting.append(tuple(map(as_text, row)))
                size += sum(map(len, row)) * self.copies
            except RowError as error:
                waiting.append(error)
            if size >= BYTES_AT_ONCE:
                yield from self._encode_readable(waiting)
                waiting = []
                size = 0
        yield from self._encode_readable(waiting)

    def _encode_readable(self, rows: list[Row | RowError]) -> Iterator[Prepared | RowError]:
        readable = [row for row in rows if not isinstance(row, RowError)]
        encoded = iter(self.encode(readable) if readable else [])
        for row in rows:
            one = row if isinstance(row, RowError) else next(encoded)
            if isinstance(one, Prepared) and any(
                max(model_input.ids) >= self.encoder.vocabulary for model_input in one.model_inputs
            ):
                one = RowError("The text holds a token that was added to the tokenizer but not to the model.")
            yield one

    def probe(self, number: int, text: str, other: str) -> Row:
        return (other, text) if self.columns.least > 1 else (text,)


def mean_by_tokens(prepared: Prepared, lines: np.ndarray) -> np.ndarray:
    """Of a line for each window."""
    return (
        lines[0]
        if len(lines) == 1
        else np.average(lines, 0, np.array([p.size for p in prepared.model_inputs], np.float32))
    )
