"""Finds all that a run must know of a prediction's stored results, in one scan of the output's narrow columns."""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.spark.cluster.planning import Planner
from sparkhf.spark.io.columns import with_aliases
from sparkhf.spark.jobs.infer.changes import has_same_id, old_id_names, old_truncated_columns, old_truncated_names
from sparkhf.spark.jobs.infer.hashing import extract_input_hash
from sparkhf.spark.jobs.infer.layout import OutputLayout
from sparkhf.spark.jobs.infer.prediction_layout import PredictionLayout


def find_matches(
    prediction: PredictionLayout, stored: DataFrame, changes: DataFrame, change_count: int, planner: Planner
) -> DataFrame:
    """Returns the `key` and `result` of the output's rows that have the input hash of a change.

    Rows that say the same are one row. If results are wide, `result` has only `truncated` and `error`.
    """
    # After a change of model, this leaves next to nothing to join.
    tells_something = prediction.is_reusable(sql.col("key")) | sql.col("result.error").isNotNull()
    rows = stored.select(*_narrow_columns(prediction, stored)).where(tells_something)
    hashes = changes.select(sql.col(prediction.hash_name).alias("hash"))
    rows = planner.look_up(rows, hashes, change_count, _has_same_hash(), "semi")
    return _merge_equal_rows(rows, [], planner)


def find_matches_and_old_rows(
    layout: OutputLayout, stored: DataFrame, changes: DataFrame, change_count: int, planner: Planner
) -> DataFrame:
    """Is `find_matches` for the first of the layout's `roots`, but also finds the rows that have the key of a change.

    The result has these columns too:

    - `old_id0`, `old_id1`, ...: the key if a change has it, and else null.
    - `old_truncated0`, ...: 1 where that prediction's input was truncated.
    - `old_copies`: the number of the output's rows that this one stands for.
    """
    prediction = layout.roots[0]
    old_ids = old_id_names(layout)
    old_truncated = old_truncated_names(layout)
    rows = stored.select(
        *_narrow_columns(prediction, stored),
        *with_aliases(layout.keys, old_ids),
        *old_truncated_columns(layout, stored.schema),
    )
    hashes = planner.gather(changes.select(sql.col(prediction.hash_name).alias("hash"))).distinct()
    rows = planner.look_up(rows, hashes, change_count, _has_same_hash(), "left")
    rows = planner.look_up(rows, changes.select(*layout.id_names), change_count, has_same_id(layout), "left")
    rows = rows.where("hash IS NOT NULL OR id0 IS NOT NULL")
    rows = rows.select("key", "result", *old_truncated, *with_aliases(list(map(sql.col, layout.id_names)), old_ids))
    return _merge_equal_rows(rows, [*old_ids, *old_truncated], planner)


def _narrow_columns(prediction: PredictionLayout, stored: DataFrame) -> list[Column]:
    key, result = prediction.reusable_columns(stored.schema) or prediction.stored_columns(stored.schema)
    if prediction.has_wide_results:
        result = sql.struct(result["truncated"].alias("truncated"), result["error"].alias("error"))
    return [key.alias("key"), result.alias("result")]


def _has_same_hash() -> Column:
    return extract_input_hash(sql.col("key")) == sql.col("hash")


def _merge_equal_rows(rows: DataFrame, other_names: list[str], planner: Planner) -> DataFrame:
    groups = planner.gather(rows).groupBy("key", *other_names, sql.col("result.error").isNull().alias("is_result"))
    return groups.agg(sql.first("result").alias("result"), sql.count("*").alias("old_copies")).drop("is_result")
