"""The confidence interval of a metric that `evaluate` reports."""

import math

import numpy as np

from sparkhf.spark.labels.measure import ScoredRows
from sparkhf.spark.labels.outcomes import collect_records
from sparkhf.tasks.objectives.classification import Classes
from sparkhf.tasks.objectives.metrics import Counts
from sparkhf.tasks.objectives.uncertainty import Interval, bootstrap_interval, wilson_interval

# The driver resamples about this many units at most.
MAX_RESAMPLED_UNITS = 20_000


def find_interval(scored: ScoredRows, metric: str) -> Interval | None:
    """Returns the metric's interval: Wilson's for a classifier's proportions, and otherwise the bootstrap's."""
    score = scored.findings.metrics[metric]
    if score is None:
        return None
    family, _, label = metric.partition("/")
    if isinstance(scored.objective, Classes) and family in ("accuracy", "precision", "recall", "f1"):
        return _interval_from_counts(scored.findings.confusion, family, label or scored.objective.positive_label)
    return _resampled_interval(scored, metric, score)


def _interval_from_counts(confusion: Counts, family: str, label: str | None) -> Interval | None:
    if family == "accuracy":
        right = sum(rows for (true, predicted), rows in confusion.items() if true == predicted)
        return wilson_interval(right, sum(confusion.values()))
    true_rows = sum(rows for (true, _), rows in confusion.items() if true == label)
    predicted_rows = sum(rows for (_, predicted), rows in confusion.items() if predicted == label)
    found = confusion.get((str(label), str(label)), 0)
    if family != "f1":
        return wilson_interval(found, true_rows if family == "recall" else predicted_rows)
    # F1 is no proportion, but it rises with one: the found rows among all that have the label or were given it.
    jaccard = wilson_interval(found, true_rows + predicted_rows - found)
    return jaccard and (2 * jaccard[0] / (1 + jaccard[0]), 2 * jaccard[1] / (1 + jaccard[1]))


def _resampled_interval(scored: ScoredRows, metric: str, score: float) -> Interval | None:
    """Returns the bootstrap's interval. Of many units it resamples some, and narrows their interval to fit all."""
    units = scored.units()
    fraction = 1.0 if scored.count <= MAX_RESAMPLED_UNITS else min(1.0, MAX_RESAMPLED_UNITS / units.count())
    sample = units if fraction == 1 else units.sample(fraction, seed=0)
    records = [record for _, record in collect_records(sample, scored.objective, metric)]
    if not records:
        return None
    weighted_metric = scored.objective.weighted_metric(metric, records)
    interval = bootstrap_interval(weighted_metric, len(records))
    if interval is None or fraction == 1:
        return interval
    sample_score = weighted_metric(np.ones(len(records))) or 0.0
    low, high = (score + (end - sample_score) * math.sqrt(fraction) for end in interval)
    return low, high
