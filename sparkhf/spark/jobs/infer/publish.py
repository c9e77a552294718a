"""Step 4 of a run: the one commit by which it changes its output, and the check that no other run came first.

The commit carries a *record* in its userMetadata, from which the next run learns what the output reflects.
"""

import hashlib
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkhf.errors import RunStopped
from sparkhf.spark.cluster import compat
from sparkhf.spark.cluster.connect import is_remote
from sparkhf.spark.cluster.overrides import override_conf
from sparkhf.spark.io.columns import in_backticks
from sparkhf.spark.io.commits import Commit
from sparkhf.spark.io.output import CHANGE_FEED, Output, needed_properties, record_as_user_metadata
from sparkhf.spark.io.tables import Input, Table
from sparkhf.spark.jobs.infer.layout import OutputLayout
from sparkhf.spark.udf.predict import CheckedModel

CHANGE_FEED_COLUMNS = {"_change_type", "_commit_version", "_commit_timestamp"}
# If any of these differs from the last run's, rows that the change feed does not show may need work.
HASHED_SETTINGS = {"column", "key", "select", "output_column", "flatten", "on_model_change", "where", "limit"}


def build_commit_record(source: Input, layout: OutputLayout, model: CheckedModel) -> dict[str, Any]:
    """Returns what a run's commit says about its model, its input and its settings."""
    settings = layout.settings
    hashed = [model.spec.fingerprint, layout.schema.simpleString(), settings.model_dump_json(include=HASHED_SETTINGS)]
    if layout.may_differ_from_first_release:
        # So the first run after an upgrade compares the whole table, and finds the rows whose hashes have changed.
        hashed.append("corrected inputs")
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


@dataclass(frozen=True)
class Published:
    """The Delta version that a run committed, the rows that it inserted or updated, and those that it deleted."""

    version: int
    written: int = 0
    deleted: int = 0


