"""Has Spark read Parquet and JSON files where they lie."""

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


def read_parquet(spark: SparkSession, files: Sequence[str], base_path: str | None = None) -> DataFrame:
    """Returns the rows of Parquet files, with the class names that the datasets library stored as column metadata.

    Below the local folder `base_path`, a partition folder such as day=2024-01-31 gives its files a column.
    """
    with _explain_read_errors(files):
        # PyArrow reads the local files first, since it names a damaged file's fault in one line.
        schemas = [pq.read_schema(file) for file in files if Path(file).is_absolute()]
        rows = _make_reader(spark, base_path).option("mergeSchema", True).parquet(*map(spark_path, files))
    features = _dataset_features(schemas[0]) if schemas else {}
    for column, feature in features.items():
        names = _class_names(feature)
        if names and column in rows.columns and "." not in column:
            rows = rows.withMetadata(column, names_as_metadata(names))
    return rows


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


def read_json(spark: SparkSession, files: Sequence[str], base_path: str | None = None) -> DataFrame:
    """Returns the rows of JSON files that have an object on each line, or an array of objects.

    Below the local folder `base_path`, a partition folder such as day=2024-01-31 gives its files a column.
    """
    with _explain_read_errors(files):
        is_multiline = Path(files[0]).is_absolute() and _is_multiline_json(files[0])
        paths = [spark_path(file) for file in files]
        return _make_reader(spark, base_path).json(paths, multiLine=is_multiline, mode="FAILFAST")


def _is_multiline_json(file: str) -> bool:
    """Returns whether a local file starts with an array, or with an object that goes on in the next line."""
    open_file = gzip.open if file.lower().endswith(".gz") else open
    with open_file(file, "rb") as stream:
        return bool(re.match(rb"(\xef\xbb\xbf)?\s*(\[|\{\s*\n)", stream.read(1024)))


def _make_reader(spark: SparkSession, base_path: str | None) -> DataFrameReader:
    return spark.read.option("basePath", f"file://{base_path}") if base_path else spark.read


def spark_path(file: str) -> str:
    """Returns a local file's absolute path as a URI with its glob characters escaped, and any other path as it is.

    Spark takes every path for a pattern, and a path with no scheme for one in the cluster's file system.
    """
    if not Path(file).is_absolute():
        return file
    return "file://" + re.sub(r"[][{}*?\\]", r"\\\g<0>", file)


@contextmanager
def _explain_read_errors(files: Sequence[str]) -> Iterator[None]:
    """Turns a failure to read the files in the block into a UsageError that names the cause."""
    try:
        yield
    except (pa.ArrowInvalid, OSError, PySparkException, Py4JJavaError) as error:
        # The last cause in Spark's stack trace is the parser's, which says what is wrong.
        causes = re.findall(r"^Caused by: [\w.$]+: (.*)", str(error), re.MULTILINE)
        cause = causes[-1][:300] if causes else first_line(error)
        subject = files[0] if len(files) == 1 else f"{files[0]}, or a file beside it,"
        raise UsageError(f"{subject} cannot be read: {cause}") from None
