"""Plans queries by what is known of their size, which Spark's optimizer can only guess.

On a few thousand rows, a query's time goes into compiling code, and into a job for each shuffle and each broadcast. So
a *small query* is interpreted, and has a single partition, which needs neither shuffle nor broadcast.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame, SparkSession

from sparkhf.spark.cluster.overrides import override_if_allowed

# Adaptive execution starts a job for each stage, and for each cached DataFrame that a query fills.
ONE_JOB_CONF = {"spark.sql.adaptive.enabled": "false"}
INTERPRETED_CONF = {"spark.sql.codegen.wholeStage": "false", "spark.sql.codegen.factoryMode": "NO_CODEGEN"}
SMALL_QUERY_CONF = {
    **ONE_JOB_CONF,
    **INTERPRETED_CONF,
    # Spark would shuffle a single partition that it takes for large, as it does the result of any join.
    "spark.sql.maxSinglePartitionBytes": str(2**63 - 1),
    # Every query's plan is written out for Spark's UI, by default at length.
    "spark.sql.ui.explainMode": "simple",
}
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
        # A limit that no rows reach keeps the optimizer from moving a semi or anti join below `coalesce`.
        single_partition = left.coalesce(1).limit(2**31 - 1)
        # Without the hint, Spark would broadcast one side, in a job of its own.
        return single_partition.join(right.coalesce(1).hint("merge"), on, how)

    def look_up(
        self, table: DataFrame, keys: DataFrame, key_count: int, on: Column | str | list[str], how: str
    ) -> DataFrame:
        """Joins a table with at most `key_count` narrow rows. Unless those are many, the table is not shuffled."""
        if self.is_small or key_count > MAX_BROADCAST_KEYS:
            return self.join(table, keys, on, how)
        return table.join(keys.hint("broadcast"), on, how)

    def running(self, spark: SparkSession) -> AbstractContextManager[None]:
        """Returns the context in which to run these queries."""
        return tuned(spark, SMALL_QUERY_CONF if self.is_small else {})


@contextmanager
def tuned(spark: SparkSession, conf: Mapping[str, str]) -> Iterator[None]:
    """Changes settings that affect only speed while the block runs, as far as the session allows.

    Other threads of the session see them too, so the block should end within seconds.
    """
    with ExitStack() as overrides:
        for name, value in conf.items():
            overrides.enter_context(override_if_allowed(spark, name, value))
        yield
