"""The task text-ranking, which gives the reranking scores that sentence-transformers' CrossEncoder would give."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from sparkhf.errors import UsageError
from sparkhf.tasks.base import Columns, Prepared, Reads, Result, Row, option
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.sentence.config import DECIDING_FILES, SentenceConfig, read_sentence_config, saved_model_type
from sparkhf.tasks.sentence.encoders import PromptedEncoder, list_corrections, open_encoder
from sparkhf.tasks.sentence.modules import (
    CAUSAL_LOGITS,
    SCORES,
    TOKENS,
    Module,
    ModuleChain,
    check_activation,
    load_activation,
    read_score_activation,
)
from sparkhf.tasks.shared_descriptions import PREFIX_DESCRIPTION, PROMPT_NAME_DESCRIPTION
from sparkhf.tasks.text_task import TextOptions, TextTask

if TYPE_CHECKING:
    from torch import Tensor

# For each feature that a reranker's transformer may give: the class that loads the model, and what is read of it.
MODEL_BY_FEATURE: dict[str, tuple[str, Reads]] = {
    SCORES: ("AutoModelForSequenceClassification", "logits"),
    CAUSAL_LOGITS: ("AutoModelForCausalLM", "focus_logits"),
    TOKENS: ("AutoModel", "tokens"),
}


@dataclass(frozen=True)
class RankingOptions(TextOptions):
    """The options of text-ranking."""

    prefix: str | None = option(PREFIX_DESCRIPTION)
    prompt_name: str | None = option(PROMPT_NAME_DESCRIPTION, min_length=1)


class TextRanking(TextTask):
    """Scores how well a text answers a query. A text that is read in windows gets the score of its best window.

    The score comes from a classification head, from a language model's logits for "yes" and "no", or from the model's
    sentence-transformers modules.
    """

    name = "text-ranking"
    Options = RankingOptions
    head = "SequenceClassification"
    columns = Columns(least=2, most=2, usual=(("query", "text"),))
    deciding_files = DECIDING_FILES
    trainable = True
    label_reader = "sparkhf.spark.labels.readers.rerankers:RerankerReader"
    encoder: PromptedEncoder

    def __init__(self, parts: ModelParts, options: RankingOptions, max_length: int | None) -> None:
        self.options = options
        self.config = config = _read_config(parts)
        if config.first_feature not in MODEL_BY_FEATURE:
            raise UsageError(
                f'The model\'s transformer gives "{config.first_feature}", from which sparkhf makes no score.'
            )
        if config.first_feature == SCORES:
            self.check_head(parts, cure=", such as cross-encoder/ms-marco-MiniLM-L6-v2")
        self.auto_class, self.reads = MODEL_BY_FEATURE[config.first_feature]
        self.chain = ModuleChain(config.modules, config.first_feature, SCORES)
        output_count = self.chain.width(parts.config.num_labels)
        if output_count != 1:
            raise UsageError(
                f'{self.name} needs a model with one output, not {output_count}. Try "text-classification".'
            )
        self.activation = read_score_activation(parts) or "torch.nn.Sigmoid"
        check_activation(self.activation)

        self.windowed = options.long_text == "window"
        prompt = config.choose_prompt(options.prefix, options.prompt_name)
        self.use(open_encoder(parts, config, prompt, max_length, text_count=2), needs_offsets=self.windowed)
        self.chain.unpooled_tokens = self.encoder.count_prompt_tokens()
        self.corrections = list_corrections(self.encoder, config)
        self.fields = {"score": "float"}

    @classmethod
    def recognizes(cls, parts: ModelParts) -> bool:
        if super().recognizes(parts):
            return parts.config.num_labels == 1 and bool(read_score_activation(parts))
        was_trained_to_rank = getattr(parts.config, "sparkhf_task", None) == cls.name
        is_ranking_language_model = was_trained_to_rank and parts.architecture.endswith("ForCausalLM")
        return is_ranking_language_model or saved_model_type(parts) == "CrossEncoder"

    @classmethod
    def usual_length(cls, parts: ModelParts) -> int | None:
        return _read_config(parts).max_length

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        return {"long_text": "truncate", **self.config.prompt_defaults(self.options.prompt_name)}

    def encode(self, rows: Sequence[Row]) -> list[Prepared]:
        prepared_rows = self.encoder.encode(rows, self.windowed, which=1)
        return list(map(_focus_on_last_token, prepared_rows)) if self.reads == "focus_logits" else prepared_rows

    def reduce(self, outputs: Tensor, lengths: Tensor) -> Tensor:
        """Returns each sequence's score before the activation, with the shape (sequences, 1)."""
        return self.chain(outputs, lengths)

    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        import torch

        best_logits = torch.tensor([[window_logits.max()] for window_logits in values])
        return [{"score": score} for (score,) in load_activation(self.activation)(best_logits).tolist()]


def _read_config(parts: ModelParts) -> SentenceConfig:
    """Returns the model's sentence-transformers config, or what CrossEncoder makes of a model that has none."""
    config = read_sentence_config(parts, "CrossEncoder")
    if config.is_saved:
        return config
    if not parts.architecture.endswith("ForCausalLM"):
        saved_max_length = parts.read_json("sentence_bert_config.json").get("max_seq_length")
        return SentenceConfig(first_feature=SCORES, max_length=saved_max_length)
    vocabulary = parts.tokenizer.get_vocab()
    if not {"yes", "no"} <= vocabulary.keys():
        raise UsageError('A language model reranks by its logits for "yes" and "no", and this one lacks those tokens.')
    score = Module("LogitScore", {"true_token_id": vocabulary["yes"], "false_token_id": vocabulary["no"]})
    return SentenceConfig(first_feature=CAUSAL_LOGITS, modules=[score])


def _focus_on_last_token(prepared: Prepared) -> Prepared:
    sequences = [replace(sequence, focus=sequence.size - 1) for sequence in prepared.model_inputs]
    return Prepared(sequences, prepared.truncated)
