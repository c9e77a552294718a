"""The base class of the classification tasks. It turns a logit for each label into a result and a decision margin."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparkhf.errors import UsageError
from sparkhf.tasks.base import Prepared, Result, Task, option, sigmoid, softmax
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.positive_label import POSITIVE_LABEL_ENTRY, THRESHOLD_ENTRY, find_positive_label, read_threshold
from sparkhf.tasks.shared_descriptions import POSITIVE_LABEL_DESCRIPTION, THRESHOLD_DESCRIPTION, TOP_K_DESCRIPTION

DEFAULT_THRESHOLD = 0.5
# A cascade's student has this entry in its config.
CONFIDENCE_THRESHOLD_ENTRY = "sparkhf_confidence_threshold"
LABEL_FIELDS = {"label": "string", "score": "float", "scores": "map<string,float>"}


@dataclass(frozen=True)
class LabelOptions:
    """The options that every classification task has."""

    top_k: int | None = option(TOP_K_DESCRIPTION, gt=0)
    threshold: float | None = option(THRESHOLD_DESCRIPTION, gt=0, lt=1)
    positive_label: str | None = option(POSITIVE_LABEL_DESCRIPTION)


class Classifier(Task):
    """A task that scores each label for a row. A subclass calls `set_labels` or `set_labels_from_config` when built.

    Attributes:
        multi_label: Whether a row can have several labels, or none.
        function_to_apply: What turns logits into scores: "softmax", "sigmoid" or "none", as in transformers' pipeline.
        threshold: The score from which a multi-label model gives a label.
        two_label_threshold: What decides between two labels, if it is not the higher score.
        saved_threshold: The threshold that training saved with the model.
        saved_positive_label: The positive label that training saved with the model.
        confidence_threshold: For a cascade's student, the score from which it answers a row.
    """

    saved_threshold: float | None = None
    saved_positive_label: str | None = None
    confidence_threshold: float | None = None

    def set_labels(self, labels: Sequence[str], multi_label: bool, options: LabelOptions) -> None:
        """Sets the labels, and the result's fields. Raises UsageError for a threshold that does not suit them."""
        if multi_label and options.positive_label is not None:
            raise UsageError(
                '"positive_label" does not apply to a multi-label model, whose threshold is for all labels.'
            )
        self.two_label_threshold = (
            None if multi_label else read_threshold(labels, options.threshold, options.positive_label)
        )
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
        self.saved_threshold = getattr(config, THRESHOLD_ENTRY, None)
        self.saved_positive_label = getattr(config, POSITIVE_LABEL_ENTRY, None)
        self.confidence_threshold = getattr(config, CONFIDENCE_THRESHOLD_ENTRY, None)
        labels = read_label_names(config)
        self.set_labels(labels, multi_label, self._with_saved_threshold(options, labels))
        default_function = "none" if config.problem_type == "regression" else self.function_to_apply
        self.function_to_apply = getattr(config, "sparkhf_function_to_apply", default_function)
        self.trained_columns = getattr(config, "sparkhf_columns", None)

    def _with_saved_threshold(self, options: LabelOptions, labels: Sequence[str]) -> LabelOptions:
        """Returns the options with the model's own threshold and positive label, where the user has left them out."""
        saved_label = self.saved_positive_label
        if options.threshold is not None:
            return replace(options, positive_label=options.positive_label or saved_label)
        # The saved threshold says nothing about another label's probability.
        is_saved_label = find_positive_label(labels, options.positive_label or saved_label) == saved_label
        if self.saved_threshold is None or (options.positive_label and not is_saved_label):
            return options
        return replace(options, threshold=self.saved_threshold, positive_label=saved_label)

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        defaults: dict[str, Any] = {"top_k": len(self.labels)}
        if self.multi_label:
            defaults["threshold"] = self.saved_threshold or DEFAULT_THRESHOLD
        elif self.two_label_threshold:
            defaults["positive_label"] = find_positive_label(self.labels, self.saved_positive_label)
            if self.saved_threshold and self.two_label_threshold.positive == self.saved_positive_label:
                defaults["threshold"] = self.saved_threshold
        return defaults

    def row_logits(self, prepared: Prepared, outputs: np.ndarray) -> np.ndarray:
        """Returns a row's logit for each label, given the outputs of its model inputs, stacked along the first axis."""
        return outputs[0]

    def _stack_logits(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the logits of all the rows, with the shape (rows, labels)."""
        return np.stack(list(map(self.row_logits, inputs, values)))

    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        logits = self._stack_logits(inputs, values)
        to_scores = {"sigmoid": sigmoid, "softmax": softmax}.get(self.function_to_apply, np.asarray)
        results = []
        for ranking, scores in zip(self._rank_labels(logits), to_scores(logits).tolist(), strict=True):
            top_scores: dict[str, float] = {}
            for label_id in ranking[: self.top_k]:
                # If two outputs have the same name, the higher score stands.
                top_scores.setdefault(self.labels[label_id], scores[label_id])
            result = {"label": self.labels[ranking[0]], "score": scores[ranking[0]], "scores": top_scores}
            if self.multi_label:
                result["labels"] = [self.labels[label_id] for label_id in ranking if scores[label_id] >= self.threshold]
            results.append(result)
        return results

    def _rank_labels(self, logits: np.ndarray) -> list[list[int]]:
        """Returns each row's label ids, starting with the label that the row gets."""
        threshold = self.two_label_threshold
        if threshold is None:
            return np.argsort(-logits, axis=1, kind="stable").tolist()
        probabilities = softmax(logits)[:, self.labels.index(threshold.positive)].tolist()
        return [list(map(self.labels.index, threshold.rank(probability))) for probability in probabilities]

    def margins(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> np.ndarray | None:
        """Returns how far each row's logits are from another best label, or from crossing a threshold."""
        if len(self.labels) == 1 and not self.multi_label:
            return None
        logits = self._stack_logits(inputs, values)
        ascending = np.sort(logits, axis=1)
        gaps = []
        if threshold := self.two_label_threshold:
            log_odds = (
                logits[:, self.labels.index(threshold.positive)] - logits[:, self.labels.index(threshold.negative)]
            )
            gaps.append(np.abs(log_odds - _logit(threshold.value)))
        elif len(self.labels) > 1:
            gaps.append(ascending[:, -1] - ascending[:, -2])
        if self.multi_label:
            gaps.append(np.abs(logits - self.threshold_logit).min(axis=1))
        if self.confidence_threshold:
            best_log_odds = ascending[:, -1] - np.logaddexp.reduce(ascending[:, :-1], axis=1)
            gaps.append(np.abs(best_log_odds - _logit(self.confidence_threshold)))
            if threshold:  # The row may get the less likely label.
                gaps.append(np.abs(best_log_odds + _logit(self.confidence_threshold)))
        return np.minimum.reduce(gaps)

    @property
    def threshold_logit(self) -> float:
        """The logit from which on a multi-label model gives a label."""
        is_probability = self.function_to_apply == "sigmoid"
        return _logit(self.threshold) if is_probability else self.threshold

    def margin_errors(self, exact: np.ndarray, rough: np.ndarray) -> np.ndarray:
        errors = rough - exact
        # An error that all the logits share cannot change the best label, but it can cross the threshold.
        between_labels = np.ptp(errors, axis=1)
        if self.multi_label:
            return np.maximum(between_labels, np.abs(errors).max(axis=1))
        return between_labels


def _logit(probability: float) -> float:
    return float(np.log(probability / (1 - probability)))


def read_label_names(config: Any) -> list[str]:
    """Returns the name of each output of the model's head, in order."""
    return [str(config.id2label[label_id]) for label_id in range(config.num_labels)]
