"""One embedding for a picture."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from sparkhf.tasks.base import Prepared, Result, option
from sparkhf.tasks.builtin.feature_extraction import embeddings_agree
from sparkhf.tasks.image_task import ImageTask
from sparkhf.tasks.parts import ModelParts

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class ImageEmbeddingOptions:
    normalize: bool | None = option("scale embeddings to unit length; by default as the model does")


class ImageFeatureExtraction(ImageTask):
    name = "image-feature-extraction"
    Options = ImageEmbeddingOptions
    auto_class = "AutoModel"
    reads = "first_token"

    def __init__(self, parts: ModelParts, options: ImageEmbeddingOptions, max_length: int | None) -> None:
        self.use_processor(parts, max_length)
        self.normalize = bool(options.normalize)
        self.fields = {"embedding": "array<float>"}

    @classmethod
    def recognizes(cls, parts: ModelParts) -> bool:
        sees = any(hasattr(parts.config, name) for name in ("num_channels", "vision_config"))
        return parts.architecture.endswith("Model") and parts.has_processor and sees

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        return {"normalize": False}

    def forward(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        """The model's own pooled vector, else its first token, else the mean of its last feature map."""
        output = getattr(model, "get_image_features", model)(**inputs)
        if not hasattr(output, "last_hidden_state"):
            return output
        if (pooled := getattr(output, "pooler_output", None)) is not None:
            return pooled.flatten(1)
        last = output.last_hidden_state
        return last[:, 0] if last.dim() == 3 else last.mean(dim=(2, 3))

    def reduce(self, outputs: Tensor, lengths: Tensor) -> Tensor:
        from torch.nn.functional import normalize

        return normalize(outputs) if self.normalize else outputs

    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        return [{"embedding": lines[0]} for lines in values]

    def tolerates(self, exact: np.ndarray, rough: np.ndarray) -> bool:
        return embeddings_agree(exact, rough)
