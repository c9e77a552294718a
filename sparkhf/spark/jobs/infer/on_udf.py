"""Scores with the UDF, a chunk at a time."""

import time
from collections.abc import Callable

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkhf.engine.worker_metrics import WorkerMetrics
from sparkhf.progress import progress
from sparkhf.spark.cluster.resources import task_count, task_slots
from sparkhf.spark.jobs.infer.layout import hash_in
from sparkhf.spark.udf.counting import collecting_metrics, metrics_accumulator
from sparkhf.spark.udf.predict import CheckedModel
from sparkhf.spark.udf.worker_errors import unwrap_worker_errors

SaveResults = Callable[[DataFrame], None]

# The first chunk shows how fast the model is. Later ones take about this long.
FIRST_SLOT_ROWS = 256
CHUNK_SECONDS = 240
# Enough that few slots wait at a chunk's end.
CHUNK_WAVES = 8
DIGITS = 12


def hash_range(work: DataFrame, start: float, end: float) -> DataFrame:
    """Hashes are spread evenly, so a range of them holds its share of the rows, and of long and short ones."""
    low, high = (f"{int(share * 16**DIGITS):0{DIGITS}x}" if share < 1 else "g" for share in (start, end))
    hashed = hash_in(sql.col("key"))
    return work.where((hashed >= low) & (hashed < high))


class UdfScoring:
    launch = None

    def __init__(self, spark: SparkSession, model: CheckedModel, checkpoint_rows: int | None) -> None:
        self.spark = spark
        self.model = model
        self.checkpoint_rows = checkpoint_rows

    @property
    def parallel_scorers(self) -> int:
        return task_slots(self.spark)

    def recover(self, keep: SaveResults) -> bool:
        return False  # all that a killed run finished is in the staging table

    def score(self, work: DataFrame, rows: int, keep: SaveResults) -> WorkerMetrics:
        """`work` has a key and then the texts. `keep` stores each chunk's keys and results."""
        counter = metrics_accumulator(self.spark)
        shipped = self.model.deploy(self.spark)
        shipped.check_on_executor(self.spark, counter)
        result = shipped.udf(deterministic=False, worker_metrics=counter, extra_columns=shipped.task.samples)(
            *map(sql.col, work.columns[1:])
        )
        done = 0
        size = self.checkpoint_rows or FIRST_SLOT_ROWS * self.parallel_scorers
        with progress("Scoring", rows, lambda: counter.value.counts["rows"]), unwrap_worker_errors():
            while done < rows:
                started = time.monotonic()
                # A small rest is not worth a commit of its own.
                end = rows if rows - done < size * (1 if self.checkpoint_rows else 1.5) else done + size
                chunk = hash_range(work, done / rows, end / rows)
                spread = chunk.repartition(task_count(end - done, self.parallel_scorers, CHUNK_WAVES))
                with collecting_metrics(counter, spread.select("key", result.alias("result"))) as results:
                    keep(results)
                done, size = (
                    end,
                    self.checkpoint_rows or next_size(end - done, time.monotonic() - started, self.parallel_scorers),
                )
        return counter.value


def next_size(rows: int, seconds: float, slots: int) -> int:
    return max(slots, int(rows * CHUNK_SECONDS / seconds))
