"""Finds all that a run must know of the output's rows, in one scan of their narrow columns."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkhf.spark.cluster.planning import Planner
from sparkhf.spark.jobs.infer.changes import has_same_id, old_id_names
from sparkhf.spark.jobs.infer.layout import OutputLayout, extract_input_hash, with_aliases


def find_matches(
    layout: OutputLayout, stored: DataFrame, changes: DataFrame, change_count: int, planner: Planner, by_key: bool
) -> DataFrame:
    """Returns the output's rows that have the input hash of a change or, with `by_key`, its key.

    Rows that say the same are one row, with these columns:

    - `key`: the prediction key.
    - `result`: the result. If results are wide, it has only `truncated` and `error`.
    - `old_id0`, `old_id1`, ...: with `by_key`, the key if a change has it, and else null.
    - `old_copies`: the number of the output's rows that this one stands for.
    """
    key, result = layout.result_columns(stored.schema)
    if layout.has_wide_results:
        result = sql.struct(result["truncated"].alias("truncated"), result["error"].alias("error"))
    old_ids = old_id_names(layout) if by_key else []
    id_columns = with_aliases(layout.keys, old_ids) if by_key else []
    rows = stored.select(key.alias("key"), result.alias("result"), *id_columns)

    hashes = changes.select("hash")
    has_same_hash = extract_input_hash(sql.col("key")) == sql.col("hash")
    if by_key:
        rows = planner.look_up(rows, planner.gather(hashes).distinct(), change_count, has_same_hash, "left")
        rows = planner.look_up(rows, changes.select(*layout.id_names), change_count, has_same_id(layout), "left")
        rows = rows.where("hash IS NOT NULL OR id0 IS NOT NULL")
        rows = rows.select("key", "result", *with_aliases(list(map(sql.col, layout.id_names)), old_ids))
    else:
        # After a change of model, this leaves next to nothing to join.
        tells_something = layout.is_reusable(sql.col("key")) | sql.col("result.error").isNotNull()
        rows = planner.look_up(rows.where(tells_something), hashes, change_count, has_same_hash, "semi")

    groups = planner.gather(rows).groupBy("key", *old_ids, sql.col("result.error").isNull().alias("is_result"))
    return groups.agg(sql.first("result").alias("result"), sql.count("*").alias("old_copies")).drop("is_result")
