"""Brings worker metrics from the Spark tasks to the driver.

A classic session uses an accumulator. Spark Connect has none, so there each task puts its metrics into an extra field
of its last result, and the driver collects that field.
"""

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

# On Spark Connect, this field of a task's last result has the task's metrics as JSON. In other results it is null.
METRICS_FIELD = "worker_metrics"


class _MetricsAccumulatorParam(AccumulatorParam[WorkerMetrics]):
    """Adds worker metrics up. If `shows_warnings` is true, the driver also logs each warning that is new to it."""

    def __init__(self, shows_warnings: bool) -> None:
        self.shows_warnings = shows_warnings

    def zero(self, value: WorkerMetrics) -> WorkerMetrics:
        return WorkerMetrics()

    def addInPlace(self, value1: WorkerMetrics, value2: WorkerMetrics) -> WorkerMetrics:
        is_on_driver = TaskContext.get() is None
        if self.shows_warnings and is_on_driver:
            log_warnings(sorted(value2.warnings - value1.warnings))
        return value1 + value2


class ConnectAccumulator:
    """Stands in for Spark's accumulator on Spark Connect. It stays on the driver, where `collect_metrics` fills it."""

    def __init__(self, accumulator_param: _MetricsAccumulatorParam) -> None:
        self._accumulator_param = accumulator_param
        self.value = WorkerMetrics()

    def add(self, worker_metrics: WorkerMetrics) -> None:
        self.value = self._accumulator_param.addInPlace(self.value, worker_metrics)


def metrics_accumulator(spark: SparkSession, shows_warnings: bool = True) -> Any:
    """Returns an accumulator of WorkerMetrics: Spark's on a classic session, and otherwise a ConnectAccumulator.

    If `shows_warnings` is true, the driver logs each warning once, as soon as a task has reported it.
    """
    accumulator_param = _MetricsAccumulatorParam(shows_warnings)
    if is_remote(spark):
        return ConnectAccumulator(accumulator_param)
    return spark.sparkContext.accumulator(WorkerMetrics(), accumulator_param)


def collect_metrics(accumulator: Any, results: DataFrame) -> None:
    """Adds the metrics that the results carry, if they carry any, to the accumulator.

    `results` has a column for each field of the UDF's result. It must be cached, or the model would run again.
    """
    if METRICS_FIELD in results.columns:
        for (metrics_json,) in results.select(METRICS_FIELD).dropna().collect():
            accumulator.add(WorkerMetrics.from_json(json.loads(metrics_json)))


@contextmanager
def collecting_metrics(accumulator: Any, rows: DataFrame) -> Iterator[DataFrame]:
    """Yields `rows`, whose column "result" is the UDF's result, without the field that carries the metrics.

    Once the yielded rows have been read, the accumulator has their metrics.
    """
    if not isinstance(accumulator, ConnectAccumulator):
        yield rows
        return
    with cached(rows) as scored:
        collect_metrics(accumulator, scored.select("result.*"))
        yield scored.withColumn("result", sql.col("result").dropFields(METRICS_FIELD))
