"""Caches a DataFrame for the length of a `with` block."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from pyspark import StorageLevel
from pyspark.sql import DataFrame

from sparkhf.spark.cluster.connect import is_remote
from sparkhf.spark.cluster.overrides import override_conf


@contextmanager
def cached(rows: DataFrame) -> Iterator[DataFrame]:
    """Yields `rows`, which Spark computes once and keeps on the executors' disks until the block ends."""
    # Without this setting, rows that come from a shuffle stay in 200 partitions, however few they are.
    with override_conf(rows.sparkSession, "spark.sql.optimizer.canChangeCachedPlanOutputPartitioning", "true"):
        rows.persist(StorageLevel.DISK_ONLY)
    try:
        yield rows
    finally:
        rows.unpersist()


@contextmanager
def cached_step(rows: DataFrame) -> Iterator[DataFrame]:
    """Yields a cached DataFrame of these rows, for one step of a long chain of queries.

    Spark Connect sends a query's whole plan each time, and protobuf refuses one that is some fifty operators deep. So
    there the DataFrame reads a temporary view, and the server keeps the plan.
    """
    if not is_remote(rows):
        with cached(rows):
            yield rows
        return
    spark = rows.sparkSession
    view_name = f"sparkhf_{uuid.uuid4().hex}"
    rows.createTempView(view_name)
    try:
        with cached(spark.table(view_name)) as view:
            yield view
    finally:
        spark.catalog.dropTempView(view_name)
