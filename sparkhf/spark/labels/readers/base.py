"""What training and evaluation ask of a task's label reader."""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame

from sparkhf.errors import UsageError, quote_names
from sparkhf.settings.training import LabelSettings
from sparkhf.spark.io.cells import default_columns
from sparkhf.spark.io.columns import find_column
from sparkhf.spark.io.tables import Input
from sparkhf.spark.udf.models import DeployedModel
from sparkhf.tasks.objectives.base import Objective
from sparkhf.tasks.objectives.metrics import Counts, Metrics

MAX_LABELS = 50_000


@dataclass(frozen=True)
class Labels:
    """What a reader has made of a table's label column.

    Attributes:
        problem: The kind of labels, such as "classification" or "entities".
        value: Each row's label in the form that the objective takes, or null for an unlabelled row.
        minus_one: What the label -1 means: "label" or "unlabelled". It stays "auto" for labels that are not numbers.
        names: A name for each output of the model's head, in order, such as ["ham", "spam"].
        numbers: If the table holds its classes as numbers, the number of each name, such as {"ham": 0, "spam": 1}.
        warnings: What the user should know about the labels.
        given_names: The names that the user supplied, in "label_names" or in the column's metadata. Training stores
            them with the model. `train` and `promote` pass them to the reader as "label_names" for a validation table
            that has no names of its own. `evaluate` does not.
        classes: For labels that are made of classes, an expression for the array of class names in one row. It is
            evaluated on rows whose column "label" holds `value`. Other labels, such as numbers, have None.
    """

    problem: str
    value: Column
    minus_one: str = "auto"
    names: list[str] = field(default_factory=list)
    numbers: dict[str, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    given_names: list[str] = field(default_factory=list)
    classes: Column | None = None


class LabelReader(ABC):
    """Reads a task's labels from a table, builds its objective from them, and adds up its metrics in Spark.

    A subclass must define only `read`. The other methods have defaults that go through the task's `objective`.

    Args:
        task: The task. Before training it may be only the task's class, since the model has no head for it yet.
    """

    def __init__(self, task: Any) -> None:
        self.task = task

    @abstractmethod
    def read(self, rows: DataFrame, settings: LabelSettings, description: str) -> Labels:
        """Checks the column "label" of `rows`, and returns how to read it.

        `description` starts an error about the column, as in 'Column "stars" of reviews'.
        """

    def default_label(self, source: Input, trained_on: str | None) -> str:
        """Returns the label column for a user who names none: the one that the model was trained on, or a usual one."""
        candidates = [[name] for name in (trained_on, *self.task.usual_labels) if name]
        return default_columns(source, candidates)[0]

    def select_label(self, source: Input, name: str, cells: Sequence[Column]) -> Column:
        """Returns the user's label column. `cells` are the row's inputs."""
        return find_column(source, name)

    def objective_class(self, problem: str) -> type[Objective]:
        """Returns the class of the objective for this kind of labels."""
        return self.task.objective

    def build_objective(self, rows: DataFrame, labels: Labels, config: Any) -> Objective:
        """Returns the objective for the training `rows`. `config` is that of the model that training starts from."""
        return self.objective_class(labels.problem)(labels.names)

    def training_warnings(self, rows: DataFrame) -> list[str]:
        """Returns warnings about the training rows, which may depend on the model."""
        return []

    def model_problem(self) -> str:
        """Returns the kind of labels that the task's model predicts."""
        return self.task.problem

    def check_model_labels(self, labels: Labels, model_name: str) -> None:
        """Raises UsageError if the model's outputs do not mean what the labels' `names` say.

        It is called for labels without `classes`. Classes are matched to the model's by name, in any order.
        """
        if labels.names and labels.names != list(self.task.labels):
            raise UsageError(
                f"{model_name} has the outputs {quote_names(self.task.labels) or '(no names)'}, and the labels are for "
                f"{quote_names(labels.names)}. They must be the same, and in the same order. If the table does not "
                'name its labels, give the names with "label_names".'
            )

    def rename_classes(self, label: Column, names: Mapping[str, str]) -> Column:
        """Returns the label with each class under the model's name for it. Only labels with `classes` need this."""
        raise NotImplementedError(f"{type(self).__name__} gives classes, so it must define rename_classes.")

    def predict(self, model: DeployedModel, cells: Sequence[Column], accumulator: Any) -> Column:
        """Returns the column of the model's results. Workers report their progress to the `accumulator`."""
        return model.udf(deterministic=False, worker_metrics=accumulator)(*cells)

    def compute_metrics(self, scored: DataFrame) -> tuple[Metrics, Counts]:
        """Returns the metrics and any confusion matrix. `scored` has the results' fields and the `true` label."""
        objective_class = self.objective_class(self.model_problem())
        objective = objective_class(self.task.labels) if self.task.labels else objective_class()
        return objective.compute_metrics(sum_outcomes(scored, objective), scored.count()), {}


def sum_outcomes(scored: DataFrame, objective: Objective) -> Counter[Any]:
    """Compares each row's result with its `true` label on the executors, and returns the sum of the outcomes."""

    def sum_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        outcomes = Counter[Any]()
        for batch in batches:
            for row in batch.to_pylist():
                outcomes.update(objective.row_outcomes(row, row["true"]))
        yield pa.RecordBatch.from_pydict({"outcomes": [json.dumps(list(outcomes.items()))]})

    total = Counter[Any]()
    for partition in scored.mapInArrow(sum_partition, "outcomes string").collect():
        for key, count in json.loads(partition.outcomes):
            total[key if isinstance(key, str) else tuple(key)] += count
    return total
