"""What training and evaluation ask of a task's label reader."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pyspark.sql import Column, DataFrame, Row
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError, quote_names
from sparkhf.settings.training import LabelSettings
from sparkhf.spark.io.cells import default_columns
from sparkhf.spark.io.columns import find_column
from sparkhf.spark.io.tables import Input
from sparkhf.spark.labels.findings import Findings
from sparkhf.spark.labels.model_run import ModelRun
from sparkhf.spark.labels.outcomes import sum_outcomes
from sparkhf.tasks.base import Columns
from sparkhf.tasks.objectives.base import Objective
from sparkhf.tasks.parts import ModelParts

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
        probabilities: For soft labels, each row's map of classes to probabilities, which training learns in place of
            `value`. It is evaluated on the table's own column.
    """

    problem: str
    value: Column
    minus_one: str = "auto"
    names: list[str] = field(default_factory=list)
    numbers: dict[str, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    given_names: list[str] = field(default_factory=list)
    classes: Column | None = None
    probabilities: Column | None = None

    def name_of(self, label: str) -> str:
        """Returns the name of a class that the user gives by its name, or as the table holds it, such as "1"."""
        if label in self.names:
            return label
        number = {"false": "0", "true": "1"}.get(label.lower(), label)
        return next((name for name, each in self.numbers.items() if str(each) == number), label)


class LabelReader(ABC):
    """Reads a task's labels from a table, builds its objective from them, and adds up its metrics in Spark.

    A subclass must define only `read`. The other methods have defaults that go through the task's `objective`.

    Args:
        task: The task. Before training it may be only the task's class, since the model has no head for it yet.

    Attributes:
        warnings: What `score` has found that the user should know.
    """

    def __init__(self, task: Any) -> None:
        self.task = task
        self.warnings: list[str] = []

    @property
    def model_labels(self) -> Sequence[str]:
        """The labels that the model can give."""
        return self.task.labels

    def input_columns(self, template: str | None) -> Columns:
        """Returns the input columns of a labelled table. An opened task knows its template, and a class does not."""
        if isinstance(self.task, type) and template is not None:
            return self.task.columns.with_template(template)  # type: ignore[attr-defined]
        return self.task.columns

    def find_problem(self, source: Input, settings: LabelSettings) -> str | None:
        """Returns the kind of labels, or None to leave that to `read`. The `settings` have their columns filled in."""
        if self.task.problem and settings.problem not in (None, self.task.problem):
            raise UsageError(f'"problem" does not apply to {self.task.name}.')
        return self.task.problem

    @abstractmethod
    def read(self, rows: DataFrame, settings: LabelSettings, description: str) -> Labels:
        """Checks the column "label" of `rows`, and returns how to read it.

        `description` starts an error about the column, as in 'Column "stars" of reviews'.
        """

    def default_metric(self, source: Input, settings: LabelSettings) -> str:
        """Returns the metric that picks the best epoch and decides a promotion, for a user who names none."""
        return self.objective_class(str(settings.problem)).default_metric

    def default_label(self, source: Input, trained_on: str | None, column_count: int) -> str:
        """Returns the label column for a user who names none: the one that the model was trained on, or a usual one."""
        candidates = [[name] for name in (trained_on, *self.task.usual_labels) if name]
        return default_columns(source, candidates)[0]

    def select_label(self, source: Input, name: str, cells: Sequence[Column]) -> Column:
        """Returns the user's label column. `cells` are the row's inputs."""
        return find_column(source, name)

    def held_out_by(self, cells: Sequence[Column]) -> Sequence[Column]:
        """Returns those of a row's inputs that decide whether it is held out."""
        return cells

    def arrange(self, selected: DataFrame, input_columns: Sequence[str]) -> DataFrame:
        """Returns the rows that the model reads, given the table's with their `input_columns` and their "label"."""
        return selected

    def objective_class(self, problem: str) -> type[Objective]:
        """Returns the class of the objective for this kind of labels."""
        return self.task.objective

    def build_objective(self, rows: DataFrame, labels: Labels, parts: ModelParts) -> Objective:
        """Returns the objective for the training `rows`. `parts` are those of the model that training starts from."""
        return self.objective_class(labels.problem)(labels.names)

    def training_warnings(self, rows: DataFrame) -> list[str]:
        """Returns warnings about the training rows, which may depend on the model."""
        return []

    def model_problem(self) -> str | None:
        """Returns the kind of labels that the task's model predicts, or None if it can be measured on several."""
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

    def set_query_prefix(self, prefix: str) -> None:
        """Applies the setting "query_prefix"."""
        raise UsageError(f'"query_prefix" applies only to feature-extraction, and the task is {self.task.name}.')

    def objective_of_model(self, problem: str) -> Objective:
        """Returns the objective that measures the task's model on this kind of labels."""
        objective_class = self.objective_class(problem)
        return objective_class(self.model_labels) if self.model_labels else objective_class()

    def score(self, rows: DataFrame, input_columns: Sequence[str], run: ModelRun, objective: Objective) -> DataFrame:
        """Returns the rows with the model's "result", which has at least the fields "truncated" and "error"."""
        cells = [sql.col(name) for name in input_columns]
        return run.add_results(rows, lambda accumulator: run.predict(cells, accumulator))

    def to_units(self, rows: DataFrame, objective: Objective) -> DataFrame:
        """Returns what the metrics average over, given the scored rows in that form. See findings.py."""
        return rows

    def compute_metrics(self, units: DataFrame, objective: Objective) -> dict[str, Findings]:
        """Returns the findings of each slice."""
        return {
            slice_name: Findings(objective.compute_metrics(outcomes, count))
            for slice_name, (outcomes, count) in sum_outcomes(units, objective).items()
        }

    def is_correct(self, result: Column, true: Column, objective: Objective) -> Column | None:
        """Returns whether a row's result is entirely right, or None if such results are never simply that."""

        def judge(row_result: Any, label: Any) -> bool | None:
            if row_result["error"] is not None:
                return None
            values = Row(result=row_result, label=label).asDict(recursive=True)
            return objective.is_correct(values["result"], values["label"])

        return sql.udf(judge, "boolean", useArrow=False)(result, true)

    def shown_label(self, true: Column) -> Column:
        """Returns a row's label as `rows_output` shows it."""
        return true
