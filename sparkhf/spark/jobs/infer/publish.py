"""Step 4 of a run: the one commit by which it changes its output, and the check that no other run came first."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import reduce
from itertools import takewhile
from operator import and_
from typing import Any

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql
from pyspark.sql.types import StructField

from sparkhf.errors import RunStopped
from sparkhf.spark.cluster import compat
from sparkhf.spark.cluster.connect import is_remote
from sparkhf.spark.cluster.overrides import override_if_allowed
from sparkhf.spark.cluster.planning import SMALL_QUERY_CONF, Planner, tuned
from sparkhf.spark.io.columns import exact_column, in_backticks
from sparkhf.spark.io.commits import Commit
from sparkhf.spark.io.output import CHANGE_FEED, Output, needed_properties, record_as_user_metadata
from sparkhf.spark.io.tables import Table
from sparkhf.spark.jobs.infer import storage
from sparkhf.spark.jobs.infer.describing import ONLY_DESCRIBES, column_comments
from sparkhf.spark.jobs.infer.layout import OutputLayout
from sparkhf.spark.jobs.infer.outcome import Totals
from sparkhf.spark.jobs.infer.races import Overtaken, is_by_neighbour

CHANGE_FEED_COLUMNS = {"_change_type", "_commit_version", "_commit_timestamp"}
USER_METADATA_SETTING = "spark.databricks.delta.commitInfo.userMetadata"
# With these, each query of a MERGE is one job.
SMALL_MERGE_CONF = {
    **SMALL_QUERY_CONF,
    "spark.sql.autoBroadcastJoinThreshold": "-1",
    "spark.sql.shuffle.partitions": "1",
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
        comments: The comments that describe the predictions, by the names of their columns.
        previous_write: The last commit that had changed the output's rows when the run began, if any.
        has_published: Whether this run's commit has been seen in the output's history.
    """

    def __init__(self, output: Output, layout: OutputLayout, planner: Planner, record: dict[str, Any]) -> None:
        self.output = output
        self.layout = layout
        self.planner = planner
        self.record = record
        self.comments = column_comments(record)
        self.previous_write = output.last_write()
        self.has_published = False

    def add_to_record(self, totals: Totals | None, counts: Mapping[str, Any]) -> None:
        """Adds the table's counts after the commit, if they are known, and those of the run."""
        self.record = {**self.record, "totals": totals and asdict(totals), **counts}

    def find_overtaking(self) -> Overtaken | None:
        """Returns the error to raise if someone else has written the output since this run began."""
        commit = Output(self.output.spark, self.output.name).last_write()
        if commit is None or self._is_from_this_run(commit):
            return None
        if self.previous_write and commit.version == self.previous_write.version:
            return None
        who = "Another run published" if commit.record else f"Someone's {commit.operation} made"
        return Overtaken(
            f"{who} version {commit.version} of {self.output.name} while this run worked, so this one published "
            "nothing. Run it again if it has newer input or other settings.",
            is_by_neighbour(commit, self.layout),
        )

    def stop_if_overtaken(self) -> None:
        """Raises RunStopped if someone else has written the output since this run began."""
        if overtaken := self.find_overtaking():
            raise overtaken

    def stop_if_overtaken_by_rival(self) -> None:
        """Is `stop_if_overtaken`, but lets a neighbour's write pass: after that, scoring on is still of use."""
        if (overtaken := self.find_overtaking()) and not overtaken.by_neighbour:
            raise overtaken

    def replace(self, changes: DataFrame) -> Published:
        """Writes the table anew, which a new table needs, and one whose columns no longer fit.

        `changes` has every row of the new table. Here and below, they are filled as changes.py describes.
        """
        change = sql.col("change")
        columns = self._own_columns(change)
        for other in self.layout.others:
            columns |= other.output_columns(change)
        columns |= {each.name: change["old"][each.name] for each in self.layout.users_fields}
        rows = self._to_output_rows(changes, columns)
        self.stop_if_overtaken()
        properties = {**self._change_feed_property(), **storage.requested_properties(self.layout)}
        with self.planner.running(self.output.spark):
            self.output.replace(rows, self.record, properties, self._idempotent_write_options())
        return self._confirm_commit()

    def append(self, changes: DataFrame) -> Published:
        """Publishes changes that are all inserts and add no column. Unlike a MERGE, this reads none of the output."""
        # Delta fills the columns that are left out, those of other jobs and of users, with nulls or their defaults.
        rows = self._to_output_rows(changes, self._own_columns(sql.col("change")))
        self._prepare_table()
        with self.planner.running(self.output.spark):
            self.output.append(rows, self._record_of_changes(), self._idempotent_write_options())
        return self._confirm_commit()

    def commit_description(self) -> None:
        """Makes a write of no rows that carries the record. A release that knows no format 2 looks only at writes."""
        self.stop_if_overtaken()
        record = {**self._record_of_changes(), ONLY_DESCRIBES: True}
        self.output.append(self.output.load().limit(0), record, self._idempotent_write_options())
        self._confirm_commit()

    def merge(self, changes: DataFrame, actions: Collection[str], stored: DataFrame) -> Published:
        """Applies the changes to the output, whose rows are `stored`, in one MERGE.

        The MERGE has no clause that `actions` do not call for: with one for inserts, Delta shuffles all rows of the
        files that it rewrites.
        """
        layout = self.layout
        self._prepare_table()

        # `source` has each change as one struct, named as no column of the table can be, so that every other name is
        # the table's. It also has the run's new columns: Delta adds one only if the source has a column of its name.
        change_name = f"change_{self.record['run']}"
        change = sql.col(change_name)
        own_columns = self._own_columns(change)
        new_columns = [self._name_column(own_columns[each.name], each) for each in layout.new_fields(stored.schema)]
        source = changes.select(sql.struct("*").alias(change_name)).select(change_name, *new_columns)

        id_pairs = zip(layout.stored_ids(stored.schema), layout.id_names, strict=True)
        has_same_id = reduce(and_, (stored_id.eqNullSafe(change[id_name]) for stored_id, id_name in id_pairs))
        # An insert never matches, since it may add copies of a row whose old copies the same MERGE deletes.
        matches = has_same_id & (change["action"] != "insert")
        is_delete = change["action"] == "delete"
        is_insert = change["action"] == "insert"
        updated_columns = dict(own_columns)
        for other in layout.others:
            updated_columns |= other.output_columns(change, {name: exact_column(name) for name in other.column_names})
        inserted = {in_backticks(name): value for name, value in own_columns.items()}
        updated = {in_backticks(name): value for name, value in updated_columns.items()}
        record = self._record_of_changes()
        with self.output.guard_write(), self._session_for_merge(record) as (spark, carries_record):
            if is_remote(spark) and hasattr(source, "mergeInto"):
                merge: Any = source.mergeInto(self.output.sql_identifier, matches)
                merge = merge.whenMatched(is_delete).delete() if "delete" in actions else merge
                merge = merge.whenMatched().update(updated)
                merge = merge.whenNotMatched(is_insert).insert(inserted) if "insert" in actions else merge
                merge.withSchemaEvolution().merge()
            else:
                merge = Table(spark, self.output.name).as_delta_table().merge(source, matches)
                merge = merge.whenMatchedDelete(is_delete) if "delete" in actions else merge
                merge = merge.whenMatchedUpdate(set=updated)
                merge = merge.whenNotMatchedInsert(is_insert, inserted) if "insert" in actions else merge
                merge.withSchemaEvolution().execute()
        return self._confirm_commit() if carries_record else self._record_merge()

    def _record_merge(self) -> Published:
        """Follows a MERGE that could carry no record by a write of no rows that does. Returns the MERGE's counts.

        Without that write, the next run takes the MERGE for someone's edit. It then compares the tables, and finds the
        results in the output. So the write is left out if anyone else has written meanwhile.
        """
        self.has_published = True
        output = Output(self.output.spark, self.output.name)
        read_version = self.output.version or 0
        new_commits = takewhile(lambda commit: commit.version > read_version, output.commits())
        writes = [commit for commit in new_commits if commit.changes_rows]
        merges = [commit for commit in writes if commit.operation == "MERGE" and not commit.record]
        if not merges:
            raise RunStopped(f"Delta made no commit of this run's changes to {output.name}.")
        if len(writes) == 1:
            record = {**self.record, "output_version": merges[0].version}
            output.append(output.load().limit(0), record, self._idempotent_write_options())
        return _read_row_counts(merges[0])

    def _own_columns(self, change: Column) -> dict[str, Column]:
        """Returns the carried columns and those of the run's predictions, by name, from a struct of a change."""
        columns = {name: change["row"][name] for name in self.layout.carried}
        for prediction in self.layout.own:
            columns |= prediction.output_columns(change)
        return columns

    def _to_output_rows(self, changes: DataFrame, columns: Mapping[str, Column]) -> DataFrame:
        """Returns these columns, which are expressions on the struct `change`, in the output's order."""
        arranged = storage.arrange_rows(changes, self.layout, self.planner)
        fields = [each for each in (*self.layout.schema, *self.layout.users_fields) if each.name in columns]
        as_struct = arranged.select(sql.struct("*").alias("change"))
        return as_struct.select(*(self._name_column(columns[each.name], each) for each in fields))

    def _name_column(self, column: Column, field: StructField) -> Column:
        """Gives a column the field's name and metadata, and if it is a prediction's, the comment that describes it."""
        comment = {"comment": self.comments[field.name]} if field.name in self.comments else {}
        return column.alias(field.name, metadata={**comment, **field.metadata})

    def _record_of_changes(self) -> dict[str, Any]:
        """Returns the record of a commit that builds on the output's rows. It names the version that the run read."""
        return {**self.record, "output_version": self.output.version}

    def _prepare_table(self) -> None:
        """Stops if someone has written the output, and otherwise sets the properties that the run's write needs."""
        self.stop_if_overtaken()
        properties = {**self._change_feed_property(), **storage.requested_properties(self.layout)}
        self.output.set_needed_properties({**needed_properties(self.layout.schema), **properties})

    @contextmanager
    def _session_for_merge(self, record: dict[str, Any]) -> Iterator[tuple[SparkSession, bool]]:
        """Yields a session whose writes carry the record and this run's transaction, and whether it has taken those.

        A MERGE takes those from the session, where they would reach other threads' writes too. So it runs in a clone,
        except on Spark Connect, where a DataFrame cannot move to a clone. Serverless Databricks refuses them.
        """
        spark = self.output.spark
        options = self._idempotent_write_options()
        conf = {f"spark.databricks.delta.write.{option}": value for option, value in options.items()}
        if not is_remote(spark):
            spark = SparkSession(spark.sparkContext, compat.java_session(spark).cloneSession())
            conf |= SMALL_MERGE_CONF if self.planner.is_small else {}
        with ExitStack() as overrides:
            user_metadata = override_if_allowed(spark, USER_METADATA_SETTING, record_as_user_metadata(record))
            carries_record = overrides.enter_context(user_metadata)
            # Otherwise the transaction is left to the write that carries the record.
            if carries_record:
                overrides.enter_context(tuned(spark, conf))
            yield spark, carries_record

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
