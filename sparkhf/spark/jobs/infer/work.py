"""The distinct inputs of the rows that change: which have a result already, and which must be scored."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.spark.cluster.caching import cached
from sparkhf.spark.jobs.infer.layout import OutputLayout, hash_in

UNANSWERED = "sparkhf: a row has no result"


@dataclass(frozen=True)
class Work:
    """`inputs` has hash, the texts, and whether the input is `done`, `stored` with a usable result, and `new`."""

    layout: OutputLayout
    inputs: DataFrame
    to_score: int
    stored: int
    new: int

    def todo(self) -> DataFrame:
        """The prediction key, and then the texts."""
        key = sql.concat(sql.lit(self.layout.key_prefix), "hash").alias("key")
        return self.inputs.where("NOT done").select(key, *self.layout.texts)

    def results(self, stored: DataFrame | None, staged: DataFrame | None) -> DataFrame:
        """One key and result for each hash: no error if there is such a one, and a stored one before a new one."""
        layout = self.layout
        key = sql.col("key")
        failed = sql.col("result.error").isNotNull()
        found = self.inputs.sparkSession.createDataFrame([], f"key string, result {layout.result_type}, rank int")
        if stored is not None and self.stored:
            rank = (~layout.is_own(key)).cast("int")
            found = found.union(stored.where(layout.usable(key) & ~failed).withColumn("rank", rank))
        if staged is not None:
            found = found.union(staged.where(layout.is_own(key)).withColumn("rank", failed.cast("int") + 2))
        needed = found.withColumn("hash", hash_in(key)).join(self.inputs.select("hash"), "hash", "semi")
        best = needed.groupBy("hash").agg(sql.min_by(sql.struct("key", "result"), "rank").alias("best"))
        return best.select("hash", "best.*")

    def newly_failed(self, results: DataFrame) -> DataFrame:
        failed = results.where("result.error IS NOT NULL")
        return failed.join(self.inputs.where("new").select("hash"), "hash", "semi")


@contextmanager
def find_work(
    layout: OutputLayout, changes: DataFrame, stored: DataFrame | None, staged: DataFrame | None
) -> Iterator[Work]:
    """`stored` and `staged` have key and result. The inputs are held on the executors while the block runs."""
    key = sql.col("key")
    sound = sql.col("result.error").isNull()
    hashes = changes.where("hash IS NOT NULL")
    # One shuffle gathers each input's text and all that is known of it.
    facts = hashes.select("hash", sql.struct(*layout.texts).alias("texts"), sql.lit("wanted").alias("fact"))
    for known, fact in (
        (stored, sql.when(~sound, "failed").when(layout.usable(key), "stored")),
        (staged, sql.when(sound & layout.is_own(key), "staged")),
    ):
        if known is not None:
            told = known.select(hash_in(key).alias("hash"), fact.alias("fact"))
            told = told.join(hashes.select("hash"), "hash", "semi") if changes.is_cached else told
            facts = facts.unionByName(told, allowMissingColumns=True)

    def has(*names: str) -> Column:
        return sql.count_if(sql.col("fact").isin(*names)) > 0

    gathered = facts.groupBy("hash").agg(
        sql.when(~has("stored", "staged"), sql.first("texts", ignorenulls=True)).alias("texts"),
        has("wanted").alias("wanted"),
        has("stored", "staged").alias("done"),
        has("stored").alias("stored"),
        (~has("stored", "failed")).alias("new"),
    )
    with cached(gathered.where("wanted").select("hash", "texts.*", "done", "stored", "new")) as inputs:
        counts = inputs.agg(*(sql.count_if(sql.expr(what)) for what in ("NOT done", "stored", "new"))).collect()[0]
        yield Work(layout, inputs, *counts)


def with_results(layout: OutputLayout, changes: DataFrame, results: DataFrame) -> DataFrame:
    """The changes with their key and result. A row that has none fails the query, and so the commit."""
    nothing = sql.struct(*(sql.lit(None).cast(kind).alias(name) for name, kind in layout.fields.items()))
    changes = changes.drop("digest", *layout.texts)
    # Null inputs would all meet in one task of the join.
    blank = changes.where("hash IS NULL").withColumns({"key": sql.lit(None).cast("string"), "result": nothing})
    joined = changes.where("hash IS NOT NULL").join(results, "hash", "left")
    answered = joined.withColumn("key", sql.coalesce("key", sql.raise_error(UNANSWERED)))
    fails_alike = sql.col("old_error").isNotNull() & sql.col("old_error").eqNullSafe(sql.col("result.error"))
    return answered.where(~fails_alike).unionByName(blank)
