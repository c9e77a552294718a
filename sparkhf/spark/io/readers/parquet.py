"""Has Spark read Parquet files where they lie. The driver first rewrites those that have times in nanoseconds."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame

from sparkhf.errors import UsageError
from sparkhf.spark.io.label_metadata import names_as_metadata
from sparkhf.spark.io.readers.reading import Reading, explain_read_errors, is_local, make_reader, spark_path

ROWS_PER_BATCH = 10_000


def read_parquet(reading: Reading, files: Sequence[str], base_path: str | None = None) -> DataFrame:
    """Returns the rows of Parquet files, with the class names that the datasets library stored as column metadata.

    Below the folder `base_path`, a partition folder such as day=2024-01-31 gives its files a column.
    """
    with explain_read_errors(files):
        # PyArrow reads the local files first, since it names a damaged file's fault in one line.
        schemas = {file: pq.read_metadata(file).schema for file in files if is_local(file)}
        to_microseconds = partial(_rewrite_in_microseconds, warnings=reading.warnings)
        converters = {file: to_microseconds for file, schema in schemas.items() if _has_nanoseconds(schema)}
        paths, base_path = reading.convert(files, converters, base_path)
        rows = make_reader(reading.spark, base_path).option("mergeSchema", True).parquet(*map(spark_path, paths))
    for column, names in _read_class_names(schemas).items():
        if column in rows.columns and "." not in column:
            rows = rows.withMetadata(column, names_as_metadata(names))
    return rows


def _has_nanoseconds(schema: pq.ParquetSchema) -> bool:
    """Returns whether a column has times in nanoseconds, as pandas 2 writes them and Spark cannot read them."""
    return any("nanoseconds" in str(schema.column(index).logical_type) for index in range(len(schema)))


def _rewrite_in_microseconds(file: str, target: Path, warnings: list[str]) -> None:
    try:
        _rewrite(file, target, may_truncate=False)
    except pa.ArrowInvalid:
        _rewrite(file, target, may_truncate=True)
        warnings.append(f"{file} has times that are finer than Spark's microseconds. They are cut to those.")


def _rewrite(file: str, target: Path, may_truncate: bool) -> None:
    options = {"coerce_timestamps": "us", "allow_truncated_timestamps": may_truncate}
    with pq.ParquetFile(file) as source, pq.ParquetWriter(target, source.schema_arrow, **options) as writer:
        for batch in source.iter_batches(ROWS_PER_BATCH):
            writer.write_batch(batch)


def _read_class_names(files: Iterable[str]) -> dict[str, list[str]]:
    """Returns the class names of each column that has any. Raises UsageError if two files number them differently."""
    names_by_column: dict[str, list[str]] = {}
    for file in files:
        for column, feature in _dataset_features(pq.read_schema(file)).items():
            names = _class_names(feature)
            if names and names != names_by_column.setdefault(column, names):
                raise UsageError(
                    f'{file} has other class names for "{column}" than a file before it, so their numbers mean '
                    "different things. Read them one at a time."
                )
    return names_by_column


def _dataset_features(schema: pa.Schema) -> dict[str, Any]:
    """Returns the datasets library's description of each column, if that library wrote the file."""
    metadata = schema.metadata or {}
    return json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})


def _class_names(feature: Any) -> list[str] | None:
    """Returns the class names of a feature that is a ClassLabel or a list of them, and None for any other."""
    if isinstance(feature, list):
        return _class_names(feature[0])
    if not isinstance(feature, Mapping):
        return None
    if feature.get("_type") == "ClassLabel":
        return feature.get("names")
    return _class_names(feature.get("feature"))
