"""How tasks report to the driver: by an accumulator or, on Spark Connect, which has none, in a field of their rows."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pyspark import AccumulatorParam, TaskContext
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkhf.engine.worker_metrics import WorkerMetrics
from sparkhf.log import log_warnings
from sparkhf.spark.cluster.caching import cached
from sparkhf.spark.cluster.connect import is_remote

METRICS_FIELD = "tally"


class _Adding(AccumulatorParam[WorkerMetrics]):
    def __init__(self, shows_warnings: bool) -> None:
        self.shows_warnings = shows_warnings

    def zero(self, value: WorkerMetrics) -> WorkerMetrics:
        return WorkerMetrics()

    def addInPlace(self, value1: WorkerMetrics, value2: WorkerMetrics) -> WorkerMetrics:
        if self.shows_warnings and TaskContext.get() is None:
            log_warnings(sorted(value2.warnings - value1.warnings))
        return value1 + value2


class ConnectAccumulator:
    """Stands for the accumulator. A task's last result has its tally in FIELD."""

    def __init__(self, adding: _Adding) -> None:
        self.adding = adding
        self.value = WorkerMetrics()

    def add(self, worker_metrics: WorkerMetrics) -> None:
        self.value = self.adding.addInPlace(self.value, worker_metrics)


def metrics_accumulator(spark: SparkSession, shows_warnings: bool = True) -> Any:
    """The driver shows each warning once, as soon as a task has brought it."""
    adding = _Adding(shows_warnings)
    return ConnectAccumulator(adding) if is_remote(spark) else spark.sparkContext.accumulator(WorkerMetrics(), adding)


def collect_metrics(counter: Any, results: DataFrame) -> None:
    """`results` has the results' fields as columns, and is kept."""
    if METRICS_FIELD in results.columns:
        for (text,) in results.select(METRICS_FIELD).dropna().collect():
            counter.add(WorkerMetrics.from_json(json.loads(text)))


@contextmanager
def collecting_metrics(counter: Any, rows: DataFrame) -> Iterator[DataFrame]:
    """`rows` has a `result`. Once the rows that this yields have been read, the counter has their tally."""
    if not isinstance(counter, ConnectAccumulator):
        yield rows
        return
    with cached(rows):
        collect_metrics(counter, rows.select("result.*"))
        yield rows.withColumn("result", sql.col("result").dropFields(METRICS_FIELD))
