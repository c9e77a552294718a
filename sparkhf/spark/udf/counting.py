"""How tasks report to the driver: by an accumulator or, on Spark Connect, which has none, in a field of their rows."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pyspark import AccumulatorParam, TaskContext
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkhf.engine.worker_metrics import Tally
from sparkhf.log import log_warnings
from sparkhf.spark.cluster.caching import kept
from sparkhf.spark.cluster.connect import is_remote

FIELD = "tally"


class _Adding(AccumulatorParam[Tally]):
    def __init__(self, shows_warnings: bool) -> None:
        self.shows_warnings = shows_warnings

    def zero(self, value: Tally) -> Tally:
        return Tally()

    def addInPlace(self, value1: Tally, value2: Tally) -> Tally:
        if self.shows_warnings and TaskContext.get() is None:
            log_warnings(sorted(value2.warnings - value1.warnings))
        return value1 + value2


class RowCounter:
    """Stands for the accumulator. A task's last result has its tally in FIELD."""

    def __init__(self, adding: _Adding) -> None:
        self.adding, self.value = adding, Tally()

    def add(self, tally: Tally) -> None:
        self.value = self.adding.addInPlace(self.value, tally)


def tally_counter(spark: SparkSession, shows_warnings: bool = True) -> Any:
    """The driver shows each warning once, as soon as a task has brought it."""
    adding = _Adding(shows_warnings)
    return RowCounter(adding) if is_remote(spark) else spark.sparkContext.accumulator(Tally(), adding)


def add_from(counter: Any, results: DataFrame) -> None:
    """`results` has the results' fields as columns, and is kept."""
    if FIELD in results.columns:
        for (text,) in results.select(FIELD).dropna().collect():
            counter.add(Tally.from_json(json.loads(text)))


@contextmanager
def counted(counter: Any, rows: DataFrame) -> Iterator[DataFrame]:
    """`rows` has a `result`. Once the rows that this yields have been read, the counter has their tally."""
    if not isinstance(counter, RowCounter):
        yield rows
        return
    with kept(rows):
        add_from(counter, rows.select("result.*"))
        yield rows.withColumn("result", sql.col("result").dropFields(FIELD))
