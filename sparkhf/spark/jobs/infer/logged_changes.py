"""Finds the changes from what the input's commits did since the last run: its change data feed, or its appended rows.

This is right only while the output holds exactly the rows that the last run read. A DataFrame of *net changes* has the
ids, `row`, `hash` and texts of `OutputLayout.to_comparable_rows`, and these columns:

- `new_rows`: the number of rows that the id gained.
- `old_rows`: the number that it lost. So an update has 1 and 1, and a delete 0 and 1.
- `old_error`: as changes.py describes it.
"""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.spark.cluster.planning import Planner
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.infer.changes import CONFLICT, has_null_id, has_same_id, insert_all, old_id_names
from sparkhf.spark.jobs.infer.layout import OutputLayout, extract_input_hash, with_aliases


def net_changes_of_appends(layout: OutputLayout, appended: DataFrame, planner: Planner) -> DataFrame:
    """Returns the net changes for rows that were appended to the input. Without a key, each copy has a row."""
    if layout.keys:
        return _sum_by_key(layout, appended, sql.lit(1), planner)
    return insert_all(layout.to_comparable_rows(appended)).drop("action").withColumn("old_rows", sql.lit(0))


def net_changes_of_feed(layout: OutputLayout, feed: DataFrame, planner: Planner) -> DataFrame:
    """Returns a net change for each key that the change data feed leaves changed."""
    sign = sql.when(sql.col("_change_type").isin("insert", "update_postimage"), 1).otherwise(-1)
    return _sum_by_key(layout, feed, sign, planner)


def _sum_by_key(layout: OutputLayout, input_rows: DataFrame, sign: Column, planner: Planner) -> DataFrame:
    """Returns the net changes for rows of the input whose `sign` is 1 if they came and -1 if they went."""
    rows = layout.to_comparable_rows(input_rows, sign.alias("sign"))
    # One shuffle by key serves both aggregations.
    rows = planner.gather(rows) if planner.is_small else rows.repartition(*layout.id_names)
    payload = sql.struct("row", "hash", *layout.text_names)
    by_version = rows.groupBy(*layout.id_names, "digest")
    # `versions` has the ids, `digest`, `payload`, and `net`: how much more often that version of a row came than went.
    versions = by_version.agg(sql.sum("sign").alias("net"), sql.first(payload).alias("payload")).where("net != 0")
    by_key = versions.groupBy(*layout.id_names).agg(
        sql.when(sql.max("net") > 0, sql.max_by("payload", "net")).alias("payload"),
        sql.sum(sql.greatest("net", sql.lit(0))).alias("new_rows"),
        sql.sum(sql.greatest(-sql.col("net"), sql.lit(0))).alias("old_rows"),
    )
    no_error = sql.lit(None).cast("string").alias("old_error")
    return by_key.select("payload.*", *layout.id_names, "new_rows", "old_rows", no_error)


def find_failed_ids(
    layout: OutputLayout, stored: DataFrame, net_changes: DataFrame | None, planner: Planner
) -> DataFrame:
    """Returns the ids, `hash`, `new_rows`, `old_rows` and `old_error` of stored errors that no net change replaces."""
    key, result = layout.result_columns(stored.schema)
    old_error = sql.when(layout.is_from_this_model(key), result["error"]).alias("old_error")
    ids = with_aliases(layout.stored_ids(stored.schema), layout.id_names)
    rows = _select_failed(layout, stored).select(*ids, extract_input_hash(key).alias("hash"), old_error)
    by_id = planner.gather(rows).groupBy(*layout.id_names, "hash")
    copies = sql.count("*")
    failed = by_id.agg(copies.alias("new_rows"), copies.alias("old_rows"), sql.max("old_error").alias("old_error"))
    # Without a key, a net change only adds a copy.
    if net_changes is None or not layout.keys:
        return failed
    return planner.join(failed, net_changes.select(*layout.id_names), layout.id_names, "anti")


def fetch_retries(
    layout: OutputLayout, failed_ids: DataFrame, id_count: int, stored: DataFrame, source: Input, planner: Planner
) -> DataFrame:
    """Returns a net change for each row of `find_failed_ids`, which updates it with the values that it has.

    There is none for a row whose values no longer give its stored hash.
    """
    if layout.carries_model_inputs():
        rows = layout.to_comparable_rows(_select_failed(layout, stored), stored=True)
    else:
        rows = layout.to_comparable_rows(source.rows)
    retries = planner.look_up(rows.drop("digest"), failed_ids, id_count, [*layout.id_names, "hash"], "inner")
    return planner.gather(retries).dropDuplicates(layout.id_names)


def _select_failed(layout: OutputLayout, stored: DataFrame) -> DataFrame:
    """Returns the stored rows that have an error. Delta skips the files whose statistics show that they hold none."""
    return stored.where(layout.result_columns(stored.schema).result["error"].isNotNull())


def choose_actions(
    layout: OutputLayout, net_changes: DataFrame, change_count: int, matches: DataFrame, planner: Planner
) -> DataFrame:
    """Returns the changes, with the `old_rows` and `old_truncated` of each. `matches` come from `find_matches`.

    A key that would end up null or repeated, or that lost other rows than the output has, gets the action CONFLICT.
    """
    new_rows = sql.col("new_rows")
    old_rows = sql.col("old_rows")
    action = sql.when(old_rows == 0, "insert").when(new_rows == 0, "delete").otherwise("update")
    if not layout.keys:
        # Only errors are replaced, and no error counts as truncated.
        return net_changes.withColumns({"action": action, "old_truncated": sql.lit(0)})
    old_ids = old_id_names(layout)
    was_truncated = sql.col("result.truncated").cast("int").alias("old_truncated")
    previous = matches.where(sql.col(old_ids[0]).isNotNull()).select(*old_ids, "old_copies", was_truncated)
    joined = planner.look_up(net_changes, previous, change_count, has_same_id(layout), "left")
    is_conflict = has_null_id(layout) | (new_rows > 1) | (old_rows != sql.coalesce("old_copies", sql.lit(0)))
    changes = joined.withColumn("action", sql.when(is_conflict, CONFLICT).otherwise(action))
    return changes.drop(*old_ids, "old_copies")
