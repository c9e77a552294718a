"""Finds and checks the columns that a job is told to use."""

from collections.abc import Sequence
from contextlib import suppress

from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.types import StringType

from sparkhf.errors import UsageError, did_you_mean
from sparkhf.spark.io.tables import Input

# Spark's default drops microseconds. With null fields left out, a new column changes only the rows that have it.
AS_JSON = {
    "timestampFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX",
    "timestampNTZFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSS",
    "ignoreNullFields": "true",
}


def in_backticks(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def exact_column(name: str) -> Column:
    """The column of that very name, dots and all."""
    return sql.col(in_backticks(name))


def digest_of(struct: Column) -> Column:
    """SHA-256 of a struct's fields. Unlike the struct itself, it can be joined on even if a field holds a map."""
    return sql.unhex(sql.sha2(sql.to_json(struct, AS_JSON), 256))


def column_or_none(source: Input, name: str) -> Column | None:
    """The column of that very name, in any letter case, else the nested field that it spells."""
    # Only what can succeed is tried, since Spark 4 logs a page for each failure.
    possible = {exact_column: name.lower() in map(str.lower, source.rows.columns), sql.col: "." in name or "`" in name}
    for spell in (spell for spell, can in possible.items() if can):
        with suppress(AnalysisException):
            column = spell(name)
            if len(source.rows.select(column).columns) == 1:
                return column
    return None


def find_column(source: Input, name: str) -> Column:
    if (column := column_or_none(source, name)) is not None:
        return column
    names = source.rows.columns
    raise UsageError(
        f'Column "{name}" is not in {source.name}.{did_you_mean(name, names)} Its columns are: {", ".join(names)}.'
    )


def text_column(source: Input, name: str) -> Column:
    column = find_column(source, name)
    kind = source.rows.select(column).schema[0].dataType
    if not isinstance(kind, StringType):
        texts = [field.name for field in source.rows.schema if isinstance(field.dataType, StringType)]
        raise UsageError(
            f'Column "{name}" of {source.name} is {kind.simpleString()}, and the model takes text. '
            f"Its text columns are: {', '.join(texts) or 'none'}."
        )
    return column


def check_name_is_free(source: Input, name: str, setting: str = "--output-column (in Python, output_column)") -> None:
    if name.lower() in map(str.lower, source.rows.columns):
        raise UsageError(f'There is a column "{name}" in {source.name} already. Name the result with {setting}.')


def check_key(keys: DataFrame, names: Sequence[str], owner: str) -> None:
    """Refuses a key that does not tell every row from the others. `keys` has its columns."""
    aliases = [f"key{place}" for place in range(len(names))]
    if any("map<" in field.dataType.simpleString() for field in keys.schema):
        raise UsageError(f"The key ({', '.join(names)}) holds a map, and Spark cannot join on maps.")
    wrong = sql.col("count") > 1
    for alias in aliases:
        wrong |= sql.col(alias).isNull()
    if examples := keys.toDF(*aliases).groupBy(aliases).count().where(wrong).take(3):
        shown = "; ".join(
            f"{count} row(s) with the key {', '.join('null' if value is None else str(value)[:100] for value in key)}"
            for *key, count in examples
        )
        raise UsageError(f"The key ({', '.join(names)}) must be unique and not null, but {owner} has {shown}.")


def trim_to_null(cell: Column) -> Column:
    """As text with no space around it, or null if it is blank."""
    text = sql.regexp_replace(cell.cast("string"), r"(?U)^\s+|\s+$", "")
    return sql.when(text != "", text)
