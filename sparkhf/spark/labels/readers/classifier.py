"""The label reader of classifiers. The column's type decides between classes, sets of labels and regression."""

from collections.abc import Mapping

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.types import ArrayType, BooleanType, FractionalType, MapType, NumericType, StringType

from sparkhf.errors import UsageError
from sparkhf.settings.training import LabelSettings
from sparkhf.spark.io.cells import type_of
from sparkhf.spark.io.columns import find_column
from sparkhf.spark.io.label_metadata import names_in_metadata
from sparkhf.spark.io.tables import Input
from sparkhf.spark.labels import classifier_metrics
from sparkhf.spark.labels.findings import Findings
from sparkhf.spark.labels.readers.base import LabelReader, Labels
from sparkhf.spark.labels.readers.classes import read_classes
from sparkhf.spark.labels.readers.helpers import in_model_order, map_values
from sparkhf.spark.labels.readers.numbers import read_numbers
from sparkhf.spark.labels.readers.probabilities import read_probabilities
from sparkhf.tasks.objectives.base import Objective
from sparkhf.tasks.objectives.classification import OBJECTIVES, Classes, LabelSets
from sparkhf.tasks.objectives.soft_labels import SoftClasses
from sparkhf.tasks.parts import ModelParts


def read_labels(rows: DataFrame, settings: LabelSettings, description: str) -> Labels:
    """Reads the column "label" of `rows` as names, arrays of names or numbers. `description` names it in errors."""
    column = rows.schema["label"]
    names = settings.label_names or names_in_metadata(column)
    is_array = isinstance(column.dataType, ArrayType)
    value_type = column.dataType.elementType if isinstance(column.dataType, ArrayType) else column.dataType
    type_name = column.dataType.simpleString()
    if not isinstance(value_type, StringType | BooleanType | NumericType):
        raise UsageError(f"{description} is {type_name}. Labels are text, numbers, booleans or arrays.")
    if is_array:
        problem_by_type = "multi-label"
    elif isinstance(value_type, FractionalType) and not names:
        problem_by_type = "regression"
    else:
        problem_by_type = "classification"
    problem = settings.problem or problem_by_type
    if is_array != (problem == "multi-label"):
        raise UsageError(f"{description} is {type_name}, which does not suit {problem}.")
    if problem == "regression":
        return read_numbers(rows, settings, description)
    return read_classes(rows, settings, description, problem, value_type, names)


class ClassifierReader(LabelReader):
    """Reads the labels of text and image classification, and measures a classifier with Spark's own aggregates."""

    def read(self, rows: DataFrame, settings: LabelSettings, description: str) -> Labels:
        label_type = rows.schema["label"].dataType
        if isinstance(label_type, MapType):
            return read_probabilities(rows, settings, description, label_type)
        return read_labels(rows, settings, description)

    def default_metric(self, source: Input, settings: LabelSettings) -> str:
        """Returns "f1" if the user has shown that one label matters: the loss is low even if that is never given."""
        has_threshold = getattr(settings, "threshold", None) is not None
        is_multi_label = isinstance(type_of(source, find_column(source, settings.label)), ArrayType)
        return "f1" if (settings.positive_label is not None or has_threshold) and not is_multi_label else "loss"

    def objective_class(self, problem: str) -> type[Objective]:
        return OBJECTIVES[problem]

    def build_objective(self, rows: DataFrame, labels: Labels, parts: ModelParts) -> Objective:
        objective_class = OBJECTIVES[labels.problem] if labels.probabilities is None else SoftClasses
        return objective_class(in_model_order(labels.names, parts.config))

    def model_problem(self) -> str:
        if self.task.multi_label:
            return "multi-label"
        return "regression" if len(self.task.labels) == 1 else "classification"

    def check_model_labels(self, labels: Labels, model_name: str) -> None:
        """Accepts any name for the one output of a regression, which is only that of the column that it learned."""

    def rename_classes(self, label: Column, names: Mapping[str, str]) -> Column:
        if self.model_problem() == "multi-label":
            return sql.transform(label, lambda name: map_values(name, names))
        return map_values(label, names)

    def objective_of_model(self, problem: str) -> Objective:
        objective = super().objective_of_model(problem)
        if saved_label := getattr(self.task, "saved_positive_label", None):
            objective.set_positive_label(saved_label)
        return objective

    def compute_metrics(self, units: DataFrame, objective: Objective) -> dict[str, Findings]:
        if isinstance(objective, Classes):
            return classifier_metrics.measure_classes(units, objective)
        if isinstance(objective, LabelSets):
            return classifier_metrics.measure_label_sets(units, objective)
        return classifier_metrics.measure_numbers(units)

    def is_correct(self, result: Column, true: Column, objective: Objective) -> Column | None:
        if isinstance(objective, LabelSets):
            return sql.array_sort(result["labels"]) == sql.array_sort(sql.array_distinct(true))
        return result["label"] == true if isinstance(objective, Classes) else None
