"""Reads JSON files: with a value on each line, with one array or object, or with indented objects one after another.

Spark reads either a value from each line or a value from each file, and drops what follows that value without a word.
So each file's layout is found first, and the driver rewrites the files that fit neither way, or not the others' way.
"""

import gzip
import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError
from sparkhf.spark.io.readers.reading import Reading, explain_read_errors, is_local, make_reader, spark_path

# A file that does not have a value on each line is held in the driver's memory whole.
MAX_DOCUMENT_BYTES = 2 << 30
# This matches a file that starts with an array, or with an object that goes on in the next line.
DOCUMENT_START = re.compile(rb"(\xef\xbb\xbf)?\s*(\[|\{\s*\n)")
BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


def read_json(reading: Reading, files: Sequence[str], base_path: str | None = None) -> DataFrame:
    """Returns a row for each object in the files, and for each object in their top-level arrays.

    Below the folder `base_path`, a partition folder such as day=2024-01-31 gives its files a column.
    """
    with explain_read_errors(files):
        documents = {file for file in files if is_local(file) and _starts_as_document(file)}
        is_multiline = len(documents) == len(files) and all(map(_holds_one_value, files))
        # The first call gives hidden files a name that Spark reads, so that their lines can be checked.
        paths, base_path = reading.convert(
            files, dict.fromkeys(() if is_multiline else documents, _write_lines), base_path
        )
        unchecked_paths = [path for path, file in zip(paths, files, strict=True) if file not in documents]
        irregular_paths = _find_irregular_files(reading.spark, unchecked_paths)
        paths, base_path = reading.convert(paths, dict.fromkeys(irregular_paths, _write_lines), base_path)
        reader = make_reader(reading.spark, base_path)
        return reader.json(list(map(spark_path, paths)), multiLine=is_multiline, mode="FAILFAST")


def _open(file: str) -> IO[bytes] | gzip.GzipFile:
    return gzip.open(file) if file.lower().endswith(".gz") else open(file, "rb")


def _starts_as_document(file: str) -> bool:
    with _open(file) as stream:
        return bool(DOCUMENT_START.match(stream.read(1024)))


def _holds_one_value(file: str) -> bool:
    return len(list(islice(_split_values(file), 2))) == 1


def _find_irregular_files(spark: SparkSession, files: Sequence[str]) -> list[str]:
    """Returns the files that have a line which is not exactly one JSON value. Raises UsageError if one is remote."""
    if not files:
        return []
    # Spark's reader takes these two words for numbers, and its function does not.
    line = sql.regexp_replace("value", "NaN|Infinity", "0")
    value_count = sql.expr("json_array_length(concat('[', line, ']'))")
    lines = spark.read.text(list(map(spark_path, files))).select(line.alias("line"), "_metadata.file_path")
    irregular_lines = lines.where(sql.coalesce(value_count, sql.lit(2)) > 1)
    uris = sorted(uri for (uri,) in irregular_lines.select("file_path").distinct().collect())
    if uris and not all(map(is_local, files)):
        raise UsageError(
            f"{uris[0]} does not have one JSON value on each line. Other layouts are read only from local files."
        )
    return [unquote(re.sub("^file:/*", "/", uri)) for uri in uris]


def _write_lines(file: str, target: Path) -> None:
    with target.open("w", encoding="utf-8") as lines:
        for value in _split_values(file):
            # A JSON string cannot hold a bare line break, so each one is only white space.
            lines.write(value.replace("\r", " ").replace("\n", " ") + "\n")


def _split_values(file: str) -> Iterator[str]:
    """Yields the text of each top-level value. Raises UsageError, with the line, for anything that is not JSON."""
    with _open(file) as stream:
        content = bytearray()
        while len(content) <= MAX_DOCUMENT_BYTES and (block := stream.read(1 << 20)):
            content += block
    if len(content) > MAX_DOCUMENT_BYTES:
        raise UsageError(
            f"{file} is over {MAX_DOCUMENT_BYTES >> 30} GiB, so it must have one JSON object on each line."
        )
    # Only the places where values end are needed, so the objects are thrown away.
    decoder = json.JSONDecoder(object_pairs_hook=_discard)
    try:
        text = content.decode(json.detect_encoding(content))
        del content
        end = 0
        while (start := BETWEEN_VALUES.match(text, end).end()) < len(text):  # type: ignore[union-attr]
            _, end = decoder.raw_decode(text, start)
            yield text[start:end]
    except ValueError as error:
        raise UsageError(f"{file} cannot be read as JSON: {error}.") from None


def _discard(pairs: Any) -> None:
    return None
