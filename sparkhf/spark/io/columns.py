"""Finds and checks the columns that a job is told to use."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

from pyspark.errors import AnalysisException, ParseException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.types import ArrayType, BinaryType, DataType, MapType, StringType, StructField, StructType

from sparkhf.errors import UsageError, did_you_mean, first_line
from sparkhf.spark.io.tables import Input
from sparkhf.tasks.base import MESSAGE_FIELDS

# Spark's default formats drop microseconds. With null fields left out, a new column changes the digests of only the
# rows that have a value in it.
DIGEST_JSON_OPTIONS = {
    "timestampFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX",
    "timestampNTZFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSS",
    "ignoreNullFields": "true",
}
RAW_JSON_PREFIX = "__sparkhf_json_"
# One part of a nested field's name: in backticks, or bare.
PATH_PART = r"(?:`(?:[^`]|``)*`|[^.`]+)"


def in_backticks(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def have_same_names(first: Sequence[str], second: Sequence[str]) -> bool:
    """Returns whether two lists name the same columns in the same order, whatever their backticks and letter case."""
    plain_first, plain_second = ([name.replace("`", "").lower() for name in names] for names in (first, second))
    return plain_first == plain_second


def exact_column(name: str) -> Column:
    """Returns the column of exactly that name. A dot in it does not select a nested field."""
    return sql.col(in_backticks(name))


def with_aliases(columns: Sequence[Column], names: Sequence[str]) -> list[Column]:
    return [column.alias(name) for column, name in zip(columns, names, strict=True)]


def filter_input(source: Input, where: str | None, setting: str = "where") -> DataFrame:
    """Returns the input's rows that meet the SQL condition. Raises UsageError if Spark cannot apply it."""
    try:
        rows = source.rows if where is None else source.rows.where(where)
        rows.schema  # noqa: B018 - Spark Connect analyzes a query only when it is asked for something.
    except (AnalysisException, ParseException) as error:
        raise UsageError(f'"{setting}" is no condition on {source.name}: {first_line(error)}') from None
    return rows


def raw_json_name(name: str) -> str:
    """Returns the name of the hidden column in which the reader of JSON files keeps a column's values as written."""
    return f"{RAW_JSON_PREFIX}{name.lower()}"


def visible_names(source: Input) -> list[str]:
    """Returns the names of the input's columns, without those that a reader has added for sparkhf's own use."""
    return [name for name in source.rows.columns if not name.startswith(RAW_JSON_PREFIX)]


def is_conversation_type(data_type: DataType) -> bool:
    """Returns whether the type is an array of maps, or of structs with a role and a content."""
    message_type = getattr(data_type, "elementType", None)
    field_names = {field_name.lower() for field_name in getattr(message_type, "names", ())}
    return isinstance(message_type, MapType) or field_names >= set(MESSAGE_FIELDS)


def digest_of(struct: Column) -> Column:
    """Returns the SHA-256 of a struct's fields. Unlike the struct, it can be joined on even if a field holds a map."""
    return sql.unhex(sql.sha2(sql.to_json(struct, DIGEST_JSON_OPTIONS), 256))


def column_or_none(source: Input, name: str) -> Column | None:
    """Returns the column of exactly that name, in any letter case, or else the nested field that the name spells."""
    # Only what can succeed is tried, since Spark 4 logs a stack trace for each failure.
    lookups: list[Callable[[str], Column]] = []
    if name.lower() in map(str.lower, source.rows.columns):
        lookups.append(exact_column)
    if ("." in name or "`" in name) and _has_path(source.rows.schema, name):
        lookups.append(sql.col)
    for lookup in lookups:
        with suppress(AnalysisException):
            column = lookup(name)
            if len(source.rows.select(column).columns) == 1:
                return column
    return None


def _has_path(schema: StructType, name: str) -> bool:
    """Returns whether a name such as a.b or `a.b`.c leads through the schema's structs, arrays of structs and maps."""
    if not re.fullmatch(rf"{PATH_PART}(\.{PATH_PART})*", name):
        return False
    data_type: DataType | None = schema
    for part in re.findall(PATH_PART, name):
        field_name = part[1:-1].replace("``", "`") if part.startswith("`") else part
        if isinstance(data_type, ArrayType):
            data_type = data_type.elementType
        if isinstance(data_type, StructType):
            data_type = next((field.dataType for field in data_type if field.name.lower() == field_name.lower()), None)
        else:
            data_type = data_type.valueType if isinstance(data_type, MapType) else None
    return data_type is not None


