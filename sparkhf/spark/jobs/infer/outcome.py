"""What a run reports: its rows, and its errors by cause."""

from dataclasses import dataclass, field, replace

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.engine.worker_metrics import WorkerMetrics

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
        truncated: The number of rows whose input was cut to fit the model.
        has_errors: Whether a row may have an error. If it is false, none has.
    """

    rows: int = 0
    truncated: int = 0
    has_errors: bool = False


@dataclass
class Outcome:
    """What one run did. The run fills it in step by step, and the job makes a `ScoreSummary` of it.

    `ScoreSummary` describes the fields that the two share.

    Attributes:
        input_version: The Delta version of the input that was read, if the input is a Delta table.
        causes: The errors among the run's rows in the output.
        worker_metrics: What the workers reported while they scored.
        warnings: The warnings about the output table. Those of the workers are in `worker_metrics`.
    """

    read: str = "table"
    input_version: int | None = None
    version: int | None = None
    rows: int = 0
    truncated: int = 0
    causes: list[ErrorCause] = field(default_factory=list)
    to_score: int = 0
    estimated_seconds: float | None = None
    written: int = 0
    deleted: int = 0
    worker_metrics: WorkerMetrics = field(default_factory=WorkerMetrics)
    warnings: list[str] = field(default_factory=list)

    def add_earlier_work(self, earlier: "Outcome") -> "Outcome":
        """Returns the outcome of a stream so far: the table as this run left it, and the work of all runs."""
        return replace(
            self,
            to_score=self.to_score + earlier.to_score,
            written=self.written + earlier.written,
            deleted=self.deleted + earlier.deleted,
            worker_metrics=self.worker_metrics + earlier.worker_metrics,
            warnings=self.warnings + earlier.warnings,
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
            causes.append(ErrorCause(error, row_count, sorted({text[:MAX_EXAMPLE_LENGTH] for text in examples})))
    return total_rows, total_truncated, causes


def count_totals(rows: DataFrame, result: Column) -> Totals:
    counts = rows.agg(sql.count("*"), sql.count_if(result["truncated"]), sql.count(result["error"]))
    row_count, truncated_count, error_count = counts.collect()[0]
    return Totals(row_count, truncated_count, has_errors=error_count > 0)


def has_too_many_errors(failed: int, new: int, max_rate: float | None) -> bool:
    """Returns whether `failed` of `new` inputs is over "max_error_rate", or over the default if that is None."""
    if max_rate is None:
        return failed > max(DEFAULT_ALLOWED_ERRORS, DEFAULT_ERROR_RATE * new)
    return failed > max_rate * new
