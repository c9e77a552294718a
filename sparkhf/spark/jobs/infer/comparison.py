"""Finds the changes by comparing the whole input with the whole output, which is right whatever has happened to them.

Only ids and digests are shuffled. The rows that differ are fetched from the input afterwards. Throughout, `rows` come
from `OutputLayout.to_comparable_rows`, and `stored` has the output's rows.
"""

from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError
from sparkhf.spark.cluster.planning import Planner
from sparkhf.spark.io.columns import with_aliases
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.infer.changes import (
    CONFLICT,
    any_of,
    errors_as_text,
    has_null_id,
    old_truncated_columns,
    old_truncated_names,
)
from sparkhf.spark.jobs.infer.hashing import extract_input_hash
from sparkhf.spark.jobs.infer.layout import OutputLayout


def find_differences(
    layout: OutputLayout, rows: DataFrame, stored: DataFrame, source: Input, planner: Planner
) -> DataFrame:
    """Returns a row for each id and action. `rows` are those of the run, which may be fewer than the `source` has.

    The columns are `action`, the ids, `old_errors`, and the `old_rows` and `old_truncated0`, ... that it takes out.
    """
    # Without a key, the id is the digest, which need not travel twice.
    current = rows.select(*layout.id_names, sql.lit(1).alias("copies"), *(["digest"] if layout.keys else []))
    # A union needs one shuffle, where grouping each table and joining them on nullable ids would need two.
    facts = current.unionByName(_describe_stored(layout, stored), allowMissingColumns=True)
    if layout.keys and layout.where:
        # A row that is in the input but no longer meets the condition is not the run's, and stays.
        input_ids = source.rows.select(*layout.keys).toDF(*layout.id_names)
        facts = facts.unionByName(input_ids.withColumn("must_stay", sql.lit(True)), allowMissingColumns=True)
    # Among the rows with one id, these columns are counted where they are 1. Of any other, the greatest value is taken.
    counted = ["copies", "old_copies", *old_truncated_names(layout)]
    counts = [sql.count_if(sql.col(name) == 1).alias(name) for name in counted]
    others = [sql.max(name).alias(name) for name in facts.columns if name not in (*layout.id_names, *counted)]
    return _choose_actions(layout, planner.gather(facts).groupBy(*layout.id_names).agg(*counts, *others))


def fetch_changes(
    layout: OutputLayout, rows: DataFrame, differences: DataFrame, difference_count: int, planner: Planner
) -> DataFrame:
    """Returns the changes for the result of `find_differences`, with the values that `rows` has for them."""
    new_rows = sql.when(sql.col("action") == "update", sql.col("old_rows")).otherwise(1).alias("new_rows")
    to_write = differences.where("action != 'delete'").select(*layout.id_names, "action", "old_errors", new_rows)
    writes = planner.look_up(rows.drop("digest"), to_write, difference_count, layout.id_names, "inner")
    if not layout.keys:
        # Every copy is inserted, but one update reaches all stored copies.
        copy_number = sql.row_number().over(Window.partitionBy("id0").orderBy("id0"))
        writes = planner.gather(writes).withColumn("copy", copy_number)
        writes = writes.where("action = 'insert' OR copy = 1").drop("copy")
    deletes = differences.where("action = 'delete'").select(*layout.id_names, "action", sql.lit(0).alias("new_rows"))
    return writes.unionByName(deletes, allowMissingColumns=True)


def may_delete(stored: DataFrame, where: str | None, limit: int | None, has_key: bool) -> Column:
    """Returns whether a stored row is the run's to delete, should the input lack it."""
    if where is not None:
        try:
            stored.where(where)  # This raises if the condition names a column that the output lacks.
        except AnalysisException:
            if has_key:
                return sql.lit(False)
            raise UsageError(
                'Without a "key", "where" must name only columns that the output has, so that its rows can be found.'
            ) from None
    return sql.lit(False) if limit else sql.expr(where or "true")


