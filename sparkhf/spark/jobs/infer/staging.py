"""The staging tables, beside the output, in which results wait until they are published."""

import hashlib

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError
from sparkhf.spark.cluster.connect import is_remote
from sparkhf.spark.cluster.planning import Planner
from sparkhf.spark.io.output import Output
from sparkhf.spark.io.tables import Table
from sparkhf.spark.jobs.infer.prediction_layout import PredictionLayout

STAGING_SUFFIX = "_sparkhf_staging"
# The staging table of the prediction with this name has no more after that suffix, as all had in release 0.1.0.
DEFAULT_NAME = "prediction"


def _staging_name(output: Table, prediction_name: str) -> str:
    name = prediction_name.lower()
    # A column's name may have characters that a table's may not.
    ending = "" if name == DEFAULT_NAME else f"_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return output.sibling_name(STAGING_SUFFIX + ending)


def read_staging_table(table: Output, read_only: bool) -> DataFrame | None:
    """Returns the rows that earlier runs left in a staging table, if any.

    Unless `read_only`, it finishes the removal that a killed run began. Raises UsageError if something that the job
    did not write has the table's name.
    """
    if table.is_half_removed():
        if not read_only:
            table.remove()
        return None
    if table.exists:
        is_ours = table.is_written_by("staging") if table.delta else table.is_unfinished()
        if not is_ours:
            raise UsageError(f"The job keeps its work in {table.name}, which it did not write. Move that away.")
    if not table.delta:
        return None
    # Spark Connect cannot delete a folder, so there a removed table stays, with no files.
    if is_remote(table.spark) and not table.detail.numFiles:
        return None
    return table.read().rows


class Staging:
    """A Delta table that gets a commit for each checkpoint, so that a killed run loses only the one in flight.

    Each prediction has its own, so that the jobs that share an output never touch each other's.

    Its columns are `key`, the prediction key, and a `result_<hash>` for each type of result, so that a run of another
    task loses no other's work.

    Attributes:
        name: The table's name or path.
        has_appended: Whether this run has begun to write to the table.
        result_name: The column for this run's type of result.
    """

    def __init__(self, output: Table, prediction: PredictionLayout, planner: Planner) -> None:
        self.spark = output.spark
        self.output = output
        self.prediction = prediction
        self.name = _staging_name(output, prediction.name)
        self.planner = planner
        self.has_appended = False
        self.result_name = f"result_{hashlib.sha256(prediction.result_type.encode()).hexdigest()[:8]}"

    def open(self, read_only: bool = False) -> DataFrame | None:
        """Returns what earlier runs left, if anything: `key` and, unless only other tasks ran, `result`."""
        table = Output(self.spark, self.name)
        if not table.exists and (earlier_table := self._find_under_earlier_name()):
            table = earlier_table
            self.name = table.name
        rows = read_staging_table(table, read_only)
        return None if rows is None else self._select_results(rows)

    def _find_under_earlier_name(self) -> Output | None:
        """Returns the table that a run left before the prediction was renamed, or before each had its own."""
        prediction = self.prediction
        if prediction.former_name.lower() != prediction.name.lower():
            table = Output(self.spark, _staging_name(self.output, prediction.former_name))
            if table.exists:
                return table
        if prediction.name.lower() == DEFAULT_NAME:
            return None
        table = Output(self.spark, _staging_name(self.output, DEFAULT_NAME))
        if table.is_half_removed() or not (table.delta and table.is_written_by("staging")):
            return None
        # Release 0.1.0 recorded no prediction. A table that was taken over from it has this one's name.
        if table.ownership.record.get("prediction", prediction.name).lower() != prediction.name.lower():
            return None
        own_results = table.load().where(prediction.is_from_this_model(sql.col("key")))
        return None if own_results.isEmpty() else table

    def read(self) -> DataFrame:
        """Returns all that is staged now: `key` and, unless only other tasks ran, `result`."""
        return self._select_results(Table(self.spark, self.name).load())

    def _select_results(self, rows: DataFrame) -> DataFrame:
        if self.result_name not in rows.columns:
            return rows.select("key")
        return rows.select("key", sql.col(self.result_name).alias("result"))

    def append(self, results: DataFrame) -> None:
        """Adds `results`, which has `key` and `result`, in one commit."""
        self.has_appended = True
        rows = results.toDF("key", self.result_name)
        if not self.planner.is_small:
            # Without the hint, each of many tasks would leave a small file.
            rows = rows.hint("rebalance")
        Output(self.spark, self.name).append(rows, {"job": "staging", "prediction": self.prediction.name})

    def is_broken(self) -> bool:
        """Returns whether reading the table's rows fails, as it does when another run has removed some of its files."""
        try:
            self.read().agg(sql.max(sql.length("key"))).collect()
        except (PySparkException, Py4JJavaError):
            return True
        return False

    def remove(self) -> None:
        Output(self.spark, self.name).remove()
