"""The history job, which shows what each run of the scoring job has published to a table."""

from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from sparkhf.errors import UsageError
from sparkhf.settings.base import parse_settings
from sparkhf.settings.scoring import HistorySettings
from sparkhf.spark.io.output import Output
from sparkhf.spark.io.tables import job_session
from sparkhf.spark.jobs.infer.cascade_counts import describe_cascade
from sparkhf.spark.jobs.infer.describing import only_describes
from sparkhf.spark.jobs.infer.history_rows import list_rows, to_dataframe

PRINTED_COLUMNS = (
    "time",
    "version",
    "prediction",
    "scored",
    "reused",
    "failed",
    "seconds",
    "tokens",
    "labels",
    "model",
)
PRINTED_LABELS = 3


@dataclass(frozen=True)
class HistorySummary:
    """What `sparkhf history` prints as JSON: the rows of `sparkhf.history`, with each time as ISO text in UTC."""

    runs: list[dict[str, Any]]


def run_history(**given: Any) -> DataFrame:
    """Runs the job with the settings that the user gave. `sparkhf.history` describes them."""
    return to_dataframe(*_read_rows(given))


def print_history(**given: Any) -> HistorySummary:
    """Prints the history as a table, with notes below each run's row, and returns it for the command line."""
    _, rows = _read_rows(given)
    for row in rows:
        row["time"] = datetime.fromtimestamp(row["time"] / 1000, timezone.utc).isoformat(timespec="seconds")
    lines = [list(PRINTED_COLUMNS), *map(_to_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for cells, notes in zip(lines, [[], *map(_list_notes, rows)], strict=True):
        print("  ".join(map(str.ljust, cells, widths)).rstrip())
        for note in notes:
            print(f"    {note}")
    return HistorySummary(rows)


def _list_notes(row: dict[str, Any]) -> list[str]:
    notes = []
    if row["student_share"] is not None:
        notes.append(describe_cascade(row["student_share"], row["audited"], row["audit_agreement"]))
    return [*notes, *(f"Warning: {warning}" for warning in row["warnings"] or ())]


def _to_cells(row: dict[str, Any]) -> list[str]:
    shares = sorted((row["label_shares"] or {}).items(), key=lambda item: -item[1])
    values = {**row, "labels": ", ".join(f"{label} {share:.0%}" for label, share in shares[:PRINTED_LABELS])}
    return ["" if values[name] is None else str(values[name]) for name in PRINTED_COLUMNS]


def _read_rows(given: dict[str, Any]) -> tuple[SparkSession, list[dict[str, Any]]]:
    """Returns the session, and the rows of all runs that the table's Delta history still has, the oldest first."""
    settings = parse_settings(HistorySettings, given)
    spark = job_session(settings.output)
    output = Output(spark, settings.output)
    if not output.delta and output.is_unfinished():
        raise UsageError(f"No run has published to {output.name} yet. The first one has not ended, or was killed.")
    output.read()  # This raises the error for a table that is not there.
    if not (output.delta and output.has_record_of("infer")):
        raise UsageError(f"The scoring job has not written {output.name}, so it has no runs to show.")
    rows = []
    for commit in reversed(list(output.commits())):
        record = commit.record
        if record and record.get("job", "infer") == "infer" and not only_describes(commit):
            rows += list_rows(record, output.name, commit.timestamp, commit.version, "published")
    return spark, rows
