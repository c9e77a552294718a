"""Reads datasets from the Hugging Face hub or from `save_to_disk`, and passes them to Spark as Parquet files."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, SparkSession

from sparkhf.errors import UsageError, first_line, require
from sparkhf.settings.training import PrepareSettings
from sparkhf.spark.io.readers.structured import read_parquet

ROWS_PER_BATCH = 10_000


def read_dataset(
    spark: SparkSession, settings: PrepareSettings, make_scratch_folder: Callable[[], Path]
) -> dict[str, DataFrame]:
    """Downloads the hub dataset that `settings.input` names, and returns the rows of each split."""
    require("datasets", "Reading a hub dataset")
    import datasets

    token = settings.token.get_secret_value() if settings.token else None
    folder = make_scratch_folder()
    try:
        # The library downloads into its cache on disk, and memory-maps the rows from there.
        splits = datasets.load_dataset(
            settings.input, settings.subset or None, revision=settings.revision or None, token=token
        )
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise UsageError(
            f'"{settings.input}" is no file or folder, and cannot be loaded as a hub dataset. Check the name and '
            f'"subset", and give a token (HF_TOKEN) if it is private. The hub said: {cause}'
        ) from error
    rows_by_split = {}
    for split, dataset in splits.items():
        schema = dataset.features.arrow_schema
        batches = dataset.with_format("arrow").iter(ROWS_PER_BATCH)
        rows_by_split[str(split)] = _to_dataframe(spark, schema, batches, folder)
    return rows_by_split


def read_saved_dataset(
    spark: SparkSession, splits: Mapping[str, Sequence[str]], make_scratch_folder: Callable[[], Path]
) -> dict[str, DataFrame]:
    """Returns the rows of each split, given the Arrow files that `save_to_disk` wrote for it."""
    folder = make_scratch_folder()
    rows_by_split = {}
    for split, files in splits.items():
        # The cache files hold the results of `map` and `filter`.
        data_files = [file for file in files if not Path(file).name.startswith("cache-")]
        try:
            readers = [pa.ipc.open_stream(pa.memory_map(file)) for file in data_files]
            rows_by_split[split] = _to_dataframe(spark, readers[0].schema, chain.from_iterable(readers), folder)
        except (pa.ArrowInvalid, OSError) as error:
            raise UsageError(f"{data_files[0]} is not a dataset from save_to_disk: {first_line(error)}") from None
    return rows_by_split


def _to_dataframe(spark: SparkSession, schema: pa.Schema, batches: Iterable[Any], folder: Path) -> DataFrame:
    """Writes Arrow batches to a new Parquet file in `folder`, and has Spark read that file."""
    file_count = len(list(folder.iterdir()))
    file = folder / f"{file_count}.parquet"
    with pq.ParquetWriter(file, schema) as writer:
        for batch in batches:
            writer.write(batch)
    return read_parquet(spark, [str(file)])
