"""What a model is trained towards. A classifier's is one class, a set of labels, or a number."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from sparkhf.errors import RowError, UsageError, did_you_mean, quote_names
from sparkhf.tasks.base import Prepared, Row
from sparkhf.tasks.objectives import metrics
from sparkhf.tasks.objectives.metrics import FOUND, MISSED, WRONG, Metrics

if TYPE_CHECKING:
    from torch import Tensor

Example = tuple[Prepared, list[Any]]


@dataclass
class ValidationTotals:
    """Sums over some validation rows."""

    loss: float = 0.0
    weight: float = 0.0
    outcomes: Counter[Any] = field(default_factory=Counter)

    def __add__(self, other: ValidationTotals) -> ValidationTotals:
        return ValidationTotals(self.loss + other.loss, self.weight + other.weight, self.outcomes + other.outcomes)


class Objective(ABC):
    problem_type: ClassVar[str | None] = None  # as transformers calls it
    trains_on_windows: ClassVar[bool] = False  # a row is trained on in pieces, each with a list of numbers for a target
    validates_whole_rows: ClassVar[bool] = False

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self.places = {name: place for place, name in enumerate(names)}
        self.weights = dict.fromkeys(names, 1.0)

    def set_class_weights(self, asked: str | Mapping[str, float], counts: Mapping[str, int], rows: int) -> None:
        """Sets class weights, given how many of the training rows have each label."""
        if isinstance(asked, str):
            asked = {name: self._balanced(count, rows, len(counts)) for name, count in counts.items()}
        for name in asked.keys() - self.weights.keys():
            raise UsageError(
                f'"class_weights" names "{name}", which is no label.{did_you_mean(name, self.names)} '
                f"The labels are {quote_names(self.names)}."
            )
        self.weights.update(asked)

    def _balanced(self, count: int, rows: int, classes: int) -> float:
        return rows / (classes * count)

    def examples(self, task: Any, rows: Sequence[Row], labels: Sequence[Any]) -> Iterator[Example | None]:
        """Each row with the targets of its pieces; None for one that cannot be trained on."""
        for one, label in zip(task.prepare(rows), labels, strict=True):
            try:
                yield None if isinstance(one, RowError) else (one, self.targets(task, one, label))
            except RowError:
                yield None

    def targets(self, task: Any, prepared: Prepared, label: Any) -> list[Any]:
        """What `loss_weight` and `loss` take for each piece. Raises RowError if the label does not fit the input."""
        return [label]

    def loss_weight(self, label: Any) -> float:
        """What a row counts for in the mean of a step's weighted losses."""
        return 1.0

    def config(self) -> dict[str, Any]:
        return {"problem_type": self.problem_type, "id2label": dict(enumerate(self.names)), "label2id": self.places}

    @abstractmethod
    def loss(self, logits: Tensor, labels: Sequence[Any], weighted: bool) -> Tensor:
        """Summed over the rows."""

    @abstractmethod
    def validate(
        self, task: Any, inputs: Sequence[Prepared], logits: Tensor, labels: Sequence[Any]
    ) -> ValidationTotals: ...

    @abstractmethod
    def compute_metrics(self, outcomes: Counter[Any], rows: int) -> Metrics: ...


class RowObjective(Objective):
    """A row's label is a name, a list of names or a float."""

    def validate(
        self, task: Any, inputs: Sequence[Prepared], logits: Tensor, labels: Sequence[Any]
    ) -> ValidationTotals:
        outcomes = Counter(self.outcomes(logits.cpu().numpy(), labels))
        return ValidationTotals(float(self.loss(logits, labels, weighted=False)), len(labels), outcomes)

    @abstractmethod
    def outcomes(self, logits: np.ndarray, labels: Sequence[Any]) -> Iterator[Any]:
        """What `compute_metrics` needs to have counted of these rows."""


class Classes(RowObjective):
    problem_type = "single_label_classification"

    def loss_weight(self, label: str) -> float:
        return self.weights[label]

    def loss(self, logits: Tensor, labels: Sequence[str], weighted: bool) -> Tensor:
        from torch.nn import functional

        targets = logits.new_tensor([self.places[label] for label in labels]).long()
        weights = logits.new_tensor(list(self.weights.values())) if weighted else None
        return functional.cross_entropy(logits, targets, weights, reduction="sum")

    def outcomes(self, logits: np.ndarray, labels: Sequence[str]) -> Iterator[Any]:
        return zip(labels, (self.names[place] for place in logits.argmax(axis=1)), strict=True)

    def compute_metrics(self, outcomes: Counter[Any], rows: int) -> Metrics:
        return metrics.class_metrics(outcomes, self.names)


class LabelSets(RowObjective):
    """A label's weight counts for the rows that have it."""

    problem_type = "multi_label_classification"
    ALL_RIGHT = "all right"

    def _balanced(self, count: int, rows: int, classes: int) -> float:
        return max(rows - count, 1) / count

    def loss(self, logits: Tensor, labels: Sequence[list[str]], weighted: bool) -> Tensor:
        from torch.nn import functional

        targets = logits.new_zeros(logits.shape)
        for row, names in enumerate(labels):
            targets[row, [self.places[name] for name in names]] = 1
        weights = logits.new_tensor(list(self.weights.values())) if weighted else None
        total = functional.binary_cross_entropy_with_logits(logits, targets, pos_weight=weights, reduction="sum")
        return total / len(self.names)

    def outcomes(self, logits: np.ndarray, labels: Sequence[list[str]]) -> Iterator[Any]:
        for row, names in zip(logits, labels, strict=True):
            true = set(names)
            given = {self.names[place] for place in np.flatnonzero(row >= 0)}
            for how, these in ((FOUND, true & given), (MISSED, true - given), (WRONG, given - true)):
                yield from ((name, how) for name in these)
            if true == given:
                yield self.ALL_RIGHT

    def compute_metrics(self, outcomes: Counter[Any], rows: int) -> Metrics:
        by_label = {outcome: count for outcome, count in outcomes.items() if outcome != self.ALL_RIGHT}
        return metrics.label_set_metrics(by_label, self.names, outcomes[self.ALL_RIGHT] / rows)


class Numbers(RowObjective):
    problem_type = "regression"

    def set_class_weights(self, asked: str | Mapping[str, float], counts: Mapping[str, int], rows: int) -> None:
        raise UsageError('"class_weights" does not apply to regression, and the labels are numbers.')

    def loss(self, logits: Tensor, labels: Sequence[float], weighted: bool) -> Tensor:
        return (logits[:, 0] - logits.new_tensor(labels)).square().sum()

    def outcomes(self, logits: np.ndarray, labels: Sequence[float]) -> Iterator[Any]:
        return zip(labels, logits[:, 0].tolist(), strict=True)

    def compute_metrics(self, outcomes: Counter[Any], rows: int) -> Metrics:
        import pandas as pd

        pairs = pd.DataFrame(outcomes.elements())
        errors = pairs[0] - pairs[1]
        pearson, spearman = (float(pairs.corr(method)[0][1]) for method in ("pearson", "spearman"))
        return metrics.number_metrics(float((errors**2).mean()), float(errors.abs().mean()), pearson, spearman)


OBJECTIVES: dict[str, type[Objective]] = {"classification": Classes, "multi-label": LabelSets, "regression": Numbers}
