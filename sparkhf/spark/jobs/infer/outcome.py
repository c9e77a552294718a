"""What a run reports: its rows, and its errors by cause."""

import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.engine.worker_metrics import WorkerMetrics
from sparkhf.spark.jobs.infer.cascade_counts import CascadeCounts
from sparkhf.spark.jobs.infer.label_shares import LabelCounts

# Unless "max_error_rate" is given, new inputs may fail at this rate, and this many may at any rate.
DEFAULT_ERROR_RATE = 0.05
DEFAULT_ALLOWED_ERRORS = 20
MAX_EXAMPLE_LENGTH = 100


@dataclass(frozen=True)
class ErrorCause:
    """The rows that could not be scored for the same reason.

    Attributes:
        error: The message in the "error" field of their result.
        rows: The number of rows with that message.
        examples: The keys of up to two of those rows or, without a "key", their prediction keys. They never quote the
            text that the model read.
    """

    error: str
    rows: int
    examples: list[str]

    def __str__(self) -> str:
        return f"{self.rows:,} row(s), such as {' and '.join(self.examples)}: {self.error}"


@dataclass(frozen=True)
class Totals:
    """The counts of a whole output table. A run's commit records them, so that no run need count the rows again.

    Attributes:
        rows: The number of rows.
        truncated: For each of the run's predictions, the number of rows whose input was cut to fit the model.
        with_errors: Those of the run's predictions that have an error in some row.
    """

    rows: int = 0
    truncated: dict[str, int] = field(default_factory=dict)
    with_errors: list[str] = field(default_factory=list)


@dataclass
class PredictionOutcome:
    """What one run did for one prediction. `PredictionSummary` describes the fields that the two share.

    Attributes:
        causes: The errors among the run's rows in the output.
        failed: The rows that got an error in this run.
        labels: The labels of the rows that got a result which the output did not have.
        model_seconds: The time that the model itself took, with every scorer busy.
        cascade: What was measured of a cascade's student.
        worker_metrics: What the workers reported while they scored.
        model_warnings: The warnings that were logged when the model was opened.
        warnings: The warnings about its results.
    """

    to_score: int = 0
    reused: int = 0
    failed: int = 0
    truncated: int = 0
    seconds: float = 0.0
    model_seconds: float = 0.0
    estimated_seconds: float | None = None
    estimated_input_tokens: int | None = None
    estimated_output_tokens: int | None = None
    causes: list[ErrorCause] = field(default_factory=list)
    labels: LabelCounts = field(default_factory=LabelCounts)
    cascade: CascadeCounts = field(default_factory=CascadeCounts)
    worker_metrics: WorkerMetrics = field(default_factory=WorkerMetrics)
    model_warnings: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def all_warnings(self) -> list[str]:
        return sorted({*self.model_warnings, *self.warnings, *self.worker_metrics.warnings})

    def add_earlier_work(self, earlier: "PredictionOutcome") -> "PredictionOutcome":
        return replace(
            self,
            to_score=self.to_score + earlier.to_score,
            reused=self.reused + earlier.reused,
            seconds=self.seconds + earlier.seconds,
            cascade=self.cascade + earlier.cascade,
            worker_metrics=self.worker_metrics + earlier.worker_metrics,
            warnings=self.warnings + earlier.warnings,
        )

    def for_next_attempt(self) -> "PredictionOutcome":
        """Returns what still counts when the run starts again: the scoring, whose results are staged."""
        metrics = self.worker_metrics
        done = metrics.counts["rows"] - metrics.counts["errors"]
        return PredictionOutcome(done, seconds=self.seconds, worker_metrics=metrics, model_warnings=self.model_warnings)


