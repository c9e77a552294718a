"""Reads datasets from the Hugging Face hub or from `save_to_disk`, and passes them to Spark as Parquet files."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame

from sparkhf.errors import UsageError, first_line, require
from sparkhf.settings.training import PrepareSettings
from sparkhf.spark.io.readers.parquet import read_parquet
from sparkhf.spark.io.readers.reading import Reading

ROWS_PER_BATCH = 10_000


def read_dataset(reading: Reading, settings: PrepareSettings) -> dict[str, DataFrame]:
    """Downloads the hub dataset that `settings.input` names, and returns the rows of each split."""
    require("datasets", "Reading a hub dataset")
    import datasets

    token = settings.token.get_secret_value() if settings.token else None
    try:
        # The library downloads into its cache on disk, and memory-maps the rows from there.
        splits = datasets.load_dataset(
            settings.input, settings.subset or None, revision=settings.revision or None, token=token
        )
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise UsageError(
            f'"{settings.input}" is no file, folder or schema.table, and cannot be loaded as a hub dataset. Check the '
            f'name and "subset", and give a token (HF_TOKEN) if it is private. The hub said: {cause}'
        ) from error
    rows_by_split = {}
    for split, dataset in splits.items():
        schema = dataset.features.arrow_schema
        batches = dataset.with_format("arrow").iter(ROWS_PER_BATCH)
        rows_by_split[str(split)] = _to_dataframe(reading, schema, batches)
    return rows_by_split


def read_saved_dataset(reading: Reading, splits: Mapping[str, Sequence[str]]) -> dict[str, DataFrame]:
    """Returns the rows of each split, given the Arrow files that `save_to_disk` wrote for it."""
    rows_by_split = {}
    for split, files in splits.items():
        try:
            readers = [pa.ipc.open_stream(pa.memory_map(file)) for file in files]
            rows_by_split[split] = _to_dataframe(reading, readers[0].schema, chain.from_iterable(readers))
        except (pa.ArrowInvalid, OSError) as error:
            raise UsageError(f"{files[0]} is not a dataset from save_to_disk: {first_line(error)}") from None
    return rows_by_split


def _to_dataframe(reading: Reading, schema: pa.Schema, batches: Iterable[Any]) -> DataFrame:
    """Writes Arrow batches to a new Parquet file, and has Spark read that file."""
    file = reading.new_folder() / "rows.parquet"
    with pq.ParquetWriter(file, schema) as writer:
        for batch in batches:
            writer.write(batch)
    return read_parquet(reading, [str(file)])
