"""Step 3 of a run, for a model in a server: scores in short checkpoints, and keeps every result that was paid for.

A task never fails over a request, since Spark would drop its results. When its time is up, its budget is spent or the
server is of no more use, it marks its remaining rows as not sent. The driver saves the others, and goes on or stops.
"""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkhf.engine.remote.limits import Limits
from sparkhf.engine.remote.scorer import NOT_SENT
from sparkhf.engine.remote.server_commands import CPU_REQUESTS_PER_TASK
from sparkhf.engine.worker_metrics import WorkerMetrics
from sparkhf.errors import RunStopped, UsageError
from sparkhf.progress import progress
from sparkhf.spark.cluster.resources import present_slots, task_slots
from sparkhf.spark.jobs.infer.on_udf import SaveResults, select_hash_range
from sparkhf.spark.jobs.infer.predictions import Prediction
from sparkhf.spark.udf.metrics import collecting_metrics, metrics_accumulator
from sparkhf.spark.udf.models import DeployedModel
from sparkhf.spark.udf.remote import RemoteModel, share_limits
from sparkhf.spark.udf.remote_worker import RemotePredictor
from sparkhf.spark.udf.worker_errors import unwrap_worker_errors

# A checkpoint is sized to take the first of these times. After the second, its tasks start no more rows.
CHECKPOINT_SECONDS = 45
MAX_CHECKPOINT_SECONDS = 54
# The first checkpoint is sized for a server that takes this long for a request.
ASSUMED_REQUEST_SECONDS = 0.2
# One Python worker keeps up with this many requests in flight.
REQUESTS_PER_TASK = 64


@dataclass
class TokenBudget:
    """What is left of "max_tokens_to_spend". All predictions of a job draw on it."""

    limit: int | None
    spent: int = 0

    @property
    def left(self) -> float:
        return math.inf if self.limit is None else self.limit - self.spent


def _count_tokens(counts: Counter[str]) -> int:
    return counts["input_tokens"] + counts["output_tokens"]


class ServerScoring:
    """Scores through an endpoint or the nodes' servers. It offers the methods of `UdfScoring`.

    Attributes:
        last_metrics: What the workers have reported in the last call of `score`, also if that has raised an error.
    """

    launch = None

    def __init__(self, spark: SparkSession, prediction: Prediction, budget: TokenBudget) -> None:
        assert isinstance(prediction.model, RemoteModel)
        self.spark = spark
        self.model = prediction.model
        self.settings = prediction.settings
        self.budget = budget
        self.message_prefix = prediction.request.message_prefix
        self.title = f"Scoring {prediction.name}" if prediction.request.is_listed else "Scoring"
        self.last_metrics = WorkerMetrics()

    @property
    def parallel_scorers(self) -> int:
        """How many requests are in flight at once. Without a limit, it is the fewest that there may be."""
        limit = self.model.limits.concurrency
        return int(limit) if limit < math.inf else CPU_REQUESTS_PER_TASK * present_slots(self.spark)

    def seconds_at_rate_limits(self, counts: Counter[str]) -> float:
        """Returns the least time in which the limits for a minute allow these requests and tokens."""
        limits = self.model.limits
        return 60 * max(
            counts["requests"] / limits.requests_per_minute, _count_tokens(counts) / limits.tokens_per_minute
        )

    def recover(self, save: SaveResults) -> bool:
        """Returns False, for nothing to save: all that a killed run finished is in the staging table already."""
        return False

    def score(
        self, inputs: DataFrame, input_count: int, save: SaveResults, read_saved: Callable[[], DataFrame] | None = None
    ) -> WorkerMetrics:
        """Scores `inputs`, which has `key` and then the model's columns, and calls `save` for each checkpoint.

        `read_saved` gives the `key` of all that this call has saved. Without it, no checkpoint is cut short.
        """
        accumulator = metrics_accumulator(self.spark)
        checkpoints = _Checkpoints(self, accumulator, MAX_CHECKPOINT_SECONDS if read_saved else math.inf)
        fixed_size = self.settings.checkpoint_rows
        concurrency = self.parallel_scorers
        rows_per_second = concurrency * self.model.task.max_rows / ASSUMED_REQUEST_SECONDS
        start = 0
        try:
            with progress(self.title, input_count, lambda: accumulator.value.counts["rows"]), unwrap_worker_errors():
                while start < input_count:
                    size = fixed_size or math.ceil(max(rows_per_second * CHECKPOINT_SECONDS, concurrency))
                    # A small rest is not worth a commit of its own.
                    end = input_count if input_count - start <= (fixed_size or 1.1 * size) else start + size
                    rows = select_hash_range(inputs, start / input_count, end / input_count)
                    started_at = time.monotonic()
                    not_sent = checkpoints.score(rows, end - start, save)
                    while not_sent and read_saved:
                        not_sent = checkpoints.score(rows.join(read_saved(), "key", "anti"), not_sent, save)
                    rows_per_second = (end - start) / (time.monotonic() - started_at)
                    start = end
        finally:
            self.last_metrics = accumulator.value
        return accumulator.value