@dataclass
class Outcome:
    """What one run did. The run fills it in step by step, and the job makes a `ScoreSummary` of it.

    `ScoreSummary` describes the fields that the two share.

    Attributes:
        run_id: A random id, by which the run's commit is found again.
        started: When the run began, by `time.monotonic()`.
        input_version: The Delta version of the input that was read, if the input is a Delta table.
        input_warning_count: The number of warnings that opening the input gave.
        has_published: Whether the run has changed the output's rows or columns.
        warnings: The warnings about the output table as a whole.
    """

    predictions: dict[str, PredictionOutcome] = field(default_factory=dict)
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    started: float = field(default_factory=time.monotonic)
    read: str = "table"
    input_version: int | None = None
    input_warning_count: int = 0
    has_published: bool = False
    version: int | None = None
    rows: int = 0
    parsed: int = 0
    written: int = 0
    deleted: int = 0
    warnings: list[str] = field(default_factory=list)

    def add_earlier_work(self, earlier: "Outcome") -> "Outcome":
        """Returns the outcome of a stream so far: the table as this run left it, and the work of all runs."""
        return replace(
            self,
            predictions={
                name: each.add_earlier_work(earlier.predictions[name]) for name, each in self.predictions.items()
            },
            parsed=self.parsed + earlier.parsed,
            written=self.written + earlier.written,
            deleted=self.deleted + earlier.deleted,
            warnings=self.warnings + earlier.warnings,
        )

    def for_next_attempt(self) -> "Outcome":
        """Returns what still counts when a run that was overtaken starts again."""
        predictions = {name: each.for_next_attempt() for name, each in self.predictions.items()}
        return Outcome(
            predictions, self.run_id, self.started, input_warning_count=self.input_warning_count, parsed=self.parsed
        )


def count_rows_and_errors(rows: DataFrame, result: Column, keys: list[Column]) -> tuple[int, int, list[ErrorCause]]:
    """Returns the number of rows, the number that were truncated, and the errors with the most frequent first.

    `keys` are the columns by which an error's examples name a row.
    """
    example = sql.when(result["error"].isNotNull(), sql.concat_ws(", ", *(key.cast("string") for key in keys)))
    # There is a row for each error, and one for no error: the error, its rows, the truncated ones, and two examples.
    by_error = rows.groupBy(result["error"]).agg(
        sql.count("*"), sql.count_if(result["truncated"]), sql.min(example), sql.max(example)
    )
    total_rows = 0
    total_truncated = 0
    causes = []
    for error, row_count, truncated_count, *examples in sorted(by_error.collect(), key=lambda group: -group[1]):
        total_rows += row_count
        total_truncated += truncated_count
        if error is not None:
            causes.append(ErrorCause(error, row_count, sorted(set(map(_shorten, examples)))))
    return total_rows, total_truncated, causes


def _shorten(example: str) -> str:
    """Returns the start and the end of a long key. The end of a path says the most."""
    if len(example) <= MAX_EXAMPLE_LENGTH:
        return example
    start = f"{example[: MAX_EXAMPLE_LENGTH // 4]}..."
    return start + example[len(start) - MAX_EXAMPLE_LENGTH :]


def count_totals(rows: DataFrame, results: Mapping[str, Column]) -> Totals:
    """Counts the rows of an output. `results` has the result of each of the run's predictions, by name."""
    truncated = [sql.count_if(result["truncated"]) for result in results.values()]
    errors = [sql.count(result["error"]) for result in results.values()]
    row_count, *counts = rows.agg(sql.count("*"), *truncated, *errors).collect()[0]
    with_errors = [name for name, count in zip(results, counts[len(results) :], strict=True) if count]
    return Totals(row_count, dict(zip(results, counts[: len(results)], strict=True)), with_errors)


def has_too_many_errors(failed: int, new: int, max_rate: float | None) -> bool:
    """Returns whether `failed` of `new` inputs is over "max_error_rate", or over the default if that is None."""
    if max_rate is None:
        return failed > max(DEFAULT_ALLOWED_ERRORS, DEFAULT_ERROR_RATE * new)
    return failed > max_rate * new
