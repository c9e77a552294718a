"""The place of each value among a column's values, without bringing them all to one task."""

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as sql

RANGES = 64


def with_rank(rows: DataFrame, column: str, name: str) -> DataFrame:
    """Adds the rank from 1 of a double column that has no nulls. Equal values share the mean of their ranks."""
    edges = sorted(set(rows.approxQuantile(column, [part / RANGES for part in range(1, RANGES)], 0.01)))
    part = sql.size(sql.filter(sql.lit(edges).cast("array<double>"), lambda edge: edge < sql.col(column)))
    sizes: dict[int, int] = dict(rows.groupBy(part).count().collect())
    before = sql.array(*(sql.lit(sum(sizes.get(n, 0) for n in range(number))) for number in range(len(edges) + 1)))
    within = Window.partitionBy(part).orderBy(column)
    # The count runs to the last of the equal values, and the rank is that of the first.
    return rows.withColumn(name, before[part] + (sql.rank().over(within) + sql.count("*").over(within)) / 2)
