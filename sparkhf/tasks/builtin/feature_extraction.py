"""The task feature-extraction, which gives each text the embedding that sentence-transformers would give it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from sparkhf.compat import T5_FAMILY
from sparkhf.errors import UsageError
from sparkhf.tasks.base import Encoded, Prepared, Reads, Result, Row, option
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.sentence.config import DECIDING_FILES, SentenceConfig, read_sentence_config
from sparkhf.tasks.sentence.embedding import WITH_PROJECTION, EmbeddingSteps, embeddings_agree, output_width
from sparkhf.tasks.sentence.encoders import CHAT_CORRECTION, ChatEncoder, PromptedEncoder, open_encoder
from sparkhf.tasks.sentence.modules import EMBEDDING, TOKENS, pooling_module
from sparkhf.tasks.sentence.static import StaticEncoder
from sparkhf.tasks.shared_descriptions import (
    CHAT_DESCRIPTION,
    DIMENSIONS_DESCRIPTION,
    NORMALIZE_DESCRIPTION,
    PREFIX_DESCRIPTION,
    PROMPT_NAME_DESCRIPTION,
)
from sparkhf.tasks.text_task import TextOptions, TextTask, mean_by_tokens

if TYPE_CHECKING:
    from torch import Tensor

# These models read the last position of a text that is padded to their full length, and were trained with no mask.
FULLY_PADDED_MODEL_TYPES = ("siglip", "siglip2")


@dataclass(frozen=True)
class EmbeddingOptions(TextOptions):
    """The options of feature-extraction."""

    pooling: Literal["mean", "cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"] | None = option(
        "for feature-extraction: how the tokens' hidden states are pooled into one embedding; by default as the model "
        "specifies, else lasttoken for a causal language model and mean for any other"
    )
    normalize: bool | None = option(NORMALIZE_DESCRIPTION)
    prefix: str | None = option(PREFIX_DESCRIPTION)
    prompt_name: str | None = option(PROMPT_NAME_DESCRIPTION, min_length=1)
    dimensions: int | None = option(DIMENSIONS_DESCRIPTION, gt=0)
    chat: bool | None = option(CHAT_DESCRIPTION)


class FeatureExtraction(TextTask):
    """Embeds a text with the model's prompt, its chat template and its sentence-transformers modules.

    Attributes:
        saved: What the model's files say, or the defaults of sentence-transformers for a model without such files.
        steps: What turns the model's outputs into embeddings, with the user's options applied.
    """

    name = "feature-extraction"
    Options = EmbeddingOptions
    deciding_files = DECIDING_FILES
    trainable = True
    label_reader = "sparkhf.spark.labels.readers.embedders:EmbedderReader"
    encoder: PromptedEncoder

    def __init__(self, parts: ModelParts, options: EmbeddingOptions, max_length: int | None) -> None:
        self.options = options
        self.saved = _read_config(parts)
        config = _with_options(self.saved, options)
        prompt = config.choose_prompt(options.prefix, options.prompt_name)
        if options.prompt_name and config.role_lengths and not max_length:
            raise UsageError(
                f"The model has a {' and a '.join(config.role_lengths)} of its own, and sparkhf cannot tell a "
                'query from a document. Set "max_length" to the one that applies.'
            )
        self.windowed = options.long_text == "window"
        self.prompt_template = parts.prompt_template
        self.is_fully_padded = parts.config.model_type in FULLY_PADDED_MODEL_TYPES
        if parts.is_static:
            encoder = StaticEncoder(parts, prompt, max_length)
            self.use(encoder, needs_offsets=False)
            width: int | None = encoder.width
        else:
            self.use(open_encoder(parts, config, prompt, max_length, text_count=1), needs_offsets=self.windowed)
            width = output_width(parts, config.first_feature)
        self.steps = EmbeddingSteps(config, options.normalize, options.dimensions, width)
        self.steps.chain.unpooled_tokens = self.encoder.count_prompt_tokens()
        self.auto_class = _choose_auto_class(parts, config)
        self.reads = self._choose_reads()
        self.corrections = self._list_corrections(parts)
        self.fields = {"embedding": "array<float>"}

    def _choose_reads(self) -> Reads:
        chain = self.steps.chain
        if chain.first_feature == EMBEDDING:
            return "features"
        poolings = [module.config for module in chain.modules if module.kind == "Pooling"]
        skips_prompt = chain.unpooled_tokens and not all(pooling.get("include_prompt", True) for pooling in poolings)
        reads_only_cls = all(pooling["pooling_mode"] == ["cls"] for pooling in poolings)
        return "first_token" if reads_only_cls and not skips_prompt else "tokens"

    def _list_corrections(self, parts: ModelParts) -> list[str]:
        modules = self.steps.chain.modules
        is_bidirectional_decoder = parts.architecture.endswith("ForCausalLM") and not _is_causal(parts)
        applies = {
            CHAT_CORRECTION: isinstance(self.encoder, ChatEncoder),
            "named-features": any(
                {module.input_name, module.output_name} != {EMBEDDING} for module in modules if module.kind != "Pooling"
            ),
            "bidirectional-pooling": is_bidirectional_decoder and not (self.saved.is_saved or self.options.pooling),
            "projection": self.auto_class.endswith(WITH_PROJECTION),
        }
        return [name for name, is_needed in applies.items() if is_needed]

    @classmethod
    def recognizes(cls, parts: ModelParts) -> bool:
        architecture = parts.architecture
        is_headless = architecture.endswith(("Model", WITH_PROJECTION)) and not architecture.endswith(
            ("HeadModel", "MTModel")
        )
        reads_text = not parts.has_processor or _is_dual_encoder(parts)
        return (is_headless and reads_text) or bool(parts.read_json("modules.json"))

    @classmethod
    def usual_length(cls, parts: ModelParts) -> int | None:
        return _read_config(parts).max_length

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        defaults: dict[str, Any] = {"long_text": "truncate", **self.saved.prompt_defaults(self.options.prompt_name)}
        poolings = [module.config["pooling_mode"] for module in self.saved.modules if module.kind == "Pooling"]
        if len(poolings) == 1 and len(poolings[0]) == 1:
            defaults["pooling"] = poolings[0][0]
        # What "chat" changes is in the corrections. So `chat=False` keeps the results that 0.1.0 stored.
        defaults["chat"] = isinstance(self.encoder, ChatEncoder)
        return defaults | self.steps.option_defaults()

    def encode(self, rows: Sequence[Row]) -> list[Prepared]:
        prepared_rows = self.encoder.encode([(text.join(self.prompt_template),) for (text,) in rows], self.windowed)
        if self.is_fully_padded:
            return [Prepared(list(map(self._pad, row.model_inputs)), row.truncated) for row in prepared_rows]
        return prepared_rows

    def _pad(self, sequence: Encoded) -> Encoded:
        padding = [self.encoder.tokenizer.pad_token_id] * (self.max_length - sequence.size)
        return Encoded(sequence.ids + padding, None)

    def reduce(self, outputs: Tensor, lengths: Tensor) -> Tensor:
        """Turns the model's outputs into one embedding for each sequence."""
        return self.steps(outputs, lengths)

    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        return [
            {"embedding": _average_windows(prepared, embeddings)}
            for prepared, embeddings in zip(inputs, values, strict=True)
        ]

    def tolerates(self, exact: np.ndarray, rough: np.ndarray) -> bool:
        return embeddings_agree(exact, rough)


