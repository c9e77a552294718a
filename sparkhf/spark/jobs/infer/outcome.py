"""What a run reports: its rows, and its errors by cause."""

from dataclasses import dataclass, field, replace

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.engine.worker_metrics import WorkerMetrics

# Unless "max_error_rate" is given, new inputs may fail at this rate, and this many may at any rate.
DEFAULT_ERROR_RATE = 0.05
SPARED_ERRORS = 20
EXAMPLE_LENGTH = 100


@dataclass(frozen=True)
class ErrorCause:
    error: str
    rows: int
    examples: list[str]  # keys, never text

    def __str__(self) -> str:
        return f"{self.rows:,} row(s), such as {' and '.join(self.examples)}: {self.error}"


@dataclass
class Outcome:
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
    warnings: list[str] = field(default_factory=list)  # about the output table

    def after(self, earlier: "Outcome") -> "Outcome":
        """For a stream: the table as it is now, and the work of all runs."""
        work = ("to_score", "written", "deleted", "worker_metrics", "warnings")
        return replace(self, **{name: getattr(self, name) + getattr(earlier, name) for name in work})


def count_rows_and_errors(rows: DataFrame, result: Column, keys: list[Column]) -> tuple[int, int, list[ErrorCause]]:
    """The number of rows, of those that were cut, and the errors."""
    example = sql.when(result["error"].isNotNull(), sql.concat_ws(", ", *(key.cast("string") for key in keys)))
    groups = rows.groupBy(result["error"]).agg(
        sql.count("*"), sql.count_if(result["truncated"]), sql.min(example), sql.max(example)
    )
    found = sorted(groups.collect(), key=lambda group: -group[1])
    causes = [
        ErrorCause(error, count, sorted({example[:EXAMPLE_LENGTH] for example in examples}))
        for error, count, _, *examples in found
        if error is not None
    ]
    return sum(group[1] for group in found), sum(group[2] for group in found), causes


def too_many_errors(failed: int, new: int, most_rate: float | None) -> bool:
    return failed > (max(SPARED_ERRORS, DEFAULT_ERROR_RATE * new) if most_rate is None else most_rate * new)
