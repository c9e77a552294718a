"""The objective of token classification: a BIO tag for each token, measured by whole entities as seqeval does."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from sparkhf.tasks.base import Prepared, Result
from sparkhf.tasks.inputs.tags import OUTSIDE
from sparkhf.tasks.inputs.windows import Windows
from sparkhf.tasks.objectives.base import Objective
from sparkhf.tasks.objectives.metrics import FOUND, MISSED, WRONG, Metrics, entity_metrics

if TYPE_CHECKING:
    from torch import Tensor

# The target of a special token, which the loss leaves out.
IGNORED = -100

Entity = tuple[int, int, str]  # Its start and end in characters, and its label.


class Entities(Objective):
    """Cross-entropy over the tags of each window's tokens. `names` are the tags: "O", "B-PER", "I-PER" and so on.

    A row's label has `spans`, each with a start and an end in characters and an entity type, and `words`, which is None
    unless the user tagged each word. The text is then those words joined by single spaces, and `words` holds the offset
    of each, followed by len(text) + 1. So word i ends at `words[i + 1] - 1`.
    """

    default_metric = "f1"
    trains_on_windows = True

    def targets(self, task: Any, prepared: Prepared, label: Any) -> list[Any]:
        windows: Windows = prepared.context
        tag_ids = np.full(len(windows.ids), self.label_ids[OUTSIDE])
        for span in label["spans"]:
            if tokens := windows.covering(span["start"], span["end"]):
                tag_ids[tokens.start : tokens.stop] = self.label_ids[f"I-{span['label']}"]
                tag_ids[tokens.start] = self.label_ids[f"B-{span['label']}"]
        targets = []
        # A window's span is a range of tokens, and `lead` counts the tokens that come before it in the window.
        for window, (start, stop) in zip(windows.model_inputs, windows.spans, strict=True):
            trailing = window.size - windows.lead - (stop - start)
            targets.append([IGNORED] * windows.lead + tag_ids[start:stop].tolist() + [IGNORED] * trailing)
        return targets

    def loss_weight(self, target: list[int]) -> float:
        return len(target) - target.count(IGNORED)

    def loss(self, logits: Tensor, labels: Sequence[list[int]], weighted: bool) -> Tensor:
        from torch.nn import functional

        targets = logits.new_tensor(list(chain.from_iterable(labels))).long()
        return functional.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")

    def row_outcomes(self, result: Result, label: Any) -> Counter[Any]:
        true = _as_set(label["spans"])
        predicted = _as_set(result["entities"])
        if label["words"] is not None:
            predicted = _snap_to_words(predicted, label["words"])
        by_outcome = {FOUND: true & predicted, MISSED: true - predicted, WRONG: predicted - true}
        return Counter((name, outcome) for outcome, entities in by_outcome.items() for _, _, name in entities)

    def is_correct(self, result: Result, label: Any) -> bool:
        return all(outcome == FOUND for _, outcome in self.row_outcomes(result, label))

    def compute_metrics(self, outcomes: Counter[Any], rows: int) -> Metrics:
        return entity_metrics(outcomes, [tag.removeprefix("B-") for tag in self.names if tag.startswith("B-")])

    def metric_names(self, labels: Sequence[str]) -> list[str]:
        """Returns the names of the metrics. `labels` are entity types, such as "PER", and not tags."""
        return list(entity_metrics({}, labels))


def _as_set(entities: Sequence[Any]) -> set[Entity]:
    return {(entity["start"], entity["end"], entity["label"]) for entity in entities}


def _snap_to_words(entities: set[Entity], word_starts: list[int]) -> set[Entity]:
    """Moves each entity's borders to those of the words that start inside it, and drops it if no word does.

    That matches the usual way to measure with seqeval, in which a word takes its first token's tag.
    """
    snapped = set()
    for start, end, name in entities:
        first = bisect_left(word_starts, start)
        stop = bisect_left(word_starts, end)
        if first < stop:
            snapped.add((word_starts[first], word_starts[stop] - 1, name))
    return snapped
