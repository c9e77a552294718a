"""The objectives of a classifier: one class for a row, a set of labels, or a number."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sparkhf.errors import UsageError, did_you_mean, quote_names
from sparkhf.settings.threshold import ThresholdGoal
from sparkhf.tasks.base import Prepared, Result, sigmoid, softmax
from sparkhf.tasks.classifier import DEFAULT_THRESHOLD
from sparkhf.tasks.objectives import metrics
from sparkhf.tasks.objectives.base import Objective, ValidationTotals
from sparkhf.tasks.objectives.curves import CurvesByMetric, CurveSummary, SortedScores, curve_metrics, mean_of_curves
from sparkhf.tasks.objectives.metrics import FOUND, MISSED, WRONG, Metrics, WeightedMetric
from sparkhf.tasks.objectives.numbers import Numbers
from sparkhf.tasks.positive_label import POSITIVE_LABEL_ENTRY, THRESHOLD_ENTRY, Threshold, find_positive_label

if TYPE_CHECKING:
    from torch import Tensor

# A model with more labels than this gets no curve for each, since that sorts every label's score of every row.
MAX_CURVE_LABELS = 100
# These are the areas under a label's ROC curve and under its precision-recall curve.
AREA_METRICS = ("roc_auc", "average_precision")
# Scores are float32, which cannot hold a probability that is nearer to 0, or to 1, than these.
MIN_DISTANCE_FROM_ZERO = 1e-38
MIN_DISTANCE_FROM_ONE = 2**-24


class LabelObjective(Objective):
    """An objective for one logit for each label. It takes the outcomes of a whole batch straight from the logits.

    Attributes:
        weights: The class weight of each label.
        threshold: The setting "threshold" of a training run.
    """

    validates_whole_rows = False

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(names)
        self.weights = dict.fromkeys(names, 1.0)
        self.threshold: ThresholdGoal | None = None

    def config(self) -> dict[str, Any]:
        threshold = {THRESHOLD_ENTRY: self.threshold} if isinstance(self.threshold, float) else {}
        return {**super().config(), **threshold}

    def set_class_weights(self, asked: str | Mapping[str, float], counts: Mapping[str, int], rows: int) -> None:
        if isinstance(asked, str):
            asked = {name: self._balanced_weight(count, rows, len(counts)) for name, count in counts.items()}
        for name in asked:
            if name not in self.weights:
                raise UsageError(
                    f'"class_weights" names "{name}", which is not a label.{did_you_mean(name, self.names)} '
                    f"The labels are {quote_names(self.names)}."
                )
        self.weights.update(asked)

    def _balanced_weight(self, count: int, rows: int, classes: int) -> float:
        """Returns the weight of a class that `count` of the rows have, as scikit-learn's "balanced" does."""
        return rows / (classes * count)

    @property
    def curves_by_metric(self) -> CurvesByMetric:
        """The metrics that come from scores, each with the labels whose curves it is the mean of."""
        if len(self.names) > MAX_CURVE_LABELS:
            return {}
        curves: dict[str, list[str | None]] = {metric: [*self.names] for metric in AREA_METRICS}
        return curves | {f"{metric}/{name}": [name] for metric in AREA_METRICS for name in self.names}

    @property
    def curve_labels(self) -> list[str | None]:
        """The labels whose curves some metric needs."""
        return list(dict.fromkeys(label for labels in self.curves_by_metric.values() for label in labels))

    def validate(
        self, task: Any, inputs: Sequence[Prepared], logits: Tensor, labels: Sequence[Any]
    ) -> ValidationTotals:
        loss = float(self.loss(logits, labels, weighted=False))
        return self.totals_of(logits.cpu().numpy(), labels) + ValidationTotals(loss, len(labels))

    @abstractmethod
    def totals_of(self, logits: np.ndarray, labels: Sequence[Any]) -> ValidationTotals:
        """Returns a batch's outcomes, and one record of two arrays: its scores, and which of those should be 1.

        The arrays have a column for each of the `curve_labels`.
        """

    def validation_metrics(self, totals: ValidationTotals, rows: int) -> Metrics:
        summaries = self._summarize_curves(totals)
        outcomes = self._outcomes_at_threshold(totals, summaries)
        return self.compute_metrics(outcomes, rows) | curve_metrics(self.curves_by_metric, summaries)

    def _summarize_curves(self, totals: ValidationTotals) -> dict[str | None, CurveSummary]:
        scores, has_label = map(np.concatenate, zip(*totals.records, strict=True))
        return {
            label: SortedScores(scores[:, column], has_label[:, column]).curve().summarize(self.threshold)
            for column, label in enumerate(self.curve_labels)
        }

    def _outcomes_at_threshold(
        self, totals: ValidationTotals, summaries: Mapping[str | None, CurveSummary]
    ) -> Counter[Any]:
        """Returns the outcomes anew if the threshold had to wait for the scores of all rows."""
        return totals.outcomes

    def record(self, metric: str, result: Result, label: Any) -> Any:
        if metric != "loss" and metric not in self.curves_by_metric:
            return super().record(metric, result, label)
        if result["scores"] is None:
            return None
        scores = dict(result["scores"])
        if metric == "loss":
            return self._row_loss(scores, label)
        true_labels = [label] if isinstance(label, str) else label
        names = [result["label"] if name is None else name for name in self.curves_by_metric[metric]]
        return [scores.get(name, 0.0) for name in names], [name in true_labels for name in names]

    @abstractmethod
    def _row_loss(self, scores: Mapping[str, float], label: Any) -> float:
        """Returns the loss of one row, from the scores in its result."""

    def weighted_metric(self, metric: str, records: Sequence[Any]) -> WeightedMetric:
        if metric == "loss":
            losses = np.array(records)
            return lambda weights: float(np.average(losses, weights=weights))
        if metric not in self.curves_by_metric:
            return super().weighted_metric(metric, records)
        scores, has_label = (np.array(side).T for side in zip(*records, strict=True))
        columns = list(map(SortedScores, scores, has_label))
        return lambda weights: mean_of_curves(metric, (column.curve(weights) for column in columns))


