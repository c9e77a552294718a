"""Plans the exact comparison of queries with the rows of an index, as a grid of matrix products on the executors.

The queries and the index are each split into *groups*, by a hash of their ids. A task gets one group of each. It holds
its queries in memory, and its part of the index streams past them. So no task's memory depends on either side's size.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkhf.engine.nearest import ID_TYPE
from sparkhf.spark.cluster.resources import task_slots
from sparkhf.spark.udf.arrow_limits import limit_arrow_batches
from sparkhf.spark.udf.vector_blocks import (
    BLOCKS_SCHEMA,
    COUNTS_SCHEMA,
    MATCHES_SCHEMA,
    pack_blocks,
    rank_blocks,
    search_blocks,
)

FLOAT_BYTES = 4
# A group of queries takes about this much memory, with its matches. The index is sent once for each such group.
QUERY_GROUP_BYTES = 96 << 20
# A task gets about this much of the index at most, and enough to be worth its start if there is that much.
MAX_INDEX_GROUP_BYTES = 1 << 30
MIN_INDEX_GROUP_ROWS = 2_000
# Rounding leaves the cosine of two equal vectors up to this far from 1.
COSINE_ERROR = 1e-6
# So many numbers for each partition are sure to hold one that Spark's hash sends there.
LABELS_PER_PARTITION = 32


@dataclass(frozen=True)
class Vectors:
    """Rows of a 16-byte `id` and a `vector`, and about how many there are."""

    rows: DataFrame
    count: int


def vector_id(*columns: Column | str) -> Column:
    """Returns an `id` of 16 bytes for rows that these whole numbers tell apart."""
    return sql.unhex(sql.md5(sql.concat_ws(" ", *columns)))


def find_nearest(
    queries: Vectors, index: Vectors, dimensions: int, k: int, is_cosine: bool, min_similarity: float | None
) -> DataFrame:
    """Returns rows of `query`, `row` and `score`, among which are each query's `k` nearest: k of each index group."""
    blocks = _lay_out_grid(queries, index, dimensions, dimensions, k, normalizes=is_cosine)
    search = partial(search_blocks, dimensions=dimensions, k=k, floor=_score_floor(min_similarity, is_cosine))
    matches = blocks.mapInArrow(search, MATCHES_SCHEMA)
    if not is_cosine:
        return matches
    score = sql.col("score")
    return matches.withColumn("score", sql.when(score >= 1 - COSINE_ERROR, 1).otherwise(score).cast("float"))


def rank_positives(pairs: Vectors, index: Vectors, dimensions: int, is_cosine: bool) -> DataFrame:
    """Returns each pair's `id`, and the `rank` of its positive among all rows of the index, which has that positive.

    A pair's `vector` is that of its query, followed by that of its positive.
    """
    blocks = _lay_out_grid(pairs, index, 2 * dimensions, dimensions, k=0, normalizes=False)
    counts = blocks.mapInArrow(partial(rank_blocks, dimensions=dimensions, is_cosine=is_cosine), COUNTS_SCHEMA)
    return counts.groupBy("id").agg(sql.sum("count").alias("rank"))


def _lay_out_grid(
    queries: Vectors, index: Vectors, query_dimensions: int, index_dimensions: int, k: int, normalizes: bool
) -> DataFrame:
    """Returns the blocks of both sides, with a partition for each task of the grid, in which the queries come first."""
    spark = index.rows.sparkSession
    limit_arrow_batches(spark)
    query_groups, index_groups = count_groups(queries.count, index.count, query_dimensions, k, task_slots(spark))
    tasks = _list_tasks(spark, query_groups * index_groups)

    def send_to_tasks(side: Vectors, group_count: int, is_index: bool) -> DataFrame:
        group = sql.pmod(sql.xxhash64("id"), group_count).cast("int")
        dimensions = index_dimensions if is_index else query_dimensions
        pack = partial(pack_blocks, dimensions=dimensions, normalizes=normalizes)
        blocks = side.rows.select(group.alias("group"), "id", "vector").mapInArrow(pack, BLOCKS_SCHEMA)
        task_group = sql.col("task") % index_groups if is_index else sql.floor(sql.col("task") / index_groups)
        copies = blocks.join(tasks.withColumn("group", task_group.cast("int")).hint("broadcast"), "group")
        return copies.select("label", "task", sql.lit(is_index).alias("is_index"), "ids", "vectors")

    blocks = send_to_tasks(queries, query_groups, False).union(send_to_tasks(index, index_groups, True))
    by_task = blocks.repartition(query_groups * index_groups, "label").sortWithinPartitions("task", "is_index")
    return by_task.drop("label")


def count_groups(query_count: int, index_count: int, dimensions: int, k: int, slots: int) -> tuple[int, int]:
    """Returns the numbers of groups of the queries and of the index, which give every slot a task if it pays."""
    vector_bytes = dimensions * FLOAT_BYTES
    query_bytes = vector_bytes + k * (FLOAT_BYTES + ID_TYPE.itemsize)
    query_groups = max(1, math.ceil(query_count * query_bytes / QUERY_GROUP_BYTES))
    groups_for_slots = min(math.ceil(slots / query_groups), index_count // MIN_INDEX_GROUP_ROWS)
    index_groups = max(1, groups_for_slots, math.ceil(index_count * vector_bytes / MAX_INDEX_GROUP_BYTES))
    return query_groups, index_groups


def _list_tasks(spark: SparkSession, count: int) -> DataFrame:
    """Returns each `task`'s number, and a `label` that `repartition` sends to the partition of that number.

    By their own numbers, some tasks would share a partition and leave others empty.
    """
    numbers = spark.range(count * LABELS_PER_PARTITION, numPartitions=1)
    labelled = numbers.select(sql.pmod(sql.hash("id"), count).cast("long").alias("task"), sql.col("id").alias("label"))
    unlabelled = spark.range(count, numPartitions=1).select("id", sql.lit(0))
    return labelled.union(unlabelled).coalesce(1).groupBy("task").agg(sql.max("label").alias("label"))


def _score_floor(min_similarity: float | None, is_cosine: bool) -> float:
    """Returns the highest float32 score that is too low."""
    if min_similarity is None:
        return -math.inf
    lowest = min(min_similarity, 1 - COSINE_ERROR) if is_cosine else min_similarity
    return float(np.nextafter(np.float32(lowest), np.float32(-np.inf)))
