"""The pictures that are logged: a confusion matrix, and the curves of a search."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sparkhf.tasks.objectives.metrics import FOUND, MISSED, WRONG, Counts

MOST_LABELS = 30
MOST_NAMED_CURVES = 10


def plot_confusion_matrix(confusion: Counts) -> Any:
    """A line for each true label; a column for each predicted one or, for multi-label models, each outcome."""
    from matplotlib.figure import Figure

    outcomes = [FOUND, MISSED, WRONG]
    by_outcome = all(column in outcomes for _, column in confusion)
    frequency: Counter[str] = Counter()
    for (line, column), count in confusion.items():
        frequency.update({line: count} if by_outcome else {column: 0, line: count})
    lines = sorted(label for label, _ in frequency.most_common(MOST_LABELS))
    columns = outcomes if by_outcome else lines
    counts = np.array([[confusion.get((line, column), 0) for column in columns] for line in lines])
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)

    figure = Figure(figsize=(3.5 + len(columns) / 2, 3 + len(lines) / 2), layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (line_at, column_at), count in np.ndenumerate(counts):
        colour = "white" if shares[line_at, column_at] > 0.5 else "black"
        axes.text(column_at, line_at, f"{count:,}", ha="center", va="center", color=colour, fontsize=9)
    # A label such as "$5 to $10" is no formula.
    axes.set_xticks(range(len(columns)), [name[:30] for name in columns], rotation=45, ha="right", parse_math=False)
    axes.set_yticks(range(len(lines)), [name[:30] for name in lines], parse_math=False)
    shown = f", {len(lines)} of {len(frequency)} labels" if len(frequency) > len(lines) else ""
    axes.set(xlabel="predicted", ylabel="true", title=f"Validation rows{shown}")
    return figure


def plot_trial_curves(curves: Mapping[str, Sequence[float | None]], metric: str) -> Any:
    """A line for each trial's epochs, the best trial first."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    for place, (name, scores) in enumerate(curves.items()):
        style: Any = {"label": name[:70]} if place < MOST_NAMED_CURVES else {"color": "lightgrey", "zorder": 0}
        axes.plot(range(1, len(scores) + 1), np.array(scores, float), marker="o", **style)
    axes.locator_params(axis="x", integer=True)
    axes.set_xlabel("epoch")
    axes.set_ylabel(f"validation {metric}", parse_math=False)
    for text in figure.legend(loc="outside right upper", fontsize=8).get_texts():
        text.set_parse_math(False)
    return figure
