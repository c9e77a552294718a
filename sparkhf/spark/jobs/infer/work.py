"""Step 2 of a run: the distinct inputs of the rows that change, and which of them must be scored.

It also brings the results back to those rows. Throughout, `changes` has the columns that changes.py describes, and a
column named `key` is a prediction key: the model's fingerprint and the input's hash.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.spark.cluster.caching import cached
from sparkhf.spark.jobs.infer.layout import OutputLayout, extract_input_hash

MISSING_RESULT_ERROR = "sparkhf: a row has no result"


@dataclass(frozen=True)
class Work:
    """The distinct inputs that a run needs results for.

    Attributes:
        inputs: A cached row for each distinct input that is not null, with these columns:
            `hash`, the input hash;
            `text0`, `text1`, ..., what the model reads, or null if the input is done;
            `done`, whether the output or the staging table has a reusable result with no error;
            `stored`, whether the output has such a result;
            `new`, whether the output has neither such a result nor an error.
        stored_results: The `key` and `result` of the output's rows, or None if it has no results of this type.
        staged_results: The same for the staging table, as it was before this run scored.
        to_score: The number of inputs that are not `done`.
        stored_count: The number of inputs that are `stored`.
        new_count: The number of inputs that are `new`, which "max_error_rate" is a share of.
    """

    layout: OutputLayout
    inputs: DataFrame
    stored_results: DataFrame | None
    staged_results: DataFrame | None
    to_score: int
    stored_count: int
    new_count: int

    def unscored(self) -> DataFrame:
        """Returns the inputs to score, as the `key` that the result will get, and then `text0`, `text1`, ..."""
        key = sql.concat(sql.lit(self.layout.prediction_key_prefix), "hash").alias("key")
        return self.inputs.where("NOT done").select(key, *self.layout.text_names)

    def best_results(self, staged_results: DataFrame | None) -> DataFrame:
        """Returns `hash`, `key` and `result` for each input, from the output and from these staged results.

        A result with no error is preferred to an error, and a stored result to a staged one.
        """
        layout = self.layout
        key = sql.col("key")
        has_error = sql.col("result.error").isNotNull()
        # `candidates` has `key`, `result` and `rank`, of which the lowest wins. A stored result has rank 0 if it is of
        # this model and 1 if it is kept from another. A staged result has rank 2, or 3 if it is an error.
        candidates = self.inputs.sparkSession.createDataFrame([], f"key string, result {layout.result_type}, rank int")
        if self.stored_results is not None and self.stored_count:
            stored = self.stored_results.where(layout.is_reusable(key) & ~has_error)
            candidates = candidates.union(stored.withColumn("rank", (~layout.is_from_this_model(key)).cast("int")))
        if staged_results is not None:
            staged = staged_results.where(layout.is_from_this_model(key))
            candidates = candidates.union(staged.withColumn("rank", has_error.cast("int") + 2))
        needed = candidates.withColumn("hash", extract_input_hash(key)).join(self.inputs.select("hash"), "hash", "semi")
        best = needed.groupBy("hash").agg(sql.min_by(sql.struct("key", "result"), "rank").alias("best"))
        return best.select("hash", "best.*")

    def select_new_failures(self, results: DataFrame) -> DataFrame:
        """Returns the rows of `best_results` that are errors of `new` inputs."""
        failed = results.where("result.error IS NOT NULL")
        return failed.join(self.inputs.where("new").select("hash"), "hash", "semi")


@contextmanager
def find_work(
    layout: OutputLayout, changes: DataFrame, stored_results: DataFrame | None, staged_results: DataFrame | None
) -> Iterator[Work]:
    """Yields the work for these changes, whose inputs are cached on the executors while the block runs.

    `stored_results` and `staged_results` have the `key` and `result` of the output and of the staging table.
    """
    # One shuffle gathers each input's texts and all that is known of it.
    facts = _list_facts(layout, changes, stored_results, staged_results)
    by_hash = facts.groupBy("hash").agg(
        sql.when(~_has_fact("stored", "staged"), sql.first("texts", ignorenulls=True)).alias("texts"),
        _has_fact("wanted").alias("wanted"),
        _has_fact("stored", "staged").alias("done"),
        _has_fact("stored").alias("stored"),
        (~_has_fact("stored", "failed")).alias("new"),
    )
    with cached(by_hash.where("wanted").select("hash", "texts.*", "done", "stored", "new")) as inputs:
        counts = [sql.count_if(sql.expr(condition)) for condition in ("NOT done", "stored", "new")]
        to_score, stored_count, new_count = inputs.agg(*counts).collect()[0]
        yield Work(layout, inputs, stored_results, staged_results, to_score, stored_count, new_count)


def _list_facts(
    layout: OutputLayout, changes: DataFrame, stored_results: DataFrame | None, staged_results: DataFrame | None
) -> DataFrame:
    """Returns `hash`, `texts` and `fact` for each change and for each result. The fact is null or one of these:

    - "wanted": a change needs a result for the input. Only these rows have `texts`, a struct of what the model reads.
    - "stored": the output has a reusable result with no error.
    - "failed": the output has an error.
    - "staged": the staging table has a result of this model with no error.
    """
    key = sql.col("key")
    has_no_error = sql.col("result.error").isNull()
    stored_fact = sql.when(~has_no_error, "failed").when(layout.is_reusable(key), "stored")
    staged_fact = sql.when(has_no_error & layout.is_from_this_model(key), "staged")
    wanted = changes.where("hash IS NOT NULL")
    facts = wanted.select("hash", sql.struct(*layout.text_names).alias("texts"), sql.lit("wanted").alias("fact"))
    for results, fact in ((stored_results, stored_fact), (staged_results, staged_fact)):
        if results is None:
            continue
        result_facts = results.select(extract_input_hash(key).alias("hash"), fact.alias("fact"))
        # The join keeps unwanted results out of the shuffle, but would compute uncached changes a second time.
        if changes.is_cached:
            result_facts = result_facts.join(wanted.select("hash"), "hash", "semi")
        facts = facts.unionByName(result_facts, allowMissingColumns=True)
    return facts


def _has_fact(*names: str) -> Column:
    """Returns an aggregate for whether any row of a group has one of these facts."""
    return sql.count_if(sql.col("fact").isin(*names)) > 0


def attach_results(layout: OutputLayout, changes: DataFrame, results: DataFrame) -> DataFrame:
    """Returns the changes with their results, less the retries that failed as before.

    `results` has `hash`, `key` and `result`. The returned columns are `action`, the ids, `row`, `hash`, `old_error`,
    `key` and `result`. A delete or a null input gets a null key, and a result whose fields are null. Any other change
    that has no result fails the query, and so the commit.
    """
    null_fields = [sql.lit(None).cast(field_type).alias(name) for name, field_type in layout.fields.items()]
    changes = changes.drop("digest", *layout.text_names)
    # Null inputs bypass the join, where they would all meet in one task.
    without_input = changes.where("hash IS NULL").withColumns(
        {"key": sql.lit(None).cast("string"), "result": sql.struct(*null_fields)}
    )
    with_input = changes.where("hash IS NOT NULL").join(results, "hash", "left")
    with_input = with_input.withColumn("key", sql.coalesce("key", sql.raise_error(MISSING_RESULT_ERROR)))
    fails_as_before = sql.col("old_error").isNotNull() & sql.col("old_error").eqNullSafe(sql.col("result.error"))
    return with_input.where(~fails_as_before).unionByName(without_input)
