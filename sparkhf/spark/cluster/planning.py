"""Plans joins and aggregations by what is known of their size, which Spark's optimizer can only guess.

On a few thousand rows, a query's time goes into planning stages and starting jobs, one for each shuffle and broadcast.
A DataFrame with a single partition needs neither, so such a query is one job with one task.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass

from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrame, SparkSession

from sparkhf.spark.cluster.overrides import override_conf

ADAPTIVE_EXECUTION = "spark.sql.adaptive.enabled"
# Up to this many keys or hashes are broadcast, whatever size Spark estimates for the rows that they come from.
MAX_BROADCAST_KEYS = 200_000


@dataclass(frozen=True)
class Planner:
    """Builds queries that run in a single task if `is_small`, and otherwise as Spark plans them."""

    is_small: bool = False

    def gather(self, rows: DataFrame) -> DataFrame:
        """Returns the rows for an aggregation or a window, which then needs no shuffle if they are few."""
        return rows.coalesce(1) if self.is_small else rows

    def join(self, left: DataFrame, right: DataFrame, on: Column | str | list[str], how: str) -> DataFrame:
        if not self.is_small:
            return left.join(right, on, how)
        # Without the hint, Spark would broadcast one side, in a job of its own.
        return left.coalesce(1).join(right.coalesce(1).hint("merge"), on, how)

    def look_up(
        self, table: DataFrame, keys: DataFrame, key_count: int, on: Column | str | list[str], how: str
    ) -> DataFrame:
        """Joins a table with at most `key_count` narrow rows. Unless those are many, the table is not shuffled."""
        if self.is_small or key_count > MAX_BROADCAST_KEYS:
            return self.join(table, keys, on, how)
        return table.join(keys.hint("broadcast"), on, how)

    def running(self, spark: SparkSession) -> AbstractContextManager[None]:
        """Returns the context in which to run these queries."""
        return without_adaptive_execution(spark) if self.is_small else nullcontext()


@contextmanager
def without_adaptive_execution(spark: SparkSession) -> Iterator[None]:
    """Makes each query in the block a single job. Adaptive execution starts one for each stage and each cached input.

    Other threads of the session see the setting too, so it is only for queries that end within seconds.
    """
    with ExitStack() as stack:
        # Serverless Databricks does not let the setting be changed.
        with suppress(PySparkException):
            stack.enter_context(override_conf(spark, ADAPTIVE_EXECUTION, "false"))
        yield
