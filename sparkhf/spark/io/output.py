"""Checks and writes a job's output table."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, DataFrameWriter
from pyspark.sql.types import ArrayType, DataType, MapType, StructType

from sparkhf.errors import UsageError, first_line, quote_names
from sparkhf.spark.cluster.file_systems import SCHEME_AND_HOST, HadoopFileSystem
from sparkhf.spark.cluster.overrides import one_write_at_a_time, override_conf
from sparkhf.spark.io.columns import in_backticks
from sparkhf.spark.io.commits import Commit
from sparkhf.spark.io.ownership import Ownership
from sparkhf.spark.io.tables import Input, Table

# Of the output and staging tables: their columns, and the record in their commits' userMetadata.
FORMAT_VERSION = 1
COLUMN_MAPPING = "delta.columnMapping.mode"
CHANGE_FEED = "delta.enableChangeDataFeed"
# Types that Delta stores only with a table feature.
TYPE_FEATURES = {"timestamp_ntz": "timestampNtz", "variant": "variantType"}
# This file stands in a table's folder while it is deleted, so that what a killed run leaves is not taken for a table.
DELETING = "_sparkhf_deleting"
RETENTION_CHECK = "spark.databricks.delta.retentionDurationCheck.enabled"
# VACUUM would list the one folder in 10,000 tasks.
LISTING_TASKS = "spark.sql.sources.parallelPartitionDiscovery.parallelism"


class Output(Table):
    def check(self, source: Input, overwrite: bool, job: str = "infer") -> None:
        """Refuses an output whose writing would destroy something."""
        self.check_is_not_input(source)
        if not self.exists:
            schema = "" if self.path else self.name.rpartition(".")[0]
            if schema and not self.spark.catalog.databaseExists(schema):
                raise UsageError(f'The catalog has no schema "{schema}" to hold the output. Create it first.')
        elif not (self.delta or self.is_unfinished()):
            raise UsageError(f"The output {self.name} exists and is not a Delta table. Choose another, or remove it.")
        elif self.delta and not self.is_ours(job) and not overwrite:
            what = f"is a table that sparkhf did not write with {job}"
            if commit := self.ownership.overwritten_by:
                what = f"holds rows that sparkhf did not write, since a {commit.operation} in version {commit.version}"
            raise UsageError(
                f"The output {self.name} {what}. Choose another output, or replace its rows with --overwrite (in "
                "Python, overwrite=True)."
            )

    def check_is_not_input(self, source: Input) -> None:
        if (mine := self.location) and any(_nested(mine, theirs) for theirs in source.folders()):
            raise UsageError(f"The output {self.name} is the input, or one lies in the other. Choose another output.")

    def check_added_columns(self, added: list[str], overwrite: bool) -> list[str]:
        """Refuses to drop the columns that a user has added, unless `overwrite` is set. Then it returns a warning."""
        if added and not overwrite:
            raise UsageError(
                f"Someone has added the column(s) {quote_names(added)} to {self.name}, and this run would drop their values. "
                "Move them to a table of your own, or drop them with --overwrite (in Python, overwrite=True)."
            )
        return (
            [f'"overwrite" drops the values of {quote_names(added)}, which someone added to {self.name}.']
            if added
            else []
        )

    def is_unfinished(self) -> bool:
        """Whether the folder is what a first run leaves when it fails: data files, and a log with no commit."""
        return bool(self.path) and self.has_file(f"{self.path}/_delta_log")

    @cached_property
    def ownership(self) -> Ownership:
        return Ownership(self)

    def is_ours(self, job: str = "infer") -> bool:
        """Whether that job wrote the table, and nobody has replaced its rows with their own since."""
        record = self.ownership.record
        if record and record["format"] > FORMAT_VERSION:
            raise UsageError(f"{self.name} has format {record['format']}, from a newer sparkhf. Upgrade this one.")
        return bool(record) and record.get("job", "infer") == job and not self.ownership.overwritten_by

    def last_write(self) -> Commit | None:
        return next((commit for commit in self.commits() if commit.changes_rows), None)

    def replace(
        self,
        rows: DataFrame,
        record: dict[str, Any],
        properties: Mapping[str, str] | None = None,
        transaction: Mapping[str, str] | None = None,
    ) -> None:
        """Replaces the table's rows and columns in one commit, which carries `record`."""
        needed = {**needed_properties(rows.schema), **(properties or {})}
        present = self.detail.properties if self.delta else {}
        # Delta refuses to write mapped columns anew in a commit that has a change feed.
        mapped = {**present, **needed}.get(COLUMN_MAPPING, "none") != "none"
        pauses_feed = mapped and {**present, **needed}.get(CHANGE_FEED, "").lower() == "true"
        if pauses_feed:
            needed.pop(CHANGE_FEED, None)
            if CHANGE_FEED in present:
                self.run_sql("ALTER TABLE", f"UNSET TBLPROPERTIES ('{CHANGE_FEED}')")
        writer = rows.write.mode("overwrite").options(overwriteSchema=True, **needed, **(transaction or {}))
        clustered = self.detail.asDict().get("clusteringColumns") or [] if self.delta else []
        if self.delta:
            self.upgrade(needed)
            if kept := [name for name in self.detail.partitionColumns if name in rows.columns]:
                writer = writer.partitionBy(kept)
        self._write(writer, record)
        # Delta forgets the clustering when it takes a new schema.
        paths = ([name] if name in rows.columns else name.split(".") for name in clustered)
        if left := [".".join(map(in_backticks, path)) for path in paths if path[0] in rows.columns]:
            self.run_sql("ALTER TABLE", f"CLUSTER BY ({', '.join(left)})")
        if pauses_feed:
            self.run_sql("ALTER TABLE", f"SET TBLPROPERTIES ('{CHANGE_FEED}' = 'true')")

    def append(self, rows: DataFrame, record: dict[str, Any]) -> None:
        # An append that creates a catalog table would drop the record.
        self._write(
            rows.write.mode("append" if self.path or self.exists else "overwrite").option("mergeSchema", True), record
        )

    def _write(self, writer: DataFrameWriter, record: dict[str, Any]) -> None:
        writer = writer.format("delta").option("userMetadata", as_metadata(record))
        with self.writing():
            if self.path:
                writer.save(self.path)
            else:
                writer.saveAsTable(self.name)

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            with one_write_at_a_time(self.spark):
                yield
        except AnalysisException as error:
            raise UsageError(f"Delta cannot write these rows to {self.name}: {first_line(error)}") from None
        except Py4JJavaError as error:
            if "DELTA_CANNOT_CREATE_LOG_PATH" in str(error):
                raise UsageError(f"The table {self.name} cannot be created. Check its path and permissions.") from None
            raise

    def is_half_removed(self) -> bool:
        """Whether a run was killed while it removed this table."""
        return bool(self.path) and self.has_file(f"{self.path}/{DELETING}")

    def remove(self) -> None:
        if not self.path:
            self.run_sql("DROP TABLE IF EXISTS", "PURGE")
        elif self.exists and isinstance(self.file_system, HadoopFileSystem):
            self.file_system.delete(self.path, marker=DELETING)
        elif self.delta:
            # Spark Connect cannot delete a folder. The table stays, with no rows and no data files.
            self.run_sql("DELETE FROM")
            with override_conf(self.spark, RETENTION_CHECK, "false"), override_conf(self.spark, LISTING_TASKS, "2"):
                self.run_sql("VACUUM", "RETAIN 0 HOURS")

    def run_sql(self, before: str, after: str = "") -> DataFrame:
        with nullcontext() if before.startswith("DESCRIBE") else one_write_at_a_time(self.spark):
            return super().run_sql(before, after)

    def upgrade(self, needed: Mapping[str, str]) -> None:
        """A write sets properties and turns features on only for a new table."""
        present = {f"delta.feature.{feature}" for feature in self.detail.tableFeatures}
        if self.detail.properties.get(COLUMN_MAPPING, "none") != "none":
            present.add(COLUMN_MAPPING)
        if lacking := ", ".join(f"'{name}' = '{value}'" for name, value in needed.items() if name not in present):
            self.run_sql("ALTER TABLE", f"SET TBLPROPERTIES ({lacking})")


