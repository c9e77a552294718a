"""Constrained decoding, which holds generated text to a list of choices or to a JSON Schema."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from sparkhf.errors import UsageError, first_line, require

# A function from the tokens that one sequence has generated so far to those that may come next.
AllowedTokens = Callable[[Sequence[int]], Sequence[int] | np.ndarray]
# The white space is fixed, because a small model that may choose it fills its answer with blanks.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# A double has no more significant digits than this.
MAX_NUMBER_DIGITS = 17


class Choices:
    """Allows only the texts in a list, through a trie of their tokens.

    It needs nothing of the tokenizer but encoding, so it suits every model.

    Args:
        tokenize: Returns every sequence of tokens with which the model may write a choice.

    Attributes:
        choice_by_ids: The choice that each of those sequences spells.
        next_tokens: The trie. It maps each prefix of those sequences to the tokens that may follow it.
        max_tokens: The length of the longest of those sequences.
    """

    def __init__(
        self, choices: Sequence[str], tokenize: Callable[[str], list[list[int]]], eos_token_ids: Sequence[int]
    ) -> None:
        self.eos_token_ids = list(eos_token_ids)
        self.choice_by_ids: dict[tuple[int, ...], str] = {}
        self.next_tokens: dict[tuple[int, ...], set[int]] = {}
        for choice in dict.fromkeys(choices):
            for ids in tokenize(choice):
                self._add(choice, tuple(ids))
        self.max_tokens = max(map(len, self.choice_by_ids))

    def _add(self, choice: str, ids: tuple[int, ...]) -> None:
        """Adds one tokenization of a choice to the trie. Raises UsageError if it is blank or is another choice's."""
        if not choice.strip() or not ids:
            raise UsageError('"choices" must all differ for the model, and one is blank.')
        existing = self.choice_by_ids.setdefault(ids, choice)
        if existing != choice:
            raise UsageError(
                f'"choices" must all differ for the model, and "{existing}" and "{choice}" have the same tokens.'
            )
        for position, token in enumerate(ids):
            self.next_tokens.setdefault(ids[:position], set()).add(token)
        self.next_tokens.setdefault(ids, set()).update(self.eos_token_ids)

    def start(self) -> AllowedTokens:
        """Returns the function that constrains one new sequence."""
        return lambda ids: sorted(self.next_tokens.get(tuple(ids), self.eos_token_ids))


class Grammar:
    """Allows only JSON that fits a schema, through the library llguidance."""

    def __init__(self, schema: dict[str, Any], tokenizer: Any, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        require("llguidance", '"schema"', extra="generation")
        from llguidance import LLMatcher

        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.eos_token_ids = list(eos_token_ids)
        self.grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=JSON_LAYOUT)  # type: ignore[arg-type]
        if problem := LLMatcher.validate_grammar(self.grammar, self.llguidance_tokenizer):
            raise UsageError(f'"schema" cannot be enforced: {problem.splitlines()[0]}')

    @cached_property
    def llguidance_tokenizer(self) -> Any:
        """The model's tokenizer in llguidance's form. Building it raises UsageError if it cannot write JSON."""
        from llguidance.hf import from_tokenizer

        try:
            converted = from_tokenizer(self.tokenizer, max(self.vocab_size, len(self.tokenizer)), self.eos_token_ids[0])
        except ValueError as error:
            raise UsageError(f'"schema" cannot be used with this tokenizer: {first_line(error)}') from error
        if self.tokenizer.unk_token_id in self.tokenizer.encode('{"a": ["b"]}', add_special_tokens=False):
            raise UsageError('"schema" needs a model that can write JSON, and this tokenizer lacks braces.')
        return converted

    @cached_property
    def initial_matcher(self) -> Any:
        """A matcher that has consumed no token. Each sequence gets a copy of it."""
        from llguidance import LLMatcher

        return LLMatcher(self.llguidance_tokenizer, self.grammar, log_level=0)

    def start(self) -> AllowedTokens:
        """Returns the function that constrains one new sequence. It keeps its place in the grammar between calls."""
        matcher = self.initial_matcher.deep_copy()
        consumed: list[int] = []

        def allowed_tokens(ids: Sequence[int]) -> Sequence[int] | np.ndarray:
            is_another_beam = list(ids[: len(consumed)]) != consumed
            if is_another_beam:
                matcher.reset()
                consumed.clear()
            has_ended = bool(set(ids) & set(self.eos_token_ids))
            new_ids = [] if has_ended else list(ids[len(consumed) :])
            accepted_count = matcher.try_consume_tokens(new_ids)
            consumed.extend(new_ids[:accepted_count])
            if len(consumed) < len(ids) or matcher.is_stopped():
                return self.eos_token_ids
            is_allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            return self._limit_digits(np.flatnonzero(is_allowed[: self.vocab_size]), ids)

        return allowed_tokens

    def _limit_digits(self, allowed: np.ndarray, ids: Sequence[int]) -> Sequence[int] | np.ndarray:
        """Returns the allowed tokens, less the digits if `ids` end in a number that is long enough.

        JSON Schema cannot bound a number's digits, so a model could otherwise write one without end.
        """
        decode_bytes = self.llguidance_tokenizer.decode_bytes
        tail = decode_bytes(list(ids[-MAX_NUMBER_DIGITS:]))[-MAX_NUMBER_DIGITS:]
        ends_in_many_digits = len(tail) >= MAX_NUMBER_DIGITS and tail.isdigit()
        # Only within a string are most tokens allowed.
        is_in_string = 2 * len(allowed) > self.vocab_size
        if not ends_in_many_digits or is_in_string:
            return allowed
        non_digits = [token for token in allowed.tolist() if not decode_bytes([token])[:1].isdigit()]
        return non_digits or allowed
