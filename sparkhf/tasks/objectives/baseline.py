"""Warnings for the two ways in which a classifier's metrics can look good while the classifier is of no use."""

from collections import Counter
from collections.abc import Mapping

from sparkhf.tasks.objectives.metrics import Counts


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


def baseline_warnings(confusion: Counts, model_name: str) -> list[str]:
    """Returns a warning if the model gives one label to every row, or is no more accurate than that would be."""
    rows_by_label = count_true_labels(confusion)
    if len(rows_by_label) < 2:
        return []
    predicted_labels = {predicted for _, predicted in confusion}
    rows = rows_by_label.total()
    if len(predicted_labels) == 1:
        return [f'{model_name} gives the one label "{predicted_labels.pop()}" to every row, of {rows:,} measured.']
    right = sum(confusion.get((label, label), 0) for label in rows_by_label)
    commonest_label = max(sorted(rows_by_label), key=rows_by_label.__getitem__)
    if right > rows_by_label[commonest_label]:
        return []
    return [
        f"{model_name} does no better than the commonest label: its accuracy is {right / rows:.3f}, and always giving "
        f'"{commonest_label}" would have {rows_by_label[commonest_label] / rows:.3f}.'
    ]
