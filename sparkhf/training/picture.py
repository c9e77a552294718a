"""A confusion matrix as a picture."""

from collections import Counter
from typing import Any

import numpy as np

from sparkhf.tasks.metrics import FOUND, MISSED, WRONG, Counts

MOST_LABELS = 30


def confusion_picture(confusion: Counts) -> Any:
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
