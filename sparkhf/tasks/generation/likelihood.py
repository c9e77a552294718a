"""Encodes a prompt together with the text that should follow it, for training and for measuring perplexity."""

from collections.abc import Iterator, Sequence

import numpy as np

from sparkhf.errors import RowError, UsageError
from sparkhf.tasks.base import Encoded, Prepared, Result, Row, Task
from sparkhf.tasks.generation.messages import is_conversation, list_texts, read_messages
from sparkhf.tasks.generation.task import GenerationTask
from sparkhf.tasks.text import CHARACTERS_PER_TOKEN, as_text

# The label of a row that has no target column. Its whole text is learned, or the last message of its conversation.
NO_TARGET = ""


def encode_with_target(task: GenerationTask, cells: Row, target: str) -> Prepared:
    """Returns the model inputs for teacher forcing. Their `type_ids` are 1 at the tokens to predict, and else 0."""
    if target != NO_TARGET:
        prompt, truncated = task.prompt_builder.encode(cells)
    elif is_conversation(cells[0]):
        *history, answer = read_messages(cells[0])
        if answer["role"] != "assistant" or not history:
            raise RowError("The conversation does not end with the assistant's answer.")
        if answer.get("tool_calls"):
            raise RowError("The conversation ends with a tool call, and only an answer's text is learned or measured.")
        target = "".join(list_texts([answer]))
        prompt, truncated = task.prompt_builder.encode_conversation(history)
    else:
        return _encode_plain_text(task, cells)

    limit = task.max_training_length
    if task.is_decoder_only:
        limit = min(task.max_positions - len(prompt), limit)
    # Of a huge target, little more is tokenized than can be kept.
    beginning = target[: 4 * CHARACTERS_PER_TOKEN * limit]
    if task.is_decoder_only:
        target_ids = task.tokenize(beginning) + _end_token(task)
    else:
        target_ids = task.tokenizer(text_target=beginning, verbose=False)["input_ids"]
    truncated = truncated or len(target_ids) > limit or beginning != target
    target_ids = target_ids[:limit]
    sequence = Encoded(prompt + target_ids, [0] * len(prompt) + [1] * len(target_ids))
    return _check_sequences(task, [sequence], truncated)


def _encode_plain_text(task: GenerationTask, cells: Row) -> Prepared:
    """Cuts a text into windows that overlap by one token, so that every token but the first is predicted once."""
    if not task.is_decoder_only or len(cells) > 1:
        raise UsageError('Only a decoder learns from one column of text alone. Name the target with "label".')
    ids = task.tokenizer(as_text(cells[0]), verbose=False)["input_ids"] + _end_token(task)
    length = task.max_training_length
    windows = [ids[start : start + length] for start in range(0, len(ids) - 1, length - 1)]
    sequences = [Encoded(window, [0] + [1] * (len(window) - 1)) for window in windows]
    return _check_sequences(task, sequences, truncated=False)


def _end_token(task: GenerationTask) -> list[int]:
    """Returns the token that closes a target, in a list that is empty if the model has none."""
    end_ids = task.decoding.eos_token_ids
    return [task.tokenizer.eos_token_id] if task.tokenizer.eos_token_id in end_ids else end_ids[:1]


def _check_sequences(task: GenerationTask, sequences: list[Encoded], truncated: bool) -> Prepared:
    """Returns the sequences as one row, or raises RowError if the model cannot learn from them."""
    is_learnable = all(max(each.ids) < task.vocab_size and 1 in (each.type_ids or ()) for each in sequences)
    if not (sequences and is_learnable):
        raise RowError("The text has no token to predict, or one that the model lacks.")
    return Prepared(sequences, truncated)


class Likelihood(Task):
    """Gives a language model's summed loss on each row's last cell, with the other cells as its prompt.

    It stands in for a generation task during evaluation. Users cannot name it.
    """

    name = "likelihood"
    reads = "logits"

    def __init__(self, task: GenerationTask) -> None:
        self.task = task
        self.auto_class = task.auto_class

    def prepare(self, rows: Sequence[Row]) -> Iterator[Prepared | RowError]:
        for *cells, target in rows:
            try:
                yield encode_with_target(self.task, tuple(cells), as_text(target))
            except RowError as error:
                yield error

    def probe(self, number: int, text: str, other: str) -> Row:
        return (*self.task.probe(number, text, other), other)

    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        results = []
        for prepared, losses in zip(inputs, values, strict=True):
            tokens = sum(sum(sequence.type_ids) for sequence in prepared.model_inputs)
            results.append({"loss": float(losses.sum()), "tokens": tokens})
        return results
