"""Has Spark read Parquet files where they lie. The driver first rewrites those whose types Spark cannot read."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame

from sparkhf.errors import UsageError
from sparkhf.spark.io.label_metadata import names_as_metadata
from sparkhf.spark.io.readers.reading import Reading, explain_read_errors, is_local

ROWS_PER_BATCH = 10_000


def read_parquet(reading: Reading, files: Sequence[str], base_path: str | None = None) -> DataFrame:
    """Returns the rows of Parquet files, with the class names that the datasets library stored as column metadata.

    Below the folder `base_path`, a partition folder such as day=2024-01-31 gives its files a column.
    """
    with explain_read_errors(files):
        # PyArrow reads the local files first, since it names a damaged file's fault in one line.
        schemas = {file: pq.read_schema(file) for file in files if is_local(file)}
        new_types = _choose_new_types(schemas.values())
        rewrite = partial(_rewrite_for_spark, new_types=new_types, warnings=reading.warnings)
        converters = {
            file: rewrite
            for file, schema in schemas.items()
            if _has_nanoseconds(pq.read_metadata(file).schema) or _with_types(schema, new_types) != schema
        }
        paths, base_path = reading.convert(files, converters, base_path)
        rows = reading.make_reader(base_path).option("mergeSchema", True).parquet(*map(reading.spark_path, paths))
    names = dict.fromkeys(name for schema in schemas.values() for name in schema.names)
    reading.warn_of_replaced_columns(names, paths, base_path)
    for column, class_names in _read_class_names(schemas).items():
        if column in rows.columns and "." not in column:
            rows = rows.withMetadata(column, names_as_metadata(class_names))
    return rows


def _has_nanoseconds(schema: pq.ParquetSchema) -> bool:
    """Returns whether a column has times in nanoseconds, as pandas 2 writes them and Spark cannot read them."""
    return any("nanoseconds" in str(schema.column(index).logical_type) for index in range(len(schema)))


def _choose_new_types(schemas: Iterable[pa.Schema]) -> dict[str, pa.DataType]:
    """Returns a type for each column whose own type Spark lacks, or whose type differs between the files.

    pandas writes whole numbers as floats in a file where one is missing, and gives a column of only nulls no type.
    """
    types_by_name: dict[str, list[pa.DataType]] = defaultdict(list)
    for field in chain.from_iterable(schemas):
        if field.type not in types_by_name[field.name]:
            types_by_name[field.name].append(field.type)
    new_types = {}
    for name, all_types in types_by_name.items():
        types = [each for each in all_types if not pa.types.is_null(each)]
        are_numbers = all(pa.types.is_integer(each) or pa.types.is_floating(each) for each in types)
        if any(pa.types.is_time(each) or _is_uuid(each) for each in types):
            new_types[name] = pa.string()
        elif are_numbers and (len(types) > 1 or pa.float16() in types):
            new_types[name] = pa.int64() if all(map(pa.types.is_integer, types)) else pa.float64()
        elif types and len(types) < len(all_types):
            new_types[name] = types[0]
    return new_types


def _is_uuid(data_type: pa.DataType) -> bool:
    return getattr(data_type, "extension_name", None) == "arrow.uuid"


def _with_types(schema: pa.Schema, new_types: Mapping[str, pa.DataType]) -> pa.Schema:
    return pa.schema([field.with_type(new_types.get(field.name, field.type)) for field in schema], schema.metadata)


def _rewrite_for_spark(file: str, target: Path, new_types: Mapping[str, pa.DataType], warnings: list[str]) -> None:
    try:
        _rewrite(file, target, new_types, may_truncate=False)
    except pa.ArrowInvalid:
        _rewrite(file, target, new_types, may_truncate=True)
        warnings.append(f"{file} has times that are finer than Spark's microseconds. They are cut to those.")


def _rewrite(file: str, target: Path, new_types: Mapping[str, pa.DataType], may_truncate: bool) -> None:
    options = {"coerce_timestamps": "us", "allow_truncated_timestamps": may_truncate}
    with pq.ParquetFile(file) as source:
        schema = _with_types(source.schema_arrow, new_types)
        with pq.ParquetWriter(target, schema, **options) as writer:
            for batch in source.iter_batches(ROWS_PER_BATCH):
                writer.write_batch(
                    pa.RecordBatch.from_arrays(list(map(_cast, batch.columns, schema.types)), schema=schema)
                )


def _cast(column: pa.Array, data_type: pa.DataType) -> pa.Array:
    if _is_uuid(column.type):
        return pa.array([value and str(value) for value in column.to_pylist()], data_type)
    return column.cast(data_type)


def _read_class_names(schemas: Mapping[str, pa.Schema]) -> dict[str, list[str]]:
    """Returns the class names of each column that has any. Raises UsageError if two files number them differently."""
    names_by_column: dict[str, list[str]] = {}
    for file, schema in schemas.items():
        for column, feature in _dataset_features(schema).items():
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
