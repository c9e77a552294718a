"""Finds the changes by comparing the whole input with the whole output, which is right whatever has happened to them.

Only ids and digests are shuffled. The rows that differ are fetched from the input afterwards. Throughout, `rows` come
from `OutputLayout.to_comparable_rows`, and `stored` has the output's rows.
"""

from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError
from sparkhf.spark.cluster.planning import Planner
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.infer.changes import CONFLICT, has_null_id, has_same_id, old_id_names
from sparkhf.spark.jobs.infer.layout import OutputLayout, with_aliases


def find_differences(
    layout: OutputLayout, rows: DataFrame, stored: DataFrame, source: Input, planner: Planner
) -> DataFrame:
    """Returns a row for each id and action. `rows` are those of the run, which may be fewer than the `source` has.

    The columns are `action`, the ids, `old_error`, and the `old_rows` and `old_truncated` that the action takes out.
    """
    by_id = planner.gather(rows).groupBy(*layout.id_names)
    # Without a key, the id is the digest, which need not travel twice.
    digests = [sql.max("digest").alias("digest")] if layout.keys else []
    current = by_id.agg(sql.count("*").alias("copies"), *digests)
    previous = _group_stored_by_id(layout, stored, planner)
    if layout.keys and layout.settings.where:
        # A row that is in the input but no longer meets the condition is not the run's, and stays.
        # `input_ids` has the ids of the whole input, and `stays`, which the left join leaves null for other ids.
        input_ids = planner.gather(source.rows).select(*layout.keys).toDF(*layout.id_names).distinct()
        input_ids = input_ids.withColumn("stays", sql.lit(True))
        previous = planner.join(previous, input_ids, has_same_id(layout), "left").drop(*layout.id_names)
        previous = previous.withColumn("may_go", sql.col("may_go") & sql.col("stays").isNull())
    return _choose_actions(layout, planner.join(current, previous, has_same_id(layout), "full"))


def fetch_changes(
    layout: OutputLayout, rows: DataFrame, differences: DataFrame, difference_count: int, planner: Planner
) -> DataFrame:
    """Returns the changes for the result of `find_differences`, with the values that `rows` has for them."""
    new_rows = sql.when(sql.col("action") == "update", sql.col("old_rows")).otherwise(1).alias("new_rows")
    to_write = differences.where("action != 'delete'").select(*layout.id_names, "action", "old_error", new_rows)
    writes = planner.look_up(rows.drop("digest"), to_write, difference_count, layout.id_names, "inner")
    if not layout.keys:
        # Every copy is inserted, but one update reaches all stored copies.
        copy_number = sql.row_number().over(Window.partitionBy("id0").orderBy("id0"))
        writes = planner.gather(writes).withColumn("copy", copy_number)
        writes = writes.where("action = 'insert' OR copy = 1").drop("copy")
    deletes = differences.where("action = 'delete'").select(*layout.id_names, "action", sql.lit(0).alias("new_rows"))
    return writes.unionByName(deletes, allowMissingColumns=True)


def _may_delete(layout: OutputLayout, stored: DataFrame) -> Column:
    """Returns whether a stored row is the run's to delete, should the input lack it."""
    where = layout.settings.where
    if where is not None:
        try:
            stored.where(where)  # This raises if the condition names a column that the output lacks.
        except AnalysisException:
            if layout.keys:
                return sql.lit(False)
            raise UsageError(
                'Without a "key", "where" must name only columns that the output has, so that its rows can be found.'
            ) from None
    return sql.lit(False) if layout.settings.limit else sql.expr(where or "true")


def _group_stored_by_id(layout: OutputLayout, stored: DataFrame, planner: Planner) -> DataFrame:
    """Returns a row for each id in the output, with these columns:

    - `old_id0`, `old_id1`, ...: the id.
    - `old_copies`: the number of rows that have it.
    - `old_truncated`: the number of them whose input was truncated.
    - `fresh`: whether none of them needs scoring, because each has a null input or a reusable result with no error.
    - `old_digest`: the digest of the carried columns and the input hash, if there is a key.
    - `old_error`: the error that this run's model gave, if any.
    - `may_go`: whether the run may delete the rows, should the input lack them.
    """
    key, result = layout.result_columns(stored.schema)
    is_fresh = key.isNull() | (layout.is_reusable(key) & result["error"].isNull())
    values = {
        "old_error": sql.when(layout.is_from_this_model(key), result["error"]),
        "may_go": _may_delete(layout, stored),
    }
    if layout.keys:
        values["old_digest"] = layout.stored_digest(stored.schema)
    rows = stored.select(
        *with_aliases(layout.stored_ids(stored.schema), old_id_names(layout)),
        is_fresh.alias("fresh"),
        result["truncated"].alias("truncated"),
        *(value.alias(name) for name, value in values.items()),
    )
    by_id = planner.gather(rows).groupBy(*old_id_names(layout))
    return by_id.agg(
        sql.count("*").alias("old_copies"),
        sql.count_if("truncated").alias("old_truncated"),
        sql.min("fresh").alias("fresh"),
        *(sql.max(name).alias(name) for name in values),
    )


def _choose_actions(layout: OutputLayout, joined: DataFrame) -> DataFrame:
    """Returns the differences for the input's ids, with their `copies`, joined with `_group_stored_by_id`.

    Rows with one id are updated together while their number holds, and else deleted and inserted anew.
    """
    copies = sql.coalesce("copies", sql.lit(0))
    old_copies = sql.coalesce("old_copies", sql.lit(0))
    is_in_input = copies > 0
    is_in_output = old_copies > 0
    # A limit may take only some of a row's copies.
    may_see_fewer_copies = layout.settings.limit and not layout.keys
    count_holds = old_copies >= copies if may_see_fewer_copies else old_copies == copies
    is_unchanged = count_holds & (sql.col("digest") == sql.col("old_digest")) if layout.keys else count_holds

    needs_insert = is_in_input & ~count_holds
    needs_update = is_in_input & ~(is_unchanged & sql.col("fresh"))
    needs_delete = is_in_output & sql.when(is_in_input, ~count_holds).otherwise(sql.col("may_go"))
    actions = [sql.when(needs_insert, "insert").when(needs_update, "update"), sql.when(needs_delete, "delete")]
    if layout.keys:
        actions.append(sql.when((copies > 1) | (is_in_input & has_null_id(layout)), CONFLICT))
    # A joined row appears once for each of its actions, and so not at all if it needs none.
    differences = joined.withColumn("action", sql.explode(sql.array_compact(sql.array(*actions))))
    takes_rows_out = sql.col("action") != "insert"
    return differences.select(
        "action",
        *(sql.coalesce(name, f"old_{name}").alias(name) for name in layout.id_names),
        sql.when(is_unchanged, sql.col("old_error")).alias("old_error"),
        sql.when(takes_rows_out, old_copies).alias("old_rows"),
        sql.when(takes_rows_out, sql.col("old_truncated")).alias("old_truncated"),
    )
