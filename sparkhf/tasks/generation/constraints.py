"""Holds generated text to a list of choices, or to a JSON Schema."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from sparkhf.errors import UsageError, first_line, require

# From the tokens generated so far to those that may come next.
AllowedTokens = Callable[[Sequence[int]], Sequence[int] | np.ndarray]
# With free white space, a small model fills its answer with blanks.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
DOUBLE_DIGITS = 17


class Choices:
    """A tree of the choices' tokens. It needs nothing of the tokenizer but encoding, so it suits every model."""

    def __init__(self, choices: Sequence[str], spell: Callable[[str], list[list[int]]], ends: Sequence[int]) -> None:
        """`spell` gives the ways in which the model may write a choice."""
        self.eos_token_ids = list(ends)
        self.named = dict[tuple[int, ...], str]()
        self.next: dict[tuple[int, ...], set[int]] = {}
        for choice in dict.fromkeys(choices):
            for ids in map(tuple, spell(choice)):
                if not choice.strip() or not ids or (other := self.named.setdefault(ids, choice)) != choice:
                    problem = (
                        f'"{other}" and "{choice}" have the same tokens' if choice.strip() and ids else "one is blank"
                    )
                    raise UsageError(f'"choices" must all differ for the model, and {problem}.')
                for place in range(len(ids) + 1):
                    self.next.setdefault(ids[:place], set()).update(ids[place : place + 1] or ends)
        self.longest = max(map(len, self.named))

    def start(self) -> AllowedTokens:
        return lambda ids: sorted(self.next.get(tuple(ids), self.eos_token_ids))


class Grammar:
    def __init__(self, schema: dict[str, Any], tokenizer: Any, vocabulary: int, ends: Sequence[int]) -> None:
        require("llguidance", '"schema"', extra="generation")
        from llguidance import LLMatcher

        self.tokenizer = tokenizer
        self.vocabulary = vocabulary
        self.eos_token_ids = list(ends)
        self.grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=LAYOUT)  # type: ignore[arg-type]
        if problem := LLMatcher.validate_grammar(self.grammar, self.tokens):
            raise UsageError(f'"schema" cannot be enforced: {problem.splitlines()[0]}')

    @cached_property
    def tokens(self) -> Any:
        from llguidance.hf import from_tokenizer

        try:
            tokens = from_tokenizer(self.tokenizer, max(self.vocabulary, len(self.tokenizer)), self.eos_token_ids[0])
        except ValueError as error:
            raise UsageError(f'"schema" cannot be used with this tokenizer: {first_line(error)}') from error
        if self.tokenizer.unk_token_id in self.tokenizer.encode('{"a": ["b"]}', add_special_tokens=False):
            raise UsageError('"schema" needs a model that can write JSON, and this tokenizer lacks braces.')
        return tokens

    @cached_property
    def matcher(self) -> Any:
        from llguidance import LLMatcher

        return LLMatcher(self.tokens, self.grammar, log_level=0)

    def start(self) -> AllowedTokens:
        matcher = self.matcher.deep_copy()
        taken = list[int]()

        def allowed(ids: Sequence[int]) -> Sequence[int] | np.ndarray:
            if list(ids[: len(taken)]) != taken:  # another beam
                matcher.reset()
                taken.clear()
            new = [] if set(ids) & set(self.eos_token_ids) else list(ids[len(taken) :])
            taken.extend(new[: matcher.try_consume_tokens(new)])
            if len(taken) < len(ids) or matcher.is_stopped():
                return self.eos_token_ids
            bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            return self._without_endless_numbers(np.flatnonzero(bits[: self.vocabulary]), ids)

        return allowed

    def _without_endless_numbers(self, allowed: np.ndarray, ids: Sequence[int]) -> Sequence[int] | np.ndarray:
        """JSON Schema cannot bound a number's digits. Within a string, most tokens are allowed."""
        tail = self.tokens.decode_bytes(list(ids[-DOUBLE_DIGITS:]))[-DOUBLE_DIGITS:]
        if len(tail) < DOUBLE_DIGITS or not tail.isdigit() or 2 * len(allowed) > self.vocabulary:
            return allowed
        return [token for token in allowed.tolist() if not self.tokens.decode_bytes([token])[:1].isdigit()] or allowed
