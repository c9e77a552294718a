"""Reads JSON files: with a value on each line, with one array or object, or with indented objects one after another.

Spark reads either a value from each line or a value from each file, and drops what follows that value without a word.
So each file's layout is found first, and the driver rewrites the files that fit neither way, or not the others' way.
"""

import gzip
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

from pyspark.sql import DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.types import ArrayType, DataType, StringType, StructField, StructType

from sparkhf.errors import UsageError
from sparkhf.spark.cluster.overrides import override_if_allowed
from sparkhf.spark.io.columns import exact_column, is_conversation_type, raw_json_name
from sparkhf.spark.io.readers.reading import Reading, explain_read_errors, is_local

# A file that does not have a value on each line is held in the driver's memory whole.
MAX_DOCUMENT_BYTES = 2 << 30
# This matches a file that starts with an array, or with an object that goes on in the next line.
DOCUMENT_START = re.compile(rb"(\xef\xbb\xbf)?\s*(\[|\{\s*\n)")
BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
# This stands in for each object while a file is scanned.
AN_OBJECT = object()


def read_json(
    reading: Reading, files: Sequence[str], base_path: str | None = None, keeps_raw_messages: bool = False
) -> DataFrame:
    """Returns a row for each object in the files, and for each object in their top-level arrays.

    Below the folder `base_path`, a partition folder such as day=2024-01-31 gives its files a column. With
    `keeps_raw_messages`, each column of conversations has a second one beside it, with their JSON as it was written.
    """
    with explain_read_errors(files):
        documents = {file for file in files if is_local(file) and _starts_as_document(file)}
        is_multiline = len(documents) == len(files) and all(map(_holds_one_value, files))
        # The first call gives hidden files a name that Spark reads, so that their lines can be checked.
        converters = dict.fromkeys(() if is_multiline else documents, _write_lines)
        paths, base_path = reading.convert(files, converters, base_path)
        unchecked_paths = [path for path, file in zip(paths, files, strict=True) if file not in documents]
        irregular_paths = _find_irregular_files(reading, unchecked_paths)
        paths, base_path = reading.convert(paths, dict.fromkeys(irregular_paths, _write_lines), base_path)

        schema = _infer_schema(reading, paths, is_multiline)
        if spellings := _find_other_spellings(schema):
            _check_is_local(paths, f'has the key "{next(iter(spellings))}" in several letter cases')
            respell = partial(_write_lines, spellings=spellings)
            paths, base_path = reading.convert(paths, dict.fromkeys(paths, respell), base_path)
            is_multiline = False
            schema = _infer_schema(reading, paths, is_multiline)

    replaced_names = reading.warn_of_replaced_columns(schema.names, paths, base_path)
    fields = [field for field in schema if field.name not in replaced_names]
    conversations: dict[str, Any] = {
        field.name: field.dataType for field in fields if is_conversation_type(field.dataType)
    }
    if not keeps_raw_messages:
        reading.warnings += _list_conversation_warnings(conversations)
        conversations = {}
    # Spark gives a value's own JSON for a field that it is told is a string.
    as_read = StructType(
        [StructField(field.name, StringType()) if field.name in conversations else field for field in fields]
    )
    rows = reading.make_reader(base_path).json(
        list(map(reading.spark_path, paths)), as_read, multiLine=is_multiline, mode="FAILFAST"
    )
    for name, data_type in conversations.items():
        rows = rows.withColumn(raw_json_name(name), exact_column(name))
        rows = rows.withColumn(name, sql.from_json(exact_column(name), data_type, {"mode": "FAILFAST"}))
    return rows


def _infer_schema(reading: Reading, paths: Sequence[str], is_multiline: bool) -> StructType:
    """Returns the files' schema, with a field for each spelling of a key. Spark would merge them, and read one."""
    spark = reading.spark
    with override_if_allowed(spark, "spark.sql.caseSensitive", "true") as tells_spellings_apart:
        if not tells_spellings_apart:
            reading.warnings.append("This Spark reads only one of any two JSON keys that differ just in letter case.")
        return spark.read.json(list(map(reading.spark_path, paths)), multiLine=is_multiline, mode="FAILFAST").schema


