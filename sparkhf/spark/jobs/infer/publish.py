"""The one commit by which a run changes its output, and the check that no other run came first."""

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
from sparkhf.spark.io.output import CHANGE_FEED, Output, as_metadata, needed_properties
from sparkhf.spark.io.tables import Table
from sparkhf.spark.jobs.infer.layout import OutputLayout

FEED_COLUMNS = {"_change_type", "_commit_version", "_commit_timestamp"}


@dataclass(frozen=True)
class Published:
    version: int
    written: int = 0
    deleted: int = 0


class Publisher:
    def __init__(self, output: Output, layout: OutputLayout, record: dict[str, Any]) -> None:
        self.output = output
        self.layout = layout
        self.record = {**record, "run": uuid.uuid4().hex}
        self.before = output.last_write()
        self.done = False

    def rival(self) -> Commit | None:
        """A write to the output since this run read it."""
        last = Output(self.output.spark, self.output.name).last_write()
        is_new = last and last.version != (self.before and self.before.version)
        return last if last and is_new and (last.record or {}).get("run") != self.record["run"] else None

    def stop_if_overtaken(self) -> None:
        if rival := self.rival():
            who = "Another run published" if rival.record else f"Someone's {rival.operation} made"
            raise RunStopped(
                f"{who} version {rival.version} of {self.output.name} while this run worked, so this one published "
                "nothing. Run it again if it has newer input or other settings."
            )

    def replace(self, changes: DataFrame) -> Published:
        """For a new table, or one whose columns no longer fit."""
        columns = self.layout.final(sql.col("change"))
        rows = changes.select(sql.struct("row", "key", "result").alias("change")).select(
            *(columns[field.name].alias(field.name, metadata=field.metadata) for field in self.layout.schema)
        )
        self.stop_if_overtaken()
        self.output.replace(rows, self.record, self._properties(), self._transaction())
        return self._confirm()

    def merge(self, changes: DataFrame, stored: DataFrame) -> Published:
        self.stop_if_overtaken()
        self.output.upgrade({**needed_properties(self.layout.schema), **self._properties()})
        # In one column that the table cannot have, so that every other name is the table's.
        change = sql.col(name := f"change_{self.record['run']}")
        ids = zip(self.layout.stored_ids(stored.schema), self.layout.ids, strict=True)
        same = reduce(and_, (stored_id.eqNullSafe(change[own]) for stored_id, own in ids))
        values = {in_backticks(column): value for column, value in self.layout.final(change).items()}
        # Delta adds a column to the table only if the source has one of that name.
        added = [sql.col("row")[column].alias(column) for column in self.layout.carried if column not in stored.columns]
        source = changes.select(sql.struct("*").alias(name), *added)
        deletes = change["action"] == "delete"
        inserts = change["action"] == "insert"
        matches = same & (change["action"] != "insert")
        with self.output.writing(), self._own_session() as spark:
            if is_remote(spark) and hasattr(source, "mergeInto"):
                merge: Any = source.mergeInto(self.output.in_sql, matches).whenMatched(deletes).delete()
                merge.whenMatched().update(values).whenNotMatched(inserts).insert(values).withSchemaEvolution().merge()
            else:
                merge = Table(spark, self.output.name).as_delta_table().merge(source, matches)
                merge = merge.whenMatchedDelete(deletes).whenMatchedUpdate(set=values)
                merge.whenNotMatchedInsert(inserts, values).withSchemaEvolution().execute()
        return self._confirm()

    @contextmanager
    def _own_session(self) -> Iterator[SparkSession]:
        """A MERGE takes its options from the session, where they would reach other threads' writes too."""
        spark = self.output.spark
        if not is_remote(spark):  # a remote DataFrame cannot move to a clone
            spark = SparkSession(spark.sparkContext, compat.java_session(spark).cloneSession())
        options = {f"write.{option}": value for option, value in self._transaction().items()}
        with ExitStack() as stack:
            for name, value in {"commitInfo.userMetadata": as_metadata(self.record), **options}.items():
                stack.enter_context(override_conf(spark, f"spark.databricks.delta.{name}", value))
            yield spark

    def _properties(self) -> dict[str, str]:
        """A keyed table gets a change feed, unless its owner has decided otherwise."""
        decided = self.output.delta and CHANGE_FEED in self.output.detail.properties
        # Delta cannot write a feed for a column with a backtick in its name.
        names = self.layout.schema.names
        possible = self.layout.keys and not any("`" in name or name.lower() in FEED_COLUMNS for name in names)
        return {CHANGE_FEED: "true"} if possible and not decided else {}

    def _transaction(self) -> dict[str, str]:
        """Runs that start from the same write have the same number, and Delta silently skips all but the first."""
        table = self.output.detail.id if self.output.delta else "new"
        # Where the last write has expired from the history, Delta may still know its number.
        last = self.before.version if self.before else self.output.version
        return {"txnAppId": f"sparkhf-{table}", "txnVersion": str(0 if last is None else last + 1)}

    def _confirm(self) -> Published:
        since = self.before.version if self.before else -1
        for commit in Output(self.output.spark, self.output.name).commits():
            if commit.version <= since:
                break
            if (commit.record or {}).get("run") == self.record["run"]:
                self.done = True
                written = [f"numTargetRows{how}" for how in ("Inserted", "Updated")]
                counts = {name: int(count) for name, count in (commit.metrics or {}).items()}
                total = sum(
                    counts.get(name, 0) for name in (written if commit.operation == "MERGE" else ["numOutputRows"])
                )
                return Published(commit.version, total, counts.get("numTargetRowsDeleted", 0))
        self.stop_if_overtaken()
        raise RunStopped(f"Delta made no commit of this run's changes to {self.output.name}.")
