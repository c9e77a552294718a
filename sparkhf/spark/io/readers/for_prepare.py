"""Reads the input of the prepare job as a DataFrame for each split: a hub dataset, files, a table or a DataFrame."""

import re
from pathlib import Path

from pyspark.sql import DataFrame, SparkSession

from sparkhf.errors import UsageError, quote_names
from sparkhf.settings.training import PrepareSettings
from sparkhf.spark.cluster.connect import is_dataframe
from sparkhf.spark.io.readers import delimited, hub
from sparkhf.spark.io.readers.formats import format_of
from sparkhf.spark.io.readers.json_files import read_json
from sparkhf.spark.io.readers.listing import SkippedFiles, list_local_files
from sparkhf.spark.io.readers.parquet import read_parquet
from sparkhf.spark.io.readers.reading import Reading
from sparkhf.spark.io.readers.splits import files_by_split
from sparkhf.spark.io.table_names import is_path
from sparkhf.spark.io.tables import Table

HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
# Each of these settings applies to only one type of input.
SETTINGS_BY_INPUT_TYPE = {
    "hub datasets": {"subset", "revision"},
    "CSV files": {"header", "delimiter", "decimal", "encoding", "quoting"},
}


def is_hub_id(reference: str) -> bool:
    """Returns whether the reference is spelled like a hub id, and is neither a local path nor a data file's name."""
    return bool(HUB_ID.fullmatch(reference)) and not Path(reference).exists() and format_of(reference) is None


def read_splits(reading: Reading, settings: PrepareSettings) -> tuple[dict[str, DataFrame], list[SkippedFiles]]:
    """Returns the rows of each split of the job's input, and the files in it that are not read."""
    if is_dataframe(settings.input):
        _check_settings_apply(settings, input_type=None)
        return {"train": settings.input}, []
    if is_hub_id(settings.input):
        _check_settings_apply(settings, input_type="hub datasets")
        return hub.read_dataset(reading, settings), []
    table = _table_at(reading.spark, settings.input)
    if table and table.delta:
        _check_settings_apply(settings, input_type=None)
        return {"train": table.read().rows}, []
    if re.match(r"\w+:/", settings.input):
        _check_uri_has_format(settings.input)
        return _read_files(reading, settings, {"train": [settings.input]}), []
    listing = list_local_files(settings.input)
    # The datasets library keeps the results of `map` and `filter` in such files.
    listing.skip_where(lambda file: "dataset cache" if re.fullmatch(r"(.*/)?cache-[^/]*\.arrow", file.name) else None)
    if not listing.files:
        raise UsageError(f"{settings.input} has only the cache files of a dataset. Write it with save_to_disk.")
    reading.warnings += listing.list_warnings(settings.input)
    return _read_files(reading, settings, files_by_split(listing.paths)), listing.skipped


def _check_uri_has_format(uri: str) -> None:
    if format_of(uri) not in ("Parquet", "JSON"):
        raise UsageError(
            f"Of {uri}, sparkhf reads a Delta table, or files that end in .parquet or .jsonl, as in "
            "FOLDER/*.parquet. Copy or mount other files, or read them yourself and pass the DataFrame."
        )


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
