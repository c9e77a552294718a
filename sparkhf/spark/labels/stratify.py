"""Seeded splits that keep each label's share."""

from collections.abc import Mapping, Sequence

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as sql
from pyspark.sql import types as kinds

from sparkhf.spark.labels.ranks import with_rank

SPLIT, STRATUM, KEY, RANK = (f"_sparkhf_{name}" for name in ("split", "stratum", "key", "rank"))
NUMBER_STRATA = 10
HASH_RANGE = 1_000_000


def with_split(
    rows: DataFrame, label: Column, together: Sequence[Column], fractions: Mapping[str, float], seed: int
) -> DataFrame:
    """Adds the column SPLIT: a name in `fractions`, or "train". Rows equal in `together` get the same one.

    The result depends on what the rows hold, and not on their order or partitions.
    """
    cells = sql.struct(*(column.alias(f"c{place}") for place, column in enumerate(together)))
    keyed = rows.withColumn(KEY, sql.sha2(sql.concat(sql.lit(f"{seed} "), sql.to_json(cells)), 256))
    kind = rows.select(label).schema[0].dataType
    # Equal texts may differ in their labels; the least stands for them all.
    stratum = sql.array_sort(label) if isinstance(kind, kinds.ArrayType) else label
    groups = keyed.groupBy(KEY).agg(sql.min(stratum).alias(STRATUM), sql.count("*").alias("size"))
    if isinstance(kind, kinds.FractionalType):
        numbers = groups.withColumn(STRATUM, sql.coalesce(sql.col(STRATUM).cast("double"), sql.lit(float("inf"))))
        part = sql.floor((sql.col(RANK) - 1) * NUMBER_STRATA / numbers.count())
        groups = with_rank(numbers, STRATUM, RANK).withColumn(STRATUM, part)

    whole = Window.partitionBy(STRATUM)
    before = sql.sum("size").over(whole.orderBy(KEY)) - sql.col("size")
    # A set of labels, or a tenth of few numbers, may be too small to earn a held-out row: each draws its rounding.
    drawn = sql.pmod(sql.xxhash64(sql.lit(str(seed)), sql.col(STRATUM)), sql.lit(HASH_RANGE)) / HASH_RANGE
    rounding = drawn if isinstance(kind, kinds.ArrayType | kinds.FractionalType) else sql.lit(0.5)
    place = (before + sql.col("size") * rounding) / sql.sum("size").over(whole)
    split = sql.lit("train")
    edge = 0.0
    for name, fraction in fractions.items():
        split = sql.when((place >= edge) & (place < edge + fraction), name).otherwise(split)
        edge = edge + fraction
    return keyed.join(groups.select(KEY, split.alias(SPLIT)), KEY).drop(KEY)
