"""Counts the labels of a run's new results, and warns if their shares are far from those of earlier runs.

Such a shift often shows a fault that gives no error: an upstream job that blanks the text, or a wrong model.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

from pyspark.sql import Column
from pyspark.sql import functions as sql

from sparkhf.spark.jobs.infer.prediction_layout import PredictionLayout

# A commit's record has the counts of at most this many labels, the most frequent.
MAX_RECORDED_LABELS = 100
# Shares are compared with those of this many earlier runs together, if both sides have this many rows.
EARLIER_RUNS = 10
MIN_ROWS = 20
# A label has taken over if it has the first of these shares, and had at most the second.
NEARLY_ALL = 0.95
NOT_NEARLY_ALL = 0.85
# Shares have shifted if a label has gained or lost this share of the rows, or several have together.
FAR_SHIFT = 0.2
# A difference counts from this many standard errors on. Chance gives such a one about once in 1,000 comparisons.
MIN_STANDARD_ERRORS = 3.3


@dataclass(frozen=True)
class LabelCounts:
    """The number of some rows that have a result, and how many of them have each label."""

    rows: int = 0
    by_label: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: "LabelCounts") -> "LabelCounts":
        return LabelCounts(self.rows + other.rows, self.by_label + other.by_label)

    def share(self, label: str) -> float:
        return self.by_label[label] / self.rows

    def shares(self) -> dict[str, float]:
        return {label: self.share(label) for label in self.by_label}


def labels_of(prediction: PredictionLayout, result: Column) -> Column:
    """Returns `labels`, an array of a result's distinct labels. It is empty for a task that has none.

    Only values from a list that the model or its options have count as labels, so none is ever a row's text.
    """
    task = prediction.task
    fields = prediction.fields
    if "entities" in fields and task.labels:
        labels = result["entities"]["label"]
    elif task.name == "object-detection":
        labels = result["objects"]["label"]
    elif "labels" in fields and task.labels:
        labels = result["labels"]
    elif "label" in fields and len(task.labels) > 1:
        labels = sql.array(result["label"])
    elif task.generates and "choices" in prediction.model.spec.options:
        labels = sql.array(result["text"])
    else:
        labels = sql.lit(None)
    no_labels = sql.array().cast("array<string>")
    return sql.coalesce(sql.array_distinct(sql.array_compact(labels.cast("array<string>"))), no_labels).alias("labels")


def shift_warnings(name: str, new: LabelCounts, earlier: LabelCounts) -> list[str]:
    """Returns a warning if the labels of a prediction's `new` rows are far from those of `earlier` runs."""
    labels = sorted({*new.by_label, *earlier.by_label})
    if min(new.rows, earlier.rows) < MIN_ROWS:
        return []
    shifts = {label: new.share(label) - earlier.share(label) for label in labels if _is_clear(label, new, earlier)}
    cure = "Check the input and the model."
    for label in shifts:
        if new.share(label) >= NEARLY_ALL and earlier.share(label) <= NOT_NEARLY_ALL:
            return [
                f'In "{name}", the label "{label}" takes nearly all new rows: {new.share(label):.0%} of {new.rows:,}, '
                f"against {earlier.share(label):.0%} in earlier runs. {cure}"
            ]
    gains = sum(shift for shift in shifts.values() if shift > 0)
    losses = -sum(shift for shift in shifts.values() if shift < 0)
    if max(gains, losses) < FAR_SHIFT:
        return []
    largest = sorted(shifts, key=lambda label: -abs(shifts[label]))[:3]
    moves = ", ".join(f'"{label}" from {earlier.share(label):.0%} to {new.share(label):.0%}' for label in largest)
    return [f'In "{name}", the labels of {new.rows:,} new rows have shifted from earlier runs: {moves}. {cure}']


def _is_clear(label: str, new: LabelCounts, earlier: LabelCounts) -> bool:
    """Returns whether chance does not explain the difference in a label's share, by a z-test of two proportions."""
    pooled_share = (new.by_label[label] + earlier.by_label[label]) / (new.rows + earlier.rows)
    standard_error = math.sqrt(pooled_share * (1 - pooled_share) * (1 / new.rows + 1 / earlier.rows))
    return abs(new.share(label) - earlier.share(label)) > MIN_STANDARD_ERRORS * standard_error
