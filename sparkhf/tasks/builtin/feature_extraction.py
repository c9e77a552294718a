"""One embedding for a text, equal to sentence-transformers'."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from sparkhf.tasks.base import Prepared, Result, Row, option
from sparkhf.tasks.embedding_config import Dense, read_embedding_config
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.text import TextEncoder
from sparkhf.tasks.text_task import TextOptions, TextTask, mean_by_tokens

if TYPE_CHECKING:
    from torch import Tensor

# Above the 0.995 that `fast` promises, since users' text is not the text that this is measured on.
TOLERATED_COSINE = 0.997


@dataclass(frozen=True)
class EmbeddingOptions(TextOptions):
    pooling: Literal["mean", "cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"] | None = option(
        "how token vectors become one; by default the model's own way, else mean"
    )
    normalize: bool | None = option("scale embeddings to unit length; by default as the model does")
    prefix: str | None = option("text put before every input; by default the model's default prompt")


class FeatureExtraction(TextTask):
    name = "feature-extraction"
    Options = EmbeddingOptions

    def __init__(self, parts: ModelParts, options: EmbeddingOptions, max_length: int | None) -> None:
        self.config = config = read_embedding_config(parts.folder, parts.architecture)
        if options.pooling:
            config.pooling = [options.pooling]
        if options.prefix is not None:
            config.prefix = options.prefix
        if options.normalize is False:
            config.steps = [step for step in config.steps if step]
        self.normalize = bool(options.normalize)
        self.steps: dict[Any, list[Callable[[Tensor], Tensor]]] = {}  # by device

        if config.lower_case:
            _lower_case(parts.tokenizer)
        self.windowed = options.long_text == "window"
        self.use(TextEncoder(parts, max_length, config.max_length), self.windowed)
        self.prefix_tokens = len(parts.tokenizer.tokenize(config.prefix.rstrip()))
        self.unpooled = 0
        if config.prefix and not config.pools_prefix:
            ids = self.encoder.cut([(config.prefix,)])[0].model_inputs[0].ids
            self.unpooled = len(ids) - (ids[-1] in parts.tokenizer.all_special_ids)
        # Sentence models of the T5 family ship without a decoder.
        encoder_only = parts.config.model_type in ("t5", "mt5", "umt5")
        self.auto_class = "AutoModelForTextEncoding" if encoder_only else "AutoModel"
        self.reads = "first_token" if config.pooling == ["cls"] and not self.unpooled else "tokens"
        self.fields = {"embedding": "array<float>"}

    @classmethod
    def recognizes(cls, parts: ModelParts) -> bool:
        bare = parts.architecture.endswith("Model") and not parts.architecture.endswith(("HeadModel", "MTModel"))
        return (bare and not parts.has_processor) or (parts.folder / "modules.json").exists()

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        saved = read_embedding_config(parts.folder, parts.architecture)
        defaults: dict[str, Any] = {"long_text": "truncate", "prefix": saved.prefix}
        if len(saved.pooling) == 1:
            defaults["pooling"] = saved.pooling[0]
        if None not in saved.steps:
            defaults["normalize"] = False
        elif saved.steps[-1] is None and saved.dimensions is None:
            # A vector that is cut or projected after it was normalized no longer has unit length.
            defaults["normalize"] = True
        return defaults

    def encode(self, rows: Sequence[Row]) -> list[Prepared]:
        rows = [(self.config.prefix + text,) for (text,) in rows]
        return self.encoder.windows(rows, head=self.prefix_tokens) if self.windowed else self.encoder.cut(rows)

    def reduce(self, outputs: Tensor, lengths: Tensor) -> Tensor:
        import torch
        from torch.nn.functional import normalize

        from sparkhf.tasks.pooling import pool

        embeddings = torch.cat([pool(outputs, lengths, mode, self.unpooled) for mode in self.config.pooling], dim=1)
        if (device := outputs.device) not in self.steps:
            self.steps[device] = [_load_dense(step, device) if step else normalize for step in self.config.steps]
        for step in self.steps[device]:
            embeddings = step(embeddings)
        embeddings = embeddings[:, : self.config.dimensions]
        return normalize(embeddings) if self.normalize else embeddings

    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        return [{"embedding": self._joined(one, lines)} for one, lines in zip(inputs, values, strict=True)]

    def _joined(self, prepared: Prepared, lines: np.ndarray) -> np.ndarray:
        """The windows' mean, made as long as they are, so that unit vectors give a unit vector."""
        mean = mean_by_tokens(prepared, lines)
        if len(lines) == 1:
            return mean
        return mean * np.float32(np.linalg.norm(lines, axis=1).mean() / (np.linalg.norm(mean) or 1))

    def tolerates(self, exact: np.ndarray, rough: np.ndarray) -> bool:
        return embeddings_agree(exact, rough)


def embeddings_agree(exact: np.ndarray, rough: np.ndarray) -> bool:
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


def _load_dense(dense: Dense, device: Any) -> Callable[[Tensor], Tensor]:
    import torch
    from safetensors.torch import load_file

    weights = {name: weight.to(device, torch.float32) for name, weight in load_file(dense.weights).items()}
    activation = getattr(torch.nn, dense.activation)()
    return lambda x: activation(torch.nn.functional.linear(x, weights["linear.weight"], weights.get("linear.bias")))
