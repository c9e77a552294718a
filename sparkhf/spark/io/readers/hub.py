"""Datasets from the Hugging Face hub or from `save_to_disk`, passed to Spark as Parquet files."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, SparkSession

from sparkhf.errors import UsageError, first_line, require
from sparkhf.settings.training import PrepareSettings
from sparkhf.spark.io.readers.structured import read_parquet

ROWS_AT_ONCE = 10_000


def read_dataset(spark: SparkSession, job: PrepareSettings, scratch: Callable[[], Path]) -> dict[str, DataFrame]:
    require("datasets", "Reading a hub dataset")
    import datasets

    token = job.token.get_secret_value() if job.token else None
    folder = scratch()
    try:
        # Into the library's cache on disk, from which it maps the rows.
        splits = datasets.load_dataset(job.input, job.subset or None, revision=job.revision or None, token=token)
    except Exception as error:
        raise UsageError(
            f'"{job.input}" is no file or folder, and cannot be loaded as a hub dataset. Check the name and "subset", '
            f"and give a token (HF_TOKEN) if it is private. The hub said: {' '.join(str(error).split())[:400]}"
        ) from error
    return {
        str(split): _as_parquet(spark, rows.features.arrow_schema, rows.with_format("arrow").iter(ROWS_AT_ONCE), folder)
        for split, rows in splits.items()
    }


def read_saved(
    spark: SparkSession, splits: Mapping[str, Sequence[str]], scratch: Callable[[], Path]
) -> dict[str, DataFrame]:
    folder = scratch()
    frames = {}
    for split, files in splits.items():
        # The others are the results of `map` and `filter`.
        own = [file for file in files if not Path(file).name.startswith("cache-")]
        try:
            readers = [pa.ipc.open_stream(pa.memory_map(file)) for file in own]
            frames[split] = _as_parquet(spark, readers[0].schema, (b for reader in readers for b in reader), folder)
        except (pa.ArrowInvalid, OSError) as error:
            raise UsageError(f"{own[0]} is not a dataset from save_to_disk: {first_line(error)}") from None
    return frames


def _as_parquet(spark: SparkSession, schema: pa.Schema, batches: Iterable[Any], folder: Path) -> DataFrame:
    file = folder / f"{len(list(folder.iterdir()))}.parquet"
    with pq.ParquetWriter(file, schema) as writer:
        for batch in batches:
            writer.write(batch)
    return read_parquet(spark, [str(file)])
