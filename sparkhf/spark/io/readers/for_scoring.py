"""Reads the input of the scoring job: a table, files of rows, or a folder with a document in each file."""

import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from pyspark.sql import DataFrame, SparkSession

from sparkhf.distributed.shared_paths import SharedPath
from sparkhf.documents.parsing import PARSER_PACKAGES, require_parsers
from sparkhf.errors import UsageError, quote_names
from sparkhf.log import log_warnings
from sparkhf.settings.base import dbfs_to_local_path
from sparkhf.settings.scoring import InferSettings
from sparkhf.spark.cluster.file_systems import escape_glob
from sparkhf.spark.cluster.overrides import override_if_allowed
from sparkhf.spark.io.readers import delimited
from sparkhf.spark.io.readers.csv_layout import ExpectedColumn
from sparkhf.spark.io.readers.documents import LOCATION, DocumentFiles
from sparkhf.spark.io.readers.formats import DOCUMENT_FORMATS, PARSED_SUFFIXES, TABULAR_FORMATS, format_of, suffix_of
from sparkhf.spark.io.readers.json_files import read_json
from sparkhf.spark.io.readers.listing import Listing, list_local_files, list_remote_files
from sparkhf.spark.io.readers.parquet import read_parquet
from sparkhf.spark.io.readers.reading import Reading
from sparkhf.spark.io.table_names import is_path
from sparkhf.spark.io.tables import Input, Table, read_input

SCORING_FORMATS = {
    **{suffix: file_format for suffix, file_format in TABULAR_FORMATS.items() if file_format != "Arrow"},
    **DOCUMENT_FORMATS,
}
MEDIA_FORMATS = {"image", "audio"}
# This is the kind of the files that are skipped because the packages that parse them are missing.
LACKS_PARSERS = 'in need of the extra "documents"'
PARTITION_TYPE_INFERENCE = "spark.sql.sources.partitionColumnTypeInference.enabled"


def resolve_bare_file_name(given: DataFrame | str | None) -> DataFrame | str | None:
    """Returns the bare name of a local data file, or a bare pattern, as an absolute path, and any other input as it is.

    Any other bare word is a catalog name.
    """
    if not isinstance(given, str):
        return given
    names_files = format_of(given, SCORING_FORMATS) and ("*" in given or Path(given).is_file())
    return os.path.abspath(given) if names_files and not is_path(given) else given


def open_input(
    spark: SparkSession,
    settings: InferSettings,
    make_scratch_folder: Callable[[], SharedPath],
    find_medium: Callable[[], str] | None = None,
) -> Input:
    """Opens the job's input, and logs a warning for any files and lines in it that are not read.

    `make_scratch_folder` makes a new folder that the executors can read. `find_medium` returns what the model reads,
    such as "image". It is called only for a folder that has several kinds of files.
    """
    reference = resolve_bare_file_name(settings.input)
    table = Table(spark, reference) if isinstance(reference, str) and is_path(reference) else None
    # A folder with a table for each split is not read as files: `Table.read` tells the user to name one.
    if table is None or table.delta or table.has_file(f"{table.path}/train/_delta_log"):
        _check_no_csv_settings(settings)
        return table.read() if table else read_input(spark, reference)

    listing = _list_files(table)
    # Files of rows need a key of their own to be parsed or chunked, so with none the documents are meant.
    wants_documents = (settings.parse or settings.chunk_tokens) and settings.key in ([], ["path"])
    file_format = _choose_format(settings.input, listing, find_medium, prefers_documents=bool(wants_documents))
    if file_format != "CSV":
        _check_no_csv_settings(settings)
    suffixes = [suffix for suffix, each_format in SCORING_FORMATS.items() if each_format == file_format]
    listing.keep_formats(dict.fromkeys(suffixes, file_format))
    if file_format == "text" and not _can_parse(listing, settings):
        listing.skip_where(lambda file: LACKS_PARSERS if _needs_parser(file.path) else None)
        suffixes = [suffix for suffix in suffixes if suffix not in PARSED_SUFFIXES]
    is_tabular = file_format in TABULAR_FORMATS.values()
    listing.skip_where(lambda file: None if file.size else "empty")
    if is_tabular and not listing.files:
        raise UsageError(f"{settings.input} is empty.")
    warnings = log_warnings(listing.list_warnings(settings.input))

    reading = Reading(spark, make_scratch_folder)
    files_to_parse = None
    if file_format == "CSV":
        rows = _read_csv(reading, listing, settings)
    elif is_tabular:
        rows = _read_structured(reading, listing, file_format)
    elif file_format != "text":
        rows = DocumentFiles(spark, listing, suffixes).read()
    elif settings.chunk_tokens or settings.parse or any(map(_needs_parser, listing.paths)):
        files_to_parse = DocumentFiles(spark, listing, suffixes)
        rows = files_to_parse.list_files().drop(LOCATION)
    else:
        rows = DocumentFiles(spark, listing, [each for each in suffixes if each not in PARSED_SUFFIXES]).read_as_text()
    warnings += log_warnings(reading.warnings)
    return Input(
        rows,
        settings.input,
        location=table.path,
        skipped_files=listing.skipped,
        warnings=warnings,
        files=files_to_parse,
    )


