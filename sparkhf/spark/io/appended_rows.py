"""Reads the rows that were appended to a Delta table between two versions, without a change data feed.

Each commit is a file of JSON *actions* in the table's `_delta_log`. An `add` names a new Parquet file, and a `remove`
one that has left the table. Both have `dataChange` false if they only move rows between files, as OPTIMIZE does.
"""

import json
import re
from urllib.parse import unquote

from pyspark.sql import DataFrame, Row
from pyspark.sql import functions as sql
from pyspark.sql.types import StructType

from sparkhf.spark.cluster.file_systems import SCHEME_AND_HOST, escape_glob
from sparkhf.spark.io.output import has_column_mapping
from sparkhf.spark.io.tables import Input

# The driver holds the name of each commit and each file, so there is a limit to both.
MAX_FILES = 10_000
ACTION_SCHEMA = (
    "add struct<path: string, partitionValues: map<string, string>, dataChange: boolean, "
    "deletionVector: struct<cardinality: long>>, remove struct<path: string, dataChange: boolean>"
)
# A session may be set to skip such files, which here would lose their rows.
FAIL_ON_BAD_FILES = {"ignoreMissingFiles": "false", "ignoreCorruptFiles": "false"}


def read_appended_rows(source: Input, since: int) -> DataFrame | None:
    """Returns the rows that a Delta table gained after version `since`, or None if its log cannot tell them.

    It cannot if a row was changed or deleted, or if the table's files are its catalog's to give. Spark raises an error,
    here or when the rows are read, if a file of the log or of the table is gone.
    """
    assert source.table and source.version is not None
    if source.table.is_governed:
        return None
    commits = source.commits_since(since)
    # With column mapping, the files have other names for the columns.
    is_plain_parquet = not has_column_mapping(source.table.detail.properties)
    if not (is_plain_parquet and len(commits) <= MAX_FILES and all(commit.may_only_append for commit in commits)):
        return None
    actions = _read_data_changes(source, range(since + 1, source.version + 1))
    if len(actions) > MAX_FILES or not all(map(_adds_whole_file, actions)):
        return None
    return _read_files(source, [action.add for action in actions])


def _read_data_changes(source: Input, versions: range) -> list[Row]:
    """Returns the actions by which these commits changed rows, or the first MAX_FILES + 1 of them."""
    paths = [escape_glob(f"{source.location}/_delta_log/{version:020}.json") for version in versions]
    reader = source.rows.sparkSession.read.options(mode="FAILFAST", **FAIL_ON_BAD_FILES)
    actions = reader.schema(ACTION_SCHEMA).json(paths)
    adds_rows = actions["add"].isNotNull() & ~actions["add.dataChange"].eqNullSafe(False)
    removes_rows = actions["remove"].isNotNull() & ~actions["remove.dataChange"].eqNullSafe(False)
    return actions.where(adds_rows | removes_rows).coalesce(1).take(MAX_FILES + 1)


def _adds_whole_file(action: Row) -> bool:
    """Returns whether the action adds a file in the table's own folder, and no deletion vector hides rows of it."""
    if action.add is None or action.add.deletionVector is not None:
        return False
    return not re.match(f"{SCHEME_AND_HOST}|/", action.add.path)


def _read_files(source: Input, files: list[Row]) -> DataFrame | None:
    """Returns the rows of the files of these `add` actions, with the table's columns."""
    assert source.table
    if not files:
        return source.rows.limit(0)
    spark = source.rows.sparkSession
    schema = source.rows.schema
    partition_columns = source.table.detail.partitionColumns
    stored_schema = StructType([field for field in schema if field.name not in partition_columns])
    paths = [escape_glob(f"{source.location}/{unquote(file.path)}") for file in files]
    # `recursiveFileLookup` keeps Spark from making columns of the folders' names.
    reader = spark.read.options(recursiveFileLookup="true", **FAIL_ON_BAD_FILES)
    rows = reader.schema(stored_schema).parquet(*paths)
    if not partition_columns:
        return rows
    return _with_partition_values(rows, files, schema, partition_columns)


def _with_partition_values(
    rows: DataFrame, files: list[Row], schema: StructType, partition_columns: list[str]
) -> DataFrame | None:
    """Returns the rows with their partition columns, whose values only the log has. They are found by file name."""
    values_by_file = {file.path.rpartition("/")[2]: file.partitionValues for file in files}
    # Spark's versions differ in how they escape other characters in a file's name.
    has_plain_names = all(re.fullmatch(r"[\w.-]+", name, re.ASCII) for name in values_by_file)
    hides_file_names = "_metadata" in map(str.lower, schema.names)
    if len(values_by_file) < len(files) or not has_plain_names or hides_file_names:
        return None
    # One literal is one call to the JVM, and the join finds a file faster than a search of a map would.
    values_map = sql.from_json(sql.lit(json.dumps(values_by_file)), "map<string, map<string, string>>")
    partitions = rows.sparkSession.range(1).select(sql.explode(values_map).alias("file", "values"))
    named_rows = rows.select(sql.struct("*").alias("row"), sql.col("_metadata.file_name").alias("file"))
    columns = []
    for field in schema:
        if field.name in partition_columns:
            column = sql.col("values")[field.name].cast(field.dataType)
        else:
            column = sql.col("row")[field.name]
        columns.append(column.alias(field.name))
    return named_rows.join(partitions.hint("broadcast"), "file", "left").select(*columns)