def _find_other_spellings(data_type: DataType) -> dict[str, str]:
    """Returns the keys, at any depth, that differ from another only in letter case, each with the spelling to keep."""
    if isinstance(data_type, ArrayType):
        return _find_other_spellings(data_type.elementType)
    spellings: dict[str, str] = {}
    kept_by_lower_case: dict[str, str] = {}
    # Lower case sorts last, and is kept.
    for field in sorted(getattr(data_type, "fields", ()), key=lambda field: field.name, reverse=True):
        kept_name = kept_by_lower_case.setdefault(field.name.lower(), field.name)
        spellings |= _find_other_spellings(field.dataType)
        if kept_name != field.name:
            spellings[field.name] = kept_name
    return spellings


def _list_conversation_warnings(conversations: Mapping[str, DataType]) -> list[str]:
    return [
        f'The tool calls in "{name}" become structs, in which every call has the arguments of all, sorted by name. '
        'To keep them as they are, write each call\'s "arguments" as JSON text.'
        for name, data_type in conversations.items()
        if "arguments:struct<" in data_type.simpleString()
    ]


def _check_is_local(files: Sequence[str], fault: str, example: str | None = None) -> None:
    if not all(map(is_local, files)):
        raise UsageError(f"{example or 'The input'} {fault}. sparkhf reads such JSON only from local or mounted files.")


def _open(file: str) -> IO[bytes] | gzip.GzipFile:
    return gzip.open(file) if file.lower().endswith(".gz") else open(file, "rb")


def _starts_as_document(file: str) -> bool:
    with _open(file) as stream:
        return bool(DOCUMENT_START.match(stream.read(1024)))


def _holds_one_value(file: str) -> bool:
    return len(list(islice(_split_values(file), 2))) == 1


def _find_irregular_files(reading: Reading, files: Sequence[str]) -> list[str]:
    """Returns the files that have a line which is not one object or array. Raises UsageError if one is remote."""
    if not files:
        return []
    # Spark's reader takes these two words for numbers, and its function does not.
    line = sql.regexp_replace("value", "NaN|Infinity", "0")
    value_count = sql.expr("json_array_length(concat('[', line, ']'))")
    spark_paths = list(map(reading.spark_path, files))
    lines = reading.spark.read.text(spark_paths).select(line.alias("line"), "_metadata.file_path")
    irregular_lines = lines.where((sql.coalesce(value_count, sql.lit(2)) > 1) | sql.col("line").rlike(r"^\s*[^\s{\[]"))
    uris = sorted(uri for (uri,) in irregular_lines.select("file_path").distinct().collect())
    if uris:
        _check_is_local(files, "does not have one JSON object on each line", example=uris[0])
    # Spark names a file by its URI, which for a converted one may be that of its copy in a store.
    files_by_path = {
        _bare_path(re.sub(r"\\(.)", r"\1", path)): file for path, file in zip(spark_paths, files, strict=True)
    }
    paths = [_bare_path(unquote(uri)) for uri in uris]
    return [files_by_path.get(path, path) for path in paths]


def _bare_path(uri: str) -> str:
    return re.sub("^file:/*", "/", uri)


def _write_lines(file: str, target: Path, spellings: Mapping[str, str] | None = None) -> None:
    """Writes each of the file's top-level values on a line. Any key in `spellings` is replaced by its value there."""

    def respell(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        respelled = {(spellings or {}).get(key, key): value for key, value in pairs}
        if len(respelled) < len(dict(pairs)):
            raise UsageError(f"An object in {file} has two keys that differ only in letter case. Rename one.")
        return respelled

    with target.open("w", encoding="utf-8") as lines:
        for text in _split_values(file):
            value = json.dumps(json.loads(text, object_pairs_hook=respell)) if spellings else text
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
    decoder = json.JSONDecoder(object_pairs_hook=lambda _: AN_OBJECT)
    try:
        text = content.decode(json.detect_encoding(content))
        del content
        end = 0
        while (start := BETWEEN_VALUES.match(text, end).end()) < len(text):  # type: ignore[union-attr]
            value, end = decoder.raw_decode(text, start)
            if any(item is not AN_OBJECT for item in (value if isinstance(value, list) else [value])):
                raise json.JSONDecodeError("A row must be an object", text, start)
            yield text[start:end]
    except ValueError as error:
        raise UsageError(f"{file} cannot be read as JSON: {error}.") from None
