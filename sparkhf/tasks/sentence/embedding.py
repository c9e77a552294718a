"""What text and image embeddings share: the steps from a model's output to its embedding, and their precision check."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from sparkhf.errors import UsageError
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.sentence.config import SentenceConfig
from sparkhf.tasks.sentence.modules import EMBEDDING, TOKENS, ModuleChain

if TYPE_CHECKING:
    from torch import Tensor

# The precision "fast" promises a mean cosine similarity of 0.995 with fp32. The calibration rows must reach more, since
# users' text is not the text that this is measured on.
MIN_MEAN_COSINE = 0.997
# Classes such as CLIPTextModelWithProjection hold one half of a dual encoder. `AutoModel` would drop their projection.
WITH_PROJECTION = "ModelWithProjection"


class EmbeddingSteps:
    """Runs the model's modules, keeps the first `dimensions`, and then scales to unit length if the user asked for it.

    Args:
        config: The model's modules. `normalize=False` removes its Normalize modules.
        first_width: The width of the model's output, if it is known.
    """

    def __init__(
        self, config: SentenceConfig, normalize: bool | None, dimensions: int | None, first_width: int | None
    ) -> None:
        self.saved = config
        modules = [module for module in config.modules if normalize is not False or module.kind != "Normalize"]
        self.chain = ModuleChain(modules, config.first_feature, EMBEDDING)
        self.normalizes_at_end = bool(normalize)
        self.requested_dimensions = dimensions
        self.dimensions = dimensions or config.dimensions
        self._check_dimensions(self.chain.width(first_width))

    def _check_dimensions(self, width: int | None) -> None:
        if width and self.requested_dimensions and self.requested_dimensions > width:
            raise UsageError(f'"dimensions" is {self.requested_dimensions}, and the model\'s embeddings have {width}.')

    def __call__(self, outputs: Tensor, lengths: Tensor) -> Tensor:
        from torch.nn.functional import normalize

        embeddings = self.chain(outputs, lengths)
        self._check_dimensions(embeddings.shape[1])
        embeddings = embeddings[:, : self.dimensions]
        return normalize(embeddings) if self.normalizes_at_end else embeddings

    def option_defaults(self) -> dict[str, Any]:
        """Returns the values of "normalize" and "dimensions" that mean the same as leaving them out."""
        defaults: dict[str, Any] = {"dimensions": self.saved.dimensions} if self.saved.dimensions else {}
        modules = [module for module in self.saved.modules if module.kind != "Dropout"]
        if all(module.kind != "Normalize" for module in modules):
            defaults["normalize"] = False
        elif modules[-1].kind == "Normalize" and modules[-1].output_name == EMBEDDING and self.dimensions is None:
            # A vector that is cut or projected after it was normalized no longer has unit length.
            defaults["normalize"] = True
        return defaults


def output_width(parts: ModelParts, first_feature: str) -> int | None:
    """Returns the width of the hidden states or of the projection that the model gives, if its config tells."""
    config = parts.text_config
    if first_feature == TOKENS:
        return getattr(config, "word_embed_proj_dim", None) or getattr(config, "hidden_size", None)
    return getattr(parts.config, "projection_dim", None)


def embeddings_agree(exact: np.ndarray, approximate: np.ndarray) -> bool:
    """Returns whether embeddings from a lower precision point in nearly the same directions as the exact ones."""
    cosines = (exact * approximate).sum(axis=1) / np.linalg.norm(exact, axis=1) / np.linalg.norm(approximate, axis=1)
    return bool(cosines.mean() >= MIN_MEAN_COSINE)
