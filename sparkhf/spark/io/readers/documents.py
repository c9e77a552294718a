"""Reads files that are one row each: texts, images or recordings."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkhf.spark.cluster.file_systems import escape_glob
from sparkhf.spark.io.readers.listing import ListedFile, Listing
from sparkhf.spark.io.readers.reading import is_unreadable_name, spark_path

UTF8_BOM = b"\xef\xbb\xbf"
# As in Spark's own file sources, a partition has about this many bytes, and opening a file counts for some.
PARTITION_BYTES = 128 << 20
OPENING_BYTES = 4 << 20


def read_documents(spark: SparkSession, listing: Listing, suffixes: Sequence[str], is_text: bool) -> DataFrame:
    """Returns a row for each file: its path, size and modification time, and its text or its bytes.

    `suffixes` are those of the files to read. Spark needs them to filter a folder that it lists itself.
    """

    # Spark lists a folder far faster than it checks a path for each file. But it fails on a local name with a colon.
    has_colons = listing.is_local and any(":" in os.path.basename(path) for path in listing.paths)
    reads_folder = (listing.is_folder and not has_colons) or not listing.is_complete

    def is_hidden_from_spark(file: ListedFile) -> bool:
        return listing.is_local and (is_unreadable_name(file.path) or (reads_folder and file.has_underscore))

    hidden_files = list(filter(is_hidden_from_spark, listing.files))
    if reads_folder:
        paths = [listing.spark_pattern]
    else:
        visible_files = [file.path for file in listing.files if not is_hidden_from_spark(file)]
        paths = visible_files if listing.is_local else list(map(escape_glob, visible_files))

    parts = [_read_with_spark(spark, paths, suffixes)] if paths else []
    parts += [_read_with_python(spark, hidden_files)] if hidden_files or not paths else []
    rows = parts[0] if len(parts) == 1 else parts[0].unionByName(parts[1])
    content = sql.col("content")
    if is_text:
        has_bom = sql.substring(content, 1, 3) == sql.lit(UTF8_BOM)
        after_bom = sql.substring(content, 4, 2**31 - 5)
        content = sql.when(has_bom, after_bom).otherwise(content).cast("string").alias("text")
    return rows.select("path", "size", "modified", content)


def _read_with_spark(spark: SparkSession, paths: Sequence[str], suffixes: Sequence[str]) -> DataFrame:
    files = spark.read.format("binaryFile").option("recursiveFileLookup", True).load(list(map(spark_path, paths)))
    has_suffix = sql.lower("path").rlike(f"({'|'.join(map(re.escape, suffixes))})$")
    return files.where(has_suffix).select(
        "path", sql.col("length").alias("size"), sql.col("modificationTime").alias("modified"), "content"
    )


def _read_with_python(spark: SparkSession, files: Sequence[ListedFile]) -> DataFrame:
    """Returns the rows that Spark's binaryFile source would give for local files that it cannot read."""

    # This is pickled by value, since the executors may not have sparkhf yet.
    def add_contents(batches: Any) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            for index, uri in enumerate(batch["path"].to_pylist()):
                with open(uri.removeprefix("file:"), "rb") as file:
                    content = pa.array([file.read()], pa.binary())
                row = batch.slice(index, 1)
                yield pa.RecordBatch.from_arrays([*row.columns, content], [*row.schema.names, "content"])

    entries = [(f"file:{file.path}", file.size, os.stat(file.path).st_mtime_ns // 1_000_000) for file in files]
    partition_count = math.ceil(sum(file.size + OPENING_BYTES for file in files) / PARTITION_BYTES)
    names = spark.createDataFrame(entries, "path string, size long, milliseconds long").repartition(
        max(partition_count, 1)
    )
    rows = names.mapInArrow(add_contents, "path string, size long, milliseconds long, content binary")
    return rows.select("path", "size", sql.timestamp_millis("milliseconds").alias("modified"), "content")
