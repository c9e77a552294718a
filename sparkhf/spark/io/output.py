"""Checks and writes a job's output table.

Each write carries a *record*: a JSON object in the commit's userMetadata that says which job wrote it, and from what.
"""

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
from sparkhf.spark.cluster.overrides import one_write_at_a_time, override_if_allowed
from sparkhf.spark.io.columns import in_backticks
from sparkhf.spark.io.commits import Commit
from sparkhf.spark.io.ownership import Ownership
from sparkhf.spark.io.tables import Input, Table

# These number the formats of the tables that each job writes: their columns, and the record in their commits.
FORMAT_VERSIONS = {"infer": 2, "staging": 1, "prepare": 1, "run_log": 1, "retrieve": 1, "evaluate": 1, "compare": 1}
COLUMN_MAPPING = "delta.columnMapping.mode"
CHANGE_FEED = "delta.enableChangeDataFeed"
# Delta stores each of these types only with a table feature.
FEATURE_BY_TYPE = {"timestamp_ntz": "timestampNtz", "variant": "variantType"}
# This file stands in a table's folder while it is deleted, so that what a killed run leaves is not taken for a table.
DELETION_MARKER = "_sparkhf_deleting"
RETENTION_CHECK = "spark.databricks.delta.retentionDurationCheck.enabled"
# Unless this setting is lowered, VACUUM lists a single folder in 10,000 tasks.
LISTING_PARALLELISM = "spark.sql.sources.parallelPartitionDiscovery.parallelism"


