"""Runs a Vision Transformer (ViT) on the packed encoder."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sparkhf.engine.forward.packed import PackedEncoder
from sparkhf.engine.runtime.devices import to_device
from sparkhf.tasks.base import Arrays


class PackedVit(PackedEncoder):
    """The packed encoder for ViT, whose tokens are a [CLS] token and image patches."""

    def _embed(self, batch: Sequence[Arrays]) -> tuple[Tensor, list[int]]:  # type: ignore[override]
        # The weight is a convolution's, of shape [hidden_size, channels, patch_height, patch_width].
        weight, bias = self.weights.weight_and_bias("patches")
        patch_height, patch_width = weight.shape[2:]
        images = [model_input.inputs["pixel_values"] for model_input in batch]
        pixels = to_device(np.stack(images), self.device).to(weight.dtype)

        # Patches do not overlap, so the convolution is a linear layer over flattened patches.
        patches = pixels.unfold(2, patch_height, patch_height).unfold(3, patch_width, patch_width)
        # This gives [images, patches, channels * patch_height * patch_width].
        patches = patches.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)
        patch_embeddings = functional.linear(patches, weight.flatten(1), bias)

        cls_tokens = self.weights["first"].expand(len(batch), 1, -1)
        hidden = torch.cat([cls_tokens, patch_embeddings], dim=1).add_(self.weights["positions"])
        return hidden.flatten(0, 1), [hidden.shape[1]] * len(batch)

    def _find_focus(self, image: Any) -> int:
        return 0
