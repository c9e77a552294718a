"""Divides the rows that the teacher may label between training and calibration, before any is paid for."""

import math
from dataclasses import dataclass
from statistics import NormalDist

from sparkhf.engine.cascade.certification import Promise
from sparkhf.errors import UsageError
from sparkhf.settings.distilling import MAX_ROWS, DistillSettings

MIN_TRAINING_ROWS = 20
# Calibration rows are ample once the margin for chance takes only this share of the disagreement that is allowed.
AMPLE_MARGIN = 0.1


@dataclass(frozen=True)
class Budget:
    """How many distinct inputs the student trains on, and how many rows are drawn to calibrate it."""

    training_rows: int
    calibration_rows: int


def plan_budget(settings: DistillSettings, promise: Promise) -> Budget:
    """Returns the division of "rows". Raises UsageError if no student could prove the promise with so few."""
    needed = promise.min_rows * max(1, len(promise.labels))
    for_each_label = f" for each of {len(promise.labels)} label(s)" if promise.labels else ""
    need = f"To prove {promise.describe()}{for_each_label} takes at least {needed:,} rows to calibrate on"
    if settings.calibration_rows and settings.calibration_rows < needed:
        raise UsageError(f'{need}, and "calibration_rows" is {settings.calibration_rows:,}.')
    least_training = MIN_TRAINING_ROWS if settings.epochs else 0
    least_rows = (settings.calibration_rows or needed) + least_training
    if settings.rows < least_rows:
        if settings.calibration_rows:
            need = f'"calibration_rows" is {settings.calibration_rows:,}'
        training = f", and training takes at least {least_training}" if settings.epochs else ""
        cure = f'"rows" must be {least_rows:,} or more' if least_rows <= MAX_ROWS else f"{MAX_ROWS:,} is the limit"
        raise UsageError(
            f'{need}{training}. So {cure}, and "rows" is {settings.rows:,}. That few will do only for a student that '
            "never differs from the teacher."
        )
    if not settings.epochs:
        return Budget(0, settings.rows)
    half = settings.rows // 2
    # Labels are never equally frequent, so each has enough rows only in a larger draw than `needed`.
    for_labels = max(half, min(2 * needed, settings.rows * 3 // 4))
    usual = for_labels if promise.labels else min(half, _count_ample_rows(promise))
    calibration_rows = settings.calibration_rows or max(needed, min(usual, settings.rows - least_training))
    return Budget(settings.rows - calibration_rows, calibration_rows)


def _count_ample_rows(promise: Promise) -> int:
    standard_errors = NormalDist().inv_cdf(promise.confidence)
    return math.ceil((standard_errors / AMPLE_MARGIN) ** 2 / (1 - promise.agreement))
