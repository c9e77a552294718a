"""Computes the statistical rank of each value in a column, without sorting all values in a single Spark task."""

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as sql

MAX_BUCKETS = 64
# An error in the quantiles only makes the buckets uneven. The ranks are exact.
QUANTILE_ERROR = 0.01


def with_rank(rows: DataFrame, column: str, name: str) -> DataFrame:
    """Adds the column `name` with the rank, counted from 1, of each value in `column`, which holds non-null doubles.

    Equal values share the mean of their ranks. The values are divided into buckets at their quantiles, and each bucket
    is sorted by itself.
    """
    probabilities = [index / MAX_BUCKETS for index in range(1, MAX_BUCKETS)]
    edges = sorted(set(rows.approxQuantile(column, probabilities, QUANTILE_ERROR)))
    # A value's bucket is the number of edges below it.
    bucket = sql.size(sql.filter(sql.lit(edges).cast("array<double>"), lambda edge: edge < sql.col(column)))
    bucket_sizes: dict[int, int] = dict(rows.groupBy(bucket).count().collect())
    offsets = [0]
    for index in range(len(edges)):
        offsets.append(offsets[-1] + bucket_sizes.get(index, 0))
    rows_in_lower_buckets = sql.array(*map(sql.lit, offsets))[bucket]

    within_bucket = Window.partitionBy(bucket).orderBy(column)
    # Among equal values, Spark's rank is that of the first, and a running count goes on to the last.
    first_rank = sql.rank().over(within_bucket)
    last_rank = sql.count("*").over(within_bucket)
    return rows.withColumn(name, rows_in_lower_buckets + (first_rank + last_rank) / 2)
