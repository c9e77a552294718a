"""The task feature-extraction, which gives each text the embedding that sentence-transformers would give it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from sparkhf.tasks.base import Prepared, Result, Row, option
from sparkhf.tasks.embedding_config import Dense, read_embedding_config
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.shared_descriptions import NORMALIZE_DESCRIPTION, PREFIX_DESCRIPTION
from sparkhf.tasks.text import TextEncoder
from sparkhf.tasks.text_task import TextOptions, TextTask, mean_by_tokens

if TYPE_CHECKING:
    from torch import Tensor

# The precision "fast" promises a mean cosine similarity of 0.995 with fp32. The calibration rows must reach more, since
# users' text is not the text that this is measured on.
MIN_MEAN_COSINE = 0.997


@dataclass(frozen=True)
class EmbeddingOptions(TextOptions):
    """The options of feature-extraction."""

    pooling: Literal["mean", "cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"] | None = option(
        "for feature-extraction: how the tokens' hidden states are pooled into one embedding; by default as the model "
        "specifies, else lasttoken for a causal language model and mean for any other"
    )
    normalize: bool | None = option(NORMALIZE_DESCRIPTION)
    prefix: str | None = option(PREFIX_DESCRIPTION)


class FeatureExtraction(TextTask):
    """Pools a text's last hidden states into an embedding, then applies the model's Dense and Normalize modules.

    Attributes:
        config: The model's sentence-transformers modules, with the user's pooling and prefix. In its `steps`, None
            stands for a Normalize module, which `normalize=False` removes.
        normalizes_at_end: Whether the user asked for unit length. It is applied after all of the model's modules.
        prefix_tokens: How many tokens of the prefix are repeated at the start of every window.
        unpooled_tokens: How many tokens at the start of a sequence are left out of pooling.
    """

    name = "feature-extraction"
    Options = EmbeddingOptions

    def __init__(self, parts: ModelParts, options: EmbeddingOptions, max_length: int | None) -> None:
        config = read_embedding_config(parts.folder, parts.architecture)
        if options.pooling:
            config.pooling = [options.pooling]
        if options.prefix is not None:
            config.prefix = options.prefix
        if options.normalize is False:
            config.steps = [step for step in config.steps if step is not None]
        self.config = config
        self.normalizes_at_end = bool(options.normalize)
        self.modules_by_device: dict[Any, list[Callable[[Tensor], Tensor]]] = {}

        if config.lower_case:
            _enable_lower_casing(parts.tokenizer)
        self.windowed = options.long_text == "window"
        self.use(TextEncoder(parts, max_length, config.max_length), needs_offsets=self.windowed)
        self.prefix_tokens = len(parts.tokenizer.tokenize(config.prefix.rstrip()))
        self.unpooled_tokens = self._count_unpooled_tokens()
        # Sentence models of the T5 family ship without a decoder.
        encoder_only = parts.config.model_type in ("t5", "mt5", "umt5")
        self.auto_class = "AutoModelForTextEncoding" if encoder_only else "AutoModel"
        self.reads = "first_token" if config.pooling == ["cls"] and not self.unpooled_tokens else "tokens"
        self.fields = {"embedding": "array<float>"}

    def _count_unpooled_tokens(self) -> int:
        """Returns the length of the prefix with the special tokens before it, or 0 if the model pools its prefix."""
        if not self.config.prefix or self.config.pools_prefix:
            return 0
        (prefix,) = self.encoder.cut([(self.config.prefix,)])
        ids = prefix.model_inputs[0].ids
        ends_with_special_token = ids[-1] in self.encoder.tokenizer.all_special_ids
        return len(ids) - 1 if ends_with_special_token else len(ids)

    @classmethod
    def recognizes(cls, parts: ModelParts) -> bool:
        is_headless = parts.architecture.endswith("Model") and not parts.architecture.endswith(("HeadModel", "MTModel"))
        return (is_headless and not parts.has_processor) or (parts.folder / "modules.json").exists()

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
        """Turns the hidden states into one embedding for each sequence."""
        import torch
        from torch.nn.functional import normalize

        from sparkhf.tasks.pooling import pool

        pooled = [pool(outputs, lengths, mode, self.unpooled_tokens) for mode in self.config.pooling]
        embeddings = torch.cat(pooled, dim=1)
        device = outputs.device
        if device not in self.modules_by_device:
            self.modules_by_device[device] = [
                normalize if step is None else _load_dense(step, device) for step in self.config.steps
            ]
        for module in self.modules_by_device[device]:
            embeddings = module(embeddings)
        embeddings = embeddings[:, : self.config.dimensions]
        return normalize(embeddings) if self.normalizes_at_end else embeddings

    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        return [
            {"embedding": _average_windows(prepared, embeddings)}
            for prepared, embeddings in zip(inputs, values, strict=True)
        ]

    def tolerates(self, exact: np.ndarray, rough: np.ndarray) -> bool:
        return embeddings_agree(exact, rough)


def embeddings_agree(exact: np.ndarray, approximate: np.ndarray) -> bool:
    """Returns whether embeddings from a lower precision point in nearly the same directions as the exact ones."""
    cosines = (exact * approximate).sum(axis=1) / np.linalg.norm(exact, axis=1) / np.linalg.norm(approximate, axis=1)
    return bool(cosines.mean() >= MIN_MEAN_COSINE)


def _average_windows(prepared: Prepared, embeddings: np.ndarray) -> np.ndarray:
    """Returns the windows' mean embedding, scaled to their mean norm so that unit vectors give a unit vector."""
    mean = mean_by_tokens(prepared, embeddings)
    if len(embeddings) == 1:
        return mean
    target_norm = np.linalg.norm(embeddings, axis=1).mean()
    return mean * np.float32(target_norm / (np.linalg.norm(mean) or 1))


def _enable_lower_casing(tokenizer: Any) -> None:
    """Makes the tokenizer lower-case its input. Lower-casing the text instead would split a "[SEP]" in it."""
    from tokenizers import normalizers

    if not tokenizer.is_fast:
        getattr(tokenizer, "basic_tokenizer", tokenizer).do_lower_case = True
        return
    backend = tokenizer.backend_tokenizer
    existing = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *existing])


def _load_dense(dense: Dense, device: Any) -> Callable[[Tensor], Tensor]:
    """Returns a sentence-transformers Dense module as a function, with its weights on the device in fp32."""
    import torch
    from safetensors.torch import load_file

    weights = {name: weight.to(device, torch.float32) for name, weight in load_file(dense.weights).items()}
    activation = getattr(torch.nn, dense.activation)()
    return lambda x: activation(torch.nn.functional.linear(x, weights["linear.weight"], weights.get("linear.bias")))
