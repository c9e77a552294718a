"""Reads what `prepare` is given, a hub dataset or files, as a DataFrame for each split."""

import re
from collections.abc import Callable
from pathlib import Path

from pyspark.sql import DataFrame, SparkSession

from sparkhf.errors import UsageError, quote_names
from sparkhf.settings.training import PrepareSettings
from sparkhf.spark.cluster.connect import is_dataframe
from sparkhf.spark.io.readers import delimited, hub, structured
from sparkhf.spark.io.readers.files import FORMATS, files_by_split, format_of
from sparkhf.spark.io.tables import Table, is_path

HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
OWN_SETTINGS = {"hub datasets": {"subset", "revision"}, "CSV files": {"header", "delimiter", "decimal", "encoding"}}


def is_hub_id(reference: str) -> bool:
    return bool(HUB_ID.fullmatch(reference)) and not Path(reference).exists() and format_of(reference) is None


def read_splits(spark: SparkSession, job: PrepareSettings, scratch: Callable[[], Path]) -> dict[str, DataFrame]:
    """`scratch` gives a new folder that the executors can read."""
    if is_dataframe(job.input):
        _check_settings(job, None)
        return {"train": job.input}
    if is_hub_id(job.input):
        _check_settings(job, "hub datasets")
        return hub.read_dataset(spark, job, scratch)
    if (is_path(job.input) or Path(job.input).is_dir()) and (
        table := Table(spark, job.input if is_path(job.input) else f"./{job.input}")
    ).delta:
        _check_settings(job, None)
        return {"train": table.read().rows}
    splits = files_by_split(job.input)
    formats = {format_of(file) for files in splits.values() for file in files}
    if len(formats) > 1:
        raise UsageError(
            f"{job.input} mixes {quote_names(sorted(map(str, formats)))} files. Choose with a pattern, as in *.csv."
        )
    _check_settings(job, "CSV files" if formats == {FORMATS[".csv"]} else None)
    if formats == {FORMATS[".csv"]}:
        return delimited.read_splits(spark, splits, job, scratch())
    if formats == {FORMATS[".arrow"]}:
        return hub.read_saved(spark, splits, scratch)
    read = structured.read_json if formats == {FORMATS[".json"]} else structured.read_parquet
    return {split: read(spark, files) for split, files in splits.items()}


def _check_settings(job: PrepareSettings, kind: str | None) -> None:
    for other, names in OWN_SETTINGS.items():
        if other != kind and (given := [name for name in names & job.model_fields_set if getattr(job, name)]):
            raise UsageError(f'"{min(given)}" applies only to {other}. Leave it out, or clear it: --{min(given)} ""')
