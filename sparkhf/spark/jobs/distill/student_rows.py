"""Turns a row of the teacher's into a row of the student's: the cells that it reads, and the soft label it learns."""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.engine.cascade.scorer import join_cells
from sparkhf.spark.io.cells import input_cells
from sparkhf.spark.io.tables import Input
from sparkhf.tasks.base import Task


def student_cells(sample: DataFrame, input_columns: list[str], task: Task) -> list[Column]:
    """Returns what the student reads of each row, just as `CascadeScorer` will give it."""
    cells = input_cells(Input(sample, "the sample"), input_columns, task.columns)
    if not task.allowed_texts:
        return cells
    return [sql.udf(lambda *row: join_cells(row), "binary", useArrow=False)(*cells)]


def student_column_names(task: Task, column_count: int) -> list[str]:
    """Returns a name for each of the cells that `student_cells` gives for that many columns."""
    return [f"text{index}" for index in range(count_student_cells(task, column_count))]


def count_student_cells(task: Task, column_count: int) -> int:
    """Returns how many cells `student_cells` gives for that many columns."""
    if task.allowed_texts:
        return 1
    return task.columns.filled.least if task.columns.template else column_count


def soft_label(result: Column, label: Column, task: Task) -> Column:
    """Returns the probabilities that the student learns. The greatest is always that of the teacher's label."""
    certain = sql.create_map(label, sql.lit(1.0))
    if task.allowed_texts or getattr(task, "function_to_apply", None) == "none":
        return certain
    scores = result["scores"].cast("map<string,double>")
    if threshold := getattr(task, "two_label_threshold", None):
        # The odds are scaled so that they are even at the threshold.
        scores = sql.transform_values(
            scores,
            lambda name, score: (
                score / sql.when(name == threshold.positive, threshold.value).otherwise(1 - threshold.value)
            ),
        )
    return sql.when(result["score"] > 0, scores).otherwise(certain)
