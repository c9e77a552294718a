"""Caches a DataFrame for the length of a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager

from pyspark import StorageLevel
from pyspark.sql import DataFrame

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
