"""What the classifiers share: from a logit for each label to the result, and to how close the call was."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparkhf.errors import UsageError
from sparkhf.tasks.base import Prepared, Result, Task, option, sigmoid, softmax
from sparkhf.tasks.parts import ModelParts

DEFAULT_THRESHOLD = 0.5


@dataclass(frozen=True)
class LabelOptions:
    top_k: int | None = option("keep only the best labels in `scores` (by default all), or candidates (5)", gt=0)
    threshold: float | None = option(
        "the least score of a label in `labels`, or of an object; by default 0.5", gt=0, lt=1
    )


class Classifier(Task):
    def set_labels(self, labels: Sequence[str], multi_label: bool, options: LabelOptions) -> None:
        if options.threshold is not None and not multi_label:
            raise UsageError('"threshold" applies only to multi-label models, and this one gives one label a row.')
        self.labels = list(labels)
        self.multi_label = multi_label
        self.top_k = options.top_k
        self.threshold = options.threshold or DEFAULT_THRESHOLD
        self.function = "sigmoid" if multi_label or len(labels) == 1 else "softmax"
        self.reads = "logits"
        self.fields = {"label": "string", "score": "float", "scores": "map<string,float>"}
        if multi_label:
            self.fields["labels"] = "array<string>"

    def take_labels(self, config: Any, options: LabelOptions) -> None:
        labels = [str(config.id2label[index]) for index in range(config.num_labels)]
        self.set_labels(labels, config.problem_type == "multi_label_classification", options)
        own = "none" if config.problem_type == "regression" else self.function
        self.function = getattr(config, "sparkhf_function_to_apply", own)
        self.trained_columns = getattr(config, "sparkhf_columns", None)

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        return {"top_k": len(self.labels), **({"threshold": DEFAULT_THRESHOLD} if self.multi_label else {})}

    def logits(self, prepared: Prepared, lines: np.ndarray) -> np.ndarray:
        """One for each label."""
        return lines[0]

    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        logits = np.stack(list(map(self.logits, inputs, values)))
        results = []
        ranks = np.argsort(-logits, axis=1, kind="stable")
        all_scores = {"sigmoid": sigmoid, "softmax": softmax}.get(self.function, np.asarray)(logits)
        for ranked, scores in zip(ranks.tolist(), all_scores.tolist(), strict=True):
            best: dict[str, float] = {}
            for index in ranked[: self.top_k]:
                best.setdefault(self.labels[index], scores[index])
            result = {"label": self.labels[ranked[0]], "score": scores[ranked[0]], "scores": best}
            if self.multi_label:
                result["labels"] = [self.labels[index] for index in ranked if scores[index] >= self.threshold]
            results.append(result)
        return results

    def margins(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> np.ndarray | None:
        if len(self.labels) == 1 and not self.multi_label:
            return None
        logits = np.stack(list(map(self.logits, inputs, values)))
        gaps = []
        if len(self.labels) > 1:
            ordered = np.sort(logits, axis=1)
            gaps.append(ordered[:, -1] - ordered[:, -2])
        if self.multi_label:
            line = np.log(self.threshold / (1 - self.threshold)) if self.function == "sigmoid" else self.threshold
            gaps.append(np.abs(logits - line).min(axis=1))
        return np.minimum.reduce(gaps)

    def margin_errors(self, exact: np.ndarray, rough: np.ndarray) -> np.ndarray:
        moved = rough - exact
        between_labels = np.ptp(moved, axis=1)
        return np.maximum(between_labels, np.abs(moved).max(axis=1)) if self.multi_label else between_labels
