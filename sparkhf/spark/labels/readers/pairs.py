"""What the label readers of embedders and rerankers share. A row has a query, a text, and a number or negatives."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError
from sparkhf.log import logger
from sparkhf.settings.training import LabelSettings
from sparkhf.spark.io.columns import column_or_none
from sparkhf.spark.io.tables import Input
from sparkhf.spark.labels.classifier_metrics import measure_numbers
from sparkhf.spark.labels.findings import SLICE, UNIT, Findings
from sparkhf.spark.labels.readers.base import LabelReader, Labels
from sparkhf.spark.labels.readers.numbers import read_numbers
from sparkhf.tasks.base import Columns
from sparkhf.tasks.objectives.base import Objective
from sparkhf.tasks.objectives.ranking import CORRELATIONS

# This value of the setting "label" says that the rows have none.
NO_LABEL = ""
USUAL_LABELS = ("label", "score")
# The kind of labels that are scores on any scale. Each reader has one other kind, by which texts are ranked.
SCORES = "scored pairs"
# The value of the setting "problem" by which users ask for it.
REGRESSION = "regression"
# A labelled table has a query, a text that goes with it, and perhaps some that do not.
PAIR_COLUMNS = Columns(
    least=2,
    most=32,
    usual=(
        ("query", "text"),
        ("query", "positive", "negative"),
        ("query", "positive"),
        ("query", "passage"),
        ("anchor", "positive", "negative"),
        ("anchor", "positive"),
        ("question", "passage"),
        ("question", "context"),
        ("sentence1", "sentence2"),
    ),
)


class PairReader(LabelReader):
    """Gives each row a label with its `value`, and with a hash of its `query` and of its `text`."""

    # The subclass's objective for each kind of labels.
    objectives: ClassVar[dict[str, type[Objective]]]

    def default_label(self, source: Input, trained_on: str | None, column_count: int) -> str:
        names = USUAL_LABELS if trained_on is None else (trained_on,)
        present = [name for name in names if name and column_or_none(source, name) is not None]
        if not present or column_count > 2:
            return NO_LABEL
        logger.info(f'Column "{present[0]}" is read as each pair\'s label. To do without, set "label" to "".')
        return present[0]

    def check_settings(self, settings: LabelSettings, column_count: int) -> None:
        """Raises UsageError for label settings that do not go with these columns."""
        if settings.problem not in (None, REGRESSION, *self.objectives):
            raise UsageError(
                f'For {self.task.name}, "problem" can only be {REGRESSION}, which says that labels are scores.'
            )
        if settings.label != NO_LABEL and column_count > 2:
            raise UsageError('Rows with negatives have no "label". Give two columns and a label, or more and none.')
        if settings.label == NO_LABEL and settings.problem in (REGRESSION, SCORES):
            raise UsageError(
                f'"problem" is {REGRESSION}, and the pairs have no scores. Name their column with "label".'
            )

    def select_label(self, source: Input, name: str, cells: Sequence[Column]) -> Column:
        return sql.lit(1.0) if name == NO_LABEL else super().select_label(source, name, cells)

    def held_out_by(self, cells: Sequence[Column]) -> Sequence[Column]:
        """Returns the query alone, since it is measured with all of its texts."""
        return cells[:1]

    def read(self, rows: DataFrame, settings: LabelSettings, description: str) -> Labels:
        try:
            numbers = read_numbers(rows, settings, description)
        except UsageError as error:
            raise UsageError(f'{error} If the pairs have no scores, set "label" to "".') from None
        hashes = (sql.xxhash64("text0").alias("query"), sql.xxhash64("text1").alias("text"))
        value = sql.when(numbers.value.isNotNull(), sql.struct(numbers.value.alias("value"), *hashes))
        return replace(numbers, problem=str(settings.problem), value=value, names=[])

    def objective_class(self, problem: str) -> type[Objective]:
        if problem not in self.objectives:
            raise UsageError(f"A model for {self.task.name} cannot be measured on labels for {problem}.")
        return self.objectives[problem]

    def model_problem(self) -> None:
        return None

    def check_values_differ(self, rows: DataFrame) -> tuple[float, float]:
        """Returns the lowest and the highest label. Raises UsageError if they are equal, which teaches nothing."""
        lowest, highest = rows.agg(sql.min("label.value"), sql.max("label.value")).collect()[0]
        if lowest == highest:
            raise UsageError(f"All training pairs have the label {lowest:g}, so none is better than another.")
        return lowest, highest

    def to_units(self, rows: DataFrame, objective: Objective) -> DataFrame:
        """Returns each pair with its number, or each query with the `rank` and the `grade` of its relevant texts."""
        true = sql.col("true")
        if not objective.measures_queries:
            return rows.withColumn("true", true["value"])
        pairs = rows.groupBy(SLICE, true["query"].alias(UNIT), true["text"]).agg(
            sql.min("rank").alias("rank"), sql.max(true["value"]).alias("grade")
        )
        relevant_texts = sql.collect_list(sql.when(sql.col("grade") > 0, sql.struct("rank", "grade")))
        return pairs.groupBy(SLICE, UNIT).agg(relevant_texts.alias("true"))

    def compute_metrics(self, units: DataFrame, objective: Objective) -> dict[str, Findings]:
        if objective.measures_queries:
            return super().compute_metrics(units, objective)
        return {
            slice_name: Findings({name: findings.metrics[name] for name in CORRELATIONS})
            for slice_name, findings in measure_numbers(units).items()
        }

    def shown_label(self, true: Column) -> Column:
        return true["value"]
