"""The objectives of a classifier: one class for a row, a set of labels, or a number."""

from __future__ import annotations

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sparkhf.errors import UsageError, did_you_mean, quote_names
from sparkhf.tasks.base import Prepared
from sparkhf.tasks.objectives import metrics
from sparkhf.tasks.objectives.base import Objective, ValidationTotals
from sparkhf.tasks.objectives.metrics import FOUND, MISSED, WRONG, Metrics

if TYPE_CHECKING:
    from torch import Tensor


class ClassifierObjective(Objective):
    """An objective for one vector of logits a row. It takes the outcomes of a whole batch straight from the logits."""

    validates_whole_rows = False

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(names)
        self.weights = dict.fromkeys(names, 1.0)

    def set_class_weights(self, asked: str | Mapping[str, float], counts: Mapping[str, int], rows: int) -> None:
        if isinstance(asked, str):
            asked = {name: self._balanced_weight(count, rows, len(counts)) for name, count in counts.items()}
        for name in asked:
            if name not in self.weights:
                raise UsageError(
                    f'"class_weights" names "{name}", which is not a label.{did_you_mean(name, self.names)} '
                    f"The labels are {quote_names(self.names)}."
                )
        self.weights.update(asked)

    def _balanced_weight(self, count: int, rows: int, classes: int) -> float:
        """Returns the weight of a class that `count` of the rows have, as scikit-learn's "balanced" does."""
        return rows / (classes * count)

    def validate(
        self, task: Any, inputs: Sequence[Prepared], logits: Tensor, labels: Sequence[Any]
    ) -> ValidationTotals:
        outcomes = Counter(self.outcomes(logits.cpu().numpy(), labels))
        loss = float(self.loss(logits, labels, weighted=False))
        return ValidationTotals(loss, len(labels), outcomes)

    @abstractmethod
    def outcomes(self, logits: np.ndarray, labels: Sequence[Any]) -> Iterator[Any]:
        """Yields the outcomes of a batch, which `compute_metrics` takes once they are counted."""


class Classes(ClassifierObjective):
    """Cross-entropy over classes. A label is a class's name, and an outcome is the true and the predicted name."""

    problem_type = "single_label_classification"

    def loss_weight(self, target: str) -> float:
        return self.weights[target]

    def loss(self, logits: Tensor, labels: Sequence[str], weighted: bool) -> Tensor:
        from torch.nn import functional

        targets = logits.new_tensor([self.label_ids[label] for label in labels]).long()
        weights = logits.new_tensor(list(self.weights.values())) if weighted else None
        return functional.cross_entropy(logits, targets, weights, reduction="sum")

    def outcomes(self, logits: np.ndarray, labels: Sequence[str]) -> Iterator[Any]:
        predicted = [self.names[index] for index in logits.argmax(axis=1)]
        return zip(labels, predicted, strict=True)

    def compute_metrics(self, outcomes: Counter[Any], rows: int) -> Metrics:
        return metrics.class_metrics(outcomes, self.names)

    @classmethod
    def metric_names(cls, labels: Sequence[str]) -> list[str]:
        one_right_row = {(labels[0], labels[0]): 1}
        return ["loss", *metrics.class_metrics(one_right_row, labels)]


class LabelSets(ClassifierObjective):
    """Binary cross-entropy for each label. A row has a list of names, and a label's weight counts where it is true."""

    problem_type = "multi_label_classification"
    # The outcome of a row whose predicted labels are exactly its true ones.
    ALL_RIGHT = "all right"

    def _balanced_weight(self, count: int, rows: int, classes: int) -> float:
        """Returns the ratio of the rows without the label to those with it, as torch's `pos_weight` wants."""
        return max(rows - count, 1) / count

    def loss(self, logits: Tensor, labels: Sequence[list[str]], weighted: bool) -> Tensor:
        from torch.nn import functional

        targets = logits.new_zeros(logits.shape)
        for row, names in enumerate(labels):
            targets[row, [self.label_ids[name] for name in names]] = 1
        weights = logits.new_tensor(list(self.weights.values())) if weighted else None
        total = functional.binary_cross_entropy_with_logits(logits, targets, pos_weight=weights, reduction="sum")
        return total / len(self.names)

    def outcomes(self, logits: np.ndarray, labels: Sequence[list[str]]) -> Iterator[Any]:
        for row_logits, names in zip(logits, labels, strict=True):
            true = set(names)
            predicted = {self.names[index] for index in np.flatnonzero(row_logits >= 0)}
            yield from ((name, FOUND) for name in true & predicted)
            yield from ((name, MISSED) for name in true - predicted)
            yield from ((name, WRONG) for name in predicted - true)
            if true == predicted:
                yield self.ALL_RIGHT

    def compute_metrics(self, outcomes: Counter[Any], rows: int) -> Metrics:
        by_label = {outcome: count for outcome, count in outcomes.items() if outcome != self.ALL_RIGHT}
        return metrics.label_set_metrics(by_label, self.names, accuracy=outcomes[self.ALL_RIGHT] / rows)

    @classmethod
    def metric_names(cls, labels: Sequence[str]) -> list[str]:
        return ["loss", *metrics.label_set_metrics({}, labels, accuracy=0)]


class Numbers(ClassifierObjective):
    """Squared error, for regression. A label is a float, and an outcome is the true and the predicted number."""

    problem_type = "regression"

    def set_class_weights(self, asked: str | Mapping[str, float], counts: Mapping[str, int], rows: int) -> None:
        raise UsageError('"class_weights" does not apply to regression, and the labels are numbers.')

    def loss(self, logits: Tensor, labels: Sequence[float], weighted: bool) -> Tensor:
        return (logits[:, 0] - logits.new_tensor(labels)).square().sum()

    def outcomes(self, logits: np.ndarray, labels: Sequence[float]) -> Iterator[Any]:
        return zip(labels, logits[:, 0].tolist(), strict=True)

    def compute_metrics(self, outcomes: Counter[Any], rows: int) -> Metrics:
        import pandas as pd

        pairs = pd.DataFrame(outcomes.elements(), columns=["true", "predicted"])
        errors = pairs["true"] - pairs["predicted"]
        return metrics.number_metrics(
            squared_error=float((errors**2).mean()),
            absolute_error=float(errors.abs().mean()),
            pearson=float(pairs.corr("pearson")["true"]["predicted"]),
            spearman=float(pairs.corr("spearman")["true"]["predicted"]),
        )

    @classmethod
    def metric_names(cls, labels: Sequence[str]) -> list[str]:
        return ["loss", *metrics.number_metrics(0, 0, 0, 0)]


# By the setting "problem", which is read from the labels unless the user gives it.
OBJECTIVES: dict[str, type[Objective]] = {"classification": Classes, "multi-label": LabelSets, "regression": Numbers}