def _describe_stored(layout: OutputLayout, stored: DataFrame) -> DataFrame:
    """Returns a row for each row of the output, with its id and these columns:

    - `old_copies`: 1.
    - `old_truncated0`, ...: 1 where that prediction's input was truncated.
    - `stale`: whether it must be written, even if the input has it as it was, for an error or an outdated result.
    - `old_errors`: the errors that this run's models gave, if it has no outdated result.
    - `must_stay`: whether the run must leave the row, should the input lack it.
    - `old_digest`: its digest, if there is a key.
    """
    must_stay = ~may_delete(stored, layout.where, layout.limit, bool(layout.keys)).eqNullSafe(True)
    new_columns = [sql.lit(None).cast(each.dataType).alias(each.name) for each in layout.new_fields(stored.schema)]
    stored = stored.select("*", *new_columns) if new_columns else stored
    errors = []
    outdated = []
    for prediction in layout.own:
        key, result = prediction.stored_columns(stored.schema)
        errors.append(result["error"])
        is_usable = sql.when(result["error"].isNull(), prediction.is_reusable(key))
        outdated.append(key.isNotNull() & ~is_usable.otherwise(prediction.is_from_this_model(key)))
        if prediction.depends_on:
            # The digest does not cover such a prediction. All that it reads is in the output's own row.
            expected_hash, _ = prediction.hash_and_texts(layout.stored_carried())
            outdated.append(~expected_hash.eqNullSafe(extract_input_hash(key)))
    columns = {
        "old_copies": sql.lit(1),
        "stale": any_of([*outdated, *(error.isNotNull() for error in errors)]),
        "old_errors": sql.when(~any_of(outdated), errors_as_text(errors)),
        "must_stay": must_stay,
    }
    if layout.keys:
        columns["old_digest"] = layout.stored_digest(stored.schema)
    ids = with_aliases(layout.stored_ids(stored.schema), layout.id_names)
    named_columns = [column.alias(name) for name, column in columns.items()]
    return stored.select(*ids, *old_truncated_columns(layout, stored.schema), *named_columns)


def _choose_actions(layout: OutputLayout, by_id: DataFrame) -> DataFrame:
    """Returns the differences for a row for each id, with its `copies`, its `digest` and what `_describe_stored` gives.

    Rows with one id are updated together while their number holds, and else deleted and inserted anew.
    """
    copies = sql.col("copies")
    old_copies = sql.col("old_copies")
    is_in_input = copies > 0
    is_in_output = old_copies > 0
    # A limit may take only some of a row's copies.
    may_see_fewer_copies = layout.limit and not layout.keys
    count_holds = old_copies >= copies if may_see_fewer_copies else old_copies == copies
    is_unchanged = count_holds & (sql.col("digest") == sql.col("old_digest")) if layout.keys else count_holds

    needs_insert = is_in_input & ~count_holds
    needs_update = is_in_input & (~is_unchanged | sql.col("stale"))
    needs_delete = is_in_output & sql.when(is_in_input, ~count_holds).otherwise(~sql.col("must_stay"))
    actions = [sql.when(needs_insert, "insert").when(needs_update, "update"), sql.when(needs_delete, "delete")]
    if layout.keys:
        actions.append(sql.when((copies > 1) | (is_in_input & has_null_id(layout)), CONFLICT))
    # An id appears once for each of its actions, and so not at all if it needs none.
    differences = by_id.withColumn("action", sql.explode(sql.array_compact(sql.array(*actions))))
    takes_rows_out = sql.col("action") != "insert"
    return differences.select(
        "action",
        *layout.id_names,
        sql.when(is_unchanged, sql.col("old_errors")).alias("old_errors"),
        sql.when(takes_rows_out, old_copies).alias("old_rows"),
        *(sql.when(takes_rows_out, sql.col(name)).alias(name) for name in old_truncated_names(layout)),
    )
