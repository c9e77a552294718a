"""The likeliest tokens for the one that a text has masked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from sparkhf.errors import RowError, UsageError
from sparkhf.tasks.base import Prepared, Result, Row, option
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.text import CHARACTERS_PER_TOKEN, TextEncoder
from sparkhf.tasks.text_task import TextTask

if TYPE_CHECKING:
    from torch import Tensor

DEFAULT_TOP_K = 5


@dataclass(frozen=True)
class FillMaskOptions:
    top_k: int | None = option("how many candidates; by default 5", gt=0)


class FillMask(TextTask):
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
        self.mask = self.tokenizer.mask_token
        self.top_k = min(options.top_k or DEFAULT_TOP_K, parts.config.vocab_size)
        self.fields = {"candidates": "array<struct<token:string,score:float>>"}

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        return {"top_k": DEFAULT_TOP_K}

    def encode(self, rows: Sequence[Row]) -> list[Prepared | RowError]:
        # Of a very long text, only what is near the mask is tokenized.
        reach = 4 * CHARACTERS_PER_TOKEN * self.max_length
        places = [text.find(self.mask) for (text,) in rows]
        near = [(text[max(at - reach, 0) : at + reach],) for (text,), at in zip(rows, places, strict=True)]
        windows = self.encoder.windows(near, overlap=self.max_length)
        return [self._at_mask(text, prepared) for (text,), prepared in zip(rows, windows, strict=True)]

    def _at_mask(self, text: str, prepared: Prepared) -> Prepared | RowError:
        """The window that has the mask nearest to its middle."""
        mask_id = self.tokenizer.mask_token_id
        found = [
            replace(model_input, focus=model_input.ids.index(mask_id))
            for model_input in prepared.model_inputs
            if mask_id in model_input.ids
        ]
        if not found:
            return RowError(f"The text has no {self.mask}.")
        if text.count(self.mask) > 1:
            return RowError(f"The text has more than one {self.mask}.")
        best = max(found, key=lambda model_input: min(model_input.focus, model_input.size - model_input.focus))
        return Prepared([best], truncated=len(prepared.model_inputs) > 1 or len(prepared.context.text) < len(text))

    def probe(self, number: int, text: str, other: str) -> Row:
        words = text.split()
        place = number % max(len(words), 1)
        return (" ".join([*words[:place], self.mask, *words[place + 1 :]]),)

    def reduce(self, outputs: Tensor, lengths: Tensor) -> Tensor:
        import torch

        scores, ids = outputs.softmax(dim=1).topk(self.top_k)
        return torch.cat([scores, ids.float()], dim=1)

    def reduce_to_compare(self, outputs: Tensor, lengths: Tensor) -> Tensor:
        return outputs - outputs.mean(dim=1, keepdim=True)

    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        results = []
        for lines in values:
            scores, ids = lines.reshape(2, -1).tolist()
            tokens = (self.tokenizer.decode([int(token)]) for token in ids)
            results.append({"candidates": [{"token": t, "score": s} for t, s in zip(tokens, scores, strict=True)]})
        return results
