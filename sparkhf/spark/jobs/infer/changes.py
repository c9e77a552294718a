"""The queries that find how the output must change to match the input, by comparison or from the change data feed.

A DataFrame of *changes* has a row for each row to write, and one for each id to delete. Its columns are:

- `action`: "insert", "update" or "delete".
- `id0`, `id1`, ...: the row's id, which is its key or, without one, a digest of all that it holds.
- `row`, `hash` and `text0`, `text1`, ...: as `OutputLayout.to_comparable_rows` gives them, and null for a delete.
- `old_error`: the stored error of a row that failed with this model and is otherwise the same, else null. Its update
  is a retry, which is dropped if the row fails alike.

Without a key, equal rows have the same id. They are called its *copies*. Throughout, `stored` has the output's rows.
"""

from functools import reduce
from operator import and_, or_

from pyspark.errors import AnalysisException, ParseException
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError, first_line
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.infer.layout import OutputLayout, with_aliases

# This stands in for an action where the feed does not lead from the output to a table with unique keys.
CONFLICT = "conflict"


def filter_input(source: Input, where: str | None) -> DataFrame:
    """Returns the input's rows that meet the SQL condition. Raises UsageError if Spark cannot apply it."""
    try:
        return source.rows if where is None else source.rows.where(where)
    except (AnalysisException, ParseException) as error:
        raise UsageError(f'"where" is no condition on {source.name}: {first_line(error)}') from None


def insert_all(rows: DataFrame) -> DataFrame:
    """Returns changes that insert all of `rows`, which come from `OutputLayout.to_comparable_rows`.

    The changes keep the column `digest`.
    """
    return rows.withColumns({"action": sql.lit("insert"), "old_error": sql.lit(None).cast("string")})


def changes_by_comparison(layout: OutputLayout, rows: DataFrame, stored: DataFrame, source: Input) -> DataFrame:
    """Returns the changes that a full join of the input and the output finds.

    `rows` come from `OutputLayout.to_comparable_rows`. They are those of the run, which may be fewer than the
    `source` has.
    """
    # `current` adds `copies`, the number of rows with the id, and `first`, which is true for one of them.
    if layout.keys:
        current = rows.withColumns({"copies": sql.lit(1), "first": sql.lit(True)})
    else:
        equal_rows = Window.partitionBy("id0").orderBy("id0")
        current = rows.withColumns(
            {"copies": sql.count("*").over(equal_rows), "first": sql.row_number().over(equal_rows) == 1}
        )
    previous = _group_stored_by_id(layout, stored, may_delete=_may_delete(layout, stored))
    if layout.keys and layout.settings.where:
        # A row that is in the input but no longer meets the condition is not the run's, and stays.
        # `input_ids` has the ids of the whole input, and `stays`, which the left join leaves null for other ids.
        input_ids = source.rows.select(*layout.keys).toDF(*layout.id_names).distinct()
        input_ids = input_ids.withColumn("stays", sql.lit(True))
        previous = previous.join(input_ids, _has_same_id(layout), "left").drop(*layout.id_names)
        previous = previous.withColumn("may_go", sql.col("may_go") & sql.col("stays").isNull())
    joined = current.join(previous, _has_same_id(layout), "full")
    return _choose_actions(layout, joined, is_conflict=sql.lit(False))


def net_feed_changes(layout: OutputLayout, feed: DataFrame) -> DataFrame:
    """Returns a row for each key that the change data feed leaves changed.

    It has the columns of `OutputLayout.to_comparable_rows` for the key's new row, `copies` for the number of rows
    that the key gained, and `lost` for the number that it lost. So an update has 1 and 1, and a delete 0 and 1.
    """
    sign = sql.when(sql.col("_change_type").isin("insert", "update_postimage"), 1).otherwise(-1)
    payload = sql.struct("row", "hash", "digest", *layout.text_names)
    by_version = layout.to_comparable_rows(feed, sign.alias("sign")).groupBy(*layout.id_names, "digest")
    # `versions` has the ids, `digest`, `payload`, and `net`: how much more often that version of a row came than went.
    versions = by_version.agg(sql.sum("sign").alias("net"), sql.first(payload).alias("payload")).where("net != 0")
    by_key = versions.groupBy(*layout.id_names).agg(
        sql.max_by("payload", "net").alias("payload"),
        sql.sum(sql.greatest("net", sql.lit(0))).alias("copies"),
        sql.sum(sql.greatest(-sql.col("net"), sql.lit(0))).alias("lost"),
    )
    return by_key.select("payload.*", *layout.id_names, "copies", "lost")


