"""How far a metric can be trusted: confidence intervals, and a paired test between two models.

Resampling works on a *weighted metric*, which gives the metric of some rows if each counts as often as an array says.
All draws are seeded, so that equal rows in the same order give equal results.
"""

import math
from collections.abc import Callable, Iterable
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from sparkhf.tasks.objectives.metrics import WeightedMetric

Interval = tuple[float, float]

CONFIDENCE = 0.95
RESAMPLES = 1000
PERMUTATIONS = 2000
# Two differences that are nearer than this are equal but for rounding.
ROUNDING_ERROR = 1e-9


class PairedTest(NamedTuple):
    """The second model's metric minus the first's, its interval, and the two-sided p-value of there being none."""

    difference: float | None
    interval: Interval | None
    p_value: float | None


def wilson_interval(successes: float, trials: float) -> Interval | None:
    """Returns Wilson's interval for a proportion, which also holds for few trials and for a proportion of 0 or 1."""
    if not trials:
        return None
    z_squared = NormalDist().inv_cdf((1 + CONFIDENCE) / 2) ** 2
    centre = (successes + z_squared / 2) / (trials + z_squared)
    half_width = math.sqrt(z_squared * (successes * (trials - successes) / trials + z_squared / 4)) / (
        trials + z_squared
    )
    low = centre - half_width if successes else 0.0
    high = centre + half_width if successes < trials else 1.0
    return low, high


def bootstrap_interval(metric: WeightedMetric, rows: int) -> Interval | None:
    """Returns the percentile interval of a metric of that many rows.

    It is None if all resamples give the same value, since that shows too few rows and not certainty.
    """
    values = _defined(metric(weights) for weights in _draw(RESAMPLES, lambda random: _resample(random, rows)))
    if not len(values) or np.ptp(values) < ROUNDING_ERROR:
        return None
    low, high = np.quantile(values, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return float(low), float(high)


def paired_test(metric: WeightedMetric, rows: int) -> PairedTest:
    """Compares two models on the same `rows`. `metric` is of the first model's results, followed by the second's.

    The p-value is that of a permutation test, which swaps the two results of a row at random. For accuracy, that is
    McNemar's exact test.
    """
    zeros = np.zeros(rows)

    def subtract(second_weights: np.ndarray, first_weights: np.ndarray) -> float | None:
        second, first = metric(second_weights), metric(first_weights)
        return None if second is None or first is None else second - first

    def resampled_difference(weights: np.ndarray) -> float | None:
        return subtract(np.concatenate([zeros, weights]), np.concatenate([weights, zeros]))

    def swapped_difference(swaps: np.ndarray) -> float | None:
        return subtract(np.concatenate([swaps, 1 - swaps]), np.concatenate([1 - swaps, swaps]))

    difference = swapped_difference(zeros)
    if difference is None:
        return PairedTest(None, None, None)
    by_chance = _defined(map(swapped_difference, _draw(PERMUTATIONS, lambda random: random.randint(2, size=rows))))
    as_large = np.count_nonzero(np.abs(by_chance) >= abs(difference) - ROUNDING_ERROR)
    p_value = (int(as_large) + 1) / (len(by_chance) + 1)
    return PairedTest(difference, bootstrap_interval(resampled_difference, rows), p_value)


def _draw(count: int, draw_weights: Callable[[np.random.RandomState], np.ndarray]) -> Iterable[np.ndarray]:
    random = np.random.RandomState(0)
    return (draw_weights(random).astype(np.float64) for _ in range(count))


def _resample(random: np.random.RandomState, rows: int) -> np.ndarray:
    """Returns how often each row occurs among as many rows that are drawn with replacement."""
    return np.bincount(random.randint(rows, size=rows), minlength=rows)


def _defined(values: Iterable[float | None]) -> np.ndarray:
    return np.array([value for value in values if value is not None])


def describe_estimate(value: float | None, interval: Interval | None) -> str:
    """Returns a value for a message, as in "0.912 (95% interval 0.893 to 0.928)"."""
    if value is None:
        return "undefined"
    if interval is None:
        return f"{value:.3f}"
    return f"{value:.3f} ({CONFIDENCE:.0%} interval {interval[0]:.3f} to {interval[1]:.3f})"
