"""Step 2 of a run: the distinct inputs of the rows that change, and which of them must be scored.

It also brings the results back to those rows. Throughout, `changes` has the columns that changes.py describes, and a
column named `key` is a prediction key: the model's fingerprint and the input's hash.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.spark.cluster.caching import cached_step
from sparkhf.spark.cluster.planning import Planner
from sparkhf.spark.jobs.infer.changes import Changes
from sparkhf.spark.jobs.infer.layout import OutputLayout, extract_input_hash

MISSING_RESULT_ERROR = "sparkhf: a row has no result"
# Of several results for an input, the one of the lowest rank is used. A kept result is of another model.
STORED, KEPT, STAGED, STAGED_ERROR, STORED_ERROR = range(5)


@dataclass(frozen=True)
class Work:
    """The distinct inputs that a run needs results for.

    Attributes:
        inputs: A cached row for each distinct input, with these columns:
            `hash`, the input hash, which is null in the one row for null inputs and deletes;
            `text0`, `text1`, ..., what the model reads, or null if the input is done;
            `done`, whether it is null, or the output or the staging table has a reusable result with no error;
            `stored`, whether the output has such a result;
            `new`, whether it is not null, and the output has neither such a result nor an error;
            `truncated`, whether it is done, and its result says that it was truncated;
            `new_rows`, the number of the output's rows that get its result.
        stored_results: The `key` and `result` of the output's rows, or None if it has no results of this type.
        staged_results: The same for the staging table, as it was before this run scored.
        input_count: The number of inputs.
        to_score: The number of inputs that are not `done`.
        stored_count: The number of inputs that are `stored`.
        new_count: The number of inputs that are `new`, which "max_error_rate" is a share of.
        new_rows: The sum of `new_rows`.
        reused_truncated_rows: The same for the inputs that are `truncated`.
    """

    layout: OutputLayout
    planner: Planner
    inputs: DataFrame
    stored_results: DataFrame | None
    staged_results: DataFrame | None
    input_count: int
    to_score: int
    stored_count: int
    new_count: int
    new_rows: int
    reused_truncated_rows: int

    def unscored(self) -> DataFrame:
        """Returns the inputs to score, as the `key` that the result will get, and then `text0`, `text1`, ..."""
        key = sql.concat(sql.lit(self.layout.prediction_key_prefix), "hash").alias("key")
        return self.inputs.where("NOT done").select(key, *self.layout.text_names)

    def best_results(self, staged_results: DataFrame | None) -> DataFrame:
        """Returns `hash`, `key` and `result` for each input, from the output and from these staged results."""
        layout = self.layout
        candidates = self.inputs.limit(0).select(
            sql.lit(None).cast("string").alias("key"),
            sql.lit(None).cast(layout.result_type).alias("result"),
            sql.lit(STORED).alias("rank"),
        )
        if self.stored_results is not None and self.stored_count:
            candidates = candidates.union(_rank_stored(layout, self.stored_results).where(f"rank != {STORED_ERROR}"))
        if staged_results is not None:
            candidates = candidates.union(_rank_staged(layout, staged_results))
        candidates = candidates.withColumn("hash", extract_input_hash(sql.col("key")))
        needed = self.planner.look_up(candidates, self.inputs.select("hash"), self.input_count, "hash", "semi")
        best = needed.groupBy("hash").agg(sql.min_by(sql.struct("key", "result"), _preference()).alias("best"))
        return best.select("hash", "best.*")

    def count_scored_truncated_rows(self, staged_results: DataFrame) -> int:
        """Returns how many of the output's rows get a result that this run scored, and whose input was truncated."""
        truncated = _rank_staged(self.layout, staged_results).where("result.truncated")
        truncated_hashes = truncated.select(extract_input_hash(sql.col("key")).alias("hash"))
        scored = self.inputs.where("NOT done").select("hash", "new_rows")
        rows = self.planner.join(scored, truncated_hashes, "hash", "semi")
        return rows.agg(sql.sum("new_rows")).collect()[0][0] or 0

    def select_new_failures(self, results: DataFrame) -> DataFrame:
        """Returns the rows of `best_results` that are errors of `new` inputs."""
        failed = results.where("result.error IS NOT NULL")
        return failed.join(self.inputs.where("new").select("hash"), "hash", "semi")


