"""Turns text into token ids: truncated to the model's length as transformers would do it, or split into windows.

A task on text builds a `TextEncoder`, and calls its `cut` or `windows` from `TextTask.encode`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparkhf.errors import RowError, UsageError
from sparkhf.tasks.base import UNREADABLE, Encoded, Prepared, Row
from sparkhf.tasks.inputs.windows import Windows, window_spans
from sparkhf.tasks.parts import ModelParts

# These model types start their position ids after the padding id, which leaves fewer positions for text.
POSITIONS_AFTER_PADDING = {"roberta", "xlm-roberta", "camembert", "mpnet", "longformer", "data2vec-text"}
# This length is for a model that states no limit, such as one with relative positions.
DEFAULT_MAX_LENGTH = 512
# A tokenizer without a limit reports a `model_max_length` of at least this.
NO_LIMIT = 10**9
# For comparison, a long novel has 3 MB.
MAX_CELL_BYTES = 16 << 20
# These give a first guess at how much of a long text is needed. The spare tokens hold any word that the guess splits.
CHARACTERS_PER_TOKEN = 6
SPARE_TOKENS = 128


def as_text(cell: str | bytes) -> str:
    """Returns a cell as a string. Raises RowError if it is larger than MAX_CELL_BYTES, or is not valid UTF-8."""
    # No character takes more than four bytes, so a short string need not be encoded to be measured.
    size = len(cell.encode()) if isinstance(cell, str) and len(cell) * 4 > MAX_CELL_BYTES else len(cell)
    if size > MAX_CELL_BYTES:
        raise RowError(f"The text is larger than the limit of {MAX_CELL_BYTES >> 20} MiB.")
    if isinstance(cell, str):
        return cell
    if cell.startswith(UNREADABLE):
        raise RowError(cell.removeprefix(UNREADABLE).partition(b"\n")[0].decode(errors="replace"))
    try:
        return cell.decode()
    except UnicodeDecodeError:
        raise RowError("The text is not valid UTF-8.") from None


def first_position(config: Any) -> int:
    """Returns the position id of a sequence's first token, for a model with this transformers config."""
    return config.pad_token_id + 1 if config.model_type in POSITIONS_AFTER_PADDING else 0