def changes_from_feed(layout: OutputLayout, net_changes: DataFrame, stored: DataFrame, source: Input) -> DataFrame:
    """Returns the changes for the result of `net_feed_changes`, and a retry for each stored error.

    A key whose changes do not fit the stored rows also gets a row whose action is CONFLICT.
    """
    # `current` has the columns of `net_changes`, and `first`, which is always true since keys are unique.
    current = net_changes.unionByName(_find_retries(layout, net_changes, stored, source))
    current = current.withColumn("first", sql.lit(True))
    previous = _group_stored_by_id(layout, stored, may_delete=sql.lit(True))
    # Spark applies this join before it computes the stored rows' digests.
    previous = previous.join(current.select(*layout.id_names), _has_same_id(layout), "semi")
    joined = current.join(previous, _has_same_id(layout), "left")
    has_null_key = reduce(or_, (sql.col(name).isNull() for name in layout.id_names))
    disagrees_with_output = sql.col("lost") != sql.coalesce("old_copies", sql.lit(0))
    has_repeated_key = sql.col("copies") > 1
    return _choose_actions(layout, joined, is_conflict=has_null_key | disagrees_with_output | has_repeated_key)


def _find_retries(layout: OutputLayout, net_changes: DataFrame, stored: DataFrame, source: Input) -> DataFrame:
    """Returns the rows that are stored with an error and that the feed leaves alone, as updates like `net_changes`."""
    failed = stored.where(layout.result_columns(stored.schema).result["error"].isNotNull())
    if layout.carries_model_inputs():
        retries = layout.to_comparable_rows(failed, stored=True)
    else:
        failed_ids = failed.select(*layout.keys).toDF(*layout.id_names)
        retries = layout.to_comparable_rows(source.rows).join(failed_ids, layout.id_names, "semi")
    return retries.join(net_changes, layout.id_names, "anti").withColumns({"copies": sql.lit(1), "lost": sql.lit(1)})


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


def _group_stored_by_id(layout: OutputLayout, stored: DataFrame, may_delete: Column) -> DataFrame:
    """Returns a row for each id in the output, with these columns:

    - `old_id0`, `old_id1`, ...: the id.
    - `old_copies`: the number of rows that have it.
    - `fresh`: whether none of them needs scoring, because each has a null input or a reusable result with no error.
    - `old_digest`: the digest of the carried columns and the input hash.
    - `old_error`: the error that this run's model gave, if any.
    - `may_go`: whether the run may delete the rows, should the input lack them.
    """
    key, result = layout.result_columns(stored.schema)
    old_id_names = [f"old_{name}" for name in layout.id_names]
    is_fresh = key.isNull() | (layout.is_reusable(key) & result["error"].isNull())
    rows = stored.select(
        *with_aliases(layout.stored_ids(stored.schema), old_id_names),
        layout.stored_digest(stored.schema).alias("old_digest"),
        is_fresh.alias("fresh"),
        sql.when(layout.is_from_this_model(key), result["error"]).alias("old_error"),
        may_delete.alias("may_go"),
    )
    return rows.groupBy(*old_id_names).agg(
        sql.count("*").alias("old_copies"),
        sql.min("fresh").alias("fresh"),
        *(sql.max(name).alias(name) for name in ("old_digest", "old_error", "may_go")),
    )


def _has_same_id(layout: OutputLayout) -> Column:
    return reduce(and_, (sql.col(name).eqNullSafe(sql.col(f"old_{name}")) for name in layout.id_names))


def _choose_actions(layout: OutputLayout, joined: DataFrame, is_conflict: Column) -> DataFrame:
    """Returns the changes for input rows, with `copies` and `first`, that are joined with `_group_stored_by_id`.

    Rows with one id are updated together while their number holds, and else deleted and inserted anew.
    """
    copies = sql.coalesce("copies", sql.lit(0))
    old_copies = sql.coalesce("old_copies", sql.lit(0))
    is_in_input = copies > 0
    is_in_output = old_copies > 0
    is_first = sql.col("first")
    # A limit may take only some of a row's copies.
    may_see_fewer_copies = layout.settings.limit and not layout.keys
    count_holds = old_copies >= copies if may_see_fewer_copies else old_copies == copies
    is_unchanged = count_holds & (sql.col("digest") == sql.col("old_digest"))

    # Every copy is inserted, but one update or delete reaches all stored copies, so only the first asks for it.
    needs_insert = is_in_input & ~count_holds
    needs_update = is_in_input & is_first & ~(is_unchanged & sql.col("fresh"))
    needs_delete = is_in_output & sql.when(is_in_input, is_first & ~count_holds).otherwise(sql.col("may_go"))
    actions = sql.array(
        sql.when(needs_insert, "insert").when(needs_update, "update"),
        sql.when(needs_delete, "delete"),
        sql.when(is_conflict, CONFLICT),
    )
    # A joined row appears once for each of its actions, and so not at all if it needs none.
    changes = joined.withColumn("action", sql.explode(sql.array_compact(actions)))
    payload_names = ("row", "hash", *layout.text_names)
    return changes.select(
        "action",
        *(sql.coalesce(name, f"old_{name}").alias(name) for name in layout.id_names),
        *(sql.when(changes["action"] != "delete", changes[name]).alias(name) for name in payload_names),
        sql.when(is_unchanged, sql.col("old_error")).alias("old_error"),
    )
