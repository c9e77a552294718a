"""Computes metrics from counts, which ranks and Spark can both add up. Each equals scikit-learn's or seqeval's."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from sparkhf.errors import UsageError

# None stands for a metric that is undefined, such as the correlation of a constant.
Metrics = dict[str, float | None]
# A confusion matrix: the count for each true label and predicted label, or for each label and outcome.
Counts = Mapping[tuple[str, str], int]
# It gives a metric of some rows, if each counts as often as the array says.
WeightedMetric = Callable[[np.ndarray], float | None]

# The outcomes of one label or entity: a true positive, a false negative and a false positive.
FOUND = "found"
MISSED = "missed"
WRONG = "wrongly given"
# For every other metric, higher is better. An objective with others adds them through its `lower_is_better`.
LOWER_IS_BETTER = {"loss", "perplexity", "rmse", "mae", "calibration_error"}
# Where a classifier has a positive label, these metrics are about that label.
POSITIVE_LABEL_METRICS = ("f1", "precision", "recall", "roc_auc", "average_precision", "calibration_error")
AT_MOST_ONE = {
    *POSITIVE_LABEL_METRICS,
    *("accuracy", "macro_f1", "micro_f1", "matthews", "exact_match", "pearson", "spearman"),
    *("recall_at_10", "mrr", "ndcg_at_10", "rouge1", "rouge2", "rougeL"),
}


def class_metrics(confusion: Counts, names: Sequence[str], positive_label: str | None) -> Metrics:
    """Returns the metrics of one class a row. `names` are the model's labels."""
    true: Counter[str] = Counter()
    predicted: Counter[str] = Counter()
    for (label, prediction), count in confusion.items():
        true[label] += count
        predicted[prediction] += count
    right = sum(confusion.get((label, label), 0) for label in true)
    by_label = {
        label: _label_metrics(confusion.get((label, label), 0), true[label], predicted[label])
        for label in dict.fromkeys([*names, *sorted(true)])
    }
    f1_of_present = [scores["f1"] for label, scores in by_label.items() if true[label] + predicted[label]]
    metrics: Metrics = {"accuracy": right / true.total(), "macro_f1": sum(f1_of_present) / len(f1_of_present)}
    if positive_label is not None:
        metrics |= by_label[positive_label]
    metrics["matthews"] = _matthews(true, predicted, right)
    return metrics | _per_label(by_label)


def label_set_metrics(outcomes: Counts, names: Sequence[str], accuracy: float) -> Metrics:
    """Returns the multi-label metrics. `accuracy` is the share of rows that had all their labels right."""
    by_label = _metrics_by_label(outcomes, names)
    return {
        "accuracy": accuracy,
        "macro_f1": sum(scores["f1"] for scores in by_label.values()) / len(by_label),
        "micro_f1": _metrics_over_labels(outcomes)["f1"],
        **_per_label(by_label),
    }


def entity_metrics(outcomes: Counts, names: Sequence[str]) -> Metrics:
    """Returns the metrics of named entities, from how many of each label were FOUND, MISSED or WRONG."""
    present = {label for label, _ in outcomes}
    by_label = _metrics_by_label(outcomes, names)
    return {
        **_metrics_over_labels(outcomes),
        "macro_f1": sum(by_label[label]["f1"] for label in present) / max(len(present), 1),
        **_per_label(by_label),
    }


def number_metrics(
    squared_error: float, absolute_error: float, pearson: float | None, spearman: float | None
) -> Metrics:
    """Returns the regression metrics, from the two mean errors and the two correlations."""
    correlations = {"pearson": pearson, "spearman": spearman}
    defined = {name: None if value is None or math.isnan(value) else value for name, value in correlations.items()}
    return {**defined, "rmse": math.sqrt(squared_error), "mae": absolute_error}


def overall_first(names: Iterable[str]) -> list[str]:
    """Returns the names of metrics in their order, except that those of single labels come last."""
    return sorted(names, key=lambda name: "/" in name)


def describe_metric(metric: str, positive_label: str | None) -> str:
    """Returns a metric's name for a message, with the label that it is about, as in 'f1 of "spam"'."""
    is_about_label = positive_label is not None and metric in POSITIVE_LABEL_METRICS
    return f'{metric} of "{positive_label}"' if is_about_label else metric


def describe_metrics(metrics: Metrics, positive_label: str | None) -> str:
    """Returns the overall metrics for a message. Those of the positive label come last, after its name."""
    texts = {name: f"{name} {value:.4f}" for name, value in metrics.items() if "/" not in name and value is not None}
    if positive_label is None:
        return ", ".join(texts.values())
    of_label = [texts.pop(name) for name in POSITIVE_LABEL_METRICS if name in texts]
    return f'{", ".join(texts.values())}; for "{positive_label}": {", ".join(of_label)}'


def is_lower_better(metric: str) -> bool:
    """Returns whether a lower score is better. One label's metric, such as "f1/spam", goes by its first part."""
    family, _, _ = metric.partition("/")
    return family in LOWER_IS_BETTER


def check_reachable(metric: str, required_score: float | None) -> None:
    """Raises UsageError for a "required_score" that no model can have, as when it is given in percent."""
    family, _, _ = metric.partition("/")
    if required_score is not None and required_score > 1 and family in AT_MOST_ONE:
        raise UsageError(f'"required_score" is {required_score:g}, and {metric} is at most 1. For 60%, give 0.6.')


def improvement(metric: str, new: float | None, old: float | None) -> float:
    """Returns by how much the score `new` is better than `old`. An undefined score is worse than any other."""
    if new is None:
        return -math.inf
    if old is None:
        return math.inf
    return old - new if is_lower_better(metric) else new - old


def _matthews(true: Counter[str], predicted: Counter[str], right: int) -> float:
    """Returns Matthews' correlation, from the rows of each true and predicted class and the number that agree."""
    rows = true.total()
    covariance = right * rows - sum(true[label] * predicted[label] for label in true)
    variances = math.prod(rows**2 - sum(count**2 for count in side.values()) for side in (true, predicted))
    return covariance / math.sqrt(variances) if variances else 0.0


def _label_metrics(found: int, true: int, predicted: int) -> dict[str, float]:
    """Returns the metrics of a label that `true` rows have and `predicted` rows were given. 0 of 0 counts as 0."""
    return {
        "f1": 2 * found / (true + predicted or 1),
        "precision": found / (predicted or 1),
        "recall": found / (true or 1),
    }


def _metrics_over_labels(outcomes: Counts) -> dict[str, float]:
    """Returns the micro averages, for which all labels' outcomes are added up."""
    totals: Counter[str] = Counter()
    for (_, outcome), count in outcomes.items():
        totals[outcome] += count
    return _label_metrics(totals[FOUND], totals[FOUND] + totals[MISSED], totals[FOUND] + totals[WRONG])


def _metrics_by_label(outcomes: Counts, names: Sequence[str]) -> dict[str, dict[str, float]]:
    by_label = {}
    for label in dict.fromkeys([*names, *sorted(label for label, _ in outcomes)]):
        found, missed, wrong = (outcomes.get((label, outcome), 0) for outcome in (FOUND, MISSED, WRONG))
        by_label[label] = _label_metrics(found, found + missed, found + wrong)
    return by_label


def _per_label(by_label: Mapping[str, Mapping[str, float]]) -> Metrics:
    return {f"{metric}/{label}": score for label, scores in by_label.items() for metric, score in scores.items()}
