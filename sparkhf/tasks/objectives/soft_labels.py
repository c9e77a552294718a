"""The objective of a classifier that learns the probabilities of classes, as a student does from its teacher."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from sparkhf.tasks.objectives.classification import Classes

if TYPE_CHECKING:
    from torch import Tensor

# A training row has the name and the probability of each class. A validation row has only its most probable class.
Target = Sequence[tuple[str, float]] | str


class SoftClasses(Classes):
    """Cross-entropy against soft labels. The metrics are those of `Classes`."""

    def loss_weight(self, target: Target) -> float:
        return sum(self.weights[name] * probability for name, probability in _list_probabilities(target))

    def loss(self, logits: Tensor, labels: Sequence[Target], weighted: bool) -> Tensor:
        from torch.nn import functional

        probabilities = np.zeros((len(labels), len(self.names)), np.float32)
        for row, target in enumerate(labels):
            for name, probability in _list_probabilities(target):
                probabilities[row, self.label_ids[name]] = probability
        weights = logits.new_tensor(list(self.weights.values())) if weighted else None
        return functional.cross_entropy(logits, logits.new_tensor(probabilities), weights, reduction="sum")


def _list_probabilities(target: Target) -> Sequence[tuple[str, float]]:
    return [(target, 1.0)] if isinstance(target, str) else target