class Classes(LabelObjective):
    """Cross-entropy over classes. A label is a class's name, and an outcome is the true and the predicted name."""

    problem_type = "single_label_classification"

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(names)
        self.positive_label = find_positive_label(self.names, None)
        self.saves_positive_label = False

    @property
    def main_metric(self) -> str:
        return "accuracy" if self.positive_label is None else "f1"

    def set_positive_label(self, label: str) -> None:
        self.positive_label = find_positive_label(self.names, label)
        self.saves_positive_label = True

    def set_threshold(self, goal: ThresholdGoal) -> None:
        Threshold.between(self.names, DEFAULT_THRESHOLD, self.positive_label)  # This refuses all but two labels.
        self.threshold = goal
        self.saves_positive_label = True

    def config(self) -> dict[str, Any]:
        positive_label = {POSITIVE_LABEL_ENTRY: self.positive_label} if self.saves_positive_label else {}
        return {**super().config(), **positive_label}

    @property
    def curves_by_metric(self) -> CurvesByMetric:
        curves = {"calibration_error": [self.positive_label], **super().curves_by_metric}
        if self.positive_label is not None:
            curves |= {metric: [self.positive_label] for metric in AREA_METRICS}
        return curves

    def loss_weight(self, target: str) -> float:
        return self.weights[target]

    def loss(self, logits: Tensor, labels: Sequence[str], weighted: bool) -> Tensor:
        from torch.nn import functional

        targets = logits.new_tensor([self.label_ids[label] for label in labels]).long()
        weights = logits.new_tensor(list(self.weights.values())) if weighted else None
        return functional.cross_entropy(logits, targets, weights, reduction="sum")

    def _row_loss(self, scores: Mapping[str, float], label: str) -> float:
        return -math.log(max(scores.get(label, 0), MIN_DISTANCE_FROM_ZERO))

    def totals_of(self, logits: np.ndarray, labels: Sequence[str]) -> ValidationTotals:
        predicted_ids = logits.argmax(axis=1)
        true_ids = np.array([self.label_ids[label] for label in labels])
        id_columns = [
            predicted_ids if name is None else np.full_like(predicted_ids, self.label_ids[name])
            for name in self.curve_labels
        ]
        curve_ids = np.stack(id_columns, axis=1)
        record = (np.take_along_axis(softmax(logits), curve_ids, axis=1), curve_ids == true_ids[:, None])
        outcomes = Counter(zip(labels, (self.names[index] for index in predicted_ids), strict=True))
        return ValidationTotals(outcomes=outcomes, records=[record])

    def _outcomes_at_threshold(
        self, totals: ValidationTotals, summaries: Mapping[str | None, CurveSummary]
    ) -> Counter[Any]:
        value = None if self.threshold is None else summaries[self.positive_label].threshold
        if value is None:
            return totals.outcomes
        threshold = Threshold.between(self.names, value, self.positive_label)
        column = self.curve_labels.index(self.positive_label)
        outcomes = Counter[Any]()
        for scores, has_label in totals.records:
            for score, is_positive in zip(scores[:, column].tolist(), has_label[:, column], strict=True):
                outcomes[threshold.positive if is_positive else threshold.negative, threshold.rank(score)[0]] += 1
        return outcomes

    def row_outcomes(self, result: Result, label: str) -> Counter[Any]:
        return Counter([(label, result["label"])])

    def compute_metrics(self, outcomes: Counter[Any], rows: int) -> Metrics:
        return metrics.class_metrics(outcomes, self.names, self.positive_label)

    def metric_names(self, labels: Sequence[str]) -> list[str]:
        one_right_row = Counter([(self.names[0], self.names[0])])
        return metrics.overall_first(["loss", *self.compute_metrics(one_right_row, 1), *self.curves_by_metric])