class Output(Table):
    """A Delta table that a job writes, with the checks that keep the job from destroying anyone else's data."""

    def check(self, source: Input, overwrite: bool, job: str = "infer") -> None:
        """Raises UsageError if the job of that name cannot write this table, or would destroy something if it did."""
        self.check_is_not_input(source)
        if not self.exists:
            self.check_schema_exists()
        elif not (self.delta or self.is_unfinished()):
            self._check_history_is_open()
            raise UsageError(f"The output {self.name} exists and is not a Delta table. Choose another, or remove it.")
        elif self.delta and not self.is_written_by(job) and not overwrite:
            raise UsageError(
                f"The output {self.name} {self._why_not_ours(job)}. Choose another output, or replace its rows with "
                "--overwrite (in Python, overwrite=True)."
            )

    def _check_history_is_open(self) -> None:
        if self.hides_history:
            raise UsageError(
                f"The output {self.name} has a row filter or a column mask, so a job cannot see what it holds. Drop "
                "those from the table, and give its readers a view that has them."
            )

    def read(self, version: int | None = None) -> Input:
        """Returns all of the table's rows. Raises UsageError if the catalog may leave some out."""
        source = super().read(version)
        self._check_history_is_open()
        return source

    def check_schema_exists(self) -> None:
        schema = "" if self.path else self.name.rpartition(".")[0]
        if schema and not self.spark.catalog.databaseExists(schema):
            raise UsageError(f'The catalog has no schema "{schema}" to hold the output. Create it first.')

    def _why_not_ours(self, job: str) -> str:
        if commit := self.ownership.overwritten_by:
            return f"holds rows that sparkhf did not write, since a {commit.operation} in version {commit.version}"
        return f"is a table that sparkhf did not write with {job}"

    def check_is_not_input(self, source: Input) -> None:
        """Raises UsageError if this table and the input are in the same folder, or either lies inside the other."""
        location = self.location
        if location and any(_paths_overlap(location, folder) for folder in source.folders()):
            raise UsageError(f"The output {self.name} is the input, or one lies in the other. Choose another output.")

    def check_added_columns(self, added: list[str], overwrite: bool) -> list[str]:
        """Refuses to drop the columns that a user has added, or with `overwrite` returns a warning of that loss."""
        if not added:
            return []
        if not overwrite:
            raise UsageError(
                f"Someone has added the column(s) {quote_names(added)} to {self.name}, and this run would drop their "
                "values. Move them to a table of your own, or drop them with --overwrite (in Python, overwrite=True)."
            )
        return [f'"overwrite" drops the values of {quote_names(added)}, which someone added to {self.name}.']

    def is_unfinished(self) -> bool:
        """Returns whether the folder has a _delta_log. If it is not a Delta table even so, a first run failed there."""
        return bool(self.path) and self.has_file(f"{self.path}/_delta_log")

    @cached_property
    def ownership(self) -> Ownership:
        """Who wrote what in the table. It is read from the history once, and does not show later commits."""
        return Ownership(self)

    def is_written_by(self, job: str) -> bool:
        """Returns whether the job of that name wrote the table, and nobody has replaced its rows with theirs since."""
        return self.has_record_of(job) and not self.ownership.overwritten_by

    def has_record_of(self, job: str) -> bool:
        """Returns whether sparkhf's last write to the table was by that job. Raises UsageError for a newer format."""
        record = self.ownership.record
        if not record:
            return False
        if record["format"] > FORMAT_VERSIONS.get(record.get("job", "infer"), 0):
            raise UsageError(f"{self.name} has format {record['format']}, from a newer sparkhf. Upgrade this one.")
        return record.get("job", "infer") == job

    def last_write(self) -> Commit | None:
        """Returns the newest commit that changed the rows, whoever made it."""
        return next((commit for commit in self.commits() if commit.changes_rows), None)

    def replace(
        self,
        rows: DataFrame,
        record: dict[str, Any],
        properties: Mapping[str, str] | None = None,
        transaction: Mapping[str, str] | None = None,
    ) -> None:
        """Replaces the table's rows and columns in one commit, which carries `record`.

        The table keeps its partitioning and clustering, as far as `rows` has their columns. `properties` are table
        properties to set, and `transaction` holds Delta's options for an idempotent write.
        """
        needed = {**needed_properties(rows.schema), **(properties or {})}
        present = self.detail.properties if self.delta else {}
        pauses_feed = _must_pause_feed({**present, **needed})
        if pauses_feed:
            needed.pop(CHANGE_FEED, None)
            if CHANGE_FEED in present:
                self.run_sql("ALTER TABLE", f"UNSET TBLPROPERTIES ('{CHANGE_FEED}')")

        writer = rows.write.mode("overwrite").options(overwriteSchema=True, **needed, **(transaction or {}))
        if self.delta:
            self.set_needed_properties(needed)
            if partition_columns := [name for name in self.detail.partitionColumns if name in rows.columns]:
                writer = writer.partitionBy(partition_columns)
        self._write(writer, record)

        # Delta forgets the clustering when it takes a new schema.
        self.cluster_by(self.clustering_columns, rows.columns)
        if pauses_feed:
            self.run_sql("ALTER TABLE", f"SET TBLPROPERTIES ('{CHANGE_FEED}' = 'true')")

    @property
    def clustering_columns(self) -> list[str]:
        """The columns and nested fields that the table was clustered by when it was opened."""
        if not self.delta:
            return []
        return self.detail.asDict().get("clusteringColumns") or []

    def cluster_by(self, clustering_columns: list[str], table_columns: list[str]) -> None:
        """Clusters the table by those of the columns and nested fields that are among, or in, the `table_columns`."""
        known_names = [name.lower() for name in table_columns]
        identifiers = []
        for name in clustering_columns:
            field_path = [name] if name.lower() in known_names else name.split(".")
            if field_path[0].lower() in known_names:
                identifiers.append(".".join(map(in_backticks, field_path)))
        if identifiers:
            self.run_sql("ALTER TABLE", f"CLUSTER BY ({', '.join(identifiers)})")

    def append(self, rows: DataFrame, record: dict[str, Any], transaction: Mapping[str, str] | None = None) -> None:
        """Adds rows, and any new columns, in one commit that carries `record`. Creates the table if there is none."""
        # A catalog table that does not exist yet is created by "overwrite", since "append" would drop the record.
        mode = "append" if self.path or self.exists else "overwrite"
        self._write(rows.write.mode(mode).options(mergeSchema=True, **(transaction or {})), record)

    def _write(self, writer: DataFrameWriter, record: dict[str, Any]) -> None:
        writer = writer.format("delta").option("userMetadata", record_as_user_metadata(record))
        with self.guard_write():
            if self.path:
                writer.save(self.path)
            else:
                writer.saveAsTable(self.name)

    @contextmanager
    def guard_write(self) -> Iterator[None]:
        """Guards a write: it waits for other writes on Spark Connect, and turns Delta's refusals into UsageError."""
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
        """Returns whether a run was killed while it removed this table."""
        return bool(self.path) and self.has_file(f"{self.path}/{DELETION_MARKER}")

    def remove(self) -> None:
        """Deletes the table and its files, if it exists."""
        if not self.path:
            # Unity Catalog refuses PURGE, and deletes a dropped table's files by itself.
            self.run_sql("DROP TABLE IF EXISTS", "" if self.is_governed else "PURGE")
        elif self.exists and isinstance(self.file_system, HadoopFileSystem):
            self.file_system.delete(self.path, marker=DELETION_MARKER)
        elif self.delta:
            # Spark Connect cannot delete a folder. The table stays, with no rows and, if allowed, no data files.
            self.run_sql("DELETE FROM")
            with (
                override_if_allowed(self.spark, RETENTION_CHECK, "false") as may_vacuum_at_once,
                override_if_allowed(self.spark, LISTING_PARALLELISM, "2"),
            ):
                self.run_sql("VACUUM", "RETAIN 0 HOURS" if may_vacuum_at_once else "")

    def run_sql(self, before: str, after: str = "") -> DataFrame:
        """Runs the SQL `before` + the table's name + `after`. On Spark Connect, a write waits for other writes."""
        only_reads = before.startswith(("DESCRIBE", "SHOW"))
        with nullcontext() if only_reads else one_write_at_a_time(self.spark):
            return super().run_sql(before, after)

    def set_needed_properties(self, needed: Mapping[str, str]) -> None:
        """Sets the `needed` properties on an existing table. Features and column mapping that are on already stay.

        A write's options set properties and turn features on only for a new table.
        """
        present = {f"delta.feature.{feature}" for feature in self.detail.tableFeatures}
        if has_column_mapping(self.detail.properties):
            present.add(COLUMN_MAPPING)
        present |= {name for name, value in needed.items() if self.detail.properties.get(name) == value}
        assignments = [f"'{name}' = '{value}'" for name, value in needed.items() if name not in present]
        if assignments:
            self.run_sql("ALTER TABLE", f"SET TBLPROPERTIES ({', '.join(assignments)})")


