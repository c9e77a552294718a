"""Reads the input of the prepare job as a DataFrame for each split: a hub dataset, files, a table or a DataFrame."""

import re
from collections.abc import Callable
from pathlib import Path

from pyspark.sql import DataFrame, SparkSession

from sparkhf.errors import UsageError, quote_names
from sparkhf.settings.training import PrepareSettings
from sparkhf.spark.cluster.connect import is_dataframe
from sparkhf.spark.io.readers import delimited, hub, structured
from sparkhf.spark.io.readers.files import files_by_split, format_of
from sparkhf.spark.io.table_names import is_path
from sparkhf.spark.io.tables import Table

HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
# Each of these settings applies to only one type of input.
SETTINGS_BY_INPUT_TYPE = {
    "hub datasets": {"subset", "revision"},
    "CSV files": {"header", "delimiter", "decimal", "encoding"},
}


def is_hub_id(reference: str) -> bool:
    """Returns whether the reference is spelled like a hub id, and is neither a local path nor a data file's name."""
    return bool(HUB_ID.fullmatch(reference)) and not Path(reference).exists() and format_of(reference) is None


def read_splits(
    spark: SparkSession, settings: PrepareSettings, make_scratch_folder: Callable[[], Path]
) -> dict[str, DataFrame]:
    """Returns the rows of each split of the job's input. A scratch folder is one that the executors can read."""
    if is_dataframe(settings.input):
        _check_settings_apply(settings, input_type=None)
        return {"train": settings.input}
    if is_hub_id(settings.input):
        _check_settings_apply(settings, input_type="hub datasets")
        return hub.read_dataset(spark, settings, make_scratch_folder)
    table = _table_at(spark, settings.input)
    if table and table.delta:
        _check_settings_apply(settings, input_type=None)
        return {"train": table.read().rows}
    return _read_files(spark, settings, make_scratch_folder)


def _table_at(spark: SparkSession, reference: str) -> Table | None:
    """Returns the table at a path, which may be the bare name of a local folder. Any other reference gives None."""
    if is_path(reference):
        return Table(spark, reference)
    if Path(reference).is_dir():
        return Table(spark, f"./{reference}")
    return None


def _read_files(
    spark: SparkSession, settings: PrepareSettings, make_scratch_folder: Callable[[], Path]
) -> dict[str, DataFrame]:
    splits = files_by_split(settings.input)
    formats = {str(format_of(file)) for files in splits.values() for file in files}
    if len(formats) > 1:
        raise UsageError(
            f"{settings.input} mixes {quote_names(sorted(formats))} files. Choose with a pattern, as in *.csv."
        )
    (file_format,) = formats
    _check_settings_apply(settings, input_type="CSV files" if file_format == "CSV" else None)
    if file_format == "CSV":
        return delimited.read_splits(spark, splits, settings, make_scratch_folder())
    if file_format == "Arrow":
        return hub.read_saved_dataset(spark, splits, make_scratch_folder)
    read = structured.read_json if file_format == "JSON" else structured.read_parquet
    return {split: read(spark, files) for split, files in splits.items()}


def _check_settings_apply(settings: PrepareSettings, input_type: str | None) -> None:
    """Raises UsageError if the user gave a setting that applies only to another type of input."""
    for other_type, names in SETTINGS_BY_INPUT_TYPE.items():
        if other_type == input_type:
            continue
        if misplaced := [name for name in names & settings.model_fields_set if getattr(settings, name)]:
            name = min(misplaced)
            raise UsageError(f'"{name}" applies only to {other_type}. Leave it out, or clear it: --{name} ""')
