"""Reads a label column as numbers, for regression."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError, quote_names
from sparkhf.settings.training import LabelSettings
from sparkhf.spark.labels.readers.base import Labels
from sparkhf.spark.labels.readers.classes import meaning_of_minus_one

# Whole numbers within so small a range may well be classes that were saved as floats.
CLASS_LIKE_RANGE = 10


def read_numbers(rows: DataFrame, settings: LabelSettings, description: str) -> Labels:
    """Reads the column "label" of `rows` as doubles. Null, NaN and blank text mean unlabelled, and so may -1."""
    if settings.label_names:
        raise UsageError('"label_names" does not apply to regression.')
    number = sql.expr("try_cast(label AS double)")
    is_not_a_number = number.isNull() & (sql.trim(sql.col("label").cast("string")) != "")
    if wrong := rows.where(is_not_a_number | (sql.abs(number) == float("inf"))).take(1):
        example = quote_names([str(wrong[0].label)])
        raise UsageError(f"{description} holds {example}, and regression needs finite numbers.")

    value = sql.when(~sql.isnan(number), number)
    facts = rows.agg(
        sql.bool_or((value < 0) & (value != -1)).alias("has_other_negatives"),
        sql.bool_or(value == -1).alias("has_minus_one"),
        sql.bool_and(value % 1 == 0).alias("all_whole"),
        (sql.max(value) - sql.min(value)).alias("value_range"),
    ).collect()[0]
    minus_one = meaning_of_minus_one(settings, bool(facts.has_other_negatives))
    warnings = []
    if minus_one == "unlabelled" and facts.has_minus_one:
        value = sql.when(value != -1, value)
        if settings.minus_one == "auto":
            warnings.append(
                f'{description} holds -1, which is taken for unlabelled. If it is a value, set "minus_one" to label.'
            )
    if facts.all_whole and facts.value_range < CLASS_LIKE_RANGE and settings.problem is None:
        warnings.append(
            f'{description} holds floats, so this is regression. If they are classes, set "problem" to classification.'
        )
    return Labels("regression", value, minus_one, names=[settings.label], warnings=warnings)
