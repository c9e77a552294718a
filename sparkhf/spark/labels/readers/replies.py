"""The label readers of a language model that is judged by what it writes, and is not trained on it."""

from collections.abc import Sequence

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.settings.training import LabelSettings
from sparkhf.spark.io.cells import default_columns
from sparkhf.spark.io.tables import Input
from sparkhf.spark.labels.readers.base import LabelReader, Labels
from sparkhf.spark.labels.readers.classifier import ClassifierReader
from sparkhf.spark.labels.readers.targets import read_targets
from sparkhf.tasks.objectives.base import Objective
from sparkhf.tasks.objectives.classification import Choices


class ReplyReader(LabelReader):
    """Reads the texts that a model in a server should write."""

    def read(self, rows: DataFrame, settings: LabelSettings, description: str) -> Labels:
        return read_targets(rows, settings, description, self.task.problem)


class ChoiceReader(ClassifierReader):
    """Measures a model that is held to "choices" as a classifier, whose labels are those choices."""

    @property
    def model_labels(self) -> Sequence[str]:
        return self.task.allowed_texts

    def model_problem(self) -> str:
        return "classification"

    def find_problem(self, source: Input, settings: LabelSettings) -> str:
        return self.model_problem()

    def default_label(self, source: Input, trained_on: str | None, column_count: int) -> str:
        candidates = [[name] for name in (trained_on, "label", *self.task.usual_labels) if name]
        return default_columns(source, candidates)[0]

    def objective_class(self, problem: str) -> type[Objective]:
        return Choices

    def to_units(self, rows: DataFrame, objective: Objective) -> DataFrame:
        no_scores = sql.lit(None).cast("map<string,float>")
        return rows.withColumns({"label": sql.col("text"), "scores": no_scores})

    def is_correct(self, result: Column, true: Column, objective: Objective) -> Column:
        return result["text"] == true
