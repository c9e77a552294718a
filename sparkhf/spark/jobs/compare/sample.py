"""Draws a uniform sample of a table's rows. Only the rows and the seed decide it, not their order or their files."""

from collections.abc import Sequence

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as sql

from sparkhf.spark.io.columns import digest_of
from sparkhf.spark.labels.findings import UNIT


def draw_sample(rows: DataFrame, cells: Sequence[Column], count: int, seed: int) -> DataFrame:
    """Returns `count` of the rows, or all if they are fewer. Each has its columns in the struct "_row", and a UNIT.

    A row is named by the hash of its input `cells`, and by its number among the rows with that input. So a text that
    occurs often is drawn often, and the choice is made on a narrow table of hashes.
    """
    key = sql.xxhash64(*cells).alias("key")
    occurrences = rows.select(key).groupBy("key").count()
    # A text with millions of copies is numbered in blocks, so that no array gets long.
    blocks = occurrences.select("*", sql.explode(sql.sequence(sql.lit(1), "count", sql.lit(count))).alias("first"))
    last = sql.least(sql.col("first") + count - 1, sql.col("count"))
    names = blocks.select("key", sql.explode(sql.sequence("first", last)).alias("copy"))
    drawn = names.withColumn(UNIT, sql.xxhash64(sql.lit(seed), "key", "copy")).orderBy(UNIT).limit(count)
    chosen = rows.sparkSession.createDataFrame(drawn.collect(), drawn.schema)

    candidates = rows.select(key, sql.struct("*").alias("_row")).join(sql.broadcast(chosen), "key", "left_semi")
    copy = sql.row_number().over(Window.partitionBy("key").orderBy(digest_of(sql.col("_row"))))
    return candidates.withColumn("copy", copy).join(sql.broadcast(chosen), ["key", "copy"]).select("_row", UNIT)
