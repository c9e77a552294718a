"""Finds the changes from what the input's commits did since the last run: its change data feed, or its appended rows.

This is right only while the output holds exactly the rows that the last run read. A DataFrame of *net changes* has the
ids, `row`, hashes and texts of `OutputLayout.to_comparable_rows`, and these columns:

- `new_rows`: the number of rows that the id gained.
- `old_rows`: the number that it lost. So an update has 1 and 1, and a delete 0 and 1.
- `old_errors`: as changes.py describes them.
"""

from functools import reduce
from operator import or_

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.spark.cluster.planning import Planner
from sparkhf.spark.io.columns import with_aliases
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.infer.changes import (
    CONFLICT,
    errors_as_text,
    has_null_id,
    has_same_id,
    insert_all,
    old_id_names,
    old_truncated_columns,
    old_truncated_names,
)
from sparkhf.spark.jobs.infer.layout import OutputLayout


def net_changes_of_appends(layout: OutputLayout, appended: DataFrame, planner: Planner) -> DataFrame:
    """Returns the net changes for rows that were appended to the input. Without a key, each copy has a row."""
    if layout.keys:
        return _sum_by_key(layout, appended, sql.lit(1), sql.lit(0), planner)
    return insert_all(layout.to_comparable_rows(appended)).drop("action").withColumn("old_rows", sql.lit(0))


def net_changes_of_feed(layout: OutputLayout, feed: DataFrame, planner: Planner) -> DataFrame:
    """Returns a net change for each key that the change data feed leaves changed."""
    sign = sql.when(sql.col("_change_type").isin("insert", "update_postimage"), 1).otherwise(-1)
    return _sum_by_key(layout, feed, sign, sql.col("_commit_version"), planner)


def _sum_by_key(
    layout: OutputLayout, input_rows: DataFrame, sign: Column, version: Column, planner: Planner
) -> DataFrame:
    """Returns the net changes for rows of the input whose `sign` is 1 if they came and -1 if they went."""
    rows = layout.to_comparable_rows(input_rows, sign.alias("sign"), version.alias("version"))
    # One shuffle by key serves both aggregations.
    rows = planner.gather(rows) if planner.is_small else rows.repartition(*layout.id_names)
    # The digest leaves out what only other jobs read, so the newest of the rows that share one stands for them.
    payload = sql.max_by(sql.struct("row", *layout.input_names), sql.when(sql.col("sign") > 0, sql.col("version")))
    by_version = rows.groupBy(*layout.id_names, "digest")
    # `versions` has the ids, `digest`, `payload`, and `net`: how much more often that version of a row came than went.
    versions = by_version.agg(sql.sum("sign").alias("net"), payload.alias("payload")).where("net != 0")
    by_key = versions.groupBy(*layout.id_names).agg(
        sql.when(sql.max("net") > 0, sql.max_by("payload", "net")).alias("payload"),
        sql.sum(sql.greatest("net", sql.lit(0))).alias("new_rows"),
        sql.sum(sql.greatest(-sql.col("net"), sql.lit(0))).alias("old_rows"),
    )
    no_errors = sql.lit(None).cast("string").alias("old_errors")
    return by_key.select("payload.*", *layout.id_names, "new_rows", "old_rows", no_errors)


def find_failed_ids(
    layout: OutputLayout, stored: DataFrame, net_changes: DataFrame | None, planner: Planner
) -> DataFrame:
    """Returns the stored rows with an error that no net change replaces.

    They have the ids, `digest`, `new_rows`, `old_rows`, `old_errors` and `old_truncated0`, ...
    """
    schema = stored.schema
    old_errors = errors_as_text([each.stored_columns(schema).result["error"] for each in layout.own])
    rows = _select_failed(layout, stored).select(
        *with_aliases(layout.stored_ids(schema), layout.id_names),
        layout.stored_digest(schema).alias("digest"),
        old_errors.alias("old_errors"),
        *old_truncated_columns(layout, schema),
    )
    copies = sql.count("*")
    failed = (
        planner.gather(rows)
        .groupBy(*layout.id_names, "digest")
        .agg(
            copies.alias("new_rows"),
            copies.alias("old_rows"),
            sql.max("old_errors").alias("old_errors"),
            *(sql.sum(name).alias(name) for name in old_truncated_names(layout)),
        )
    )
    # Without a key, a net change only adds a copy.
    if net_changes is None or not layout.keys:
        return failed
    return planner.join(failed, net_changes.select(*layout.id_names), layout.id_names, "anti")


def fetch_retries(
    layout: OutputLayout, failed_ids: DataFrame, id_count: int, stored: DataFrame, source: Input, planner: Planner
) -> DataFrame:
    """Returns a net change for each row of `find_failed_ids`, which updates it with the values that it has.

    There is none for a row whose values no longer give its stored digest.
    """
    if layout.carries_model_inputs():
        rows = layout.to_comparable_rows(_select_failed(layout, stored), stored=True)
    else:
        rows = layout.to_comparable_rows(source.rows)
    retries = planner.look_up(rows, failed_ids, id_count, [*layout.id_names, "digest"], "inner")
    return planner.gather(retries).dropDuplicates(layout.id_names).drop("digest")


def _select_failed(layout: OutputLayout, stored: DataFrame) -> DataFrame:
    """Returns the stored rows that have an error. Delta skips the files whose statistics show that they hold none."""
    errors = [prediction.stored_columns(stored.schema).result["error"] for prediction in layout.own]
    return stored.where(reduce(or_, (error.isNotNull() for error in errors)))


def choose_actions(
    layout: OutputLayout, net_changes: DataFrame, change_count: int, matches: DataFrame, planner: Planner
) -> DataFrame:
    """Returns the changes, with the `old_rows` and `old_truncated0`, ... of each. See stored_matches.py for `matches`.

    A key that would end up null or repeated, or that lost other rows than the output has, gets the action CONFLICT.
    """
    new_rows = sql.col("new_rows")
    old_rows = sql.col("old_rows")
    action = sql.when(old_rows == 0, "insert").when(new_rows == 0, "delete").otherwise("update")
    if not layout.keys:
        # Only retries replace rows, and they have brought those counts along.
        absent = [name for name in old_truncated_names(layout) if name not in net_changes.columns]
        return net_changes.withColumns({"action": action, **dict.fromkeys(absent, sql.lit(0))})
    old_ids = old_id_names(layout)
    old_truncated = old_truncated_names(layout)
    previous = matches.where(sql.col(old_ids[0]).isNotNull()).select(*old_ids, "old_copies", *old_truncated)
    joined = planner.look_up(net_changes.drop(*old_truncated), previous, change_count, has_same_id(layout), "left")
    is_conflict = has_null_id(layout) | (new_rows > 1) | (old_rows != sql.coalesce("old_copies", sql.lit(0)))
    changes = joined.withColumn("action", sql.when(is_conflict, CONFLICT).otherwise(action))
    return changes.drop(*old_ids, "old_copies")
