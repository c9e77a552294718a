"""Gives a CSV file's label column the type that all its values have. Every other column stays text."""

from collections.abc import Mapping
from functools import reduce

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError
from sparkhf.spark.io.columns import exact_column, trim_to_null

INTEGER = r"^[+-]?(0|[1-9]\d{0,17})$"
NUMBER = r"^[+-]?((0|[1-9]\d{0,17})(MARK\d*)?|MARK\d+)([eE][+-]?\d+)?$"
BOOLEAN = "(?i)^(true|false)$"
# What spreadsheets, R and pandas write for a missing number.
MISSING = r"(?i)^(#?n/?a|nan|null|none|-)$"


def with_typed_labels(
    splits: Mapping[str, DataFrame], name: str, decimal: str | None, commas_likely: bool
) -> dict[str, DataFrame]:
    labelled = {split: rows for split, rows in splits.items() if name in rows.columns}
    if not labelled:
        return dict(splits)
    text = trim_to_null(exact_column(name))
    value = sql.when(~text.rlike(MISSING), text)
    patterns = {
        "boolean": BOOLEAN,
        "bigint": INTEGER,
        ".": NUMBER.replace("MARK", r"\."),
        ",": NUMBER.replace("MARK", ","),
    }
    values = reduce(DataFrame.union, (rows.select(value.alias("value")) for rows in labelled.values())).dropna()
    found = values.agg(*(sql.bool_and(values["value"].rlike(pattern)) for pattern in patterns.values())).collect()[0]
    kind = next((kind for kind, fits in zip(patterns, found, strict=True) if fits), None)

    typed: Column = text
    if kind in ("boolean", "bigint"):
        typed = value.cast(kind)
    elif kind == "," and not (decimal or commas_likely):
        example = values.where(values["value"].contains(",")).take(1)[0][0]
        raise UsageError(
            f'Column "{name}" holds "{example}". If that comma is a decimal mark, set "decimal" to ",". If it is '
            'not, set it to "." and the labels stay text.'
        )
    elif kind and decimal in (None, kind):
        typed = sql.translate(value, ",", ".").cast("double")
    return {**splits, **{split: rows.withColumn(name, typed) for split, rows in labelled.items()}}