class _Checkpoints:
    """Runs the checkpoints of one call of `ServerScoring.score`, each of which sends rows for at most `seconds`."""

    def __init__(self, scoring: ServerScoring, accumulator: Any, seconds: float) -> None:
        self.scoring = scoring
        self.spark = scoring.spark
        self.model = scoring.model
        self.budget = scoring.budget
        self.accumulator = accumulator
        self.seconds = seconds
        self.deployed = self.model.deploy(self.spark)
        self.shared_limits = share_limits(self.spark, self._remaining_limits(), tasks=1)

    def score(self, rows: DataFrame, row_count: int, save: SaveResults) -> int:
        """Scores and saves about that many rows, and returns how many were not sent. Raises what stops the run."""
        tasks = self._count_tasks(row_count)
        predict = self._deploy(tasks).udf(False, self.accumulator, extra_columns=self.model.task.samples)
        result = predict(*map(sql.col, rows.columns[1:])).alias("result")
        before = self.accumulator.value.counts.copy()
        with collecting_metrics(self.accumulator, rows.repartition(tasks).select("key", result)) as results:
            save(results.where(~sql.col("result.error").eqNullSafe(NOT_SENT)))
        counts = self.accumulator.value.counts - before
        self.budget.spent += _count_tokens(counts)
        self._stop_if_asked(has_run_out=bool(counts["out_of_tokens"]))
        return counts["not_sent"]

    def _remaining_limits(self) -> Limits:
        return replace(self.model.limits, tokens_to_spend=self.budget.left)

    def _count_tasks(self, row_count: int) -> int:
        """Returns the number of tasks. They all run at once, since each may use up the checkpoint's time."""
        concurrency = self.model.limits.concurrency
        is_endpoint = self.model.settings.endpoint is not None
        # A cascade's student needs every task slot.
        only_waits = is_endpoint and not self.model.cascade
        wanted = math.ceil(concurrency / REQUESTS_PER_TASK) if only_waits else concurrency
        # More tasks than slots make dynamic allocation add nodes, and so servers.
        slots = present_slots(self.spark) if is_endpoint else task_slots(self.spark)
        return int(max(1, min(wanted, slots, row_count)))

    def _deploy(self, tasks: int) -> DeployedModel:
        predictor = self.deployed.predictor
        assert isinstance(predictor, RemotePredictor)
        predictor = replace(
            predictor,
            server=self.model.find_server(),  # A login may have expired since the last checkpoint.
            limits=replace(self.shared_limits, limits=self._remaining_limits(), tasks=tasks),
            seconds=self.seconds,
            keeps_results=True,
        )
        return replace(self.deployed, predictor=predictor)

    def _stop_if_asked(self, has_run_out: bool) -> None:
        metrics: WorkerMetrics = self.accumulator.value
        prefix = self.scoring.message_prefix
        is_dry_run = self.scoring.settings.dry_run
        answered = metrics.counts["rows"]
        errors = metrics.counts["errors"]
        kept = ""
        if answered and not is_dry_run:
            with_errors = f", of which {errors:,} are errors," if errors else ""
            kept = f" This run's {answered:,} result(s){with_errors} are kept, and the next run goes on from them."
        if metrics.failures:
            error_name, _, message = min(metrics.failures).partition(": ")
            error_class = UsageError if error_name == UsageError.__name__ else RunStopped
            separator = "\n" if kept and "\n" in message else " "
            raise error_class(f"{prefix}{message}{separator}{kept.strip()}".rstrip())
        # A dry run can estimate from a smaller sample.
        if has_run_out and not (is_dry_run and answered):
            cure = "" if self.budget.spent else ' A request needs room for its prompt and for all "max_new_tokens".'
            raise RunStopped(
                f"{prefix}The run has spent {self.budget.spent:,} tokens, and another request could take it past "
                f'"max_tokens_to_spend", which is {self.budget.limit:,}.{cure} Nothing was published.{kept}'
            )