class Choices(Classes):
    """Classes from a language model that was held to some texts. It gives no scores, so there is no loss or curve."""

    @property
    def curves_by_metric(self) -> CurvesByMetric:
        return {}

    def metric_names(self, labels: Sequence[str]) -> list[str]:
        return [name for name in super().metric_names(labels) if name != "loss"]


class LabelSets(LabelObjective):
    """Binary cross-entropy for each label. A row has a list of names, and a label's weight counts where it is true."""

    problem_type = "multi_label_classification"
    # The outcome of a row whose predicted labels are exactly its true ones.
    ALL_RIGHT = "all right"

    @property
    def main_metric(self) -> str:
        return "micro_f1"

    def set_threshold(self, goal: ThresholdGoal) -> None:
        if not isinstance(goal, float):
            raise UsageError('For multi-label data, "threshold" must be a number. It is chosen only for two classes.')
        self.threshold = goal

    @property
    def curves_by_metric(self) -> CurvesByMetric:
        curves = super().curves_by_metric
        return {"calibration_error": [*self.names], **curves} if curves else {}

    def _balanced_weight(self, count: int, rows: int, classes: int) -> float:
        """Returns the ratio of the rows without the label to those with it, as torch's `pos_weight` wants."""
        return max(rows - count, 1) / count

    def _multi_hot(self, labels: Sequence[list[str]]) -> np.ndarray:
        has_label = np.zeros((len(labels), len(self.names)), bool)
        for row, names in enumerate(labels):
            has_label[row, [self.label_ids[name] for name in names]] = True
        return has_label

    def loss(self, logits: Tensor, labels: Sequence[list[str]], weighted: bool) -> Tensor:
        from torch.nn import functional

        targets = logits.new_tensor(self._multi_hot(labels))
        weights = logits.new_tensor(list(self.weights.values())) if weighted else None
        total = functional.binary_cross_entropy_with_logits(logits, targets, pos_weight=weights, reduction="sum")
        return total / len(self.names)

    def _row_loss(self, scores: Mapping[str, float], label: list[str]) -> float:
        probabilities = [
            max(score, MIN_DISTANCE_FROM_ZERO) if name in label else max(1 - score, MIN_DISTANCE_FROM_ONE)
            for name, score in scores.items()
        ]
        return -sum(map(math.log, probabilities)) / len(self.names)

    def totals_of(self, logits: np.ndarray, labels: Sequence[list[str]]) -> ValidationTotals:
        scores = sigmoid(logits)
        outcomes = Counter[Any]()
        for is_given, names in zip(scores >= (self.threshold or DEFAULT_THRESHOLD), labels, strict=True):
            outcomes.update(self._compare(set(names), {self.names[index] for index in np.flatnonzero(is_given)}))
        curve_ids = [self.label_ids[str(name)] for name in self.curve_labels]
        record = (scores[:, curve_ids], self._multi_hot(labels)[:, curve_ids])
        return ValidationTotals(outcomes=outcomes, records=[record])

    def row_outcomes(self, result: Result, label: list[str]) -> Counter[Any]:
        return Counter(self._compare(set(label), set(result["labels"])))

    def _compare(self, true: set[str], predicted: set[str]) -> Iterator[Any]:
        yield from ((name, FOUND) for name in true & predicted)
        yield from ((name, MISSED) for name in true - predicted)
        yield from ((name, WRONG) for name in predicted - true)
        if true == predicted:
            yield self.ALL_RIGHT

    def compute_metrics(self, outcomes: Counter[Any], rows: int) -> Metrics:
        by_label = {outcome: count for outcome, count in outcomes.items() if outcome != self.ALL_RIGHT}
        return metrics.label_set_metrics(by_label, self.names, accuracy=outcomes[self.ALL_RIGHT] / rows)

    def metric_names(self, labels: Sequence[str]) -> list[str]:
        return metrics.overall_first(["loss", *self.compute_metrics(Counter(), 1), *self.curves_by_metric])


# By the setting "problem", which is read from the labels unless the user gives it.
OBJECTIVES: dict[str, type[Objective]] = {"classification": Classes, "multi-label": LabelSets, "regression": Numbers}
