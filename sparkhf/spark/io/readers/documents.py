"""Reads files that are one row each: documents, images or recordings."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkhf.spark.cluster.file_systems import escape_glob
from sparkhf.spark.io.readers.listing import WORD_LOCK_FILE, ListedFile, Listing
from sparkhf.spark.io.readers.reading import is_unreadable_name, spark_path

UTF8_BOM = b"\xef\xbb\xbf"
# As in Spark's own file sources, a partition has about this many bytes, and opening a file counts for some.
PARTITION_BYTES = 128 << 20
OPENING_BYTES = 4 << 20
# This column is a hash of a file's path in Spark's metadata. A condition on it is applied before any file is opened.
LOCATION = "location"


class DocumentFiles:
    """The files of a listing, as DataFrames with their `path`, `size` and `modified` time.

    Args:
        suffixes: Those of the files to read. Spark needs them to filter a folder that it lists itself.

    Attributes:
        size: The bytes of all files, or None if some are not listed.
        largest_size: The same for the largest file.
    """

    def __init__(self, spark: SparkSession, listing: Listing, suffixes: Sequence[str]) -> None:
        # Spark lists a folder far faster than it checks each file's path. But it fails on a local name with a colon.
        has_colons = listing.is_local and any(":" in os.path.basename(path) for path in listing.paths)
        reads_folder = (listing.is_folder and not has_colons) or not listing.is_complete

        def is_hidden_from_spark(file: ListedFile) -> bool:
            return listing.is_local and (is_unreadable_name(file.path) or (reads_folder and file.has_underscore))

        hidden_files = [file for file in listing.files if is_hidden_from_spark(file)]
        if reads_folder:
            paths = [listing.spark_pattern]
        else:
            visible_files = [file.path for file in listing.files if not is_hidden_from_spark(file)]
            paths = visible_files if listing.is_local else [escape_glob(file) for file in visible_files]
        self._spark_files = _read_with_spark(spark, paths, suffixes) if paths else None
        self._hidden_files = _list_with_python(spark, hidden_files) if hidden_files or not paths else None
        self.size = sum(file.size for file in listing.files) if listing.is_complete else None
        self.largest_size = max((file.size for file in listing.files), default=0) if listing.is_complete else None

    def list_files(self) -> DataFrame:
        """Returns a row for each file, with its LOCATION too. No file is opened for it."""
        parts = [part.drop("content") for part in (self._spark_files, self._hidden_files) if part is not None]
        return _union(parts)

    def read(self, locations: Sequence[int] | None = None, max_bytes: int | None = None) -> DataFrame:
        """Returns all files, or those at the `locations`, with their `content`. That of a larger file is null."""
        # One piece of SQL is far quicker to hand to the JVM than a literal for each file.
        is_wanted = sql.lit(True) if locations is None else sql.expr(f"{LOCATION} IN ({','.join(map(str, locations))})")
        may_be_too_large = max_bytes is not None and (self.largest_size is None or self.largest_size > max_bytes)
        fits = sql.col("size") <= sql.lit(max_bytes) if may_be_too_large else sql.lit(True)
        parts = [] if self._spark_files is None else [self._spark_files.where(is_wanted & fits)]
        if self._hidden_files is not None:
            parts.append(_add_contents(self._hidden_files.where(is_wanted & fits)))
        if may_be_too_large:
            parts.append(self.list_files().where(is_wanted & ~fits).withColumn("content", sql.lit(None).cast("binary")))
        return _union([part.select("path", "size", "modified", "content") for part in parts])

    def read_as_text(self) -> DataFrame:
        """Returns all files, with their `text`."""
        content = sql.col("content")
        has_bom = sql.substring(content, 1, 3) == sql.lit(UTF8_BOM)
        after_bom = sql.substring(content, 4, 2**31 - 5)
        text = sql.when(has_bom, after_bom).otherwise(content).cast("string")
        return self.read().select("path", "size", "modified", text.alias("text"))


def _union(parts: Sequence[DataFrame]) -> DataFrame:
    return reduce(lambda first, second: first.unionByName(second), parts)


def _read_with_spark(spark: SparkSession, paths: Sequence[str], suffixes: Sequence[str]) -> DataFrame:
    files = spark.read.format("binaryFile").option("recursiveFileLookup", True).load(list(map(spark_path, paths)))
    has_suffix = sql.lower("path").rlike(f"({'|'.join(map(re.escape, suffixes))})$")
    return files.where(has_suffix & ~sql.col("path").rlike(WORD_LOCK_FILE.pattern)).select(
        "path",
        sql.col("length").alias("size"),
        sql.col("modificationTime").alias("modified"),
        sql.xxhash64("_metadata.file_path").alias(LOCATION),
        "content",
    )


def _list_with_python(spark: SparkSession, files: Sequence[ListedFile]) -> DataFrame:
    """Returns the rows that Spark's binaryFile source would give for local files that it cannot read, but no bytes."""
    entries = [(f"file:{file.path}", file.size, os.stat(file.path).st_mtime_ns // 1_000_000) for file in files]
    partition_count = math.ceil(sum(file.size + OPENING_BYTES for file in files) / PARTITION_BYTES)
    names = spark.createDataFrame(entries, "path string, size long, milliseconds long").repartition(
        max(partition_count, 1)
    )
    modified = sql.timestamp_millis("milliseconds")
    return names.select("path", "size", modified.alias("modified"), sql.xxhash64("path").alias(LOCATION))


def _add_contents(files: DataFrame) -> DataFrame:
    # This is pickled by value, since the executors may not have sparkhf yet.
    def add_contents(batches: Any) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            for index, uri in enumerate(batch["path"].to_pylist()):
                with open(uri.removeprefix("file:"), "rb") as file:
                    content = pa.array([file.read()], pa.binary())
                row = batch.slice(index, 1)
                yield pa.RecordBatch.from_arrays([*row.columns, content], [*row.schema.names, "content"])

    return files.drop(LOCATION).mapInArrow(add_contents, "path string, size long, modified timestamp, content binary")
