"""What training and evaluation ask of a task's objective: its loss, and the metrics that it is measured by."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from sparkhf.errors import RowError, UsageError, did_you_mean, quote_names
from sparkhf.settings.threshold import ThresholdGoal
from sparkhf.tasks.base import PER_TOKEN, Prepared, Result, Row
from sparkhf.tasks.objectives.metrics import LOWER_IS_BETTER, Metrics, WeightedMetric

if TYPE_CHECKING:
    from torch import Tensor

# A training row: its model inputs, and the target of each.
Example = tuple[Prepared, list[Any]]


@dataclass
class ValidationTotals:
    """Sums over some validation rows. The totals of several batches or ranks add up with `+`."""

    loss: float = 0.0
    weight: float = 0.0  # What the loss is divided by to give its mean.
    outcomes: Counter[Any] = field(default_factory=Counter)
    records: list[Any] = field(default_factory=list)  # What a metric needs that is no sum, such as each row's score.

    def __add__(self, other: ValidationTotals) -> ValidationTotals:
        return ValidationTotals(
            self.loss + other.loss,
            self.weight + other.weight,
            self.outcomes + other.outcomes,
            self.records + other.records,
        )


class Objective(ABC):
    """The loss and the metrics of a trainable task. The driver builds one, and pickles it for the ranks.

    A *label* is what the task's label reader gives for a row. A *target* is what the loss takes for one model input,
    and by default it is the row's label. *Outcomes* are counts and sums, never negative, from which the metrics are
    computed. They can be added up over rows, ranks and Spark tasks.

    A subclass defines `loss`, `row_outcomes`, `compute_metrics` and `metric_names`.

    Args:
        names: The name of each output of the model's head, in order.
    """

    # The value for `problem_type` in the trained model's config.
    problem_type: ClassVar[str | None] = None
    # The metric that picks the best epoch and decides a promotion, unless the user names another.
    default_metric: ClassVar[str] = "loss"
    # Its metrics for which lower is better, if LOWER_IS_BETTER lacks them. A name has one direction in all objectives.
    # A name such as "error" also covers that metric of each label, such as "error/spam".
    lower_is_better: ClassVar[tuple[str, ...]] = ()
    # Whether a row is trained on as several model inputs. Each target is then a list of integers.
    trains_on_windows: ClassVar[bool] = False
    # Whether the ranks get a row's texts as they are, and tokenize them.
    trains_on_whole_rows: ClassVar[bool] = False
    # Whether `validate` gets whole rows and their labels, and not single model inputs and their targets.
    validates_whole_rows: ClassVar[bool] = True
    # After each epoch, about this many of the validation rows are measured at most. The final metrics are of all.
    epoch_validation_rows: ClassVar[int] = 100_000
    # Whether the metrics are of queries, so that the rows with the same first text must be measured together.
    measures_queries: ClassVar[bool] = False
    # The class that a classifier's "f1" and the like are about.
    positive_label: str | None = None

    def __init_subclass__(cls) -> None:
        LOWER_IS_BETTER.update(cls.lower_is_better)

    def __init__(self, names: Sequence[str] = ()) -> None:
        self.names = list(names)
        self.label_ids = {name: index for index, name in enumerate(names)}

    @abstractmethod
    def loss(self, logits: Tensor, labels: Sequence[Any], weighted: bool) -> Tensor:
        """Returns the sum of the losses of a batch, given the target of each model input in `labels`.

        Class weights, if the objective has any, apply only if `weighted` is true.
        """

    def row_outcomes(self, result: Result, label: Any) -> Counter[Any]:
        """Compares the task's result for one row with the row's label. A key is a text or a tuple of texts."""
        raise NotImplementedError(f"{type(self).__name__} must define row_outcomes.")

    @abstractmethod
    def compute_metrics(self, outcomes: Counter[Any], rows: int) -> Metrics:
        """Returns the metrics of that many rows, from the sum of their outcomes."""

    def validation_metrics(self, totals: ValidationTotals, rows: int) -> Metrics:
        """Returns the metrics after an epoch, from the sum of what `validate` gave for that many rows."""
        return self.compute_metrics(totals.outcomes, rows)

    @property
    def main_metric(self) -> str:
        """The metric that `evaluate` and `compare` give an interval for, unless the user names another."""
        return self.default_metric

    def is_correct(self, result: Result, label: Any) -> bool | None:
        """Returns whether a row's result is entirely right, or None if this kind of result is never simply that."""
        return None

    def record(self, metric: str, result: Result, label: Any) -> Any:
        """Returns the little that `weighted_metric` needs of one row, or None if it does not count for `metric`."""
        return self.row_outcomes(result, label)

    def weighted_metric(self, metric: str, records: Sequence[Any]) -> WeightedMetric:
        """Returns the function by which the rows with these records are resampled."""
        key_numbers: dict[Any, int] = {}
        entries = [
            (row, key_numbers.setdefault(key, len(key_numbers)), count)
            for row, outcomes in enumerate(records)
            for key, count in outcomes.items()
        ]
        rows, keys = np.array([entry[:2] for entry in entries], np.int64).reshape(-1, 2).T
        counts = np.array([count for _, _, count in entries], np.float64)

        def measure(weights: np.ndarray) -> float | None:
            sums = np.bincount(keys, counts * weights[rows]).tolist()
            outcomes = Counter({key: total for key, total in zip(key_numbers, sums, strict=True) if total})
            return self.compute_metrics(outcomes, round(weights.sum())).get(metric)

        return measure

    @abstractmethod
    def metric_names(self, labels: Sequence[str]) -> list[str]:
        """Returns the metrics that a user can choose from, for a model with these labels."""

    def check_metric(self, metric: str, problem: str, labels: Sequence[str]) -> None:
        """Raises UsageError unless `metric` is one of `metric_names`."""
        known = self.metric_names(labels)
        if metric not in known:
            raise UsageError(
                f'There is no metric "{metric}" for {problem}.{did_you_mean(metric, known)} '
                f"Use {quote_names(known, 16)}."
            )

    @classmethod  # noqa: B027 - Most objectives need no package.
    def require_packages(cls) -> None:
        """Raises UsageError if a package that the metrics need is not installed."""

    def config(self) -> dict[str, Any]:
        """Returns the entries to write into the model's config.json before training. They size its new head."""
        return {"problem_type": self.problem_type, "id2label": dict(enumerate(self.names)), "label2id": self.label_ids}

    def set_class_weights(self, asked: str | Mapping[str, float], counts: Mapping[str, int], rows: int) -> None:
        """Applies the setting "class_weights", given how many of the training `rows` have each label."""
        raise UsageError('"class_weights" does not apply to this task. It is for text and image classification.')

    def set_positive_label(self, label: str) -> None:
        """Applies the setting "positive_label"."""
        raise UsageError('"positive_label" applies only to a classifier that gives each row one label.')

    def set_threshold(self, goal: ThresholdGoal) -> None:
        """Applies the training setting "threshold"."""
        raise UsageError('"threshold" applies only to two-label and multi-label classifiers.')

    def examples(self, task: Any, rows: Sequence[Row], labels: Sequence[Any]) -> Iterator[Example | None]:
        """Yields each row's model inputs and their targets, or None for a row that cannot be trained on."""
        for prepared, label in zip(task.prepare(rows), labels, strict=True):
            if isinstance(prepared, RowError):
                yield None
                continue
            try:
                yield prepared, self.targets(task, prepared, label)
            except RowError:
                yield None

    def targets(self, task: Any, prepared: Prepared, label: Any) -> list[Any]:
        """Returns the target of each of a row's model inputs. Raises RowError if the label does not fit the row."""
        return [label]

    def loss_weight(self, target: Any) -> float:
        """Returns what a model input with this target counts for in the mean loss of a step."""
        return 1.0

    def validate(
        self, task: Any, inputs: Sequence[Prepared], logits: Tensor, labels: Sequence[Any]
    ) -> ValidationTotals:
        """Returns the loss and the outcomes of some validation rows. The task decodes their logits as in scoring."""
        totals = ValidationTotals()
        output_counts = [_output_count(task, prepared) for prepared in inputs]
        for prepared, row_logits, label in zip(inputs, logits.split(output_counts), labels, strict=True):
            (result,) = task.decode([prepared], [row_logits.cpu().numpy()])
            totals.outcomes.update(self.row_outcomes(result, label))
            try:
                targets = self.targets(task, prepared, label)
            except RowError:
                continue
            totals.loss += float(self.loss(row_logits, targets, weighted=False))
            totals.weight += sum(map(self.loss_weight, targets))
        return totals


def _output_count(task: Any, prepared: Prepared) -> int:
    """Returns how many vectors of logits the model gives for one row."""
    if task.reads in PER_TOKEN:
        return sum(model_input.size for model_input in prepared.model_inputs)
    return len(prepared.model_inputs)
