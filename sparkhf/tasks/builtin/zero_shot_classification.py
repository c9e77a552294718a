"""Labels of the user's own, from a model that tells whether a text entails a hypothesis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparkhf.errors import UsageError, quote_names
from sparkhf.tasks.base import Prepared, Row, option
from sparkhf.tasks.classifier import Classifier, LabelOptions
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.text import TextEncoder
from sparkhf.tasks.text_task import TextOptions, TextTask

MAX_LABELS = 10_000
DEFAULT_TEMPLATE = "This example is {}."


@dataclass(frozen=True)
class ZeroShotOptions(TextOptions, LabelOptions):
    labels: list[str] | None = option("the labels to choose from", min_length=1, max_length=MAX_LABELS)
    multi_label: bool | None = option("score each label on its own, so that a text can have several or none")
    hypothesis_template: str | None = option('a sentence with {} for the label; by default "This example is {}."')


class ZeroShotClassification(Classifier, TextTask):
    name = "zero-shot-classification"
    Options = ZeroShotOptions
    head = "SequenceClassification"
    auto_class = "AutoModelForSequenceClassification"

    def __init__(self, parts: ModelParts, options: ZeroShotOptions, max_length: int | None) -> None:
        self.check_head(parts, ", such as facebook/bart-large-mnli")
        labels = options.labels
        template = options.hypothesis_template or DEFAULT_TEMPLATE
        if not labels:
            raise UsageError(f'{self.name} needs "labels" to choose from.')
        if len(set(labels)) < len(labels) or not all(map(str.strip, labels)):
            raise UsageError('"labels" must all differ, and none may be blank.')
        if "{}" not in template:
            raise UsageError('"hypothesis_template" must have {} where the label goes.')
        self.set_labels(labels, bool(options.multi_label), options)
        self.hypotheses = [template.replace("{}", label) for label in labels]
        self.copies = len(labels)
        self.windowed = options.long_text == "window"
        self.yes = _entailment([str(parts.config.id2label[index]) for index in range(parts.config.num_labels)])
        self.no = 0 if self.yes else -1
        self.use(TextEncoder(parts, max_length), needs_offsets=True)

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        own = {"long_text": "truncate", "multi_label": False, "hypothesis_template": DEFAULT_TEMPLATE}
        return {**super().option_defaults(parts), **own}

    def encode(self, rows: Sequence[Row]) -> list[Prepared]:
        """The context is the number of pieces for each label."""
        pairs = [(text, hypothesis) for (text,) in rows for hypothesis in self.hypotheses]
        encoded = iter(self.encoder.windows(pairs, all_of_it=self.windowed))
        prepared = []
        for _ in rows:
            own = [next(encoded) for _ in self.hypotheses]
            model_inputs = [model_input for one in own for model_input in one.model_inputs]
            counts = [len(one.model_inputs) for one in own]
            prepared.append(Prepared(model_inputs, any(one.truncated for one in own), counts))
        return prepared

    def logits(self, prepared: Prepared, lines: np.ndarray) -> np.ndarray:
        counts = np.array(prepared.context, np.int32)
        starts = counts.cumsum() - counts
        if self.function == "sigmoid":
            return np.maximum.reduceat(lines[:, self.yes] - lines[:, self.no], starts)
        return np.add.reduceat(lines[:, self.yes], starts) / counts.astype(np.float32)

    def margin_errors(self, exact: np.ndarray, rough: np.ndarray) -> np.ndarray:
        moved = rough - exact
        return np.abs(moved[:, self.yes] - moved[:, self.no] * (self.function == "sigmoid"))


def _entailment(names: list[str]) -> int:
    """Where the labels have no names, the last, as in transformers."""
    named = [place for place, name in enumerate(names) if name.lower().startswith("entail")]
    if len(names) < 2 or not (named or names[-1].startswith("LABEL_")):
        raise UsageError(
            f'zero-shot-classification needs a model with the label "entailment", and this one has {quote_names(names)}.'
        )
    return named[0] if named else len(names) - 1
