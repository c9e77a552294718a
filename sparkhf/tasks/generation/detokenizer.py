"""Turns generated tokens into text."""

from collections.abc import Sequence
from typing import Any

from sparkhf.tasks.parts import ModelParts


class Detokenizer:
    """Decodes new tokens, with the settings for text that a pipeline or a logged model brings.

    A tokenizer of SentencePiece's kind, as Llama 2 has, drops the space at the start of whatever it decodes. That is
    wrong for a text that continues its prompt, so such a text is decoded after a word that is then removed.

    Attributes:
        keeps_first_space: Whether that is done. The task sets it.
        keeps_exact_spaces: Whether no space before punctuation is removed, whatever the tokenizer's habit.
    """

    def __init__(self, parts: ModelParts) -> None:
        self.tokenizer = parts.tokenizer
        self.arguments: dict[str, Any] = {"skip_special_tokens": True, **getattr(parts.config, "sparkhf_text", {})}
        self.collapses_whitespace = self.arguments.pop("collapse_whitespace", False)
        self.keeps_first_space = False
        self.keeps_exact_spaces = False
        self._word_ids = self._tokenize("a")

    def _tokenize(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _decode(self, ids: Sequence[int]) -> str:
        clean_up = {"clean_up_tokenization_spaces": False} if self.keeps_exact_spaces else {}
        return self.tokenizer.decode(list(ids), **{**self.arguments, **clean_up})

    def drops_first_space(self) -> bool:
        """Returns whether the tokenizer decodes a word differently alone than after another."""
        # A tokenizer without a decoder only lists its tokens, and does not say where the text had spaces.
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        if backend is not None and backend.decoder is None:
            return False
        ids = self._tokenize("a a")
        split = len(self._word_ids)
        return self._decode(ids) != self._decode(ids[:split]) + self._decode(ids[split:])

    def __call__(self, ids: Sequence[int], follows_text: bool = True) -> str:
        """Returns the text of the tokens. `follows_text` is false if the prompt has nothing but special tokens."""
        if self.keeps_first_space and follows_text:
            text = self._decode([*self._word_ids, *ids]).removeprefix(self._decode(self._word_ids))
        else:
            text = self._decode(ids)
        return " ".join(text.split()) if self.collapses_whitespace else text
