"""Tells what sparkhf wrote in a Delta table from what its users have put there since, which no job may destroy."""

from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import takewhile
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.types import ArrayType, DataType, MapType, StructType

from sparkhf.spark.io.columns import digest_of, exact_column
from sparkhf.spark.io.commits import Commit, lineage
from sparkhf.spark.io.record_property import read_record_property
from sparkhf.spark.io.tables import Table

# The names that lead to a column or nested field, the column's name first.
FieldPath = tuple[str, ...]


class Ownership:
    """Who has written a table, according to its history. Commits that a RESTORE undid do not count.

    Attributes:
        sparkhf_commit: sparkhf's last write to the table, or None if the history has none.
        later_writes: The commits by which others have changed the rows since then, the newest first. A commit of
            sparkhf's that came on top of a write that its run had not seen counts among them.
    """

    def __init__(self, table: Table) -> None:
        self.table = table
        self.sparkhf_commit: Commit | None = None
        self.later_writes: list[Commit] = []
        for commit in lineage(table.commits()):
            if commit.record and not _passed_another_write(table, commit):
                self.sparkhf_commit = commit
                break
            if commit.changes_rows:
                self.later_writes.append(commit)

    @cached_property
    def record(self) -> dict[str, Any]:
        """What sparkhf stored with its last write, or if that has left the history, in the table's properties.

        It is empty if sparkhf has not written the table.
        """
        if record := next((commit.record for commit in lineage(self.table.commits()) if commit.record), None):
            return record
        # A clone has the properties too, and a history that shows that sparkhf never wrote it.
        if self.table.version is None or self.table.commit(0):
            return {}
        record = read_record_property(self.table)
        # The properties outlast an overwrite with someone's own rows, and the prediction key does not.
        names = record.get("predictions") or [record.get("output_column")]
        has_results = not {f"{name}_key".lower() for name in names}.isdisjoint(
            map(str.lower, self.table.load().columns)
        )
        return record if has_results else {}

    @cached_property
    def overwritten_by(self) -> Commit | None:
        """The commit by which someone discarded sparkhf's rows, if the table now holds rows of their own.

        A table that was only emptied, or overwritten with its own rows to compact it or to add a column, has none.
        """
        overwrite = next((commit for commit in self.later_writes if commit.discards_old_rows), None)
        if self.record and overwrite and self._holds_other_rows():
            return overwrite
        return None

    def _holds_other_rows(self) -> bool:
        """Returns whether the table has a row that sparkhf did not write, or may have one."""
        current_rows = self.table.read().rows
        if current_rows.isEmpty():
            return False
        sparkhf_rows = self._sparkhf_rows
        if sparkhf_rows is None:
            return True
        # Users may do as they like with their own columns.
        columns = [name for name in sparkhf_rows.columns if name in self.record.get("columns", sparkhf_rows.columns)]
        if not set(columns) <= set(current_rows.columns):
            return True
        try:
            current_digests = _row_digests(current_rows, columns)
            sparkhf_digests = _row_digests(sparkhf_rows, columns)
            return not current_digests.join(sparkhf_digests, "digest", "anti").isEmpty()
        except (PySparkException, Py4JJavaError):  # VACUUM has removed the files to compare with.
            return True

    @cached_property
    def _sparkhf_rows(self) -> DataFrame | None:
        """The table as sparkhf left it, or None if Delta can no longer open that version."""
        if self.sparkhf_commit is None:
            return None
        try:
            rows = self.table.load(versionAsOf=self.sparkhf_commit.version)
            rows.schema  # noqa: B018 - Spark Connect opens the table only when it is asked for something.
        except (PySparkException, Py4JJavaError):
            return None
        return rows

    def nested_fields_added_by_others(self) -> list[str]:
        """Returns the fields that others have added inside the columns that sparkhf writes, as in "meta.note"."""
        if not self.later_writes:
            return []
        current_schema = self.table.read().rows.schema
        own_columns = self.record.get("columns", current_schema.names)
        added_paths = self._added_paths(current_schema, assumed_columns=current_schema.names)
        return [".".join(path) for path in added_paths if len(path) > 1 and path[0] in own_columns]

    def columns_added_by_others(self, written: Collection[str], expected: Collection[str] = ()) -> list[str]:
        """Returns the columns and nested fields that others added, and that a job would drop or fill with its values.

        The job writes the columns `written`. If Delta no longer has the schema that sparkhf left, all columns but those
        and the `expected` ones count as added.
        """
        is_as_written = self.sparkhf_commit and not self.later_writes
        if is_as_written or not self.record:
            return []
        current_rows = self.table.read().rows
        added_paths = self._added_paths(current_rows.schema, assumed_columns={*written, *expected})

        def is_empty_and_refilled(path: FieldPath) -> bool:
            is_written_column = len(path) == 1 and path[0] in written
            return is_written_column and current_rows.where(exact_column(path[0]).isNotNull()).isEmpty()

        return [".".join(path) for path in added_paths if not is_empty_and_refilled(path)]

    def _added_paths(self, schema: StructType, assumed_columns: Collection[str]) -> list[FieldPath]:
        """Returns the outermost fields of `schema` that sparkhf did not write.

        If sparkhf's version cannot be opened, sparkhf is taken to have written the `assumed_columns`.
        """
        paths = list(_field_paths(schema))
        if self._sparkhf_rows is None:
            sparkhf_paths = {path for path in paths if path[0] in assumed_columns}
        else:
            sparkhf_paths = set(_field_paths(self._sparkhf_rows.schema))
        added_paths = [path for path in paths if path not in sparkhf_paths]
        return [path for path in added_paths if len(path) == 1 or path[:-1] in sparkhf_paths]

    def edit_warnings(self, if_values_differ: bool = False) -> list[str]:
        """Returns the warning, if any, for a job that writes over others' edits to the rows.

        With `if_values_differ`, the rows are compared, so that edits to the users' own columns give no warning.
        """
        edit = next((commit for commit in self.later_writes if commit.writes_values and not commit.record), None)
        if not (self.record and edit) or (if_values_differ and not self._holds_other_rows()):
            return []
        return [
            f"Someone's {edit.operation} changed {self.table.name} in version {edit.version}, and this run has made "
            f"its rows follow the input again. Version {self.table.version} has the rows as they were."
        ]


def _passed_another_write(table: Table, commit: Commit) -> bool:
    """Returns whether someone changed the rows after the run of this commit had read the table, and before it wrote.

    A run looks for such a write just before its own. After that, Delta stops only a write that conflicts with it.
    """
    read_version = (commit.record or {}).get("output_version")
    if read_version is None or read_version == commit.version - 1:
        return False
    later_commits = takewhile(lambda other: other.version > read_version, table.commits())
    return any(other.changes_rows for other in later_commits if other.version < commit.version)


def _row_digests(rows: DataFrame, columns: list[str]) -> DataFrame:
    return rows.select(digest_of(sql.struct(*map(exact_column, columns))).alias("digest"))


def _field_paths(data_type: DataType, parent: FieldPath = ()) -> Iterator[FieldPath]:
    """Yields the path of every column and nested field."""
    if isinstance(data_type, StructType):
        for field in data_type:
            path = (*parent, field.name)
            yield path
            yield from _field_paths(field.dataType, path)
    elif isinstance(data_type, ArrayType):
        yield from _field_paths(data_type.elementType, parent)
    elif isinstance(data_type, MapType):
        yield from _field_paths(data_type.keyType, parent)
        yield from _field_paths(data_type.valueType, parent)