class TextEncoder:
    """Tokenizes rows of text into model inputs that have at most `max_length` tokens, and no padding.

    A row is a tuple of one string, or of two for a text pair. All rows of one call have the same number of strings.

    Args:
        parts: The model's config and tokenizer.
        asked: The user's setting "max_length", or None.
        preferred: The length to use if the user set none. By default it is the tokenizer's `model_max_length`. Either
            is lowered to the number of positions that the model has.

    Attributes:
        tokenizer: The transformers tokenizer.
        max_length: The largest number of tokens in a model input, special tokens included.
        vocabulary: The size of the model's vocabulary, or NO_LIMIT if its config states none.
        empty_id: The token id that stands in for a text that has no tokens at all.

    Raises:
        UsageError: The length is more than the model reads or too short for any text, or the tokenizer has more tokens
            than the model.
    """

    # This is off for texts from a chat template, which spells the special tokens itself.
    adds_special_tokens = True

    def __init__(self, parts: ModelParts, asked: int | None, preferred: int | None = None) -> None:
        self.tokenizer = parts.tokenizer
        self.max_length = _choose_max_length(parts, asked, preferred)
        self.vocabulary = getattr(parts.text_config, "vocab_size", None) or NO_LIMIT
        _check_vocabulary(self.tokenizer, self.vocabulary)
        # A tokenizer that adds no special tokens turns "" into no tokens at all, which no model takes.
        candidate_ids = (self.tokenizer.eos_token_id, self.tokenizer.pad_token_id, self.tokenizer.unk_token_id, 0)
        self.empty_id = next(token_id for token_id in candidate_ids if token_id is not None)

    def cut(self, rows: Sequence[Row]) -> list[Prepared]:
        """Returns one model input for each row, truncated to `max_length`. Slow tokenizers work too.

        The token ids are those of `tokenizer(..., truncation=True, max_length=max_length)`: a pair loses tokens from
        its longer text first, on the tokenizer's `truncation_side`. `Prepared.truncated` says whether any were lost.
        """
        keep_end = self.tokenizer.truncation_side == "left"
        rows = [self._drop_excess_text(row, keep_end) for row in rows]
        # The tokenizer is not left to truncate, because it builds every overflow window: for pairs, quadratically many.
        batch = self._tokenize(rows, truncation=False)
        prepared_rows = []
        for index, ids in enumerate(batch["input_ids"]):
            type_ids = batch["token_type_ids"][index] if "token_type_ids" in batch else None
            if not ids:
                model_input = self._encode_empty(type_ids)
            elif len(ids) <= self.max_length:
                model_input = Encoded(ids, type_ids)
            elif self.tokenizer.is_fast:
                model_input = _select_tokens(ids, type_ids, self._positions_to_keep(batch.sequence_ids(index)))
            else:
                truncated = self._tokenize([rows[index]], truncation=True, max_length=self.max_length)
                model_input = Encoded(truncated["input_ids"][0], type_ids and truncated["token_type_ids"][0])
            prepared_rows.append(Prepared([model_input], truncated=len(ids) > self.max_length))
        return prepared_rows

    def windows(
        self, rows: Sequence[Row], which: int | None = 0, overlap: int = 0, all_of_it: bool = True, head: int = 0
    ) -> list[Prepared]:
        """Splits one text of each row into windows, and returns a model input for each window.

        Every window has the special tokens. In a pair, it also has the whole other text, such as the question to a long
        context. If the pair does not fit, that other text is truncated, though never to less than half of the window.
        This needs a fast tokenizer.

        Args:
            rows: The rows of strings.
            which: The index in the row of the text to split, or None for the text that has more tokens.
            overlap: How many tokens neighbouring windows share, up to half of a window's span of the text. Without
                overlap, a text's windows are equally long.
            all_of_it: Whether to cover the whole text. If false, each row has only its first window.
            head: How many of the text's first tokens, such as a prompt, are repeated in every window. They take at most
                half of a window, and are not among the tokens that the row's `Windows` describes.

        Returns:
            A `Prepared` for each row. Its `context` is a `Windows`, which maps the model's outputs back to the text,
            and its `truncated` says whether any token is in no window.
        """
        if not all_of_it:
            rows = [self._drop_excess_text(row, keep_end=False) for row in rows]
        batch = self._tokenize(rows, truncation=False, return_offsets_mapping=True)
        return [
            self._split_row(row, batch, index, which=which, overlap=overlap, all_of_it=all_of_it, head=head)
            for index, row in enumerate(rows)
        ]

    def _split_row(
        self, row: Row, batch: Any, index: int, *, which: int | None, overlap: int, all_of_it: bool, head: int
    ) -> Prepared:
        """Returns the windows of the row at `index` in a tokenized batch. The keywords are those of `windows`."""
        ids = batch["input_ids"][index]
        type_ids = batch["token_type_ids"][index] if "token_type_ids" in batch else None
        special_positions, *positions_by_text = _group_positions(batch.sequence_ids(index))
        if which is None:
            which = int(len(positions_by_text[1]) > len(positions_by_text[0]))
        text_positions = positions_by_text[which]
        other_positions = positions_by_text[1 - which]

        # Every window repeats the special tokens, the other text and the head. The rest of it is a span of the text.
        budget = self.max_length - len(special_positions)
        other_length = min(len(other_positions), max(budget // 2, budget - len(text_positions)))
        head_length = min(head, (budget - other_length) // 2, len(text_positions))
        repeated_positions = [*special_positions, *other_positions[:other_length], *text_positions[:head_length]]
        body_positions = text_positions[head_length:]
        span_length = max(budget - other_length - head_length, 1)
        if all_of_it:
            spans = window_spans(len(body_positions), span_length, min(overlap, span_length // 2))
        else:
            spans = [(0, min(len(body_positions), span_length))]

        if ids:
            model_inputs = [
                _select_tokens(ids, type_ids, sorted(repeated_positions + body_positions[start:stop]))
                for start, stop in spans
            ]
        else:
            model_inputs = [self._encode_empty(type_ids)]

        covered_length = spans[-1][1]
        covered = slice(body_positions[0], body_positions[0] + covered_length) if body_positions else slice(0, 0)
        windows = Windows(
            text=row[which],
            ids=ids[covered],
            offsets=np.array(batch["offset_mapping"][index][covered], np.int32).reshape(-1, 2),
            words=batch.word_ids(index)[covered],
            model_inputs=model_inputs,
            spans=spans,
            lead=sum(position < covered.start for position in repeated_positions),
        )
        is_truncated = other_length < len(other_positions) or covered_length < len(body_positions)
        return Prepared(model_inputs, truncated=is_truncated, context=windows)

    def _encode_empty(self, type_ids: list[int] | None) -> Encoded:
        """Returns the model input for a row that has no tokens."""
        return Encoded([self.empty_id], None if type_ids is None else [0])

    def _drop_excess_text(self, row: Row, keep_end: bool) -> Row:
        """Returns the row without most of the text that truncation would drop, so that this is never tokenized.

        It tries ever longer excerpts, from the start of each text or from its end, until one has enough tokens.
        """
        excerpt_length = CHARACTERS_PER_TOKEN * (self.max_length + SPARE_TOKENS)
        while 4 * excerpt_length < max(map(len, row)):
            excerpts = tuple(text[-excerpt_length:] if keep_end else text[:excerpt_length] for text in row)
            batch = self._tokenize([(excerpt,) for excerpt in excerpts], truncation=False)
            token_counts = [len(ids) for ids in batch["input_ids"]]
            whole_text_counts = [
                count for count, text in zip(token_counts, row, strict=True) if len(text) <= excerpt_length
            ]
            # How a pair is truncated depends on which text has fewer tokens, so that text must be read whole.
            shortens_one_text = len(whole_text_counts) == len(row) - 1
            needed_tokens = max([self.max_length, *whole_text_counts]) + SPARE_TOKENS
            if shortens_one_text and max(token_counts) >= needed_tokens:
                return excerpts
            excerpt_length *= 4
        return row

    def _tokenize(self, rows: Sequence[Row], **arguments: Any) -> Any:
        columns = [list(column) for column in zip(*rows, strict=True)]
        return self.tokenizer(
            *columns,
            add_special_tokens=self.adds_special_tokens,
            return_attention_mask=False,
            verbose=False,
            **arguments,
        )

    def _positions_to_keep(self, sequence_ids: list[int | None]) -> list[int]:
        """Returns the positions that the tokenizer's "longest_first" truncation keeps of a row that is too long."""
        special_positions, first_text, second_text = _group_positions(sequence_ids)
        budget = self.max_length - len(special_positions)
        shorter_text, longer_text = sorted((first_text, second_text), key=len)
        shorter_length = min(len(shorter_text), budget // 2)
        kept_positions = special_positions
        for positions, length in ((shorter_text, shorter_length), (longer_text, budget - shorter_length)):
            start = len(positions) - length if self.tokenizer.truncation_side == "left" else 0
            kept_positions += positions[start : start + length]
        return sorted(kept_positions)


def _choose_max_length(parts: ModelParts, user_length: int | None, preferred_length: int | None) -> int:
    """Returns the largest number of tokens in a model input. Raises UsageError if the model cannot work with it."""
    position_count = getattr(parts.text_config, "max_position_embeddings", None) or 0
    model_limit = position_count - first_position(parts.text_config) if position_count > 0 else NO_LIMIT
    if user_length and user_length > model_limit:
        raise UsageError(f'"max_length" is {user_length}, but the model reads at most {model_limit} tokens.')
    limit = min(user_length or preferred_length or parts.tokenizer.model_max_length, model_limit)
    max_length = int(limit) if limit < NO_LIMIT else DEFAULT_MAX_LENGTH
    # A pair needs its special tokens, and one token of each text.
    min_length = parts.tokenizer.num_special_tokens_to_add(pair=True) + 2
    if max_length < min_length:
        raise UsageError(f'"max_length" is {max_length}, which leaves no room for text. Give {min_length} or more.')
    return max_length


def _check_vocabulary(tokenizer: Any, model_vocab_size: int) -> None:
    """Raises UsageError if the tokenizer has ordinary tokens that the model has no embeddings for."""
    # A model may do without the tokenizer's last special tokens, as bart-large-cnn does without <mask>.
    unused_special_tokens = sum(
        model_vocab_size <= token_id < tokenizer.vocab_size for token_id in set(tokenizer.all_special_ids)
    )
    if tokenizer.vocab_size - unused_special_tokens > model_vocab_size:
        raise UsageError(
            f"The tokenizer has {tokenizer.vocab_size} tokens and the model only {model_vocab_size}: "
            "they do not belong together."
        )


def _group_positions(sequence_ids: list[int | None]) -> list[list[int]]:
    """Returns three lists of positions: of the special tokens, of the first text's tokens, and of the second's."""
    return [
        [position for position, sequence_id in enumerate(sequence_ids) if sequence_id == group]
        for group in (None, 0, 1)
    ]


def _select_tokens(ids: list[int], type_ids: list[int] | None, positions: list[int]) -> Encoded:
    """Returns the model input that has only the tokens at these positions."""
    selected_type_ids = [type_ids[position] for position in positions] if type_ids else type_ids
    return Encoded([ids[position] for position in positions], selected_type_ids)
