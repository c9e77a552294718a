"""Gives a CSV file's label column the type that all its values have. Every other column stays text."""

from collections.abc import Mapping
from functools import reduce

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError
from sparkhf.spark.io.columns import exact_column, trim_to_null

BOOLEAN = "(?i)^(true|false)$"
INTEGER = r"^[+-]?(0|[1-9]\d{0,17})$"
# POINT stands for the decimal separator.
NUMBER = r"^[+-]?((0|[1-9]\d{0,17})(POINT\d*)?|POINT\d+)([eE][+-]?\d+)?$"
# A notation is a Spark type, or the decimal separator of a double. The first that fits all labels is taken.
PATTERN_BY_NOTATION = {
    "boolean": BOOLEAN,
    "bigint": INTEGER,
    ".": NUMBER.replace("POINT", r"\."),
    ",": NUMBER.replace("POINT", ","),
}
# Spreadsheets, R and pandas write these for a missing number.
MISSING = r"(?i)^(#?n/?a|nan|null|none|-)$"


def with_typed_labels(
    splits: Mapping[str, DataFrame], name: str, decimal: str | None, decimal_comma_likely: bool
) -> dict[str, DataFrame]:
    """Returns the splits with their column `name` as boolean, bigint, double or trimmed text, the same in all.

    `decimal` is the decimal separator that the user gave. Without it, labels such as "1,5" raise UsageError, unless
    `decimal_comma_likely` is set.
    """
    labelled_splits = {split: rows for split, rows in splits.items() if name in rows.columns}
    if not labelled_splits:
        return dict(splits)
    text = trim_to_null(exact_column(name))
    value = sql.when(~text.rlike(MISSING), text)
    values_of_splits = [rows.select(value.alias("value")) for rows in labelled_splits.values()]
    values = reduce(DataFrame.union, values_of_splits).dropna()
    notation = _common_notation(values)

    label: Column = text
    if notation in ("boolean", "bigint"):
        label = value.cast(notation)
    elif notation == "," and not (decimal or decimal_comma_likely):
        example = values.where(values["value"].contains(",")).take(1)[0][0]
        raise UsageError(
            f'Column "{name}" holds "{example}". If that comma is a decimal mark, set "decimal" to ",". If it is '
            'not, set it to "." and the labels stay text.'
        )
    elif notation and decimal in (None, notation):
        label = sql.translate(value, ",", ".").cast("double")
    typed_splits = {split: rows.withColumn(name, label) for split, rows in labelled_splits.items()}
    return {**splits, **typed_splits}


def _common_notation(values: DataFrame) -> str | None:
    """Returns the first notation that fits the whole column "value", or None if none does or there are no rows."""
    aggregates = [sql.bool_and(values["value"].rlike(pattern)) for pattern in PATTERN_BY_NOTATION.values()]
    all_match = values.agg(*aggregates).collect()[0]
    return next((notation for notation, fits in zip(PATTERN_BY_NOTATION, all_match, strict=True) if fits), None)