def find_column(source: Input, name: str) -> Column:
    """Returns the column or nested field of that name. Raises UsageError if the input has none."""
    column = column_or_none(source, name)
    if column is not None:
        return column
    parent = name.rpartition(".")[0]
    fields = [f"{parent}.{field.name}" for field in _list_fields(source, parent)]
    names = fields or visible_names(source)
    listing = f'The fields of "{parent}" are' if fields else "Its columns are"
    raise UsageError(
        f'Column "{name}" is not in {source.name}.{did_you_mean(name, names)} {listing}: {", ".join(names)}.'
    )


def find_top_level_columns(names: Sequence[str], columns: Collection[str]) -> Iterator[str]:
    """Yields, for each name, the column that has it or that holds it as a nested field, if there is such a column."""
    for name in names:
        # The name may be written as a, `a`, a.b or `a.b`.c.
        spellings = (name, name.strip("`"), name.split(".")[0].strip("`"), name[1:].split("`")[0])
        matches = [column for spelling in spellings for column in columns if column.lower() == spelling.lower()]
        if matches:
            yield matches[0]


def _list_fields(source: Input, name: str) -> list[StructField]:
    """Returns the fields of the column of that name. There are none unless the input has it, and it is a struct."""
    column = column_or_none(source, name)
    data_type = None if column is None else source.rows.select(column).schema[0].dataType
    return data_type.fields if isinstance(data_type, StructType) else []


def text_column(source: Input, name: str) -> Column:
    """Returns the column or nested field of that name. Raises UsageError unless it holds strings or bytes."""
    column = find_column(source, name)
    data_type = source.rows.select(column).schema[0].dataType
    if not isinstance(data_type, StringType | BinaryType):
        schema = source.rows.schema
        text_columns = [each for each in visible_names(source) if isinstance(schema[each].dataType, StringType)]
        text_fields = [f"{name}.{each.name}" for each in _list_fields(source, name) if each.dataType == StringType()]
        kind = "fields" if text_fields else "columns"
        raise UsageError(
            f'Column "{name}" of {source.name} is {data_type.simpleString()}, and the model takes text. '
            f"Its text {kind} are: {', '.join(text_fields or text_columns) or 'none'}."
        )
    return column


def check_name_is_free(source: Input, name: str, setting: str = "--output-column (in Python, output_column)") -> None:
    """Raises UsageError if the input has a column of that name. The message offers `setting` as the cure."""
    if name.lower() in map(str.lower, source.rows.columns):
        raise UsageError(f'There is a column "{name}" in {source.name} already. Name the result with {setting}.')


def check_key_types(key_types: Sequence[str], names: Sequence[str]) -> None:
    """Raises UsageError if Spark cannot join on a key whose columns have these SQL types and these names."""
    if any("map<" in key_type for key_type in key_types):
        raise UsageError(f"The key ({', '.join(names)}) holds a map, and Spark cannot join on maps.")


def check_key(keys: DataFrame, names: Sequence[str], table_name: str) -> None:
    """Raises UsageError unless the key is unique and not null.

    `keys` has only the key's columns. Messages call those columns `names`, and their table `table_name`.
    """
    aliases = [f"key{index}" for index in range(len(names))]
    is_invalid = sql.col("count") > 1
    for alias in aliases:
        is_invalid |= sql.col(alias).isNull()
    invalid_keys = keys.toDF(*aliases).groupBy(aliases).count().where(is_invalid).take(3)
    if invalid_keys:
        examples = "; ".join(f"{count} row(s) with the key {_format_key(key)}" for *key, count in invalid_keys)
        raise UsageError(f"The key ({', '.join(names)}) must be unique and not null, but {table_name} has {examples}.")


def _format_key(values: Sequence[Any]) -> str:
    return ", ".join("null" if value is None else str(value)[:100] for value in values)


def trim_to_null(cell: Column) -> Column:
    """Returns the cell as text with no whitespace around it, or null if it is blank."""
    text = sql.regexp_replace(cell.cast("string"), r"(?U)^\s+|\s+$", "")
    return sql.when(text != "", text)
