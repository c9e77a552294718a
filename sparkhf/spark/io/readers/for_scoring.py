"""Reads what the scoring job is given: a table, files of rows, or a folder with a document in each file."""

import os
import re
from collections.abc import Callable
from itertools import islice
from pathlib import Path

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError, quote_names
from sparkhf.settings.base import dbfs_to_local_path
from sparkhf.settings.scoring import InferSettings
from sparkhf.spark.cluster.overrides import override_conf
from sparkhf.spark.io.readers import delimited, structured
from sparkhf.spark.io.readers.files import DOCUMENTS, FORMATS, format_of, local_files
from sparkhf.spark.io.tables import Input, Table, is_path, read_input

KINDS = {**{suffix: kind for suffix, kind in FORMATS.items() if kind != "Arrow"}, **DOCUMENTS}
# A folder in another file system is known by this many of its files.
FILES_SEEN = 1000
UTF8_MARK = b"\xef\xbb\xbf"


def as_reference(given: DataFrame | str | None) -> DataFrame | str | None:
    """A bare word is a catalog name, unless it is the name of a file here or a pattern."""
    is_file = isinstance(given, str) and format_of(given, KINDS) and ("*" in given or Path(given).is_file())
    return os.path.abspath(str(given)) if is_file and not is_path(str(given)) else given


def open_input(spark: SparkSession, job: InferSettings, scratch: Callable[[], Path]) -> Input:
    """`scratch` gives a new folder that the executors can read."""
    given = as_reference(job.input)
    table = Table(spark, given) if isinstance(given, str) and is_path(given) else None
    if table is None or table.delta or table.has_file(f"{table.path}/train/_delta_log"):
        _check_settings(job, "a table")
        return table.read() if table else read_input(spark, given)
    assert table.path
    # Python can read a Volume, or DBFS, where it is mounted.
    path = dbfs_to_local_path(table.path.removeprefix("file:"))
    local = table.path.startswith("file:") or (format_of(path, KINDS) == "CSV" and path.startswith("/"))
    path = path if local else table.path
    files = (
        [str(file) for file in local_files(path, KINDS)]
        if local
        else list(islice(table.file_system.under(table.path), FILES_SEEN))
    )
    kind = _kind(job.input, files)
    _check_settings(job, kind)
    files = [file for file in files if format_of(file, KINDS) == kind]
    if kind == "CSV":
        if not local:
            raise UsageError(f"CSV files are read on the driver. Copy or mount {job.input}, or pass a DataFrame.")
        reading = delimited.Reading(job.column[0], "column", job)
        return Input(delimited.read_files(spark, files, reading, scratch())[0], job.input, table.path)
    # Else the folder id=007 would give the number 7.
    with override_conf(spark, "spark.sql.sources.partitionColumnTypeInference.enabled", "false"):
        if kind in ("Parquet", "JSON"):
            read = structured.read_parquet if kind == "Parquet" else structured.read_json
            partitioned = local and Path(path).is_dir() and "=" in files[0].removeprefix(path)
            rows = read(spark, files if local else [path], path if partitioned else None)
        else:
            rows = _documents(spark, files if local and not Path(path).is_dir() else [path], kind)
    return Input(rows, job.input, table.path)


def _kind(name: str, files: list[str]) -> str:
    kinds = {kind for file in files if (kind := format_of(file, KINDS))}
    # A README, or a list of labels, often lies beside the data.
    for aside in ({"text"}, {"text", "CSV", "JSON"} if kinds & {"image", "audio"} else set()):
        kinds = kinds - aside or kinds
    if len(kinds) > 1:
        raise UsageError(f"{name} mixes {quote_names(sorted(kinds))} files. Choose with a pattern, as in *.csv.")
    if not kinds:
        raise UsageError(
            f"There is no table or data file at {name}. sparkhf reads files that end in {', '.join(KINDS)}."
        )
    return kinds.pop()


def _check_settings(job: InferSettings, kind: str) -> None:
    if kind != "CSV" and (given := [name for name in ("header", "delimiter", "encoding") if getattr(job, name)]):
        raise UsageError(f'"{given[0]}" applies only to CSV files.')


def _documents(spark: SparkSession, paths: list[str], kind: str) -> DataFrame:
    """A row for each file: its path, size and time, and its text or its bytes."""
    suffixes = "|".join(re.escape(suffix) for suffix, own in DOCUMENTS.items() if own == kind)
    found = (
        spark.read.format("binaryFile").option("recursiveFileLookup", True).load([*map(structured.spark_path, paths)])
    )
    content = sql.col("content")
    if kind == "text":
        unmarked = sql.when(sql.substring(content, 1, 3) == sql.lit(UTF8_MARK), sql.substring(content, 4, 2**31 - 5))
        content = unmarked.otherwise(content).cast("string").alias("text")
    return found.where(sql.lower("path").rlike(f"({suffixes})$")).select(
        "path", sql.col("length").alias("size"), sql.col("modificationTime").alias("modified"), content
    )
