"""The *record* in the userMetadata of a run's commit, from which the next run learns what the output reflects."""

import hashlib
from dataclasses import dataclass
from typing import Any

from sparkhf.spark.io.output import Output
from sparkhf.spark.io.tables import Input, Table
from sparkhf.spark.jobs.infer.documents.plan import DocumentRows
from sparkhf.spark.jobs.infer.layout import OutputLayout
from sparkhf.spark.jobs.infer.outcome import Totals
from sparkhf.spark.jobs.infer.races import Overtaken, is_by_neighbour

# If any of these differs from the last run's, rows that have not changed in the input may need work.
HASHED_SETTINGS = {"column", "key", "select", "output_column", "flatten", "on_model_change", "where", "limit"}


@dataclass(frozen=True)
class LastRun:
    """A run with the same models and settings that covered all rows, and whose commit is the output's last write.

    So the output holds exactly the rows of one version of the input, no other job has set one of this job's results to
    null, and only later commits can call for changes.

    Attributes:
        input_version: That version.
        input_has_changed: Whether the input has had a commit since then that was no maintenance.
        totals: The output's counts.
    """

    input_version: int
    input_has_changed: bool
    totals: Totals

    @property
    def leaves_nothing_to_do(self) -> bool:
        return not self.input_has_changed and not self.totals.with_errors


def build_commit_record(source: Input, layout: OutputLayout, run_id: str) -> dict[str, Any]:
    """Returns what a run's commit says about the table, its input and the run's settings."""
    record = {
        "job": "infer",
        "run": run_id,
        **layout.description.as_record(),
        "input_version": source.version,
        "input_timestamp": source.commit.timestamp if source.commit else None,
        "settings": _hash_settings(source, layout),
    }
    if len(layout.own) == 1:
        # Programs that read the records of format 1 find these where they were.
        name = layout.own[0].name
        record |= {entry: record["predictions"][name][entry] for entry in ("model", "fingerprint", "task", "column")}
        record["output_column"] = name
    return record


def _hash_settings(source: Input, layout: OutputLayout) -> str:
    """Returns a hash of all that decides the run's rows and results, besides the input's rows."""
    hashed: list[Any] = [layout.schema.simpleString()]
    for prediction in layout.own:
        hashed += [
            prediction.fingerprints[0],
            prediction.settings.model_dump_json(include=HASHED_SETTINGS),
            prediction.task.columns.template,
            prediction.task.corrected_inputs,
            prediction.read_types,
            prediction.time_zone,
            prediction.where,
        ]
    if isinstance(source, DocumentRows):
        hashed.append(source.plan.fingerprint)
    if any(prediction.where for prediction in layout.own):
        hashed.append(source.rows.sparkSession.conf.get("spark.sql.session.timeZone"))
    return hashlib.sha256(repr(hashed).encode()).hexdigest()[:16]


def is_as_this_job_left_it(output: Output, layout: OutputLayout, record: dict[str, Any]) -> bool:
    """Returns whether the output's last write is of a run on all rows, with the same settings as in this record."""
    last_write = output.last_write()
    last_record = (last_write and last_write.record) or {}
    # "where" may pick other rows each time, and a file can change while its path stays the same.
    follows_input_alone = layout.is_steady and bool(layout.roots)
    has_same_settings = last_record.get("settings") == record["settings"]
    return follows_input_alone and has_same_settings and not output.ownership.later_writes


def find_last_run(source: Input, output: Output, layout: OutputLayout, record: dict[str, Any]) -> LastRun | None:
    """Returns the run that the one with this record can build on, or None if it must compare the tables.

    Raises RunStopped if the output reflects a newer version of the input than the one that this run reads.
    """
    last_write = output.last_write()
    last_record = (last_write and last_write.record) or {}
    table = source.table
    if table is None or last_write is None or last_record.get("input_id") != record["input_id"]:
        return None
    last_version = last_record["input_version"]
    if last_version > record["input_version"]:
        if Table(table.spark, table.name).version < last_version:
            return None  # The input has been put back from a backup.
        message = f"Another run published newer input to {output.name}, so this one published nothing."
        raise Overtaken(message, is_by_neighbour(last_write, layout))
    if not is_as_this_job_left_it(output, layout, record):
        return None
    # After a backup was put back, the version's number belongs to another commit.
    commit = table.commit(last_version)
    if commit is None or commit.timestamp != last_record["input_timestamp"]:
        return None
    return LastRun(
        input_version=last_version,
        input_has_changed=not all(later.is_maintenance for later in source.commits_since(last_version)),
        totals=Totals(**last_record["totals"]),
    )