def _read_config(parts: ModelParts) -> SentenceConfig:
    """Returns the model's sentence-transformers config, with the pooling of a model that states none."""
    config = read_sentence_config(parts, "SentenceTransformer")
    if not config.is_saved and (_is_dual_encoder(parts) or parts.architecture.endswith(WITH_PROJECTION)):
        config.first_feature = EMBEDDING
        config.chat = False
    if config.first_feature not in (TOKENS, EMBEDDING):
        raise UsageError(
            f'The model\'s transformer gives "{config.first_feature}", from which sparkhf makes no embedding.'
        )
    if config.first_feature == TOKENS and all(module.kind != "Pooling" for module in config.modules):
        is_causal_lm = not config.is_saved and parts.architecture.endswith("ForCausalLM") and _is_causal(parts)
        config.modules.insert(0, pooling_module("lasttoken" if is_causal_lm else "mean"))
    return config


def _with_options(saved: SentenceConfig, options: EmbeddingOptions) -> SentenceConfig:
    """Returns a copy of the config with the user's "pooling" and "chat"."""
    config = replace(saved, chat=saved.chat if options.chat is None else options.chat)
    if saved.first_feature == EMBEDDING and (options.pooling or options.chat):
        raise UsageError('"pooling" and "chat" do not apply, since the model makes its embedding in a way of its own.')
    if options.pooling:
        config.modules = [
            replace(module, config={**module.config, "pooling_mode": [options.pooling]})
            if module.kind == "Pooling"
            else module
            for module in saved.modules
        ]
    return config


def _is_causal(parts: ModelParts) -> bool:
    return getattr(parts.config, "is_causal", True)


def _is_dual_encoder(parts: ModelParts) -> bool:
    """Returns whether the model projects texts into the space of its images or its audio, as CLIP does."""
    import transformers

    # Looking a class up imports its code, which a worker is otherwise spared.
    has_text_part = parts.text_config is not parts.config
    return has_text_part and hasattr(getattr(transformers, parts.architecture, None), "get_text_features")


def _choose_auto_class(parts: ModelParts, config: SentenceConfig) -> str:
    if config.first_feature == EMBEDDING and parts.architecture.endswith(WITH_PROJECTION):
        return parts.architecture
    return "AutoModelForTextEncoding" if parts.config.model_type in T5_FAMILY else "AutoModel"


def _average_windows(prepared: Prepared, embeddings: np.ndarray) -> np.ndarray:
    """Returns the windows' mean embedding, scaled to their mean norm so that unit vectors give a unit vector."""
    mean = mean_by_tokens(prepared, embeddings)
    if len(embeddings) == 1:
        return mean
    target_norm = np.linalg.norm(embeddings, axis=1).mean()
    return mean * np.float32(target_norm / (np.linalg.norm(mean) or 1))
