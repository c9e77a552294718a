"""The metrics that come from a label's scores, and not from the label that a row gets. They equal scikit-learn's."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparkhf.settings.threshold import BEST_F1, ThresholdGoal
from sparkhf.tasks.objectives.metrics import Metrics

# For each metric, the labels whose curves it is the mean of. None stands for the label that each row was given.
CurvesByMetric = Mapping[str, list[str | None]]

CALIBRATION_BINS = 10
MAX_PLOTTED_POINTS = 500
# A threshold must be above 0, and this is about the smallest float32 that is.
MIN_THRESHOLD = 1e-38


class CurveSummary(NamedTuple):
    """What is kept of a curve: its metrics, some of its points for a plot, and the threshold if one was wanted."""

    roc_auc: float | None
    average_precision: float | None
    calibration_error: float
    recalls: list[float]
    precisions: list[float]
    threshold: float | None


@dataclass(frozen=True)
class Curve:
    """How one label's scores separate the rows that have that label from those that do not.

    Attributes:
        scores: The distinct scores, from the highest down.
        positives: For each score, how many rows that have the label got it.
        negatives: For each score, how many other rows got it.
    """

    scores: np.ndarray
    positives: np.ndarray
    negatives: np.ndarray

    @property
    def precisions(self) -> np.ndarray:
        """The precision if each score were the threshold."""
        return self.positives.cumsum() / (self.positives + self.negatives).cumsum()

    @property
    def recalls(self) -> np.ndarray:
        """The recall if each score were the threshold."""
        return self.positives.cumsum() / (self.positives.sum() or 1)

    @property
    def roc_auc(self) -> float | None:
        """The chance that a positive row scores above a negative one. A tie counts half."""
        pairs = float(self.positives.sum()) * float(self.negatives.sum())
        positives_above = self.positives.cumsum() - self.positives / 2
        return float(positives_above @ self.negatives) / pairs if pairs else None

    @property
    def average_precision(self) -> float | None:
        total = float(self.positives.sum())
        return float(self.precisions @ self.positives) / total if total else None

    @property
    def calibration_error(self) -> float:
        """The expected calibration error: how far the scores in a bin are from its share of positives, on average."""
        inner_edges = np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1]
        rows = self.positives + self.negatives
        surplus_by_bin = np.bincount(np.searchsorted(inner_edges, self.scores), self.scores * rows - self.positives)
        return float(np.abs(surplus_by_bin).sum() / rows.sum())

    def choose_threshold(self, goal: ThresholdGoal) -> float | None:
        """Returns the threshold that meets the goal best, or None if no row has the label.

        It lies halfway between two scores, so that rounding does not move one of these rows across it.
        """
        if isinstance(goal, float):
            return goal
        if not self.positives.sum():
            return None
        index = self._best_index(goal)
        next_score = self.scores[index + 1] if index + 1 < len(self.scores) else 0.0
        return max(float(self.scores[index] + next_score) / 2, MIN_THRESHOLD)

    def _best_index(self, goal: str | Mapping[str, float]) -> int:
        """Returns the index of the lowest score that still counts as positive. Of equally good ones, the first wins."""
        precisions = self.precisions
        recalls = self.recalls
        if isinstance(goal, str):
            assert goal == BEST_F1
            f1_scores = (
                2 * self.positives.cumsum() / ((self.positives + self.negatives).cumsum() + self.positives.sum())
            )
            return int(f1_scores.argmax())
        if "recall" in goal:
            return int(np.where(recalls >= goal["recall"], precisions, -1).argmax())
        # Where no threshold has the wanted precision, the highest that any has must do.
        reachable_precision = min(goal["precision"], precisions.max())
        return int(np.where(precisions >= reachable_precision, recalls, -1).argmax())

    def summarize(self, goal: ThresholdGoal | None = None) -> CurveSummary:
        recalls = self.recalls
        # The points are spread evenly over the recall, since a rare label has all of its curve in the first scores.
        plotted = np.unique(np.searchsorted(recalls, np.linspace(0, recalls[-1], MAX_PLOTTED_POINTS)))
        return CurveSummary(
            self.roc_auc,
            self.average_precision,
            self.calibration_error,
            recalls[plotted].tolist(),
            self.precisions[plotted].tolist(),
            None if goal is None else self.choose_threshold(goal),
        )


class SortedScores:
    """One label's score for each of some rows, and whether each has that label. One sort serves many curves."""

    def __init__(self, scores: np.ndarray, has_label: np.ndarray) -> None:
        negated_scores, self.places = np.unique(-scores.astype(np.float64), return_inverse=True)
        self.distinct_scores = -negated_scores
        self.has_label = has_label.astype(bool)

    def curve(self, weights: np.ndarray | int = 1) -> Curve:
        """Returns the curve if each row counts as often as `weights` says."""
        positives = np.bincount(self.places, self.has_label * weights)
        negatives = np.bincount(self.places, ~self.has_label * weights)
        occurs = positives + negatives > 0
        return Curve(self.distinct_scores[occurs], positives[occurs], negatives[occurs])


def curve_metrics(curves_by_metric: CurvesByMetric, summaries: Mapping[str | None, CurveSummary]) -> Metrics:
    """Returns each metric as the mean over its labels. A label without a summary has had no scores."""
    return {
        metric: mean_of_curves(metric, (summaries[label] for label in labels if label in summaries))
        for metric, labels in curves_by_metric.items()
    }


def mean_of_curves(metric: str, curves: Iterable[Curve | CurveSummary]) -> float | None:
    """Returns the mean of a metric, such as "roc_auc/spam", over the curves for which it is defined."""
    family, _, _ = metric.partition("/")
    values = [value for curve in curves if (value := getattr(curve, family)) is not None]
    return sum(values) / len(values) if values else None
