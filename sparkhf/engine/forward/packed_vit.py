"""ViT on the packed encoder's layers: it normalizes before them instead of after, and its tokens are patches."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sparkhf.engine.forward.packed import PackedEncoder
from sparkhf.engine.runtime.devices import to_device
from sparkhf.tasks.base import Arrays


class PackedVit(PackedEncoder):
    def _embed(self, batch: Sequence[Arrays]) -> tuple[Tensor, list[int], np.ndarray]:  # type: ignore[override]
        weight, bias = self._parameters("patches")
        pixels = to_device(np.stack([model_input.inputs["pixel_values"] for model_input in batch]), self.device).to(
            weight.dtype
        )
        height, width = weight.shape[2:]
        patches = pixels.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5)
        tokens = torch.nn.functional.linear(patches.flatten(3).flatten(1, 2), weight.flatten(1), bias)
        x = torch.cat([self.weights["first"].expand(len(batch), 1, -1), tokens], dim=1).add_(self.weights["positions"])
        return x.flatten(0, 1), [x.shape[1]] * len(batch), np.arange(len(batch)) * x.shape[1]

    def _before_attention(self, layer: int, x: Tensor) -> Tensor:
        return self._norm(f"{layer}.qkv_norm", x)

    def _feed_forward(self, layer: int, x: Tensor, context: Tensor) -> Tensor:
        x = self._linear(f"{layer}.out", context).to(x.dtype).add_(x)
        wide = self.activation(self._linear(f"{layer}.up", self._norm(f"{layer}.up_norm", x)))
        return self._linear(f"{layer}.down", wide).to(x.dtype).add_(x)

    def _head(self, x: Tensor) -> Tensor:
        return super()._head(self._norm("head.first_norm", x))
