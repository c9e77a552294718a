"""Parquet and JSON files, which Spark reads where they lie."""

import gzip
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, DataFrameReader, SparkSession

from sparkhf.errors import UsageError, first_line
from sparkhf.spark.io.label_metadata import names_as_metadata


def read_parquet(spark: SparkSession, files: Sequence[str], folder: str | None = None) -> DataFrame:
    with _reading(files):
        # Read first, as it names a damaged file's fault in one line.
        schemas = [pq.read_schema(file) for file in files if Path(file).is_absolute()]
        rows = _reader(spark, folder).option("mergeSchema", True).parquet(*map(spark_path, files))
    metadata = (schemas[0].metadata if schemas else None) or {}
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    for column, feature in features.items():
        if (names := _class_names(feature)) and column in rows.columns and "." not in column:
            rows = rows.withMetadata(column, names_as_metadata(names))
    return rows


def _class_names(feature: Any) -> list[str] | None:
    """Of a ClassLabel or a list of them, as the datasets library describes it."""
    if isinstance(feature, list):
        return _class_names(feature[0])
    if not isinstance(feature, Mapping):
        return None
    return feature.get("names") if feature.get("_type") == "ClassLabel" else _class_names(feature.get("feature"))


def read_json(spark: SparkSession, files: Sequence[str], folder: str | None = None) -> DataFrame:
    """An object on each line, or an array of objects."""
    with _reading(files):
        spans_lines = False
        if Path(files[0]).is_absolute():
            with (gzip.open if files[0].lower().endswith(".gz") else open)(files[0], "rb") as file:
                spans_lines = bool(re.match(rb"(\xef\xbb\xbf)?\s*(\[|\{\s*\n)", file.read(1024)))
        return _reader(spark, folder).json(list(map(spark_path, files)), multiLine=spans_lines, mode="FAILFAST")


def _reader(spark: SparkSession, folder: str | None) -> DataFrameReader:
    """Below `folder`, a folder such as day=2024-01-31 gives its files a column."""
    return spark.read.option("basePath", f"file://{folder}") if folder else spark.read


def spark_path(file: str) -> str:
    """Spark takes any path for a pattern, and one with no scheme for a path in the cluster's file system."""
    return "file://" + re.sub(r"[][{}*?\\]", r"\\\g<0>", file) if Path(file).is_absolute() else file


@contextmanager
def _reading(files: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowInvalid, OSError, PySparkException, Py4JJavaError) as error:
        # Spark's own last cause is the parser's, which says what is wrong.
        causes = re.findall(r"^Caused by: [\w.$]+: (.*)", str(error), re.MULTILINE)
        which = files[0] if len(files) == 1 else f"{files[0]}, or a file beside it,"
        raise UsageError(f"{which} cannot be read: {causes[-1][:300] if causes else first_line(error)}") from None
