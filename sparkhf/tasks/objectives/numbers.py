"""The objective of regression, and the correlations that other objectives on numbers share with it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sparkhf.errors import UsageError
from sparkhf.tasks.base import Prepared, Result
from sparkhf.tasks.objectives.base import Objective, ValidationTotals
from sparkhf.tasks.objectives.metrics import Metrics, WeightedMetric, number_metrics

if TYPE_CHECKING:
    from torch import Tensor


class NumberPairs:
    """Pairs of a true and a predicted number. They are sorted once, for metrics under many sets of weights."""

    def __init__(self, pairs: Sequence[tuple[float, float]]) -> None:
        self.sides = np.array(pairs, np.float64).T
        self.places = [np.unique(side, return_inverse=True)[1] for side in self.sides]

    def metrics(self, weights: np.ndarray) -> Metrics:
        """Returns the metrics of regression if each pair counts as often as `weights` says."""
        errors = self.sides[0] - self.sides[1]
        squared_error = float(np.average(errors**2, weights=weights))
        ranks = np.array([_mean_ranks(places, weights) for places in self.places])
        # Rounding can leave a constant some variance, but not its ranks.
        is_constant = not np.ptp(ranks[:, weights > 0], axis=1).all()
        return number_metrics(
            squared_error,
            absolute_error=float(np.average(np.abs(errors), weights=weights)),
            pearson=None if is_constant else _correlation(self.sides, weights),
            spearman=None if is_constant else _correlation(ranks, weights),
        )


def _mean_ranks(places: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns each value's rank, given its place among the distinct values. Equal values share the mean of theirs."""
    counts = np.bincount(places, weights)
    return (counts.cumsum() - (counts - 1) / 2)[places]


def _correlation(sides: np.ndarray, weights: np.ndarray) -> float:
    first, second = sides - np.average(sides, axis=1, weights=weights)[:, None]
    return float(weights @ (first * second)) / math.sqrt((weights @ first**2) * (weights @ second**2))


class Numbers(Objective):
    """Squared error, for regression. A label is a float, and an outcome is the true and the predicted number."""

    problem_type = "regression"
    validates_whole_rows = False

    @property
    def main_metric(self) -> str:
        return "rmse"

    def set_class_weights(self, asked: str | Mapping[str, float], counts: Mapping[str, int], rows: int) -> None:
        raise UsageError('"class_weights" does not apply to regression, and the labels are numbers.')

    def loss(self, logits: Tensor, labels: Sequence[float], weighted: bool) -> Tensor:
        return (logits[:, 0] - logits.new_tensor(labels)).square().sum()

    def validate(
        self, task: Any, inputs: Sequence[Prepared], logits: Tensor, labels: Sequence[Any]
    ) -> ValidationTotals:
        outcomes = Counter(zip(labels, logits[:, 0].tolist(), strict=True))
        return ValidationTotals(float(self.loss(logits, labels, weighted=False)), len(labels), outcomes)

    def compute_metrics(self, outcomes: Counter[Any], rows: int) -> Metrics:
        return NumberPairs(list(outcomes)).metrics(np.array(list(outcomes.values())))

    def metric_names(self, labels: Sequence[str]) -> list[str]:
        return ["loss", *number_metrics(0, 0, 0, 0)]

    def record(self, metric: str, result: Result, label: float) -> tuple[float, float]:
        return label, result["score"]

    def weighted_metric(self, metric: str, records: Sequence[Any]) -> WeightedMetric:
        pairs = NumberPairs(records)
        if metric == "loss":
            return lambda weights: (pairs.metrics(weights)["rmse"] or 0) ** 2
        return lambda weights: pairs.metrics(weights)[metric]
