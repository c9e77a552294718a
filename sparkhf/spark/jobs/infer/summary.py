"""What the scoring job returns."""

from dataclasses import dataclass

from sparkhf.spark.jobs.infer.outcome import ErrorCause


@dataclass(frozen=True)
class ScoreSummary:
    rows: int
    to_score: int
    scored: int
    rescored: int
    errors: int
    error_causes: list[ErrorCause]
    truncated: int
    written: int
    deleted: int
    read: str
    version: int | None
    seconds: float
    estimated_seconds: float | None
    model: str
    task: str
    backend: str | None
    precision: str | None
    device: str | None
    launcher: str | None
    workers: int | None
    output: str
    warnings: list[str]
