"""What training and evaluation ask of a task's label reader."""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.settings.training import LabelSettings
from sparkhf.spark.io.cells import default_columns
from sparkhf.spark.io.columns import find_column
from sparkhf.spark.io.tables import Input
from sparkhf.spark.udf.predict import DeployedModel
from sparkhf.tasks.objectives.base import Objective
from sparkhf.tasks.objectives.metrics import Counts, Metrics

MAX_LABELS = 50_000


@dataclass(frozen=True)
class Labels:
    """What a reader has made of a table's label column.

    Attributes:
        problem: The kind of labels, such as "classification" or "entities".
        value: Each row's label in the form that the objective takes, or null for an unlabelled row.
        minus_one: What the label -1 was taken for: "label" or "unlabelled", or "auto" if the question did not arise.
        names: The classes, in the order of the model's outputs.
        numbers: The number that stands for each class in the table, if it holds numbers.
        warnings: What the user should know about the labels.
        given_names: The names from the setting "label_names" or from the column's metadata.
        classes: An array of the classes that a row has, once `value` is its column "label". None if there are none.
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
        task: The task, or only its class where the model has no head for it yet.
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

    def rename_classes(self, label: Column, names: Mapping[str, str]) -> Column:
        """Returns the label with each class under the model's name for it. Only labels with `classes` need this."""
        raise NotImplementedError(f"{type(self).__name__} gives classes, so it must define rename_classes.")

    def predict(self, model: DeployedModel, cells: Sequence[Column], accumulator: Any) -> Column:
        """Returns the struct of results that the labels are compared with."""
        return model.udf(deterministic=False, worker_metrics=accumulator)(*cells)

    def compute_metrics(self, scored: DataFrame) -> tuple[Metrics, Counts]:
        """Returns the metrics and any confusion matrix. `scored` has the results' fields and the `true` label."""
        objective = self.objective_class(self.model_problem())()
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


def map_values(key: Column, mapping: Mapping[str, str]) -> Column:
    """Returns `mapping[key]` as a column. The mapping must have every key that occurs."""
    # Spark searches a map entry by entry, so the two usual mappings do without one.
    if all(old == new for old, new in mapping.items()):
        return key
    indices = [str(index) for index in range(len(mapping))]
    if mapping.keys() == set(indices):
        values = sql.from_json(sql.lit(json.dumps([mapping[index] for index in indices])), "array<string>")
        return values[key.cast("int")]
    return sql.from_json(sql.lit(json.dumps(mapping)), "map<string,string>")[key]


def in_model_order(names: Sequence[str], config: Any) -> list[str]:
    """Returns the names in the order of the starting model's head, if that has just these labels, and else as given."""
    by_folded_name = {name.casefold(): name for name in names}
    model_labels = [str(name).casefold() for _, name in sorted(config.id2label.items())]
    if len(by_folded_name) == len(names) and sorted(model_labels) == sorted(by_folded_name):
        return [by_folded_name[name] for name in model_labels]
    return list(names)


def find_field(struct: Any, candidates: Sequence[str]) -> str | None:
    """Returns the first of the lower-case `candidates` that a struct type has as a field, in any letter case."""
    fields = {name.lower() for name in struct.names}
    return next((name for name in candidates if name in fields), None)
