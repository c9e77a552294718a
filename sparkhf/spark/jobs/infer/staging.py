"""The sibling of the output in which results wait, a commit for each chunk, until they are published."""

import hashlib

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError
from sparkhf.spark.cluster.connect import is_remote
from sparkhf.spark.io.output import Output
from sparkhf.spark.io.tables import Table

SUFFIX = "_sparkhf_staging"


class Staging:
    def __init__(self, output: Table, result_type: str) -> None:
        self.spark = output.spark
        self.name = output.beside(SUFFIX)
        self.appended = False
        # A column for each type of result, so that a run of another task loses no other's work.
        self.column = f"result_{hashlib.sha256(result_type.encode()).hexdigest()[:8]}"

    def open(self, changes_nothing: bool = False) -> DataFrame | None:
        """What earlier runs left: key and, unless only other tasks ran, result."""
        table = Output(self.spark, self.name)
        if table.is_half_removed():
            if not changes_nothing:
                self.remove()
            return None
        if table.exists and not (table.is_ours("staging") if table.delta else table.is_unfinished()):
            raise UsageError(f"The job keeps its work in {self.name}, which it did not write. Move that away.")
        is_emptied = table.delta and is_remote(self.spark) and not table.detail.numFiles
        return self._results(table.read().rows) if table.delta and not is_emptied else None

    def read(self) -> DataFrame:
        return self._results(Table(self.spark, self.name).load())

    def _results(self, rows: DataFrame) -> DataFrame:
        return rows.select("key", *([sql.col(self.column).alias("result")] if self.column in rows.columns else []))

    def append(self, results: DataFrame) -> None:
        """`results` has key and result."""
        self.appended = True
        # Else each task would leave a small file.
        rows = results.toDF("key", self.column).hint("rebalance")
        Output(self.spark, self.name).append(rows, {"job": "staging"})

    def is_broken(self) -> bool:
        try:
            self.read().agg(sql.max(sql.length("key"))).collect()
        except (PySparkException, Py4JJavaError):
            return True
        return False

    def remove(self) -> None:
        Output(self.spark, self.name).remove()
