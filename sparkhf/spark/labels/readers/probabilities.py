"""Reads a label column that maps classes to their probabilities, as the "scores" of a classifier's results do."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.types import MapType, NumericType, StringType

from sparkhf.errors import UsageError, quote_names
from sparkhf.settings.training import LabelSettings
from sparkhf.spark.labels.readers.base import MAX_LABELS, Labels


def read_probabilities(rows: DataFrame, settings: LabelSettings, description: str, map_type: MapType) -> Labels:
    """Reads the column "label" of `rows`. A row's class is its most probable one, and an empty map is no label."""
    if not (isinstance(map_type.keyType, StringType) and isinstance(map_type.valueType, NumericType)):
        raise UsageError(f"{description} is {map_type.simpleString()}. A map must have a number for each class's name.")
    if settings.problem not in (None, "classification"):
        raise UsageError(f"{description} holds the probabilities of classes, which do not suit {settings.problem}.")
    weights = sql.when(sql.size("label") > 0, sql.col("label").cast("map<string,double>"))
    values = sql.map_values(weights)
    total = sql.aggregate(values, sql.lit(0.0), lambda subtotal, value: subtotal + value)
    # In Spark, NaN is greater than infinity.
    is_valid = (sql.array_min(values) >= 0) & (total > 0) & (total < float("inf"))
    if not rows.where(weights.isNotNull() & ~is_valid.eqNullSafe(True)).isEmpty():
        raise UsageError(f"{description} holds a probability that is negative, null or not finite, or only zeros.")

    keys = {row[0] for row in rows.select(sql.explode(sql.map_keys("label"))).distinct().take(MAX_LABELS + 1)}
    if len(keys) > MAX_LABELS:
        raise UsageError(f"{description} has over {MAX_LABELS:,} different labels.")
    names = settings.label_names or sorted(keys)
    if unnamed := sorted(keys.difference(names)):
        raise UsageError(f'{description} holds {quote_names(unnamed)}, which "label_names" lacks.')
    by_weight = sql.transform(
        sql.map_entries(weights), lambda entry: sql.struct(entry["value"], entry["key"].alias("key"))
    )
    return Labels(
        "classification",
        value=sql.array_max(by_weight)["key"],
        names=names,
        given_names=settings.label_names,
        classes=sql.array("label"),
        probabilities=sql.transform_values(weights, lambda _, value: value / total),
    )
