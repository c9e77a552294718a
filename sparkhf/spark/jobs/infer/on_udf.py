"""Step 3 of a run, by default: scores with the pandas UDF, one checkpoint at a time."""

import time
from collections.abc import Callable
from dataclasses import replace

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkhf.engine.worker_metrics import WorkerMetrics
from sparkhf.progress import progress
from sparkhf.spark.cluster.resources import present_slots, task_count, task_slots
from sparkhf.spark.jobs.infer.hashing import extract_input_hash
from sparkhf.spark.jobs.infer.predictions import Prediction
from sparkhf.spark.udf.metrics import collecting_metrics, metrics_accumulator
from sparkhf.spark.udf.worker_errors import unwrap_worker_errors

# It takes a DataFrame of `key` and `result`, and runs the Spark action that computes and saves it.
SaveResults = Callable[[DataFrame], None]

# The first checkpoint is small, and shows how fast the model is.
FIRST_CHECKPOINT_ROWS_PER_SLOT = 256
# Later checkpoints take about this long.
CHECKPOINT_SECONDS = 240
# This many waves of tasks are enough that few task slots wait at a checkpoint's end.
CHECKPOINT_WAVES = 8
# A bound of a range of hashes has this many hex digits.
HASH_BOUND_DIGITS = 12


def select_hash_range(inputs: DataFrame, start: float, end: float) -> DataFrame:
    """Returns the inputs whose `key` has a hash from `start` up to `end`, both as shares of all possible hashes.

    Hashes are spread evenly, so a range of them holds its share of the rows, and of long and short ones.
    """
    input_hash = extract_input_hash(sql.col("key"))
    return inputs.where((input_hash >= _hash_bound(start)) & (input_hash < _hash_bound(end)))


def _hash_bound(share: float) -> str:
    """Returns the text that this share of all hashes sort before."""
    if share >= 1:
        return "g"  # It sorts after every hex digit.
    return f"{int(share * 16**HASH_BOUND_DIGITS):0{HASH_BOUND_DIGITS}x}"


class UdfScoring:
    """Scores in Spark's own tasks. `RankScoring` offers the same methods for the ranks of a launcher.

    Attributes:
        launch: Always None, since no ranks are started.
        checkpoint_rows: The inputs in each checkpoint, or None to size checkpoints by the time that they take.
        is_exclusive: Whether a worker unloads its other models first, as it does in a run with several.
    """

    launch = None

    def __init__(self, spark: SparkSession, prediction: Prediction, is_exclusive: bool) -> None:
        self.spark = spark
        self.model = prediction.model
        self.checkpoint_rows = prediction.settings.checkpoint_rows
        self.is_exclusive = is_exclusive
        self.title = f"Scoring {prediction.name}" if prediction.request.is_listed else "Scoring"

    @property
    def parallel_scorers(self) -> int:
        """The number of copies of the model that score at once."""
        return present_slots(self.spark)

    def recover(self, save: SaveResults) -> bool:
        """Returns False, for nothing to save: all that a killed run finished is in the staging table already."""
        return False

    def score(self, inputs: DataFrame, input_count: int, save: SaveResults) -> WorkerMetrics:
        """Scores `inputs`, which has `key` and then the model's columns, and calls `save` for each checkpoint."""
        accumulator = metrics_accumulator(self.spark)
        deployed = self.model.deploy(self.spark)
        deployed = replace(deployed, predictor=replace(deployed.predictor, is_exclusive=self.is_exclusive))
        deployed.check_on_executor(self.spark, accumulator)
        predict = deployed.udf(deterministic=False, worker_metrics=accumulator, extra_columns=deployed.task.samples)
        result = predict(*map(sql.col, inputs.columns[1:]))
        start = 0
        size = self.checkpoint_rows or FIRST_CHECKPOINT_ROWS_PER_SLOT * self.parallel_scorers
        with progress(self.title, input_count, lambda: accumulator.value.counts["rows"]), unwrap_worker_errors():
            while start < input_count:
                started_at = time.monotonic()
                end = self._checkpoint_end(start, size, input_count)
                checkpoint = select_hash_range(inputs, start / input_count, end / input_count)
                checkpoint = checkpoint.repartition(task_count(end - start, task_slots(self.spark), CHECKPOINT_WAVES))
                with collecting_metrics(accumulator, checkpoint.select("key", result.alias("result"))) as results:
                    save(results)
                size = self._next_checkpoint_size(last_size=end - start, seconds=time.monotonic() - started_at)
                start = end
        return accumulator.value

    def _checkpoint_end(self, start: int, size: int, input_count: int) -> int:
        """Returns how many inputs are done after the checkpoint that begins at `start`."""
        # A small rest is not worth a commit of its own, unless the user has set the size.
        max_size = size if self.checkpoint_rows else size * 1.5
        return input_count if input_count - start < max_size else start + size

    def _next_checkpoint_size(self, last_size: int, seconds: float) -> int:
        """Returns the size of the next checkpoint, given that the last one took so many seconds."""
        return self.checkpoint_rows or max(self.parallel_scorers, int(last_size * CHECKPOINT_SECONDS / seconds))
