"""Computes the statistical rank of each value in a column, without sorting all values in a single Spark task."""

import json
from collections import defaultdict
from itertools import accumulate

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as sql

MAX_BUCKETS = 64
# An error in the quantiles only makes the buckets uneven. The ranks are exact.
QUANTILE_ERROR = 0.01


def with_rank(rows: DataFrame, column: str, name: str, within: str | None = None) -> DataFrame:
    """Adds the column `name` with the rank, counted from 1, of each value in `column`, which holds non-null doubles.

    Equal values share the mean of their ranks. If `within` names a column of texts, the rows of each text are ranked by
    themselves. The values are divided into buckets at their quantiles, and each bucket is sorted by itself.
    """
    probabilities = [index / MAX_BUCKETS for index in range(1, MAX_BUCKETS)]
    edges = sorted(set(rows.approxQuantile(column, probabilities, QUANTILE_ERROR)))
    # A value's bucket is the number of edges below it.
    bucket = sql.size(sql.filter(sql.lit(edges).cast("array<double>"), lambda edge: edge < sql.col(column)))
    group = sql.col(within) if within else sql.lit("")
    sizes_by_group: dict[str, list[int]] = defaultdict(lambda: [0] * (len(edges) + 1))
    for group_name, index, size in rows.groupBy(group, bucket).count().collect():
        sizes_by_group[group_name][index] = size
    offsets = {group_name: [0, *accumulate(sizes)] for group_name, sizes in sizes_by_group.items()}
    rows_in_lower_buckets = sql.from_json(sql.lit(json.dumps(offsets)), "map<string,array<long>>")[group][bucket]

    within_bucket = Window.partitionBy(group, bucket).orderBy(column)
    # Among equal values, Spark's rank is that of the first, and a running count goes on to the last.
    first_rank = sql.rank().over(within_bucket)
    last_rank = sql.count("*").over(within_bucket)
    return rows.withColumn(name, rows_in_lower_buckets + (first_rank + last_rank) / 2)