class Publisher:
    """Commits a run's changes to the output, unless someone else has written it since the run began.

    A `Table` keeps the history that it first read, so the methods that look for newer commits open the output again.

    Attributes:
        record: The record for this run's commit. Its "run" is a random id, by which the commit is found again.
        previous_write: The last commit that had changed the output's rows when the run began, if any.
        has_published: Whether this run's commit has been seen in the output's history.
    """

    def __init__(self, output: Output, layout: OutputLayout, record: dict[str, Any]) -> None:
        self.output = output
        self.layout = layout
        self.record = {**record, "run": uuid.uuid4().hex}
        self.previous_write = output.last_write()
        self.has_published = False

    def last_input_version(self, source: Input) -> int | None:
        """Returns the input's version that the output reflects, if a run like this one last wrote the output.

        Raises RunStopped if the output reflects a newer version than the one that this run reads.
        """
        last_record = (self.previous_write and self.previous_write.record) or {}
        table = source.table
        if table is None or last_record.get("input_id") != self.record["input_id"]:
            return None
        last_version = last_record["input_version"]
        if last_version > self.record["input_version"]:
            if Table(table.spark, table.name).version < last_version:
                return None  # The input has been put back from a backup.
            raise RunStopped(f"Another run published newer input to {self.output.name}, so this one published nothing.")
        if last_record["settings"] != self.record["settings"]:
            return None
        # After a backup was put back, the version's number belongs to another commit. sparkhf 0.1.0 recorded no time.
        commit = table.commit(last_version)
        return commit.version if commit and commit.timestamp == last_record.get("input_timestamp") else None

    def find_competing_write(self) -> Commit | None:
        """Returns the output's last write, if someone else has made it since this run began."""
        last_write = Output(self.output.spark, self.output.name).last_write()
        if last_write is None or self._is_from_this_run(last_write):
            return None
        if self.previous_write and last_write.version == self.previous_write.version:
            return None
        return last_write

    def stop_if_overtaken(self) -> None:
        """Raises RunStopped if someone else has written the output since this run began."""
        if commit := self.find_competing_write():
            who = "Another run published" if commit.record else f"Someone's {commit.operation} made"
            raise RunStopped(
                f"{who} version {commit.version} of {self.output.name} while this run worked, so this one published "
                "nothing. Run it again if it has newer input or other settings."
            )

    def replace(self, changes: DataFrame) -> Published:
        """Writes the table anew, which a new table needs, and one whose columns no longer fit.

        `changes` has `row`, `key` and `result` for every row of the new table.
        """
        columns = self.layout.output_columns(sql.col("change"))
        rows = changes.select(sql.struct("row", "key", "result").alias("change")).select(
            *(columns[field.name].alias(field.name, metadata=field.metadata) for field in self.layout.schema)
        )
        self.stop_if_overtaken()
        self.output.replace(rows, self.record, self._change_feed_property(), self._idempotent_write_options())
        return self._confirm_commit()

    def merge(self, changes: DataFrame, stored: DataFrame) -> Published:
        """Applies the changes to the output, whose rows are `stored`, in one MERGE.

        `changes` has `action`, the ids, `row`, `key` and `result`.
        """
        layout = self.layout
        self.stop_if_overtaken()
        self.output.set_needed_properties({**needed_properties(layout.schema), **self._change_feed_property()})

        # `source` has each change as one struct, named as no column of the table can be, so that every other name is
        # the table's. It also has the input's new columns: Delta adds one only if the source has a column of its name.
        change_name = f"change_{self.record['run']}"
        new_columns = [sql.col("row")[name].alias(name) for name in layout.carried if name not in stored.columns]
        source = changes.select(sql.struct("*").alias(change_name), *new_columns)

        change = sql.col(change_name)
        id_pairs = zip(layout.stored_ids(stored.schema), layout.id_names, strict=True)
        has_same_id = reduce(and_, (stored_id.eqNullSafe(change[id_name]) for stored_id, id_name in id_pairs))
        # An insert never matches, since it may add copies of a row whose old copies the same MERGE deletes.
        matches = has_same_id & (change["action"] != "insert")
        is_delete = change["action"] == "delete"
        is_insert = change["action"] == "insert"
        values = {in_backticks(name): value for name, value in layout.output_columns(change).items()}
        with self.output.guard_write(), self._session_for_merge() as spark:
            if is_remote(spark) and hasattr(source, "mergeInto"):
                merge: Any = source.mergeInto(self.output.sql_identifier, matches)
                merge = merge.whenMatched(is_delete).delete().whenMatched().update(values)
                merge.whenNotMatched(is_insert).insert(values).withSchemaEvolution().merge()
            else:
                merge = Table(spark, self.output.name).as_delta_table().merge(source, matches)
                merge = merge.whenMatchedDelete(is_delete).whenMatchedUpdate(set=values)
                merge.whenNotMatchedInsert(is_insert, values).withSchemaEvolution().execute()
        return self._confirm_commit()

    @contextmanager
    def _session_for_merge(self) -> Iterator[SparkSession]:
        """Yields a session whose writes carry this run's record and transaction.

        A MERGE takes those from the session, where they would reach other threads' writes too. So it runs in a clone,
        except on Spark Connect, where a DataFrame cannot move to a clone.
        """
        spark = self.output.spark
        if not is_remote(spark):
            spark = SparkSession(spark.sparkContext, compat.java_session(spark).cloneSession())
        write_options = {f"write.{option}": value for option, value in self._idempotent_write_options().items()}
        delta_conf = {"commitInfo.userMetadata": record_as_user_metadata(self.record), **write_options}
        with ExitStack() as overrides:
            for name, value in delta_conf.items():
                overrides.enter_context(override_conf(spark, f"spark.databricks.delta.{name}", value))
            yield spark

    def _change_feed_property(self) -> dict[str, str]:
        """Returns the property that gives a keyed table a change data feed, unless its owner has decided otherwise."""
        is_decided = self.output.delta and CHANGE_FEED in self.output.detail.properties
        # Delta cannot write a feed for a column with a backtick in its name, or with the name of one of the feed's.
        has_unfit_name = any("`" in name or name.lower() in CHANGE_FEED_COLUMNS for name in self.layout.schema.names)
        return {CHANGE_FEED: "true"} if self.layout.keys and not has_unfit_name and not is_decided else {}

    def _idempotent_write_options(self) -> dict[str, str]:
        """Returns Delta's options for an idempotent write, by which only one of two runs at once can commit.

        Runs that start from the same write have the same number, and Delta silently skips all but the first.
        """
        table_id = self.output.detail.id if self.output.delta else "new"
        # Where the last write has expired from the history, Delta may still know its number.
        last_version = self.previous_write.version if self.previous_write else self.output.version
        return {"txnAppId": f"sparkhf-{table_id}", "txnVersion": str(0 if last_version is None else last_version + 1)}

    def _confirm_commit(self) -> Published:
        """Finds this run's commit in the output's history. Raises RunStopped if Delta has skipped the write."""
        previous_version = self.previous_write.version if self.previous_write else -1
        for commit in Output(self.output.spark, self.output.name).commits():
            if commit.version <= previous_version:
                break
            if self._is_from_this_run(commit):
                self.has_published = True
                return _read_row_counts(commit)
        self.stop_if_overtaken()
        raise RunStopped(f"Delta made no commit of this run's changes to {self.output.name}.")

    def _is_from_this_run(self, commit: Commit) -> bool:
        return (commit.record or {}).get("run") == self.record["run"]


def _read_row_counts(commit: Commit) -> Published:
    metrics = {name: int(count) for name, count in (commit.metrics or {}).items()}
    if commit.operation == "MERGE":
        written = metrics.get("numTargetRowsInserted", 0) + metrics.get("numTargetRowsUpdated", 0)
    else:
        written = metrics.get("numOutputRows", 0)
    return Published(commit.version, written=written, deleted=metrics.get("numTargetRowsDeleted", 0))
