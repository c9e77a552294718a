"""The task text-classification."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparkhf.tasks.base import Columns, Prepared, Row
from sparkhf.tasks.classifier import Classifier, LabelOptions
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.text import TextEncoder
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

    def __init__(self, parts: ModelParts, options: ClassificationOptions, max_length: int | None) -> None:
        self.check_head(parts, cure=', or the task "feature-extraction"')
        self.set_labels_from_config(parts.config, options)
        self.windowed = options.long_text == "window"
        self.use(TextEncoder(parts, max_length), needs_offsets=self.windowed)

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        return {**super().option_defaults(parts), "long_text": "truncate"}

    def encode(self, rows: Sequence[Row]) -> list[Prepared]:
        return self.encoder.windows(rows, which=None) if self.windowed else self.encoder.cut(rows)

    def row_logits(self, prepared: Prepared, outputs: np.ndarray) -> np.ndarray:
        """Returns the mean of the windows' logits, or for a multi-label model their maximum."""
        # Where several labels can apply, a text has a label if any part of it has.
        return outputs.max(axis=0) if self.multi_label else mean_by_tokens(prepared, outputs)