def as_metadata(record: Mapping[str, Any]) -> str:
    return json.dumps({"sparkhf": {"format": FORMAT_VERSION, **record}})


def _nested(one: str, other: str) -> bool:
    # A path with no scheme comes from Spark Connect, and may be in any file system.
    if one.startswith("/") or other.startswith("/"):
        one, other = (re.sub(SCHEME_AND_HOST, "", path) for path in (one, other))
    return f"{one}/".startswith(f"{other}/") or other.startswith(f"{one}/")


def _parts(kind: DataType, name: str = "") -> Iterator[tuple[str, DataType]]:
    """Every column and nested field, by its own name."""
    yield name, kind
    if isinstance(kind, StructType):
        for field in kind:
            yield from _parts(field.dataType, field.name)
    elif isinstance(kind, MapType):
        yield from (*_parts(kind.keyType, name), *_parts(kind.valueType, name))
    elif isinstance(kind, ArrayType):
        yield from _parts(kind.elementType, name)


def check_storable(schema: StructType, table: str) -> None:
    """Delta would refuse these too, but only when the rows have been scored."""
    for name, kind in _parts(schema):
        names = [field.name.lower() for field in kind] if isinstance(kind, StructType) else []
        if twice := [each for each in names if names.count(each) > 1]:
            raise UsageError(f'Delta cannot write these rows to {table}: the column "{twice[0]}" stands twice.')
        if re.match(r"interval|void|time(\(|$)", kind.simpleString()):
            raise UsageError(
                f'Delta cannot write these rows to {table}: "{name}" is of the type {kind.simpleString()}. Cast it, or '
                'leave it out with "select".'
            )


def needed_properties(schema: StructType) -> dict[str, str]:
    """What a table must have to hold these columns. Nothing more is turned on, since older readers may lack it."""
    needed = {}
    for name, kind in _parts(schema):
        if re.search(r"[ ,;{}()\n\t=]", name):
            needed[COLUMN_MAPPING] = "name"
        if kind.typeName() in TYPE_FEATURES:
            needed[f"delta.feature.{TYPE_FEATURES[kind.typeName()]}"] = "supported"
    return needed
