"""The task image-feature-extraction, which gives each image an embedding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from sparkhf.tasks.base import Prepared, Result, option
from sparkhf.tasks.builtin.feature_extraction import embeddings_agree
from sparkhf.tasks.image_task import ImageTask
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.shared_descriptions import NORMALIZE_DESCRIPTION

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class ImageEmbeddingOptions:
    """The options of image-feature-extraction."""

    normalize: bool | None = option(NORMALIZE_DESCRIPTION)


class ImageFeatureExtraction(ImageTask):
    """Embeds an image with a vision model that has no head, or with the image encoder of a model such as CLIP."""

    name = "image-feature-extraction"
    Options = ImageEmbeddingOptions
    auto_class = "AutoModel"
    reads = "first_token"  # This is what the packed ViT computes. Any other model goes through `forward`.

    def __init__(self, parts: ModelParts, options: ImageEmbeddingOptions, max_length: int | None) -> None:
        self.use_processor(parts, max_length)
        self.normalize = bool(options.normalize)
        self.fields = {"embedding": "array<float>"}

    @classmethod
    def recognizes(cls, parts: ModelParts) -> bool:
        reads_images = any(hasattr(parts.config, name) for name in ("num_channels", "vision_config"))
        has_no_head = parts.architecture.endswith("Model")
        return has_no_head and parts.has_processor and reads_images

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        return {"normalize": False}

    def forward(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        """Returns the model's pooled output, else its first token's hidden state, else its last feature map's mean."""
        embed = getattr(model, "get_image_features", model)
        output = embed(**inputs)
        if not hasattr(output, "last_hidden_state"):
            return output  # `get_image_features` has given the embeddings themselves.
        pooled = getattr(output, "pooler_output", None)
        if pooled is not None:
            return pooled.flatten(1)
        # A transformer gives (batch, tokens, hidden), and a convolutional network (batch, channels, height, width).
        hidden_states = output.last_hidden_state
        return hidden_states[:, 0] if hidden_states.dim() == 3 else hidden_states.mean(dim=(2, 3))

    def reduce(self, outputs: Tensor, lengths: Tensor) -> Tensor:
        from torch.nn.functional import normalize

        return normalize(outputs) if self.normalize else outputs

    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        # Each row is one image, and so has one vector.
        return [{"embedding": embeddings[0]} for embeddings in values]

    def tolerates(self, exact: np.ndarray, rough: np.ndarray) -> bool:
        """Returns whether the embeddings at a lower precision (`rough`) point the same way as those in fp32."""
        return embeddings_agree(exact, rough)
