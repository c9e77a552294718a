"""Tells what sparkhf wrote in a Delta table from what its users have put there since, which no job may destroy."""

from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.types import ArrayType, DataType, MapType, StructType

from sparkhf.spark.io.columns import digest_of, exact_column
from sparkhf.spark.io.commits import Commit, lineage
from sparkhf.spark.io.tables import Table


class Ownership:
    """sparkhf's last commit to a table, and the later writes of others. Commits that a RESTORE undid do not count."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.own_commit: Commit | None = None
        self.later_writes: list[Commit] = []
        for commit in lineage(table.commits()):
            if commit.record:
                self.own_commit = commit
                break
            if commit.changes_rows:
                self.later_writes.append(commit)

    @property
    def record(self) -> dict[str, Any]:
        """The record in sparkhf's last commit, which is empty if there is no such commit."""
        return (self.own_commit.record if self.own_commit else None) or {}

    @cached_property
    def overwritten_by(self) -> Commit | None:
        """The commit by which someone discarded sparkhf's rows, if the table now holds rows of their own.

        A table that was only emptied, or overwritten with its own rows to compact it or to add a column, has none.
        """
        discarding = next((commit for commit in self.later_writes if commit.discards_old_rows), None)
        return discarding if self.own_commit and discarding and self._holds_other_rows() else None

    def _holds_other_rows(self) -> bool:
        present = self.table.read().rows
        if present.isEmpty():
            return False
        own = self._own_rows
        if own is None or not set(own.columns) <= set(present.columns):
            return True
        try:
            return not _digests(present, own.columns).join(_digests(own, own.columns), "digest", "anti").isEmpty()
        except (PySparkException, Py4JJavaError):  # VACUUM has removed the files to compare with.
            return True

    @cached_property
    def _own_rows(self) -> DataFrame | None:
        """The table as sparkhf left it, or None if Delta can no longer open that version."""
        assert self.own_commit
        try:
            rows = self.table.load(versionAsOf=self.own_commit.version)
            rows.schema  # noqa: B018 - Spark Connect looks only when asked
        except (PySparkException, Py4JJavaError):
            return None
        return rows

    def users_columns(self, written: Collection[str], expected: Collection[str] = ()) -> list[str]:
        """Returns the columns and nested fields that others added, and that a job would drop or fill with its values.

        The job writes the columns `written`. If Delta no longer has the schema that sparkhf left, all columns but those
        and the `expected` ones count as added.
        """
        if not (self.own_commit and self.later_writes):
            return []
        present = self.table.read().rows
        paths = list(_paths(present.schema))
        if self._own_rows is None:
            own = {path for path in paths if path[0] in (*written, *expected)}
        else:
            own = set(_paths(self._own_rows.schema))
        added = [path for path in paths if path not in own and (len(path) == 1 or path[:-1] in own)]

        def is_empty_and_refilled(path: tuple[str, ...]) -> bool:
            return len(path) == 1 and path[0] in written and present.where(exact_column(path[0]).isNotNull()).isEmpty()

        return [".".join(path) for path in added if not is_empty_and_refilled(path)]

    def edit_warnings(self) -> list[str]:
        """Returns the warning, if any, for a job that has written over others' edits to the rows."""
        edit = next((commit for commit in self.later_writes if commit.writes_values), None)
        if not (self.own_commit and edit):
            return []
        return [
            f"Someone's {edit.operation} changed {self.table.name} in version {edit.version}, and this run has made "
            f"its rows follow the input again. Version {self.table.version} has the rows as they were."
        ]


def _digests(rows: DataFrame, columns: list[str]) -> DataFrame:
    return rows.select(digest_of(sql.struct(*map(exact_column, columns))).alias("digest"))


def _paths(kind: DataType, above: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """Yields the path of every column and nested field."""
    if isinstance(kind, StructType):
        for field in kind:
            yield (*above, field.name)
            yield from _paths(field.dataType, (*above, field.name))
    elif isinstance(kind, ArrayType):
        yield from _paths(kind.elementType, above)
    elif isinstance(kind, MapType):
        yield from _paths(kind.keyType, above)
        yield from _paths(kind.valueType, above)
