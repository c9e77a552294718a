"""Text to token ids: cut to the model's length as transformers would cut it, or as windows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparkhf.errors import RowError, UsageError
from sparkhf.tasks.base import Encoded, Prepared, Row
from sparkhf.tasks.inputs.windows import Windows, window_spans
from sparkhf.tasks.parts import ModelParts

# These number their positions from the padding id up, which leaves fewer for text.
POSITIONS_AFTER_PADDING = {"roberta", "xlm-roberta", "camembert", "mpnet", "longformer", "data2vec-text"}
# For a model that states no limit, such as one with relative positions.
DEFAULT_MAX_LENGTH = 512
# Tokenizers with no limit report a huge number.
NO_LIMIT = 10**9
# A long novel has 3 MB.
MAX_CELL_BYTES = 16 << 20
# A first guess at how much of a long text is needed. The spare tokens hold any word that the guess cuts in two.
CHARACTERS_PER_TOKEN = 6
SPARE_TOKENS = 128


def as_text(cell: str | bytes) -> str:
    # No character takes more than four bytes, so a short string need not be encoded to be measured.
    size = len(cell.encode()) if isinstance(cell, str) and len(cell) * 4 > MAX_CELL_BYTES else len(cell)
    if size > MAX_CELL_BYTES:
        raise RowError(f"The text is larger than the limit of {MAX_CELL_BYTES >> 20} MiB.")
    try:
        return cell if isinstance(cell, str) else cell.decode()
    except UnicodeDecodeError:
        raise RowError("The text is not valid UTF-8.") from None


def first_position(config: Any) -> int:
    return config.pad_token_id + 1 if config.model_type in POSITIONS_AFTER_PADDING else 0


class TextEncoder:
    def __init__(self, parts: ModelParts, asked: int | None, preferred: int | None = None) -> None:
        self.tokenizer = parts.tokenizer
        stated = getattr(parts.config, "max_position_embeddings", None) or 0
        positions = stated - first_position(parts.config) if stated > 0 else NO_LIMIT
        if asked and asked > positions:
            raise UsageError(f'"max_length" is {asked}, but the model reads at most {positions} tokens.')
        limit = min(asked or preferred or self.tokenizer.model_max_length, positions)
        self.max_length = int(limit) if limit < NO_LIMIT else DEFAULT_MAX_LENGTH
        least = self.tokenizer.num_special_tokens_to_add(pair=True) + 2
        if self.max_length < least:
            raise UsageError(f'"max_length" is {self.max_length}, which leaves no room for text. Give {least} or more.')
        self.vocabulary = getattr(parts.config, "vocab_size", None) or NO_LIMIT
        # A model may do without the tokenizer's last marks, as bart-large-cnn does without <mask>.
        spare = sum(self.vocabulary <= mark < self.tokenizer.vocab_size for mark in set(self.tokenizer.all_special_ids))
        if self.tokenizer.vocab_size - spare > self.vocabulary:
            raise UsageError(
                f"The tokenizer has {self.tokenizer.vocab_size} tokens and the model only {self.vocabulary}: "
                "they do not belong together."
            )
        # A tokenizer that adds no marks turns "" into no tokens at all, which no model takes.
        marks = (self.tokenizer.eos_token_id, self.tokenizer.pad_token_id, self.tokenizer.unk_token_id, 0)
        self.empty_id = next(mark for mark in marks if mark is not None)

    def cut(self, rows: Sequence[Row]) -> list[Prepared]:
        rows = [self._shortened(row, self.tokenizer.truncation_side == "left") for row in rows]
        # Cut here rather than by the tokenizer, which builds every leftover window: for pairs, quadratically many.
        batch = self._tokenize(rows, truncation=False)
        encoded = []
        for index, ids in enumerate(batch["input_ids"]):
            type_ids = batch["token_type_ids"][index] if "token_type_ids" in batch else None
            if not ids:
                model_input = Encoded([self.empty_id], None if type_ids is None else [0])
            elif len(ids) <= self.max_length:
                model_input = Encoded(ids, type_ids)
            elif self.tokenizer.is_fast:
                kept = self._kept_positions(batch.sequence_ids(index))
                model_input = _taken(ids, type_ids, kept)
            else:
                cut = self._tokenize([rows[index]], truncation=True, max_length=self.max_length)
                model_input = Encoded(cut["input_ids"][0], type_ids and cut["token_type_ids"][0])
            encoded.append(Prepared([model_input], truncated=len(ids) > self.max_length))
        return encoded

    def windows(
        self, rows: Sequence[Row], which: int | None = 0, overlap: int = 0, all_of_it: bool = True, head: int = 0
    ) -> list[Prepared]:
        """Windows over a row's text number `which`, or over its longer one. The context is Windows.

        The other text stands whole in each window, unless it would take more than half of it, and so do this one's
        first `head` tokens. Unless `all_of_it`, there is only the first window.
        """
        if not all_of_it:
            rows = [self._shortened(row, from_end=False) for row in rows]
        batch = self._tokenize(rows, truncation=False, return_offsets_mapping=True)
        prepared = []
        for index, (row, ids) in enumerate(zip(rows, batch["input_ids"], strict=True)):
            type_ids = batch["token_type_ids"][index] if "token_type_ids" in batch else None
            marks, *texts = _by_owner(batch.sequence_ids(index))
            chosen = int(len(texts[1]) > len(texts[0])) if which is None else which
            own = texts[chosen]
            other = texts[1 - chosen]
            room = self.max_length - len(marks)
            share = min(len(other), max(room // 2, room - len(own)))
            repeated = min(head, room // 2, len(own))
            around = [*marks, *other[:share], *own[:repeated]]
            own = own[repeated:]
            room = room - share - repeated
            spans = window_spans(len(own), room, min(overlap, room // 2)) if all_of_it else [(0, min(len(own), room))]
            model_inputs = [_taken(ids, type_ids, sorted(around + own[start:stop])) for start, stop in spans]
            if not ids:
                model_inputs = [Encoded([self.empty_id], None if type_ids is None else [0])]
            read = slice(own[0], own[0] + spans[-1][1]) if own else slice(0, 0)
            offsets = np.array(batch["offset_mapping"][index][read], np.int32).reshape(-1, 2)
            words = batch.word_ids(index)[read]
            lead = sum(at < read.start for at in around)
            windows = Windows(row[chosen], ids[read], offsets, words, model_inputs, spans, lead)
            prepared.append(Prepared(model_inputs, share < len(other) or spans[-1][1] < len(own), windows))
        return prepared

    @property
    def _first_look(self) -> int:
        return CHARACTERS_PER_TOKEN * (self.max_length + SPARE_TOKENS)

    def _shortened(self, row: Row, from_end: bool) -> Row:
        """Leaves out of long texts what would be cut anyway, having tokenized little more than the rest."""
        size = self._first_look
        while 4 * size < max(map(len, row)):
            parts = tuple(text[-size:] if from_end else text[:size] for text in row)
            counts = [len(ids) for ids in self._tokenize([(part,) for part in parts], truncation=False)["input_ids"]]
            whole = [count for count, text in zip(counts, row, strict=True) if len(text) <= size]
            # How a pair is cut depends on which text has fewer tokens, so that one must be read whole.
            if len(whole) == len(row) - 1 and max(counts) >= max([self.max_length, *whole]) + SPARE_TOKENS:
                return parts
            size *= 4
        return row

    def _tokenize(self, rows: Sequence[Row], **arguments: Any) -> Any:
        columns = [list(column) for column in zip(*rows, strict=True)]
        return self.tokenizer(*columns, return_attention_mask=False, verbose=False, **arguments)

    def _kept_positions(self, owners: list[int | None]) -> list[int]:
        marks, first, second = _by_owner(owners)
        room = self.max_length - len(marks)
        shorter, longer = sorted((first, second), key=len)
        shorter_share = min(len(shorter), room // 2)
        for positions, share in ((shorter, shorter_share), (longer, room - shorter_share)):
            start = len(positions) - share if self.tokenizer.truncation_side == "left" else 0
            marks += positions[start : start + share]
        return sorted(marks)


def _by_owner(owners: list[int | None]) -> list[list[int]]:
    """The places of the tokenizer's own marks, of the first text's tokens, and of the second's."""
    return [[at for at, owner in enumerate(owners) if owner == text] for text in (None, 0, 1)]


def _taken(ids: list[int], type_ids: list[int] | None, places: list[int]) -> Encoded:
    return Encoded([ids[at] for at in places], type_ids and [type_ids[at] for at in places])
