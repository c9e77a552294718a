"""Warnings for the two ways in which a classifier's metrics can look good while the classifier is of no use."""

from collections import Counter
from collections.abc import Mapping

from sparkhf.tasks.objectives.metrics import Counts
from sparkhf.tasks.objectives.uncertainty import wilson_interval


def count_true_labels(confusion: Counts) -> Counter[str]:
    counts = Counter[str]()
    for (true_label, _), rows in confusion.items():
        counts[true_label] += rows
    return counts


def majority_warnings(positive_label: str | None, rows_by_label: Mapping[str, int]) -> list[str]:
    """Returns a warning if most rows have the label that "f1" is about, since that score is then high for any model."""
    if positive_label is None or len(rows_by_label) < 2:
        return []
    share = rows_by_label.get(positive_label, 0) / sum(rows_by_label.values())
    if share <= 0.5:
        return []
    return [
        f'"f1", "precision" and "recall" are about "{positive_label}", which is the label of the majority ({share:.0%} '
        f"of the rows). Always giving it would have an f1 of {2 * share / (1 + share):.2f}. If a rarer label is the "
        'one to find, name it with "positive_label".'
    ]


def baseline_warnings(confusion: Counts, model_name: str, positive_label: str | None = None) -> list[str]:
    """Returns a warning if the model gives one label to every row, or does no better than giving the commonest.

    It does better if it is more accurate, or if it finds a rarer `positive_label`, for which accuracy may be given up.
    """
    rows_by_label = count_true_labels(confusion)
    if len(rows_by_label) < 2:
        return []
    predicted_labels = {predicted for _, predicted in confusion}
    rows = rows_by_label.total()
    if len(predicted_labels) == 1:
        return [f'{model_name} gives the one label "{predicted_labels.pop()}" to every row, of {rows:,} measured.']
    right = sum(confusion.get((label, label), 0) for label in rows_by_label)
    commonest_label = max(sorted(rows_by_label), key=rows_by_label.__getitem__)
    finds_rare_label = positive_label not in (None, commonest_label) and _finds(confusion, str(positive_label))
    if right > rows_by_label[commonest_label] or finds_rare_label:
        return []
    return [
        f"{model_name} does no better than the commonest label: its accuracy is {right / rows:.3f}, and always giving "
        f'"{commonest_label}" would have {rows_by_label[commonest_label] / rows:.3f}.'
    ]


def _finds(confusion: Counts, label: str) -> bool:
    """Returns whether the rows that are given the label have it more often than others, by more than chance."""
    given = sum(rows for (_, predicted), rows in confusion.items() if predicted == label)
    precision = wilson_interval(confusion.get((label, label), 0), given)
    rows_by_label = count_true_labels(confusion)
    return precision is not None and precision[0] > rows_by_label[label] / rows_by_label.total()
