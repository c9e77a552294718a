"""The task text-classification."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparkhf.errors import UsageError
from sparkhf.tasks.base import Columns, Prepared, Row
from sparkhf.tasks.classifier import Classifier, LabelOptions
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.sentence.config import SentenceConfig, read_sentence_config, saved_model_type
from sparkhf.tasks.sentence.encoders import ChatEncoder, PromptedEncoder, list_corrections, open_encoder
from sparkhf.tasks.sentence.modules import read_score_activation
from sparkhf.tasks.text_task import TextOptions, TextTask, mean_by_tokens


@dataclass(frozen=True)
class ClassificationOptions(TextOptions, LabelOptions):
    """The options of text-classification."""


class TextClassification(Classifier, TextTask):
    """Gives a text or a pair of texts one label, several labels or a number, according to the model's problem type."""

    name = "text-classification"
    aliases = ("sentiment-analysis",)
    Options = ClassificationOptions
    head = "SequenceClassification"
    auto_class = "AutoModelForSequenceClassification"
    columns = Columns(most=2)
    trainable = True
    encoder: PromptedEncoder

    def __init__(self, parts: ModelParts, options: ClassificationOptions, max_length: int | None) -> None:
        self.check_head(parts, cure=', or the task "feature-extraction"')
        self.set_labels_from_config(parts.config, options)
        self.windowed = options.long_text == "window"
        # A CrossEncoder with several labels is a classifier that may bring a prompt, a template and an activation.
        is_cross_encoder = saved_model_type(parts) == "CrossEncoder"
        config = read_sentence_config(parts, "CrossEncoder") if is_cross_encoder else SentenceConfig(chat=False)
        if config.modules:
            raise UsageError(f'The model has a {config.modules[0].kind} step after its head. Try "text-ranking".')
        encoder = open_encoder(parts, config, config.choose_prompt(), max_length, text_count=2)
        self.use(encoder, needs_offsets=self.windowed)
        if isinstance(encoder, ChatEncoder):
            self.columns = Columns(least=2, most=2, usual=(("query", "text"),))
        self.corrections = [*list_corrections(encoder, config), *self._follow_saved_activation(parts)]

    def _follow_saved_activation(self, parts: ModelParts) -> list[str]:
        """Takes over the activation of a CrossEncoder with several labels, and returns the corrections for that.

        The identity is what CrossEncoder saves by default, and leaves the scores to be probabilities.
        """
        activation = str(read_score_activation(parts)).rpartition(".")[2]
        is_left_to_the_task = len(self.labels) == 1 or hasattr(parts.config, "sparkhf_function_to_apply")
        if is_left_to_the_task or activation in ("None", "Identity") or activation.lower() == self.function_to_apply:
            return []
        if activation not in ("Sigmoid", "Softmax"):
            raise UsageError(
                f"The model's scores go through {activation}, and {self.name} has only sigmoid and softmax."
            )
        self.function_to_apply = activation.lower()
        return ["activation"]

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        return {**super().option_defaults(parts), "long_text": "truncate"}

    def encode(self, rows: Sequence[Row]) -> list[Prepared]:
        return self.encoder.encode(rows, self.windowed, which=None)

    def row_logits(self, prepared: Prepared, outputs: np.ndarray) -> np.ndarray:
        """Returns the mean of the windows' logits, or for a multi-label model their maximum."""
        # Where several labels can apply, a text has a label if any part of it has.
        return outputs.max(axis=0) if self.multi_label else mean_by_tokens(prepared, outputs)
