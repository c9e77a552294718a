"""The base class of the classification tasks. It turns a logit for each label into a result and a decision margin."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparkhf.errors import UsageError
from sparkhf.tasks.base import Prepared, Result, Task, option, sigmoid, softmax
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.shared_descriptions import THRESHOLD_DESCRIPTION, TOP_K_DESCRIPTION

DEFAULT_THRESHOLD = 0.5
LABEL_FIELDS = {"label": "string", "score": "float", "scores": "map<string,float>"}


@dataclass(frozen=True)
class LabelOptions:
    """The options that every classification task has."""

    top_k: int | None = option(TOP_K_DESCRIPTION, gt=0)
    threshold: float | None = option(THRESHOLD_DESCRIPTION, gt=0, lt=1)


class Classifier(Task):
    """A task that scores each label for a row. A subclass calls `set_labels` or `set_labels_from_config` when built.

    Attributes:
        multi_label: Whether a row can have several labels, or none.
        function_to_apply: What turns logits into scores: "softmax", "sigmoid" or "none", as in transformers' pipeline.
    """

    def set_labels(self, labels: Sequence[str], multi_label: bool, options: LabelOptions) -> None:
        """Sets the labels, and the result's fields. Raises UsageError for a threshold on a single-label model."""
        if options.threshold is not None and not multi_label:
            raise UsageError('"threshold" applies only to multi-label models, and this one gives one label a row.')
        self.labels = list(labels)
        self.multi_label = multi_label
        self.top_k = options.top_k
        self.threshold = options.threshold or DEFAULT_THRESHOLD
        self.function_to_apply = "sigmoid" if multi_label or len(labels) == 1 else "softmax"
        self.reads = "logits"
        self.fields = dict(LABEL_FIELDS)
        if multi_label:
            self.fields["labels"] = "array<string>"

    def set_labels_from_config(self, config: Any, options: LabelOptions) -> None:
        """Takes the labels and the problem type from the model's transformers config."""
        multi_label = config.problem_type == "multi_label_classification"
        self.set_labels(read_label_names(config), multi_label, options)
        default_function = "none" if config.problem_type == "regression" else self.function_to_apply
        self.function_to_apply = getattr(config, "sparkhf_function_to_apply", default_function)
        self.trained_columns = getattr(config, "sparkhf_columns", None)

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        defaults: dict[str, Any] = {"top_k": len(self.labels)}
        if self.multi_label:
            defaults["threshold"] = DEFAULT_THRESHOLD
        return defaults

    def row_logits(self, prepared: Prepared, outputs: np.ndarray) -> np.ndarray:
        """Returns a row's logit for each label, given the outputs of its model inputs, stacked along the first axis."""
        return outputs[0]

    def _stack_logits(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the logits of all the rows, with the shape (rows, labels)."""
        return np.stack(list(map(self.row_logits, inputs, values)))

    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        logits = self._stack_logits(inputs, values)
        rankings = np.argsort(-logits, axis=1, kind="stable")
        to_scores = {"sigmoid": sigmoid, "softmax": softmax}.get(self.function_to_apply, np.asarray)
        results = []
        for ranking, scores in zip(rankings.tolist(), to_scores(logits).tolist(), strict=True):
            top_scores: dict[str, float] = {}
            for label_id in ranking[: self.top_k]:
                # If two outputs have the same name, the higher score stands.
                top_scores.setdefault(self.labels[label_id], scores[label_id])
            result = {"label": self.labels[ranking[0]], "score": scores[ranking[0]], "scores": top_scores}
            if self.multi_label:
                result["labels"] = [self.labels[label_id] for label_id in ranking if scores[label_id] >= self.threshold]
            results.append(result)
        return results

    def margins(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> np.ndarray | None:
        """Returns how far each row's logits are from another best label, or from crossing the threshold."""
        if len(self.labels) == 1 and not self.multi_label:
            return None
        logits = self._stack_logits(inputs, values)
        gaps = []
        if len(self.labels) > 1:
            ascending = np.sort(logits, axis=1)
            gaps.append(ascending[:, -1] - ascending[:, -2])
        if self.multi_label:
            gaps.append(np.abs(logits - self.threshold_logit).min(axis=1))
        return np.minimum.reduce(gaps)

    @property
    def threshold_logit(self) -> float:
        """The logit from which on a multi-label model gives a label."""
        is_probability = self.function_to_apply == "sigmoid"
        return np.log(self.threshold / (1 - self.threshold)) if is_probability else self.threshold

    def margin_errors(self, exact: np.ndarray, rough: np.ndarray) -> np.ndarray:
        errors = rough - exact
        # An error that all the logits share cannot change the best label, but it can cross the threshold.
        between_labels = np.ptp(errors, axis=1)
        if self.multi_label:
            return np.maximum(between_labels, np.abs(errors).max(axis=1))
        return between_labels


def read_label_names(config: Any) -> list[str]:
    """Returns the name of each output of the model's head, in order."""
    return [str(config.id2label[label_id]) for label_id in range(config.num_labels)]
