"""Rows that are computed once."""

from collections.abc import Iterator
from contextlib import contextmanager

from pyspark import StorageLevel
from pyspark.sql import DataFrame

from sparkhf.spark.cluster.overrides import override_conf


@contextmanager
def cached(rows: DataFrame) -> Iterator[DataFrame]:
    """The rows, computed once and held on the executors' disks while the block runs."""
    # Else rows that come from a shuffle stay in 200 partitions, however few they are.
    with override_conf(rows.sparkSession, "spark.sql.optimizer.canChangeCachedPlanOutputPartitioning", "true"):
        rows.persist(StorageLevel.DISK_ONLY)
    try:
        yield rows
    finally:
        rows.unpersist()
