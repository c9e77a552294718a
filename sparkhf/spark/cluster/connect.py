"""Tells Spark Connect's objects from classic ones. In Spark 3.5 they have no class in common."""

from typing import Any, TypeGuard

from pyspark.sql import DataFrame, SparkSession

from sparkhf.errors import UsageError


def is_remote(value: Any) -> bool:
    """Returns whether a session or a DataFrame belongs to Spark Connect.

    There it has no sparkContext, RDD, broadcast, accumulator or JVM.
    """
    return any(base.__module__.startswith("pyspark.sql.connect.") for base in type(value).__mro__)


def is_dataframe(value: Any) -> TypeGuard[DataFrame]:
    """Returns whether the object is a DataFrame, be it of a classic session or of Spark Connect."""
    return isinstance(value, DataFrame) or (is_remote(value) and type(value).__name__ == "DataFrame")


def require_classic(spark: SparkSession, feature: str) -> None:
    """Raises UsageError on Spark Connect. `feature` is what needs a classic session, as in "Training"."""
    if is_remote(spark):
        raise UsageError(
            f"{feature} starts ranks, which a Spark Connect session cannot. Use a classic cluster: spark-submit with "
            '--master or, on Databricks, the access mode "Dedicated", and neither "Standard" nor serverless.'
        )
