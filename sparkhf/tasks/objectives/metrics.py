"""Computes metrics from counts, which ranks and Spark can both add up. Each equals scikit-learn's or seqeval's."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

# None stands for a metric that is undefined, such as the correlation of a constant.
Metrics = dict[str, float | None]
# A confusion matrix: the count for each true label and predicted label, or for each label and outcome.
Counts = Mapping[tuple[str, str], int]

# The outcomes of one label or entity: a true positive, a false negative and a false positive.
FOUND = "found"
MISSED = "missed"
WRONG = "wrongly given"
# For every other metric, higher is better. An objective with others adds them through its `lower_is_better`.
LOWER_IS_BETTER = {"loss", "perplexity", "rmse", "mae"}


def class_metrics(confusion: Counts, names: Sequence[str]) -> Metrics:
    """Returns the metrics of one class a row. `names` are the model's labels; of two, the second is the positive."""
    true: Counter[str] = Counter()
    predicted: Counter[str] = Counter()
    for (label, prediction), count in confusion.items():
        true[label] += count
        predicted[prediction] += count
    right = sum(confusion.get((label, label), 0) for label in true)
    f1_by_label = {
        label: _f1(confusion.get((label, label), 0), true[label] + predicted[label])
        for label in dict.fromkeys([*names, *sorted(true)])
    }
    f1_of_present = [score for label, score in f1_by_label.items() if true[label] + predicted[label]]
    metrics: Metrics = {"accuracy": right / true.total(), "macro_f1": sum(f1_of_present) / len(f1_of_present)}
    if len(names) == 2:
        metrics["f1"] = f1_by_label[names[1]]
    metrics["matthews"] = _matthews(true, predicted, right)
    return metrics | _per_label(f1_by_label)


def label_set_metrics(outcomes: Counts, names: Sequence[str], accuracy: float) -> Metrics:
    """Returns the multi-label metrics. `accuracy` is the share of rows that had all their labels right."""
    f1_by_label = _f1_by_label(outcomes, names)
    totals = _totals_by_outcome(outcomes)
    return {
        "accuracy": accuracy,
        "macro_f1": sum(f1_by_label.values()) / len(f1_by_label),
        "micro_f1": _f1(totals[FOUND], totals[FOUND] + totals.total()),
        **_per_label(f1_by_label),
    }


def entity_metrics(outcomes: Counts, names: Sequence[str]) -> Metrics:
    """Returns the metrics of named entities, from how many of each label were FOUND, MISSED or WRONG."""
    totals = _totals_by_outcome(outcomes)
    found = totals[FOUND]
    present = {label for label, _ in outcomes}
    f1_by_label = _f1_by_label(outcomes, names)
    return {
        "f1": _f1(found, found + totals.total()),
        "precision": found / max(found + totals[WRONG], 1),
        "recall": found / max(found + totals[MISSED], 1),
        "macro_f1": sum(f1_by_label[label] for label in present) / max(len(present), 1),
        **_per_label(f1_by_label),
    }


def number_metrics(
    squared_error: float, absolute_error: float, pearson: float | None, spearman: float | None
) -> Metrics:
    """Returns the regression metrics, from the two mean errors and the two correlations."""
    correlations = {"pearson": pearson, "spearman": spearman}
    defined = {name: None if value is None or math.isnan(value) else value for name, value in correlations.items()}
    return {**defined, "rmse": math.sqrt(squared_error), "mae": absolute_error}


def is_lower_better(metric: str) -> bool:
    """Returns whether a lower score is better. One label's metric, such as "f1/spam", goes by its first part."""
    family, _, _ = metric.partition("/")
    return family in LOWER_IS_BETTER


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


def _totals_by_outcome(outcomes: Counts) -> Counter[str]:
    totals: Counter[str] = Counter()
    for (_, outcome), count in outcomes.items():
        totals[outcome] += count
    return totals


def _f1_by_label(outcomes: Counts, names: Sequence[str]) -> dict[str, float]:
    scores = {}
    for label in dict.fromkeys([*names, *sorted(label for label, _ in outcomes)]):
        found, missed, wrong = (outcomes.get((label, outcome), 0) for outcome in (FOUND, MISSED, WRONG))
        scores[label] = _f1(found, 2 * found + missed + wrong)
    return scores


def _per_label(f1_by_label: Mapping[str, float]) -> Metrics:
    return {f"f1/{label}": score for label, score in f1_by_label.items()}


def _f1(found: int, true_and_predicted: int) -> float:
    return 2 * found / true_and_predicted if true_and_predicted else 0.0
