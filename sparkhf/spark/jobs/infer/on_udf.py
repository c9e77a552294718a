"""Scores with the UDF, a chunk at a time."""

import time
from collections.abc import Callable

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkhf.engine.worker_metrics import Tally
from sparkhf.progress import progress
from sparkhf.spark.cluster.resources import task_count, task_slots
from sparkhf.spark.jobs.infer.layout import hash_in
from sparkhf.spark.udf.counting import counted, tally_counter
from sparkhf.spark.udf.predict import ReadyModel
from sparkhf.spark.udf.worker_errors import workers_usage_errors

Keep = Callable[[DataFrame], None]

# The first chunk shows how fast the model is. Later ones take about this long.
FIRST_SLOT_ROWS, CHUNK_SECONDS = 256, 240
# Enough that few slots wait at a chunk's end.
CHUNK_WAVES = 8
DIGITS = 12


def share_of(work: DataFrame, start: float, end: float) -> DataFrame:
    """Hashes are spread evenly, so a range of them holds its share of the rows, and of long and short ones."""
    low, high = (f"{int(share * 16**DIGITS):0{DIGITS}x}" if share < 1 else "g" for share in (start, end))
    hashed = hash_in(sql.col("key"))
    return work.where((hashed >= low) & (hashed < high))


class UdfScoring:
    launch = None

    def __init__(self, spark: SparkSession, model: ReadyModel, checkpoint_rows: int | None) -> None:
        self.spark, self.model, self.checkpoint_rows = spark, model, checkpoint_rows

    @property
    def lanes(self) -> int:
        return task_slots(self.spark)

    def recover(self, keep: Keep) -> bool:
        return False  # all that a killed run finished is in the staging table

    def score(self, work: DataFrame, rows: int, keep: Keep) -> Tally:
        """`work` has a key and then the texts. `keep` stores each chunk's keys and results."""
        counter, shipped = tally_counter(self.spark), self.model.ship(self.spark)
        shipped.try_out(self.spark, counter)
        result = shipped.udf(deterministic=False, tally=counter, own_columns=shipped.task.samples)(
            *map(sql.col, work.columns[1:])
        )
        done, size = 0, self.checkpoint_rows or FIRST_SLOT_ROWS * self.lanes
        with progress("Scoring", rows, lambda: counter.value.counts["rows"]), workers_usage_errors():
            while done < rows:
                started = time.monotonic()
                # A small rest is not worth a commit of its own.
                end = rows if rows - done < size * (1 if self.checkpoint_rows else 1.5) else done + size
                chunk = share_of(work, done / rows, end / rows)
                spread = chunk.repartition(task_count(end - done, self.lanes, CHUNK_WAVES))
                with counted(counter, spread.select("key", result.alias("result"))) as results:
                    keep(results)
                done, size = end, self.checkpoint_rows or next_size(end - done, time.monotonic() - started, self.lanes)
        return counter.value


def next_size(rows: int, seconds: float, slots: int) -> int:
    return max(slots, int(rows * CHUNK_SECONDS / seconds))
