"""The *record* in the userMetadata of a run's commit, from which the next run learns what the output reflects."""

import hashlib
from dataclasses import dataclass
from typing import Any

from sparkhf.errors import RunStopped
from sparkhf.spark.io.output import Output
from sparkhf.spark.io.tables import Input, Table
from sparkhf.spark.jobs.infer.layout import OutputLayout
from sparkhf.spark.jobs.infer.outcome import Totals
from sparkhf.spark.udf.predict import CheckedModel

# If any of these differs from the last run's, rows that have not changed in the input may need work.
HASHED_SETTINGS = {"column", "key", "select", "output_column", "flatten", "on_model_change", "where", "limit"}


@dataclass(frozen=True)
class LastRun:
    """A run with the same model and settings that covered all rows, and whose commit is the output's last write.

    So the output holds exactly the rows of one version of the input, and only later commits can call for changes.

    Attributes:
        input_version: That version.
        input_has_changed: Whether the input has had a commit since then that was no maintenance.
        totals: The output's counts, unless the run was of a release that recorded none.
    """

    input_version: int
    input_has_changed: bool
    totals: Totals | None

    @property
    def may_have_left_errors(self) -> bool:
        return self.totals is None or self.totals.has_errors

    @property
    def leaves_nothing_to_do(self) -> bool:
        return not self.input_has_changed and not self.may_have_left_errors


def build_commit_record(source: Input, layout: OutputLayout, model: CheckedModel) -> dict[str, Any]:
    """Returns what a run's commit says about its model, its input and its settings."""
    settings = layout.settings
    hashed = [model.spec.fingerprint, layout.schema.simpleString(), settings.model_dump_json(include=HASHED_SETTINGS)]
    if layout.may_differ_from_first_release:
        # So the first run after an upgrade compares the whole table, and finds the rows whose hashes have changed.
        hashed.append("corrected inputs")
    if model.task.columns.template:
        hashed.append(model.task.columns.template.text)
    if not layout.carries_model_inputs():
        hashed += layout.read_types
    if model.task.columns.by_name and any("timestamp" in read_type for read_type in layout.read_types):
        # A template writes a timestamp in the session's time zone.
        hashed.append(str(source.rows.sparkSession.conf.get("spark.sql.session.timeZone")))
    return {
        "model": model.resolved.name,
        "fingerprint": model.spec.fingerprint,
        "task": model.spec.task,
        "input": source.location,
        "input_id": source.table.detail.id if source.table else None,
        "input_version": source.version,
        "input_timestamp": source.commit.timestamp if source.commit else None,
        **settings.model_dump(include={"column", "key", "output_column"}),
        "settings": hashlib.sha256(repr(hashed).encode()).hexdigest()[:16],
    }


def find_last_run(source: Input, output: Output, layout: OutputLayout, record: dict[str, Any]) -> LastRun | None:
    """Returns the run that the one with this record can build on, or None if it must compare the tables.

    Raises RunStopped if the output reflects a newer version of the input than the one that this run reads.
    """
    last_write = output.last_write()
    last_record = (last_write and last_write.record) or {}
    table = source.table
    if table is None or last_record.get("input_id") != record["input_id"]:
        return None
    last_version = last_record["input_version"]
    if last_version > record["input_version"]:
        if Table(table.spark, table.name).version < last_version:
            return None  # The input has been put back from a backup.
        raise RunStopped(f"Another run published newer input to {output.name}, so this one published nothing.")
    # "where" may pick other rows each time, and a file can change while its path stays the same.
    follows_input_alone = not layout.settings.narrows and not layout.reads_files
    if not follows_input_alone or last_record["settings"] != record["settings"] or output.ownership.later_writes:
        return None
    # After a backup was put back, the version's number belongs to another commit. sparkhf 0.1.0 recorded no time.
    commit = table.commit(last_version)
    if commit is None or commit.timestamp != last_record.get("input_timestamp"):
        return None
    totals = last_record.get("totals")
    return LastRun(
        input_version=last_version,
        input_has_changed=not all(later.is_maintenance for later in source.commits_since(last_version)),
        totals=totals and Totals(totals["rows"], totals["truncated"], totals["has_errors"]),
    )
