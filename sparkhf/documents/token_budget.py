"""Counts a text's tokens as its models would, and knows how many of them a chunk has room for."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sparkhf.errors import RowError, UsageError
from sparkhf.tasks.base import Prepared, Task
from sparkhf.tasks.inputs.template import Template

MIN_TEXT_TOKENS = 8
# Two tokenizers that agree on each of these are taken to be the same.
SAMPLE_TEXTS = ("a", "Unforgettably,\n\nIT'S 2,048", "na\xefve \u4e2d\u6587 \U0001f642")


@dataclass(frozen=True)
class ChunkReader:
    """A task that is to read each chunk, and the template that is put around the chunk first, if any."""

    task: Task
    template: Template | None = None

    def prepare(self, text: str) -> Prepared | RowError:
        return next(self.task.prepare([self.template.fill([text]) if self.template else (text,)]))

    def count_input_tokens(self, text: str) -> int:
        """Returns the length of the longest model input for a short text."""
        prepared = self.prepare(text)
        return 0 if isinstance(prepared, RowError) else max(each.size for each in prepared.model_inputs)


class TokenBudget:
    """What fits into a chunk. Creating it raises UsageError if the settings do not suit the models.

    Args:
        readers: All that read the chunks. The first one's tokenizer guides the cuts, and every chunk fits them all.
        chunk_tokens: The most tokens of a model input, which has the chunk, the prompt and the special tokens.
        overlap: The most tokens that a chunk repeats of the one before it.

    Attributes:
        capacity: The tokens that are left for the chunk's text.
    """

    def __init__(self, readers: Sequence[ChunkReader], chunk_tokens: int, overlap: int) -> None:
        for reader in readers:
            _check_can_read_chunks(reader.task, chunk_tokens)
        self.readers = readers
        self.chunk_tokens = chunk_tokens
        self.overlap = overlap
        tokenizer = _find_tokenizer(readers[0].task)
        self._tokenizer = getattr(tokenizer, "backend_tokenizer", tokenizer)
        longest_input = max(reader.count_input_tokens(SAMPLE_TEXTS[0]) for reader in readers)
        added_tokens = longest_input - self.count(SAMPLE_TEXTS[0])
        self.capacity = chunk_tokens - added_tokens
        if self.capacity < MIN_TEXT_TOKENS:
            raise UsageError(
                f'"chunk_tokens" is {chunk_tokens}, and the prompt and the special tokens take {added_tokens} of '
                f"them. Give {added_tokens + MIN_TEXT_TOKENS} or more."
            )
        max_overlap = min(chunk_tokens // 2, self.capacity - MIN_TEXT_TOKENS)
        if overlap > max_overlap:
            raise UsageError(f'"chunk_overlap" is {overlap}, and chunks of this size allow at most {max_overlap}.')

    def count(self, text: str) -> int:
        """Returns the number of tokens in the text alone."""
        return len(self._tokenizer.encode(text, add_special_tokens=False))

    def fits(self, text: str) -> bool:
        """Returns whether every model reads all of this chunk, within `chunk_tokens`.

        `count` cannot be sure, since a text's first and last words may be tokenized otherwise beside a prompt.
        """
        for reader in self.readers:
            prepared = reader.prepare(text)
            if isinstance(prepared, RowError):
                continue  # Scoring gives the chunk this error.
            has_windows = len(prepared.model_inputs) > getattr(reader.task, "copies", 1)
            if (
                prepared.truncated
                or has_windows
                or any(each.size > self.chunk_tokens for each in prepared.model_inputs)
            ):
                return False
        return True

    @property
    def fingerprint(self) -> str:
        """A hash of all that decides where texts are cut. Other weights or another precision do not change it."""
        samples = [reader.prepare(text) for reader in self.readers for text in SAMPLE_TEXTS]
        ids = {tuple(each.model_inputs[0].ids) for each in samples if isinstance(each, Prepared)}
        return hashlib.sha256(repr([self.chunk_tokens, self.overlap, self.capacity, sorted(ids)]).encode()).hexdigest()


def _find_tokenizer(task: Task) -> Any:
    return getattr(getattr(task, "encoder", task), "tokenizer", None)


def _check_can_read_chunks(task: Task, chunk_tokens: int) -> None:
    if task.columns.medium != "text" or _find_tokenizer(task) is None:
        raise UsageError(f'"chunk_tokens" cuts text by a tokenizer, and sparkhf has none for the task {task.name}.')
    if task.columns.least > 1:
        raise UsageError(
            f'"chunk_tokens" is for a task on one text, and this {task.name} reads {task.columns.least} columns. Join '
            "them in the input first, or make rows of chunks with chunk_udf."
        )
    if 0 < task.max_length < chunk_tokens:
        raise UsageError(
            f'"chunk_tokens" is {chunk_tokens}, and the model reads at most {task.max_length} tokens, so chunks would '
            f"be truncated. Give {task.max_length} or fewer."
        )
