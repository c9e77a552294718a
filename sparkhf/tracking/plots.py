"""The figures that are logged to MLflow: a classifier's confusion matrix and curves, a search's and a cascade's."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sparkhf.tasks.objectives.curves import CurveSummary
from sparkhf.tasks.objectives.metrics import FOUND, MISSED, WRONG, Counts, Metrics

MAX_PLOTTED_LABELS = 30
MAX_LEGEND_ENTRIES = 10
# Longer names are cut to these numbers of characters.
MAX_LABEL_LENGTH = 30
MAX_TRIAL_NAME_LENGTH = 70


def plot_confusion_matrix(confusion: Counts) -> Any:
    """Returns a matplotlib figure with a row for each of the most frequent true labels.

    It has a column for each predicted label or, for a multi-label model, for each outcome. A cell's shade is its share
    of its row.
    """
    from matplotlib.figure import Figure

    outcomes = [FOUND, MISSED, WRONG]
    columns_are_outcomes = all(column in outcomes for _, column in confusion)
    label_counts = _count_labels(confusion, columns_are_outcomes)
    rows = sorted(label for label, _ in label_counts.most_common(MAX_PLOTTED_LABELS))
    columns = outcomes if columns_are_outcomes else rows
    counts = np.array([[confusion.get((row, column), 0) for column in columns] for row in rows])
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)

    figure = Figure(figsize=(3.5 + len(columns) / 2, 3 + len(rows) / 2), layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row_index, column_index), count in np.ndenumerate(counts):
        colour = "white" if shares[row_index, column_index] > 0.5 else "black"
        axes.text(column_index, row_index, f"{count:,}", ha="center", va="center", color=colour, fontsize=9)
    # Without parse_math=False, matplotlib would take a label such as "$5 to $10" for a formula.
    axes.set_xticks(range(len(columns)), _shorten_labels(columns), rotation=45, ha="right", parse_math=False)
    axes.set_yticks(range(len(rows)), _shorten_labels(rows), parse_math=False)
    title = "Validation rows"
    if len(label_counts) > len(rows):
        title += f", {len(rows)} of {len(label_counts)} labels"
    axes.set(xlabel="predicted", ylabel="true", title=title)
    return figure


def _count_labels(confusion: Counts, columns_are_outcomes: bool) -> Counter[str]:
    """Returns the total of each label's row in the matrix. A label that was only ever predicted has the total 0."""
    label_counts: Counter[str] = Counter()
    for (label, column), count in confusion.items():
        if not columns_are_outcomes:
            label_counts.setdefault(column, 0)
        label_counts[label] += count
    return label_counts


def _shorten_labels(labels: Sequence[str]) -> list[str]:
    return [label[:MAX_LABEL_LENGTH] for label in labels]


def plot_precision_recall(
    metrics: Metrics, curves: Mapping[str | None, CurveSummary], positive_label: str | None
) -> Any:
    """Returns a matplotlib figure of the positive label's curve or the weakest labels' curves, if there are any.

    A dot shows the precision and the recall that the model has with its threshold.
    """
    from matplotlib.figure import Figure

    quality = {
        label: curve.average_precision
        for label, curve in curves.items()
        if label is not None and curve.average_precision is not None and positive_label in (None, label)
    }
    labels = sorted(quality, key=quality.__getitem__)[:MAX_LEGEND_ENTRIES]
    if not labels:
        return None
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    lines = []
    for label in labels:
        (line,) = axes.step(curves[label].recalls, curves[label].precisions, where="pre")
        axes.plot(metrics[f"recall/{label}"] or 0, metrics[f"precision/{label}"] or 0, "o", color=line.get_color())
        lines.append(line)
    title = "Validation rows"
    if len(quality) > len(labels):
        title += f", the weakest {len(labels)} of {len(quality)} labels"
    axes.set(xlabel="recall", ylabel="precision", title=title, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    names = [f"{label[:MAX_LABEL_LENGTH]} ({quality[label]:.2f})" for label in labels]
    legend = figure.legend(lines, names, title="average precision", loc="outside right upper", fontsize=8)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def plot_trial_curves(curves: Mapping[str, Sequence[float | None]], metric: str) -> Any:
    """Returns a matplotlib figure of each trial's validation metric after each epoch.

    `curves` has each trial's scores under its name, with the best trial first. Only the first few get a colour and an
    entry in the legend.
    """
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    for index, (name, scores) in enumerate(curves.items()):
        is_in_legend = index < MAX_LEGEND_ENTRIES
        style: Any = {"label": name[:MAX_TRIAL_NAME_LENGTH]} if is_in_legend else {"color": "lightgrey", "zorder": 0}
        axes.plot(range(1, len(scores) + 1), np.array(scores, float), marker="o", **style)
    axes.locator_params(axis="x", integer=True)
    axes.set_xlabel("epoch")
    axes.set_ylabel(f"validation {metric}", parse_math=False)
    for text in figure.legend(loc="outside right upper", fontsize=8).get_texts():
        text.set_parse_math(False)
    return figure


def plot_agreement_curve(curve: Sequence[Mapping[str, float]], share: float, bound: float, promised: float) -> Any:
    """Returns a matplotlib figure of a cascade's agreement against its student's share. A dot marks the threshold."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    shares = [point["student_share"] for point in curve]
    axes.plot(shares, [point["agreement"] for point in curve], label="on the calibration rows")
    axes.plot(shares, [point["agreement_bound"] for point in curve], label="lower bound")
    axes.axhline(promised, color="grey", linestyle="--", label="promised")
    axes.plot(share, bound, "o", color="black", label="this cascade")
    axes.set(xlabel="share of rows that the student answers", ylabel="agreement with the teacher", xlim=(-0.02, 1.02))
    axes.legend(loc="lower left")
    return figure
