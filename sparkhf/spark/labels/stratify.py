"""Splits a table into training rows and held-out rows by a seed, stratified so that each label keeps its share."""

from collections.abc import Mapping, Sequence

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as sql
from pyspark.sql.types import ArrayType, FractionalType

from sparkhf.spark.labels.ranks import with_rank

SPLIT = "_sparkhf_split"
STRATUM = "_sparkhf_stratum"
GROUP_KEY = "_sparkhf_key"
RANK = "_sparkhf_rank"
# Fractional labels are stratified by decile.
QUANTILE_STRATA = 10
HASH_RANGE = 1_000_000


def with_split(
    rows: DataFrame, label: Column, group_by: Sequence[Column], fractions: Mapping[str, float], seed: int
) -> DataFrame:
    """Adds the column SPLIT, which holds one of the names in `fractions`, or "train" for the remaining rows.

    Rows that are equal in the columns `group_by` form a group, and get the same split. The result depends on what the
    rows hold, and not on their order or partitioning.
    """
    group_values = sql.struct(*(column.alias(f"c{index}") for index, column in enumerate(group_by)))
    keyed = rows.withColumn(GROUP_KEY, sql.sha2(sql.concat(sql.lit(f"{seed} "), sql.to_json(group_values)), 256))
    label_type = rows.select(label).schema[0].dataType
    stratum = sql.array_sort(label) if isinstance(label_type, ArrayType) else label
    # The rows of a group may differ in their labels. The smallest label stands for them all.
    groups = keyed.groupBy(GROUP_KEY).agg(sql.min(stratum).alias(STRATUM), sql.count("*").alias("size"))
    if isinstance(label_type, FractionalType):
        groups = _with_quantile_strata(groups)

    # A set of labels, or a decile of few numbers, may be too small a stratum to earn a held-out row. So each of those
    # strata draws how it is rounded, and on average they give their share.
    has_small_strata = isinstance(label_type, ArrayType | FractionalType)
    rounding = _random_fraction_by_stratum(seed) if has_small_strata else sql.lit(0.5)
    split = _split_at(_position_in_stratum(rounding), fractions)
    return keyed.join(groups.select(GROUP_KEY, split.alias(SPLIT)), GROUP_KEY).drop(GROUP_KEY)


def _with_quantile_strata(groups: DataFrame) -> DataFrame:
    """Replaces the number in the column STRATUM by its decile among all groups. Null counts as the largest number."""
    non_null = groups.withColumn(STRATUM, sql.coalesce(sql.col(STRATUM).cast("double"), sql.lit(float("inf"))))
    quantile = sql.floor((sql.col(RANK) - 1) * QUANTILE_STRATA / non_null.count())
    return with_rank(non_null, STRATUM, RANK).withColumn(STRATUM, quantile)


def _random_fraction_by_stratum(seed: int) -> Column:
    """Returns a number from 0 up to 1 that only the seed and the stratum decide."""
    return sql.pmod(sql.xxhash64(sql.lit(str(seed)), sql.col(STRATUM)), sql.lit(HASH_RANGE)) / HASH_RANGE


def _position_in_stratum(rounding: Column) -> Column:
    """Returns where a group lies among the rows of its stratum, from 0 up to 1, in the random order of their keys.

    `rounding` picks the point within the group that counts: 0 is its start, and 0.5 its middle.
    """
    stratum = Window.partitionBy(STRATUM)
    rows_before = sql.sum("size").over(stratum.orderBy(GROUP_KEY)) - sql.col("size")
    return (rows_before + sql.col("size") * rounding) / sql.sum("size").over(stratum)


def _split_at(position: Column, fractions: Mapping[str, float]) -> Column:
    """Returns the name of the split at a position. The fractions follow each other from 0, and the rest is "train"."""
    split = sql.lit("train")
    start = 0.0
    for name, fraction in fractions.items():
        split = sql.when((position >= start) & (position < start + fraction), name).otherwise(split)
        start += fraction
    return split
