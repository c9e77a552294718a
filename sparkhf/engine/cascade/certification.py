"""Chooses the confidence threshold from which a student answers, so that a promise of agreement holds.

Each calibration row is one trial, and *disagrees* if the student answers it with another label than the teacher's.
Thresholds are tested from the strictest down, each with an exact binomial test, up to the first that fails. That is
fixed-sequence testing, which needs no correction for the number of tests.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sparkhf.tasks.base import sigmoid

# The thresholds to try are evenly spaced in log-odds. They must not depend on the calibration rows.
THRESHOLDS = np.append(sigmoid(np.linspace(12, -10, 2201)), 0.0)
# This stands for the student's confidence in a row that it cannot score. It is below every threshold.
NO_CONFIDENCE = -1.0
CURVE_STEPS = 50


@dataclass(frozen=True)
class Promise:
    """With probability `confidence`, the cascade gives the teacher's label for at least `agreement` of the rows.

    It also holds, at the same time, among the rows to which the teacher gives each of the `labels`.
    """

    agreement: float
    confidence: float
    labels: Sequence[str] = ()

    @property
    def min_rows(self) -> int:
        """The fewest calibration rows that can prove it, overall or for one label. None of them may disagree."""
        return math.ceil(math.log(1 - self.confidence) / math.log(self.agreement))

    def max_disagreeing(self, rows: int) -> int:
        """Returns how many of that many calibration rows may disagree, or -1 if the rows are too few."""
        from scipy.stats import binom

        p_values = binom.cdf(np.arange(rows + 1), rows, 1 - self.agreement)
        return int(np.count_nonzero(p_values <= 1 - self.confidence)) - 1

    def describe(self) -> str:
        return f"an agreement of {100 * self.agreement:g}% at a confidence of {100 * self.confidence:g}%"


@dataclass(frozen=True)
class OperatingPoint:
    """How a cascade with one threshold does on some calibration rows.

    Attributes:
        threshold: The student's confidence from which it answers.
        student_share: The share of the rows that it answers.
        agreement: The share of the rows that get the teacher's label, from either model.
        agreement_bound: The one-sided Clopper-Pearson bound on that share among all rows like these.
    """

    threshold: float
    student_share: float
    agreement: float
    agreement_bound: float


@dataclass(frozen=True)
class Trials:
    """The calibration rows. Each array has an entry for each draw.

    Attributes:
        teacher_labels: The teacher's label.
        confidences: The student's probability for its own label, or NO_CONFIDENCE.
        is_wrong: Whether the student's label differs from the teacher's.
    """

    teacher_labels: np.ndarray
    confidences: np.ndarray
    is_wrong: np.ndarray

    def __len__(self) -> int:
        return len(self.confidences)

    def with_label(self, label: str) -> "Trials":
        """Returns the rows to which the teacher gives this label."""
        has_label = self.teacher_labels == label
        return Trials(self.teacher_labels[has_label], self.confidences[has_label], self.is_wrong[has_label])

    def count_disagreeing(self, thresholds: np.ndarray) -> np.ndarray:
        """Returns, for each threshold, how many rows the student answers with a wrong label."""
        wrong_confidences = np.sort(self.confidences[self.is_wrong])
        return len(wrong_confidences) - np.searchsorted(wrong_confidences, thresholds, side="left")

    def measure(self, threshold: float, confidence: float) -> OperatingPoint:
        from scipy.stats import beta

        is_answered = self.confidences >= threshold
        disagreeing = int(np.count_nonzero(is_answered & self.is_wrong))
        agreeing = len(self) - disagreeing
        bound = float(beta.ppf(1 - confidence, agreeing, disagreeing + 1)) if agreeing else 0.0
        return OperatingPoint(threshold, float(is_answered.mean()), agreeing / len(self), bound)

    def trace_curve(self, confidence: float) -> list[OperatingPoint]:
        """Returns points at evenly spaced shares, from a student that answers next to nothing to one that is alone."""
        descending = np.sort(self.confidences.clip(min=0))[::-1]
        positions = np.linspace(0, len(self) - 1, CURVE_STEPS + 1).round().astype(int)
        thresholds = dict.fromkeys(descending[positions].tolist())
        return [self.measure(threshold, confidence) for threshold in thresholds]


def certify(trials: Trials, promise: Promise) -> OperatingPoint | None:
    """Returns the threshold that gives the student most rows and proves the promise, or None if it gets none.

    A threshold passes only if it passes for all rows and for each label. It breaks the promise only if one of those
    tests errs that should have failed, so the labels need no share of the confidence each.
    """
    groups = [trials, *map(trials.with_label, promise.labels)]
    passes = np.ones(len(THRESHOLDS), bool)
    for group in groups:
        passes &= group.count_disagreeing(THRESHOLDS) <= promise.max_disagreeing(len(group))
    passed_count = len(THRESHOLDS) if passes.all() else int(passes.argmin())
    answered = trials.confidences[trials.confidences >= THRESHOLDS[passed_count - 1]]
    if not (passed_count and len(answered)):
        return None
    # A higher threshold keeps the promise too. So a student that is less sure than in any of these rows defers.
    threshold = THRESHOLDS[answered.min() >= THRESHOLDS][0]
    return trials.measure(float(threshold), promise.confidence)
