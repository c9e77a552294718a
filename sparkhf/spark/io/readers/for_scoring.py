"""Reads the input of the scoring job: a table, files of rows, or a folder with a document in each file."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError, quote_names
from sparkhf.settings.base import dbfs_to_local_path
from sparkhf.settings.scoring import InferSettings
from sparkhf.spark.cluster.overrides import override_conf
from sparkhf.spark.io.readers import delimited, structured
from sparkhf.spark.io.readers.csv_layout import ExpectedColumn
from sparkhf.spark.io.readers.files import DOCUMENT_FORMATS, TABULAR_FORMATS, format_of, list_local_files
from sparkhf.spark.io.table_names import is_path
from sparkhf.spark.io.tables import Input, Table, read_input

SCORING_FORMATS = {
    **{suffix: file_format for suffix, file_format in TABULAR_FORMATS.items() if file_format != "Arrow"},
    **DOCUMENT_FORMATS,
}
# The format of a folder in a remote file system is judged by this many of its files.
MAX_REMOTE_FILES_LISTED = 1000
UTF8_BOM = b"\xef\xbb\xbf"


@dataclass(frozen=True)
class _FileListing:
    """The files that the job's input stands for.

    Attributes:
        path: The file, folder or pattern. It has no scheme if it is local.
        is_local: Whether Python can read the files on the driver.
        file_format: The format of the files, which is a value of SCORING_FORMATS.
        files: The files in that format: all of them if they are local, and else only the first few.
    """

    path: str
    is_local: bool
    file_format: str
    files: list[str]

    @property
    def is_local_folder(self) -> bool:
        return self.is_local and Path(self.path).is_dir()


def resolve_bare_file_name(given: DataFrame | str | None) -> DataFrame | str | None:
    """Returns the bare name of a local data file, or a bare pattern, as an absolute path, and any other input as it is.

    Any other bare word is a catalog name.
    """
    if not isinstance(given, str):
        return given
    names_files = format_of(given, SCORING_FORMATS) and ("*" in given or Path(given).is_file())
    return os.path.abspath(given) if names_files and not is_path(given) else given


def open_input(spark: SparkSession, settings: InferSettings, make_scratch_folder: Callable[[], Path]) -> Input:
    """Opens the job's input. `make_scratch_folder` makes a new folder that the executors can read."""
    reference = resolve_bare_file_name(settings.input)
    table = Table(spark, reference) if isinstance(reference, str) and is_path(reference) else None
    # A folder with a table for each split is not read as files: `Table.read` tells the user to name one.
    if table is None or table.delta or table.has_file(f"{table.path}/train/_delta_log"):
        _check_no_csv_settings(settings)
        return table.read() if table else read_input(spark, reference)

    listing = _list_files(table, settings.input)
    if listing.file_format == "CSV":
        rows = _read_csv(spark, listing, settings, make_scratch_folder)
    else:
        _check_no_csv_settings(settings)
        rows = _read_with_spark(spark, listing)
    return Input(rows, settings.input, location=table.path)


def _list_files(table: Table, input_name: str) -> _FileListing:
    """Lists the files at the path of `table`, which is no Delta table."""
    assert table.path
    # Python can read a Volume, or DBFS, where it is mounted.
    local_path = dbfs_to_local_path(table.path.removeprefix("file:"))
    is_mounted_csv = format_of(local_path, SCORING_FORMATS) == "CSV" and local_path.startswith("/")
    is_local = table.path.startswith("file:") or is_mounted_csv
    if is_local:
        path = local_path
        files = [str(file) for file in list_local_files(path, SCORING_FORMATS)]
    else:
        path = table.path
        files = list(islice(table.file_system.list_files(path), MAX_REMOTE_FILES_LISTED))
    file_format = _choose_format(input_name, files)
    files = [file for file in files if format_of(file, SCORING_FORMATS) == file_format]
    return _FileListing(path=path, is_local=is_local, file_format=file_format, files=files)


def _choose_format(input_name: str, files: list[str]) -> str:
    """Returns the format of the files that hold the data. Raises UsageError unless there is exactly one."""
    formats = {file_format for file in files if (file_format := format_of(file, SCORING_FORMATS))}
    # A README, or a list of labels, often lies beside the data.
    if formats & {"image", "audio"}:
        formats -= {"text", "CSV", "JSON"}
    elif formats != {"text"}:
        formats -= {"text"}
    if len(formats) > 1:
        raise UsageError(
            f"{input_name} mixes {quote_names(sorted(formats))} files. Choose with a pattern, as in *.csv."
        )
    if not formats:
        raise UsageError(
            f"There is no table or data file at {input_name}. sparkhf reads files that end in "
            f"{', '.join(SCORING_FORMATS)}."
        )
    return formats.pop()


def _check_no_csv_settings(settings: InferSettings) -> None:
    if misplaced := [name for name in ("header", "delimiter", "encoding") if getattr(settings, name)]:
        raise UsageError(f'"{misplaced[0]}" applies only to CSV files.')


def _read_csv(
    spark: SparkSession, listing: _FileListing, settings: InferSettings, make_scratch_folder: Callable[[], Path]
) -> DataFrame:
    if not listing.is_local:
        raise UsageError(f"CSV files are read on the driver. Copy or mount {settings.input}, or pass a DataFrame.")
    expected = ExpectedColumn(settings.column[0], setting="column")
    rows, _ = delimited.read_files(spark, listing.files, settings, expected, make_scratch_folder())
    return rows


def _read_with_spark(spark: SparkSession, listing: _FileListing) -> DataFrame:
    """Reads the formats that need no conversion on the driver: Parquet, JSON and documents."""
    # With type inference, the partition folder id=007 would give the number 7.
    with override_conf(spark, "spark.sql.sources.partitionColumnTypeInference.enabled", "false"):
        if listing.file_format in ("Parquet", "JSON"):
            return _read_structured(spark, listing)
        return _read_documents(spark, listing)


def _read_structured(spark: SparkSession, listing: _FileListing) -> DataFrame:
    read = structured.read_parquet if listing.file_format == "Parquet" else structured.read_json
    is_partitioned = listing.is_local_folder and "=" in listing.files[0].removeprefix(listing.path)
    paths = listing.files if listing.is_local else [listing.path]
    return read(spark, paths, base_path=listing.path if is_partitioned else None)


def _read_documents(spark: SparkSession, listing: _FileListing) -> DataFrame:
    """Returns a row for each file: its path, size and modification time, and its text or its bytes."""
    paths = listing.files if listing.is_local and not listing.is_local_folder else [listing.path]
    reader = spark.read.format("binaryFile").option("recursiveFileLookup", True)
    all_files = reader.load([structured.spark_path(path) for path in paths])

    content = sql.col("content")
    if listing.file_format == "text":
        has_bom = sql.substring(content, 1, 3) == sql.lit(UTF8_BOM)
        after_bom = sql.substring(content, 4, 2**31 - 5)
        content = sql.when(has_bom, after_bom).otherwise(content).cast("string").alias("text")

    suffixes = [suffix for suffix, file_format in DOCUMENT_FORMATS.items() if file_format == listing.file_format]
    has_suffix = sql.lower("path").rlike(f"({'|'.join(map(re.escape, suffixes))})$")
    return all_files.where(has_suffix).select(
        "path", sql.col("length").alias("size"), sql.col("modificationTime").alias("modified"), content
    )