@contextmanager
def find_work(
    layout: OutputLayout, changes: Changes, stored_results: DataFrame | None, staged_results: DataFrame | None
) -> Iterator[Work]:
    """Yields the work for these changes, whose inputs are cached on the executors while the block runs.

    `stored_results` and `staged_results` have the `key` and `result` of the output and of the staging table.
    """
    planner = changes.planner
    # One shuffle gathers each input's texts and all that is known of it.
    facts = planner.gather(_list_facts(layout, changes, stored_results, staged_results))
    is_null = sql.col("hash").isNull()
    is_done = is_null | (sql.count_if(sql.col("rank") <= STAGED) > 0)
    is_stored = sql.count_if(sql.col("rank") <= KEPT) > 0
    has_failed = sql.count_if(sql.col("rank") == STORED_ERROR) > 0
    by_hash = facts.groupBy("hash").agg(
        sql.when(~is_done, sql.first("texts", ignorenulls=True)).alias("texts"),
        is_done.alias("done"),
        is_stored.alias("stored"),
        (~is_null & ~is_stored & ~has_failed).alias("new"),
        (is_done & (sql.min("preference") % 2 == 1)).alias("truncated"),
        sql.sum("new_rows").alias("new_rows"),
    )
    wanted = by_hash.where("new_rows IS NOT NULL")
    with cached_step(wanted.select("hash", "texts.*", "done", "stored", "new", "truncated", "new_rows")) as inputs:
        counts = [sql.count_if(sql.expr(condition)) for condition in ("true", "NOT done", "stored", "new")]
        sums = [sql.sum("new_rows"), sql.sum(sql.when(sql.col("truncated"), sql.col("new_rows")))]
        numbers = [number or 0 for number in planner.gather(inputs).agg(*counts, *sums).collect()[0]]
        if changes.stored_matches is not None and not layout.has_wide_results:
            stored_results = changes.stored_matches.select("key", "result")
        yield Work(layout, planner, inputs, stored_results, staged_results, *numbers)


def _list_facts(
    layout: OutputLayout, changes: Changes, stored_results: DataFrame | None, staged_results: DataFrame | None
) -> DataFrame:
    """Returns a row for each change and for each result, with the input's `hash`.

    A change has `new_rows`, and `texts`, a struct of what the model reads. A result has `rank` and `preference`.
    """
    if changes.stored_matches is not None:
        stored_results = changes.stored_matches.select("key", "result")
    results = [] if stored_results is None else [_to_facts(_rank_stored(layout, stored_results))]
    if staged_results is not None:
        staged = _to_facts(_rank_staged(layout, staged_results))
        # The join keeps unwanted results out of the shuffle, but would compute uncached changes a second time.
        if changes.counts is not None:
            staged = changes.planner.join(staged, changes.rows.select("hash"), "hash", "semi")
        results.append(staged)
    no_rank = sql.lit(None).cast("int")
    texts = sql.struct(*layout.text_names).alias("texts")
    facts = changes.rows.select("hash", texts, "new_rows", no_rank.alias("rank"), no_rank.alias("preference"))
    for result_facts in results:
        facts = facts.unionByName(result_facts, allowMissingColumns=True)
    return facts


def _to_facts(ranked_results: DataFrame) -> DataFrame:
    return ranked_results.select(
        extract_input_hash(sql.col("key")).alias("hash"), "rank", _preference().alias("preference")
    )


def _rank_stored(layout: OutputLayout, results: DataFrame) -> DataFrame:
    """Returns `key`, `result` and `rank` of the output's errors and of its reusable results."""
    key = sql.col("key")
    has_error = sql.col("result.error").isNotNull()
    rank = sql.when(has_error, STORED_ERROR).when(layout.is_from_this_model(key), STORED).otherwise(KEPT)
    return results.where(key.isNotNull() & (has_error | layout.is_reusable(key))).withColumn("rank", rank)


def _rank_staged(layout: OutputLayout, results: DataFrame) -> DataFrame:
    """Returns `key`, `result` and `rank` of this model's staged results."""
    rank = sql.when(sql.col("result.error").isNotNull(), STAGED_ERROR).otherwise(STAGED)
    return results.where(layout.is_from_this_model(sql.col("key"))).withColumn("rank", rank)


def _preference() -> Column:
    """Returns a number that sorts results by rank, and is odd for a truncated one, which so loses a tie."""
    return sql.col("rank") * 2 + sql.col("result.truncated").eqNullSafe(True).cast("int")


def attach_results(layout: OutputLayout, changes: Changes, results: DataFrame) -> DataFrame:
    """Returns the changes with their results, less the retries that failed as before.

    `results` has `hash`, `key` and `result`. The returned columns are `action`, the ids, `row`, `old_error`,
    `key` and `result`. A delete or a null input gets a null key, and a result whose fields are null. Any other change
    that has no result fails the query, and so the commit.
    """
    null_fields = [sql.lit(None).cast(field_type).alias(name) for name, field_type in layout.fields.items()]
    rows = changes.rows.drop("new_rows", *layout.text_names)
    # Null inputs are joined on values that match nothing and differ, so that they do not all meet in one task.
    spread = sql.xxhash64(*layout.id_names).cast("string")
    has_input = sql.col("has_input")
    rows = rows.withColumns({"has_input": sql.col("hash").isNotNull(), "hash": sql.coalesce("hash", spread)})
    joined = changes.planner.join(rows, results, "hash", "left")
    key = sql.when(has_input, sql.coalesce("key", sql.raise_error(MISSING_RESULT_ERROR)))
    result = sql.when(has_input, sql.col("result")).otherwise(sql.struct(*null_fields))
    scored_changes = joined.withColumns({"key": key, "result": result}).drop("hash", "has_input")
    fails_as_before = sql.col("old_error").isNotNull() & sql.col("old_error").eqNullSafe(sql.col("result.error"))
    return scored_changes.where(~fails_as_before)
