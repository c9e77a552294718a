"""A label for a text or a pair of texts; several labels; or a number."""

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
    pass


class TextClassification(Classifier, TextTask):
    name = "text-classification"
    aliases = ("sentiment-analysis",)
    Options = ClassificationOptions
    head = "SequenceClassification"
    auto_class = "AutoModelForSequenceClassification"
    columns = Columns(most=2)
    trainable = True

    def __init__(self, parts: ModelParts, options: ClassificationOptions, max_length: int | None) -> None:
        self.check_head(parts, ', or the task "feature-extraction"')
        self.take_labels(parts.config, options)
        self.windowed = options.long_text == "window"
        self.use(TextEncoder(parts, max_length), self.windowed)

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        return {**super().option_defaults(parts), "long_text": "truncate"}

    def encode(self, rows: Sequence[Row]) -> list[Prepared]:
        return self.encoder.windows(rows, which=None) if self.windowed else self.encoder.cut(rows)

    def logits(self, prepared: Prepared, lines: np.ndarray) -> np.ndarray:
        # A text has a label of several if any part of it has.
        return lines.max(axis=0) if self.multi_label else mean_by_tokens(prepared, lines)