def _needs_parser(path: str) -> bool:
    return suffix_of(path) in PARSED_SUFFIXES


def _can_parse(listing: Listing, settings: InferSettings) -> bool:
    """Returns whether the extra "documents" is installed. Raises UsageError if the job cannot do without it.

    A job on text files that have PDFs beside them can: it ran before sparkhf read those.
    """
    if settings.chunk_tokens or settings.parse or all(map(_needs_parser, listing.paths)):
        require_parsers("Reading documents")
    return all(map(find_spec, PARSER_PACKAGES))


def _list_files(table: Table) -> Listing:
    """Lists the files at the path of `table`, which is no Delta table."""
    assert table.path
    # Python can read a Volume, or DBFS, where it is mounted.
    local_path = dbfs_to_local_path(table.path.removeprefix("file:"))
    is_mounted_csv = format_of(local_path) == "CSV" and local_path.startswith("/")
    if table.path.startswith("file:") or is_mounted_csv:
        return list_local_files(local_path, SCORING_FORMATS)
    return list_remote_files(table.path, table.file_system.list_sizes(table.path), SCORING_FORMATS)


def _choose_format(
    input_name: str, listing: Listing, find_medium: Callable[[], str] | None, prefers_documents: bool
) -> str:
    """Returns the format of the files that hold the data. Raises UsageError unless there is exactly one."""
    formats = {SCORING_FORMATS[suffix_of(path)] for path in listing.paths}
    if prefers_documents and "text" in formats:
        return "text"
    if len(formats) > 1 and formats & MEDIA_FORMATS and find_medium:
        other_media = MEDIA_FORMATS - {find_medium()}
        formats = formats - other_media or formats
    # A README, or a list of labels, often lies beside the data.
    if formats & MEDIA_FORMATS:
        formats -= {"text", "CSV", "JSON"}
    elif formats != {"text"}:
        formats -= {"text"}
    if len(formats) > 1:
        raise UsageError(
            f"{input_name} mixes {quote_names(sorted(formats))} files. Choose with a pattern, as in *.csv."
        )
    if not formats:
        others = f" It has {listing.describe_skipped()}." if listing.skipped else ""
        raise UsageError(
            f"There is no table or data file at {input_name}.{others} sparkhf reads files that end in "
            f"{', '.join(SCORING_FORMATS)}."
        )
    return formats.pop()


def _check_no_csv_settings(settings: InferSettings) -> None:
    if misplaced := settings.given_csv_settings:
        raise UsageError(f'"{misplaced[0]}" applies only to CSV files.')


def _read_csv(reading: Reading, listing: Listing, settings: InferSettings) -> DataFrame:
    listing.check_is_complete()
    expected = ExpectedColumn(settings.column[0], setting="column")
    rows, _ = delimited.read_files(reading, listing.paths, settings, expected)
    return rows


def _read_structured(reading: Reading, listing: Listing, file_format: str) -> DataFrame:
    read = read_parquet if file_format == "Parquet" else partial(read_json, keeps_raw_messages=True)
    if listing.is_local:
        paths = listing.paths
    else:
        paths = list(map(escape_glob, listing.paths)) if listing.is_complete else [listing.spark_pattern]
    is_partitioned = _is_partitioned(listing, reading)
    with override_if_allowed(reading.spark, PARTITION_TYPE_INFERENCE, "false") as keeps_text:
        if is_partitioned and not keeps_text:
            reading.warnings.append("This Spark infers the types of partition columns, so id=007 gives the number 7.")
        return read(reading, paths, base_path=listing.path if is_partitioned else None)


def _is_partitioned(listing: Listing, reading: Reading) -> bool:
    """Returns whether all files lie in folders such as day=2024-01-31, with the same columns in the same order."""
    folders = {tuple(file.name.split("/")[:-1]) for file in listing.files}
    if not (listing.is_folder and any("=" in name for names in folders for name in names)):
        return False
    layouts = {tuple(name.partition("=")[0] if "=" in name else None for name in names) for names in folders}
    if len(layouts) == 1:
        return True
    # Spark would drop the files that lie outside the partitions.
    reading.warnings.append(
        f"The files in {listing.path} do not all lie in the same kind of partition folders. All are read, and the "
        "folders' names give no columns."
    )
    return False
