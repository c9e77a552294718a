"""The task fill-mask, which predicts the token that a text's mask token hides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from sparkhf.errors import RowError, UsageError
from sparkhf.tasks.base import Encoded, Prepared, Result, Row, option
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.shared_descriptions import TOP_K_DESCRIPTION
from sparkhf.tasks.text import CHARACTERS_PER_TOKEN, TextEncoder
from sparkhf.tasks.text_task import TextTask

if TYPE_CHECKING:
    from torch import Tensor

DEFAULT_TOP_K = 5


@dataclass(frozen=True)
class FillMaskOptions:
    """The options of fill-mask."""

    top_k: int | None = option(TOP_K_DESCRIPTION, gt=0)


class FillMask(TextTask):
    """Gives the likeliest tokens for the one mask token in each text. A long text is cut to a window around it."""

    name = "fill-mask"
    Options = FillMaskOptions
    head = "MaskedLM"
    auto_class = "AutoModelForMaskedLM"
    reads = "focus_logits"

    def __init__(self, parts: ModelParts, options: FillMaskOptions, max_length: int | None) -> None:
        self.tokenizer = parts.tokenizer
        if self.tokenizer.mask_token_id is None:
            raise UsageError(f"{self.name} needs a tokenizer with a mask token, and this one has none.")
        self.use(TextEncoder(parts, max_length), needs_offsets=True)
        self.prompt_template = parts.prompt_template
        self.mask_token = self.tokenizer.mask_token
        self.top_k = min(options.top_k or DEFAULT_TOP_K, parts.config.vocab_size)
        self.fields = {"candidates": "array<struct<token:string,score:float>>"}

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        return {"top_k": DEFAULT_TOP_K}

    def encode(self, rows: Sequence[Row]) -> list[Prepared | RowError]:
        rows = [(text.join(self.prompt_template),) for (text,) in rows]
        excerpts = [(self._cut_around_mask(text),) for (text,) in rows]
        windowed = self.encoder.windows(excerpts, overlap=self.max_length)
        return [self._choose_window(text, prepared) for (text,), prepared in zip(rows, windowed, strict=True)]

    def _cut_around_mask(self, text: str) -> str:
        """Returns the part of the text that is near the mask, so that a very long text is not tokenized whole."""
        radius = 4 * CHARACTERS_PER_TOKEN * self.max_length
        mask_start = text.find(self.mask_token)
        return text[max(mask_start - radius, 0) : mask_start + radius]

    def _choose_window(self, text: str, prepared: Prepared) -> Prepared | RowError:
        """Returns the window that has the mask nearest to its middle, with the mask's position as its `focus`."""
        mask_id = self.tokenizer.mask_token_id
        masked_windows = [
            replace(window, focus=window.ids.index(mask_id))
            for window in prepared.model_inputs
            if mask_id in window.ids
        ]
        if not masked_windows:
            return RowError(f"The text has no {self.mask_token}.")
        if text.count(self.mask_token) > 1:
            return RowError(f"The text has more than one {self.mask_token}.")
        truncated = len(prepared.model_inputs) > 1 or len(prepared.context.text) < len(text)
        return Prepared([max(masked_windows, key=_mask_distance_from_edge)], truncated)

    def probe(self, number: int, text: str, other: str) -> Row:
        """Returns the text with one of its words masked, unless the model's template has the mask."""
        if self.mask_token in "".join(self.prompt_template):
            return (text,)
        words = text.split()
        position = number % max(len(words), 1)
        return (" ".join([*words[:position], self.mask_token, *words[position + 1 :]]),)

    def reduce(self, outputs: Tensor, lengths: Tensor) -> Tensor:
        """Returns the `top_k` probabilities and then their token ids, with the shape (sequences, 2 * top_k)."""
        import torch

        scores, ids = outputs.softmax(dim=1).topk(self.top_k)
        return torch.cat([scores, ids.float()], dim=1)

    def reduce_to_compare(self, outputs: Tensor, lengths: Tensor) -> Tensor:
        """Returns the logits less their mean, which has no effect on the probabilities."""
        return outputs - outputs.mean(dim=1, keepdim=True)

    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        results = []
        for outputs in values:
            scores, token_ids = outputs.reshape(2, -1).tolist()
            candidates = [
                {"token": self.tokenizer.decode([int(token_id)]), "score": score}
                for token_id, score in zip(token_ids, scores, strict=True)
            ]
            results.append({"candidates": candidates})
        return results


def _mask_distance_from_edge(window: Encoded) -> int:
    return min(window.focus, window.size - window.focus)
