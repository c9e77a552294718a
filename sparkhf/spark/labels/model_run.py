"""Runs a model once on some rows, and keeps the results for the several queries that measure them."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.engine.worker_metrics import WorkerMetrics
from sparkhf.progress import progress
from sparkhf.spark.cluster.caching import cached
from sparkhf.spark.cluster.resources import task_count, task_slots
from sparkhf.spark.udf.metrics import collecting_metrics, metrics_accumulator
from sparkhf.spark.udf.models import DeployedModel
from sparkhf.spark.udf.worker_errors import unwrap_worker_errors


@dataclass
class ModelRun:
    """A model whose results stay cached until `cleanup` is closed.

    Attributes:
        known_results: A column of the rows that has this model's results already, so that none is paid for twice.
        title: The word that starts a line of progress.
        worker_metrics: What the workers have reported so far.
        seconds: The time that scoring has taken so far.
    """

    model: DeployedModel
    cleanup: ExitStack
    known_results: Column | None = None
    title: str = "Evaluating"

    def __post_init__(self) -> None:
        self.worker_metrics = WorkerMetrics()
        self.seconds = 0.0
        # Metrics and comparisons read every label's score, whatever "top_k" the model was logged with.
        if "scores" in self.model.task.fields:
            self.model = self.model.with_options(top_k=None)

    def predict(self, cells: Sequence[Column], accumulator: Any) -> Column:
        """Returns the column of the model's results. Workers report their progress to the `accumulator`."""
        if self.known_results is not None:
            return self.known_results
        return self.model.udf(deterministic=False, worker_metrics=accumulator)(*cells)

    def add_results(self, rows: DataFrame, make_result: Callable[[Any], Column]) -> DataFrame:
        """Returns the rows with the column "result", which `make_result` builds around an accumulator."""
        spark = rows.sparkSession
        total = rows.count()
        accumulator = metrics_accumulator(spark, shows_warnings=False)
        results = rows.repartition(task_count(total, task_slots(spark))).withColumn("result", make_result(accumulator))
        started = time.monotonic()
        with progress(self.title, total, lambda: accumulator.value.counts["rows"]), unwrap_worker_errors():
            scored = self.cleanup.enter_context(collecting_metrics(accumulator, results))
            scored = self.cleanup.enter_context(cached(scored))
            scored.agg(sql.count("result.error")).collect()
        self.seconds += time.monotonic() - started
        self.worker_metrics += accumulator.value
        return scored