def record_as_user_metadata(record: Mapping[str, Any]) -> str:
    """Returns the userMetadata of a commit that carries this record."""
    return json.dumps({"sparkhf": {"format": FORMAT_VERSIONS[record["job"]], **record}})


def has_column_mapping(properties: Mapping[str, str]) -> bool:
    return properties.get(COLUMN_MAPPING, "none") != "none"


def _must_pause_feed(properties: Mapping[str, str]) -> bool:
    """Returns whether the change data feed must be off while a table with these properties is replaced."""
    # Delta refuses to write mapped columns anew in a commit that has a change feed.
    return has_column_mapping(properties) and properties.get(CHANGE_FEED, "").lower() == "true"


def _paths_overlap(first: str, second: str) -> bool:
    """Returns whether the paths are the same, or either lies inside the other."""
    # A path with no scheme comes from Spark Connect, and may be in any file system.
    if first.startswith("/") or second.startswith("/"):
        first = re.sub(SCHEME_AND_HOST, "", first)
        second = re.sub(SCHEME_AND_HOST, "", second)
    return f"{first}/".startswith(f"{second}/") or second.startswith(f"{first}/")


def _walk_types(data_type: DataType, name: str = "") -> Iterator[tuple[str, DataType]]:
    """Yields this type and every type nested in it, each with the name of the innermost field that holds it."""
    yield name, data_type
    if isinstance(data_type, StructType):
        for field in data_type:
            yield from _walk_types(field.dataType, field.name)
    elif isinstance(data_type, MapType):
        yield from _walk_types(data_type.keyType, name)
        yield from _walk_types(data_type.valueType, name)
    elif isinstance(data_type, ArrayType):
        yield from _walk_types(data_type.elementType, name)


def check_storable(schema: StructType, table: str) -> None:
    """Raises UsageError for columns that Delta cannot store. Delta would say so only after the rows are scored."""
    for name, data_type in _walk_types(schema):
        field_names = [field.name.lower() for field in data_type] if isinstance(data_type, StructType) else []
        if repeated := [field_name for field_name in field_names if field_names.count(field_name) > 1]:
            raise UsageError(f'Delta cannot write these rows to {table}: the column "{repeated[0]}" appears twice.')
        if re.match(r"interval|void|time(\(|$)", data_type.simpleString()):
            raise UsageError(
                f'Delta cannot write these rows to {table}: "{name}" is of the type {data_type.simpleString()}. '
                'Cast it, or leave it out with "select".'
            )


def needed_properties(schema: StructType) -> dict[str, str]:
    """Returns the table properties that Delta needs to store these columns.

    Nothing more is turned on, since older readers may not support it.
    """
    properties = {}
    for name, data_type in _walk_types(schema):
        # Delta allows these characters in a name only with column mapping.
        if re.search(r"[ ,;{}()\n\t=]", name):
            properties[COLUMN_MAPPING] = "name"
        if feature := FEATURE_BY_TYPE.get(data_type.typeName()):
            properties[f"delta.feature.{feature}"] = "supported"
    return properties
