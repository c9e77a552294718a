"""One embedding for a text, equal to sentence-transformers'."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import Field

from sparkhf.errors import RowError
from sparkhf.settings import Settings
from sparkhf.tasks.base import Encoded, ModelParts, Result, Row, Task
from sparkhf.tasks.embedding_recipe import Dense, read_recipe
from sparkhf.tasks.text import TextEncoder

if TYPE_CHECKING:
    from torch import Tensor

# Above the 0.995 that `fast` promises, since users' text is not the text that this is measured on.
TOLERATED_COSINE = 0.997


class EmbeddingOptions(Settings):
    pooling: Literal["mean", "cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"] | None = Field(
        None, description="how token vectors become one; by default the model's own way, else mean"
    )
    normalize: bool | None = Field(None, description="scale embeddings to unit length; by default as the model does")
    prefix: str | None = Field(None, description="text put before every input; by default the model's default prompt")


class FeatureExtraction(Task):
    name = "feature-extraction"
    Options = EmbeddingOptions

    def __init__(self, parts: ModelParts, options: EmbeddingOptions, max_length: int | None) -> None:
        self.recipe = recipe = read_recipe(parts.folder, (parts.config.architectures or [""])[0])
        if options.pooling:
            recipe.pooling = [options.pooling]
        if options.prefix is not None:
            recipe.prefix = options.prefix
        if options.normalize is False:
            recipe.steps = [step for step in recipe.steps if step]
        self.normalize = bool(options.normalize)

        if recipe.lower_case:
            _lower_case(parts.tokenizer)
        self.encoder = TextEncoder(parts, max_length, recipe.max_length)
        self.unpooled = 0
        if recipe.prefix and not recipe.pools_prefix:
            ids = self.encoder.encode([(recipe.prefix,)])[0].ids
            self.unpooled = len(ids) - (ids[-1] in parts.tokenizer.all_special_ids)
        # Sentence models of the T5 family ship without a decoder.
        encoder_only = parts.config.model_type in ("t5", "mt5", "umt5")
        self.auto_class = "AutoModelForTextEncoding" if encoder_only else "AutoModel"
        self.reads = "first_token" if recipe.pooling == ["cls"] and not self.unpooled else "tokens"
        self.max_length = self.encoder.max_length
        self.fields = {"embedding": "array<float>"}

    @staticmethod
    def recognizes(architecture: str, folder: Path) -> bool:
        bare = architecture.endswith("Model") and not architecture.endswith("HeadModel")
        return bare or (folder / "modules.json").exists()

    def encode(self, rows: Sequence[Row]) -> list[Encoded | RowError]:
        return self.encoder([(self.recipe.prefix + text,) for (text,) in rows])

    def reduce(self, outputs: Sequence[Tensor]) -> np.ndarray:
        import torch

        pooled = [torch.cat([self._pool(tokens.float(), mode) for mode in self.recipe.pooling]) for tokens in outputs]
        embeddings = torch.stack(pooled)
        for step in self._steps:
            embeddings = step(embeddings)
        embeddings = embeddings[:, : self.recipe.dimensions]
        return (torch.nn.functional.normalize(embeddings) if self.normalize else embeddings).numpy()

    def _pool(self, tokens: Tensor, mode: str) -> Tensor:
        skipped = min(self.unpooled, len(tokens) - 1)
        tokens = tokens[skipped:]
        if mode in ("cls", "lasttoken"):
            return tokens[0 if mode == "cls" else -1]
        if mode == "max":
            return tokens.amax(0)
        if mode == "weightedmean":
            weights = tokens.new_ones(len(tokens)).cumsum(0) + skipped
            return weights @ tokens / weights.sum()
        return tokens.sum(0) / (len(tokens) if mode == "mean" else len(tokens) ** 0.5)

    @cached_property
    def _steps(self) -> list[Callable[[Tensor], Tensor]]:
        from torch.nn.functional import normalize

        return [_load_dense(step) if step else normalize for step in self.recipe.steps]

    def decode(self, values: np.ndarray) -> list[Result]:
        return [{"embedding": embedding} for embedding in values]

    def tolerates(self, exact: np.ndarray, rough: np.ndarray) -> bool:
        cosines = (exact * rough).sum(axis=1) / np.linalg.norm(exact, axis=1) / np.linalg.norm(rough, axis=1)
        return bool(cosines.mean() >= TOLERATED_COSINE)


def _lower_case(tokenizer: Any) -> None:
    """In the tokenizer, not on the text, so that a "[SEP]" in the text stays one token."""
    from tokenizers import normalizers

    if not tokenizer.is_fast:
        getattr(tokenizer, "basic_tokenizer", tokenizer).do_lower_case = True
        return
    core = tokenizer.backend_tokenizer
    own = [] if core.normalizer is None else [core.normalizer]
    core.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])


def _load_dense(dense: Dense) -> Callable[[Tensor], Tensor]:
    import torch
    from safetensors.torch import load_file

    weights = {name: weight.float() for name, weight in load_file(dense.weights).items()}
    activation = getattr(torch.nn, dense.activation)()
    return lambda x: activation(torch.nn.functional.linear(x, weights["linear.weight"], weights.get("linear.bias")))
