"""Reads the input of the prepare job as a DataFrame for each split: a hub dataset, files, a table or a DataFrame."""

import re
from pathlib import Path

from pyspark.sql import DataFrame, SparkSession

from sparkhf.distributed.stores import is_uri
from sparkhf.errors import UsageError, quote_names, without_password
from sparkhf.settings.training import PrepareSettings
from sparkhf.spark.cluster.connect import is_dataframe
from sparkhf.spark.cluster.file_systems import escape_glob
from sparkhf.spark.io.readers import delimited, hub
from sparkhf.spark.io.readers.formats import TABULAR_FORMATS, format_of
from sparkhf.spark.io.readers.json_files import read_json
from sparkhf.spark.io.readers.listing import SkippedFiles, list_local_files, list_remote_files
from sparkhf.spark.io.readers.parquet import read_parquet
from sparkhf.spark.io.readers.reading import Reading
from sparkhf.spark.io.readers.splits import files_by_split
from sparkhf.spark.io.table_names import is_path
from sparkhf.spark.io.tables import Table

HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
QUALIFIED_NAME = re.compile(r"(\w+|`[^/]+`)(\.(\w+|`[^/]+`)){1,2}")
REMOTE_FORMATS = {suffix: name for suffix, name in TABULAR_FORMATS.items() if name != "Arrow"}
# Each of these settings applies to only one type of input.
SETTINGS_BY_INPUT_TYPE = {
    "hub datasets": {"subset", "revision"},
    "CSV files": {"header", "delimiter", "decimal", "encoding", "quoting"},
}


def is_hub_id(reference: str) -> bool:
    """Returns whether the reference is spelled like a hub id, and is neither a local path nor a data file's name."""
    return bool(HUB_ID.fullmatch(reference)) and not Path(reference).exists() and format_of(reference) is None


def may_be_catalog_name(reference: str) -> bool:
    """Returns whether the reference is spelled as schema.table, and is no file. A name of one part is a hub id."""
    return bool(QUALIFIED_NAME.fullmatch(reference)) and not Path(reference).exists() and format_of(reference) is None


def read_splits(reading: Reading, settings: PrepareSettings) -> tuple[dict[str, DataFrame], list[SkippedFiles]]:
    """Returns the rows of each split of the job's input, and the files in it that are not read."""
    if is_dataframe(settings.input):
        _check_settings_apply(settings, input_type=None)
        return {"train": settings.input}, []
    if catalog_table := _table_in_catalog(reading.spark, settings.input):
        _check_settings_apply(settings, input_type=None)
        return {"train": catalog_table.read().rows}, []
    if is_hub_id(settings.input):
        _check_settings_apply(settings, input_type="hub datasets")
        return hub.read_dataset(reading, settings), []
    table = _table_at(reading.spark, settings.input)
    if table and table.delta:
        _check_settings_apply(settings, input_type=None)
        return {"train": table.read().rows}, []
    if table and is_uri(settings.input):
        return _read_remote_files(reading, settings, table)
    listing = list_local_files(settings.input)
    # The datasets library keeps the results of `map` and `filter` in such files.
    listing.skip_where(lambda file: "dataset cache" if re.fullmatch(r"(.*/)?cache-[^/]*\.arrow", file.name) else None)
    if not listing.files:
        raise UsageError(f"{settings.input} has only the cache files of a dataset. Write it with save_to_disk.")
    reading.warnings += listing.list_warnings(settings.input)
    return _read_files(reading, settings, files_by_split(listing.paths)), listing.skipped


def _read_remote_files(
    reading: Reading, settings: PrepareSettings, table: Table
) -> tuple[dict[str, DataFrame], list[SkippedFiles]]:
    """Reads the files at the URI of `table`, which is no Delta table."""
    # Spark expands such a pattern itself, however many files it has. They are all one split.
    if format_of(settings.input) in ("Parquet", "JSON"):
        pattern = escape_glob(settings.input) if table.exists else settings.input
        return _read_files(reading, settings, {"train": [pattern]}), []
    assert table.path
    listing = list_remote_files(table.path, table.file_system.list_sizes(table.path), REMOTE_FORMATS)
    listing.check_is_complete()
    if not listing.files:
        others = f" It has {listing.describe_skipped()}." if listing.skipped else ""
        raise UsageError(
            f"There is no table or data file at {without_password(settings.input)}.{others} Of a URI, sparkhf reads "
            f"files that end in {', '.join(REMOTE_FORMATS)}."
        )
    reading.warnings += listing.list_warnings(without_password(settings.input))
    paths = [path if format_of(path) == "CSV" else escape_glob(path) for path in listing.paths]
    return _read_files(reading, settings, files_by_split(paths)), listing.skipped


def _table_in_catalog(spark: SparkSession, reference: str) -> Table | None:
    if not may_be_catalog_name(reference):
        return None
    table = Table(spark, reference)
    # If only the schema exists, reading the table suggests a name.
    return table if table.exists or spark.catalog.databaseExists(table.schema_name) else None


def _table_at(spark: SparkSession, reference: str) -> Table | None:
    """Returns the table at a path, which may be the bare name of a local folder. Any other reference gives None."""
    if is_path(reference):
        return Table(spark, reference)
    if Path(reference).is_dir():
        return Table(spark, f"./{reference}")
    return None


def _read_files(reading: Reading, settings: PrepareSettings, splits: dict[str, list[str]]) -> dict[str, DataFrame]:
    formats = {str(format_of(file)) for files in splits.values() for file in files}
    if len(formats) > 1:
        raise UsageError(
            f"{settings.input} mixes {quote_names(sorted(formats))} files. Choose with a pattern, as in *.csv."
        )
    (file_format,) = formats
    _check_settings_apply(settings, input_type="CSV files" if file_format == "CSV" else None)
    if file_format == "CSV":
        return delimited.read_splits(reading, splits, settings)
    if file_format == "Arrow":
        return hub.read_saved_dataset(reading, splits)
    read = read_json if file_format == "JSON" else read_parquet
    return {split: read(reading, files) for split, files in splits.items()}


def _check_settings_apply(settings: PrepareSettings, input_type: str | None) -> None:
    """Raises UsageError if the user gave a setting that applies only to another type of input."""
    for other_type, names in SETTINGS_BY_INPUT_TYPE.items():
        if other_type == input_type:
            continue
        if misplaced := [
            name for name in names & settings.model_fields_set if getattr(settings, name) not in (None, "", [])
        ]:
            name = min(misplaced)
            raise UsageError(f'"{name}" applies only to {other_type}. Leave it out, or clear it: --{name} ""')
