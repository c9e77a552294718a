"""Caches a DataFrame for the length of a `with` block."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from pyspark import StorageLevel
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame

from sparkhf.spark.cluster import compat
from sparkhf.spark.cluster.connect import is_remote
from sparkhf.spark.cluster.overrides import override_if_allowed
from sparkhf.spark.cluster.scratch_tables import scratch_table


@contextmanager
def cached(rows: DataFrame) -> Iterator[DataFrame]:
    """Yields a DataFrame of these rows, which Spark computes once and keeps on disk until the block ends.

    Use only that DataFrame. Where caching is refused, as on serverless Databricks, it reads a scratch table.
    """
    if not _persist(rows):
        with scratch_table(rows) as stored:
            yield stored
        return
    try:
        yield rows
    finally:
        rows.unpersist()


def _persist(rows: DataFrame) -> bool:
    """Marks the rows to be cached. Returns False if the Spark Connect server refuses that."""
    # Without this setting, rows that come from a shuffle stay in 200 partitions, however few they are.
    with override_if_allowed(rows.sparkSession, "spark.sql.optimizer.canChangeCachedPlanOutputPartitioning", "true"):
        try:
            rows.persist(StorageLevel.DISK_ONLY)
        except PySparkException as error:
            if is_remote(rows) and "NOT_SUPPORTED" in str(error):
                return False
            raise
    return True


@contextmanager
def cached_step(rows: DataFrame) -> Iterator[DataFrame]:
    """Yields a cached DataFrame of these rows, for one step of a long chain of queries."""
    with shallow_plan(rows) as shallow_rows, cached(shallow_rows) as cached_rows:
        yield cached_rows


@contextmanager
def shallow_plan(rows: DataFrame) -> Iterator[DataFrame]:
    """Yields the same rows, for further queries to be built on.

    Spark Connect sends a query's whole plan each time, and protobuf refuses one that is some fifty operators deep. So
    there the DataFrame reads a temporary view, and the server keeps the plan.
    """
    if not is_remote(rows):
        yield rows
        return
    spark = rows.sparkSession
    view_name = f"sparkhf_{uuid.uuid4().hex}"
    rows.createTempView(view_name)
    try:
        yield spark.table(view_name)
    finally:
        # `catalog.dropTempView` would also uncache the view, which serverless Databricks refuses.
        spark.sql(f"DROP VIEW IF EXISTS {view_name}")


def without_plan(rows: DataFrame) -> DataFrame:
    """Returns the same rows, in a DataFrame whose plan Spark need not analyze again. Spark Connect keeps the plan."""
    return rows if is_remote(rows) else compat.from_own_rdd(rows)
