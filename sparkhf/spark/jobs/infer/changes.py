"""How the output must change to match the input, found by comparing them or from the input's change feed.

A change is a row of `Layout.shape` with an `action`: insert, update or delete. An update of a row that failed before
and is otherwise the same has that `old_error`, and is dropped if the row fails alike.
"""

from functools import reduce
from operator import and_, or_

from pyspark.errors import AnalysisException, ParseException
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError, first_line
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.infer.layout import OutputLayout, with_aliases

# Not an action: the feed does not lead from the output to a table with unique keys.
CONFLICT = "conflict"


def filter_input(source: Input, where: str | None) -> DataFrame:
    try:
        return source.rows if where is None else source.rows.where(where)
    except (AnalysisException, ParseException) as error:
        raise UsageError(f'"where" is no condition on {source.name}: {first_line(error)}') from None


def all_as_inserts(rows: DataFrame) -> DataFrame:
    return rows.withColumns({"action": sql.lit("insert"), "old_error": sql.lit(None).cast("string")})


def changes_by_comparison(layout: OutputLayout, rows: DataFrame, stored: DataFrame, source: Input) -> DataFrame:
    """`rows` are those of the run, which may be fewer than the `source` has."""
    if layout.keys:
        now = rows.withColumns({"copies": sql.lit(1), "first": sql.lit(True)})
    else:
        equals = Window.partitionBy("id0").orderBy("id0")
        now = rows.withColumns({"copies": sql.count("*").over(equals), "first": sql.row_number().over(equals) == 1})
    before = _before(layout, stored, _in_scope(layout, stored))
    if layout.keys and layout.job.where:
        # A row that no longer meets the condition is not the run's, and stays.
        keys = source.rows.select(*layout.keys).toDF(*layout.ids).distinct().withColumn("stays", sql.lit(True))
        before = before.join(keys, _same_id(layout), "left").drop(*layout.ids)
        before = before.withColumn("may_go", sql.col("may_go") & sql.col("stays").isNull())
    return _actions(layout, now.join(before, _same_id(layout), "full"), sql.lit(False))


def net_feed_changes(layout: OutputLayout, feed: DataFrame) -> DataFrame:
    """For each key that the feed leaves changed: its new row, and how many rows it gained (`copies`) and `lost`."""
    sign = sql.when(sql.col("_change_type").isin("insert", "update_postimage"), 1).otherwise(-1)
    payload = sql.struct("row", "hash", "digest", *layout.texts)
    versions = layout.shape(feed, sign.alias("sign")).groupBy(*layout.ids, "digest")
    net = versions.agg(sql.sum("sign").alias("net"), sql.first(payload).alias("payload")).where("net != 0")
    by_key = net.groupBy(*layout.ids).agg(
        sql.max_by("payload", "net").alias("payload"),
        sql.sum(sql.greatest("net", sql.lit(0))).alias("copies"),
        sql.sum(sql.greatest(-sql.col("net"), sql.lit(0))).alias("lost"),
    )
    return by_key.select("payload.*", *layout.ids, "copies", "lost")


def changes_from_feed(layout: OutputLayout, net: DataFrame, stored: DataFrame, source: Input) -> DataFrame:
    """The changes that `net_feed_changes` makes, and a new try for each stored error."""
    failed = stored.where(layout.own_result(stored.schema)[1]["error"].isNotNull())
    if layout.holds_texts():
        again = layout.shape(failed, stored=True)
    else:
        again = layout.shape(source.rows).join(failed.select(*layout.keys).toDF(*layout.ids), layout.ids, "semi")
    again = again.join(net, layout.ids, "anti").withColumns({"copies": sql.lit(1), "lost": sql.lit(1)})
    now = net.unionByName(again).withColumn("first", sql.lit(True))
    before = _before(layout, stored, sql.lit(True))
    # Spark applies this join before it computes the stored rows' digests.
    joined = now.join(before.join(now.select(*layout.ids), _same_id(layout), "semi"), _same_id(layout), "left")
    lacks_key = reduce(or_, (sql.col(name).isNull() for name in layout.ids))
    unexplained = sql.col("lost") != sql.coalesce("old_copies", sql.lit(0))
    return _actions(layout, joined, lacks_key | unexplained | (sql.col("copies") > 1))


def _in_scope(layout: OutputLayout, stored: DataFrame) -> Column:
    """Whether a stored row is the run's to delete, should the input lack it."""
    where = layout.job.where
    if where is not None:
        try:
            stored.where(where)
        except AnalysisException:
            if layout.keys:
                return sql.lit(False)
            raise UsageError(
                'Without a "key", "where" must name only columns that the output has, so that its rows can be found.'
            ) from None
    return sql.lit(False) if layout.job.limit else sql.expr(where or "true")


def _before(layout: OutputLayout, stored: DataFrame, in_scope: Column) -> DataFrame:
    key, result = layout.own_result(stored.schema)
    ids = with_aliases(layout.stored_ids(stored.schema), [f"old_{name}" for name in layout.ids])
    rows = stored.select(
        *ids,
        layout.stored_digest(stored.schema).alias("old_digest"),
        (key.isNull() | (layout.usable(key) & result["error"].isNull())).alias("fresh"),
        sql.when(layout.is_own(key), result["error"]).alias("old_error"),
        in_scope.alias("may_go"),
    )
    return rows.groupBy(*(f"old_{name}" for name in layout.ids)).agg(
        sql.count("*").alias("old_copies"),
        sql.min("fresh").alias("fresh"),
        *(sql.max(name).alias(name) for name in ("old_digest", "old_error", "may_go")),
    )


def _same_id(layout: OutputLayout) -> Column:
    return reduce(and_, (sql.col(name).eqNullSafe(sql.col(f"old_{name}")) for name in layout.ids))


def _actions(layout: OutputLayout, joined: DataFrame, conflicts: Column) -> DataFrame:
    """Rows with one id are updated together while their number holds, and else deleted and inserted anew."""
    copies, old_copies = (sql.coalesce(name, sql.lit(0)) for name in ("copies", "old_copies"))
    present = copies > 0
    first = sql.col("first")
    # A limit may take only some of a row's copies.
    as_many = old_copies >= copies if layout.job.limit and not layout.keys else old_copies == copies
    same = as_many & (sql.col("digest") == sql.col("old_digest"))
    put = sql.when(present & ~as_many, "insert").when(present & first & ~(same & sql.col("fresh")), "update")
    drop = sql.when((old_copies > 0) & sql.when(present, first & ~as_many).otherwise(sql.col("may_go")), "delete")
    actions = sql.array_compact(sql.array(put, drop, sql.when(conflicts, CONFLICT)))
    acted = joined.withColumn("action", sql.explode(actions))
    return acted.select(
        "action",
        *(sql.coalesce(name, f"old_{name}").alias(name) for name in layout.ids),
        *(sql.when(acted["action"] != "delete", acted[name]).alias(name) for name in ("row", "hash", *layout.texts)),
        sql.when(same, sql.col("old_error")).alias("old_error"),
    )
