"""The task image-feature-extraction, which gives each image an embedding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from sparkhf.tasks.base import Prepared, Result, option
from sparkhf.tasks.image_task import ImageTask
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.sentence.config import read_sentence_config
from sparkhf.tasks.sentence.embedding import WITH_PROJECTION, EmbeddingSteps, embeddings_agree
from sparkhf.tasks.sentence.modules import EMBEDDING, TOKENS
from sparkhf.tasks.shared_descriptions import DIMENSIONS_DESCRIPTION, NORMALIZE_DESCRIPTION

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class ImageEmbeddingOptions:
    """The options of image-feature-extraction."""

    normalize: bool | None = option(NORMALIZE_DESCRIPTION)
    dimensions: int | None = option(DIMENSIONS_DESCRIPTION, gt=0)


class ImageFeatureExtraction(ImageTask):
    """Embeds an image with a vision model that has no head, or with the image encoder of a model such as CLIP.

    The modules that sentence-transformers saved with the model run after it.
    """

    name = "image-feature-extraction"
    Options = ImageEmbeddingOptions

    def __init__(self, parts: ModelParts, options: ImageEmbeddingOptions, max_length: int | None) -> None:
        self.use_processor(parts, max_length)
        config = read_sentence_config(parts, "SentenceTransformer", modality="image")
        self.pools_tokens = config.is_saved and config.first_feature == TOKENS
        if not self.pools_tokens:
            config.first_feature = EMBEDDING
        self.steps = EmbeddingSteps(config, options.normalize, options.dimensions, first_width=None)
        has_projection = parts.architecture.endswith(WITH_PROJECTION)
        self.auto_class = parts.architecture if has_projection else "AutoModel"
        # The first token is what the packed ViT computes. Any other model goes through `forward`.
        self.reads = "features" if self.pools_tokens else "first_token"
        applies = {"sentence-modules": config.modules or config.dimensions, "projection": has_projection}
        self.corrections = [name for name, is_needed in applies.items() if is_needed]
        self.fields = {"embedding": "array<float>"}

    @classmethod
    def recognizes(cls, parts: ModelParts) -> bool:
        reads_images = any(hasattr(parts.config, name) for name in ("num_channels", "vision_config", "pretrained_cfg"))
        has_no_head = parts.architecture.endswith(("Model", WITH_PROJECTION))
        return has_no_head and parts.has_processor and reads_images

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        return self.steps.option_defaults()

    def forward(self, model: Any, inputs: dict[str, Tensor]) -> Tensor | list[Tensor]:
        """Returns the model's projection, else its pooled output, else its first token, else its feature map's mean.

        For a model with a Pooling module, it returns the hidden state of each token or position.
        """
        if self.pools_tokens:
            states = model(**inputs).last_hidden_state
            return list(states if states.dim() == 3 else states.flatten(2).transpose(1, 2))
        embed = getattr(model, "get_image_features", model)
        output = embed(**inputs)
        if not hasattr(output, "last_hidden_state"):
            return output  # `get_image_features` has given the embeddings themselves.
        pooled = output.get("image_embeds", output.get("pooler_output"))
        if pooled is not None:
            return pooled.flatten(1)
        # A transformer gives (batch, tokens, hidden), and a convolutional network (batch, channels, height, width).
        hidden_states = output.last_hidden_state
        return hidden_states[:, 0] if hidden_states.dim() == 3 else hidden_states.mean(dim=(2, 3))

    def reduce(self, outputs: Tensor, lengths: Tensor) -> Tensor:
        return self.steps(outputs, lengths)

    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        # Each row is one image, and so has one vector.
        return [{"embedding": embeddings[0]} for embeddings in values]

    def tolerates(self, exact: np.ndarray, rough: np.ndarray) -> bool:
        """Returns whether the embeddings at a lower precision (`rough`) point the same way as those in fp32."""
        return embeddings_agree(exact, rough)
