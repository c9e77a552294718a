"""Step 2 of a run: a prediction's distinct inputs among the rows that change, and which of them must be scored.

Throughout, `changes` has the columns that changes.py describes, and a column named `key` is a prediction key: the
model's fingerprint and the input's hash.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.spark.cluster.caching import cached_step
from sparkhf.spark.cluster.planning import Planner
from sparkhf.spark.jobs.infer.changes import Changes
from sparkhf.spark.jobs.infer.hashing import extract_input_hash
from sparkhf.spark.jobs.infer.label_shares import labels_of
from sparkhf.spark.jobs.infer.prediction_layout import PredictionLayout

# Of several results for an input, the one of the lowest rank is used. A kept result is of another model.
STORED, KEPT, STAGED, STAGED_ERROR, STORED_ERROR = range(5)


@dataclass(frozen=True)
class NewResultCounts:
    """The counts of the results that a run publishes, and that the output did not have.

    Attributes:
        rows: The output's rows that get such a result.
        truncated_rows: Those of them whose input was truncated.
        failed_rows: Those of them whose result is an error.
        new_failures: The distinct inputs that have failed for the first time.
        label_rows: For each label, those of the rows that have it.
    """

    rows: int = 0
    truncated_rows: int = 0
    failed_rows: int = 0
    new_failures: int = 0
    label_rows: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Work:
    """The distinct inputs that a prediction needs results for.

    Attributes:
        inputs: A cached row for each distinct input, with these columns:
            `hash`, the input hash, which is null in the one row for null inputs and deletes;
            `texts`, a struct of what the model reads, or null if the input is done;
            `done`, whether it is null, or the output or the staging table has a reusable result with no error;
            `stored`, whether the output has such a result;
            `new`, whether it is not null, and the output has neither such a result nor an error;
            `truncated`, whether it is stored, and its result says that it was truncated;
            `new_rows`, the number of the output's rows that get its result.
        stored_results: The `key` and `result` of the output's rows, or None if it has no results of this type.
        has_earlier_staged: Whether earlier runs have left results in the staging table, which may be of other inputs.
        input_count: The number of inputs.
        to_score: The number of inputs that are not `done`.
        stored_count: The number of inputs that are `stored`.
        new_count: The number of inputs that are `new`, which "max_error_rate" is a share of.
        new_rows: The sum of `new_rows`.
        rows_with_input: The same for the inputs that are not null.
        stored_rows: The same for the inputs that are `stored`.
        stored_truncated_rows: The same for the inputs that are `truncated`.
    """

    prediction: PredictionLayout
    planner: Planner
    inputs: DataFrame
    stored_results: DataFrame | None
    has_earlier_staged: bool
    input_count: int
    to_score: int
    stored_count: int
    new_count: int
    new_rows: int
    rows_with_input: int
    stored_rows: int
    stored_truncated_rows: int

    def unscored(self) -> DataFrame:
        """Returns the inputs to score, as the `key` that the result will get, and then `text0`, `text1`, ..."""
        key = sql.concat(sql.lit(self.prediction.key_prefix), "hash").alias("key")
        return self.inputs.where("NOT done").select(key, "texts.*")

    def best_results(self, staged_results: DataFrame | None, with_stored: bool = True) -> DataFrame:
        """Returns `hash`, `key` and `result` for each input, from these staged results and from the output."""
        prediction = self.prediction
        candidates = self.inputs.limit(0).select(
            sql.lit(None).cast("string").alias("key"),
            sql.lit(None).cast(prediction.result_type).alias("result"),
            sql.lit(STORED).alias("rank"),
        )
        reads_stored = with_stored and self.stored_count > 0
        if reads_stored and self.stored_results is not None:
            stored = _rank_stored(prediction, self.stored_results)
            candidates = candidates.union(stored.where(f"rank != {STORED_ERROR}"))
        if staged_results is not None:
            candidates = candidates.union(_rank_staged(prediction, staged_results))
        candidates = candidates.withColumn("hash", extract_input_hash(sql.col("key")))
        if reads_stored or self.has_earlier_staged:
            candidates = self.planner.look_up(candidates, self.inputs.select("hash"), self.input_count, "hash", "semi")
        best = (
            self.planner.gather(candidates)
            .groupBy("hash")
            .agg(sql.min_by(sql.struct("key", "result"), _preference()).alias("best"))
        )
        return best.select("hash", "best.*")

    def count_new_results(self, staged_results: DataFrame | None) -> NewResultCounts:
        """Counts the results of the inputs that are not `stored`, once all of them are staged."""
        if staged_results is None or self.rows_with_input == self.stored_rows:
            return NewResultCounts()
        ranked = _rank_staged(self.prediction, staged_results)
        facts = ranked.select(
            extract_input_hash(sql.col("key")).alias("hash"),
            sql.struct(_preference().alias("preference"), labels_of(self.prediction, sql.col("result"))).alias("best"),
        )
        unstored = self.inputs.where("NOT stored").select("hash", "new", "new_rows")
        # A union needs one shuffle, where picking the best results and joining them would need two.
        by_hash = self.planner.gather(facts.unionByName(unstored, allowMissingColumns=True)).groupBy("hash")
        results = by_hash.agg(*(sql.min(name).alias(name) for name in ("best", "new", "new_rows")))
        # Each result counts once under the label null, and once more for each label that it has.
        label = sql.explode(sql.concat(sql.array(sql.lit(None).cast("string")), "best.labels")).alias("label")
        has_failed = sql.col("preference") >= 2 * STAGED_ERROR
        by_label = results.dropna().select(label, "best.preference", "new", "new_rows").groupBy("label")
        groups = by_label.agg(
            sql.sum("new_rows"),
            sql.sum(sql.col("new_rows") * (sql.col("preference") % 2)),
            sql.sum(sql.col("new_rows") * has_failed.cast("int")),
            sql.count_if(has_failed & sql.col("new")),
        )
        counts_by_label = {label: counts for label, *counts in groups.collect()}
        rows, truncated_rows, failed_rows, new_failures = counts_by_label.pop(None, (0, 0, 0, 0))
        label_rows = Counter({label: counts[0] for label, counts in counts_by_label.items()})
        return NewResultCounts(rows, truncated_rows, failed_rows, new_failures, label_rows)

    def select_new_failures(self, staged_results: DataFrame | None) -> DataFrame:
        """Returns `hash`, `key` and `result` of the `new` inputs whose result is an error."""
        failed = self.best_results(staged_results, with_stored=False).where("result.error IS NOT NULL")
        return failed.join(self.inputs.where("new").select("hash"), "hash", "semi")


@contextmanager
def find_work(
    prediction: PredictionLayout,
    changes: Changes,
    stored_results: DataFrame | None,
    stored_matches: DataFrame | None,
    staged_results: DataFrame | None,
) -> Iterator[Work]:
    """Yields a prediction's work for these changes, whose inputs are cached on the executors while the block runs.

    `stored_results` and `staged_results` have the `key` and `result` of the output and of the staging table.
    `stored_matches` is what `find_matches` gives, unless the table is written anew.
    """
    planner = changes.planner
    known_results = stored_results if stored_matches is None else stored_matches.select("key", "result")
    # One shuffle gathers each input's texts and all that is known of it.
    facts = planner.gather(_list_facts(prediction, changes, known_results, staged_results))
    is_null = sql.col("hash").isNull()
    is_done = is_null | (sql.count_if(sql.col("rank") <= STAGED) > 0)
    is_stored = sql.count_if(sql.col("rank") <= KEPT) > 0
    has_failed = sql.count_if(sql.col("rank") == STORED_ERROR) > 0
    by_hash = facts.groupBy("hash").agg(
        sql.when(~is_done, sql.first("texts", ignorenulls=True)).alias("texts"),
        is_done.alias("done"),
        is_stored.alias("stored"),
        (~is_null & ~is_stored & ~has_failed).alias("new"),
        (is_stored & (sql.min("preference") % 2 == 1)).alias("truncated"),
        sql.sum("new_rows").alias("new_rows"),
    )
    with cached_step(by_hash.where("new_rows IS NOT NULL")) as inputs:
        counts = [f"count_if({condition})" for condition in ("true", "NOT done", "stored", "new")]
        sums = [f"sum(if({each}, new_rows, 0))" for each in ("true", "hash IS NOT NULL", "stored", "truncated")]
        numbers = [number or 0 for number in planner.gather(inputs).selectExpr(*counts, *sums).collect()[0]]
        full_results = stored_results if prediction.has_wide_results else known_results
        yield Work(prediction, planner, inputs, full_results, staged_results is not None, *numbers)


def _list_facts(
    prediction: PredictionLayout, changes: Changes, stored_results: DataFrame | None, staged_results: DataFrame | None
) -> DataFrame:
    """Returns a row for each change and for each result, with the input's `hash`.

    A change has `new_rows` and `texts`. A result has `rank` and `preference`.
    """
    change_hash = sql.col(prediction.hash_name).alias("hash")
    results = [] if stored_results is None else [_to_facts(_rank_stored(prediction, stored_results))]
    if staged_results is not None:
        staged = _to_facts(_rank_staged(prediction, staged_results))
        # The join keeps unwanted results out of the shuffle, but would compute uncached changes a second time.
        if changes.counts is not None:
            staged = changes.planner.join(staged, changes.rows.select(change_hash), "hash", "semi")
        results.append(staged)
    no_rank = sql.lit(None).cast("int")
    # The texts of rows that need no result would all meet in one task.
    texts = sql.when(sql.col(prediction.hash_name).isNotNull(), sql.col(prediction.texts_name)).alias("texts")
    facts = changes.rows.select(change_hash, texts, "new_rows", no_rank.alias("rank"), no_rank.alias("preference"))
    for result_facts in results:
        facts = facts.unionByName(result_facts, allowMissingColumns=True)
    return facts


def _to_facts(ranked_results: DataFrame) -> DataFrame:
    return ranked_results.select(
        extract_input_hash(sql.col("key")).alias("hash"), "rank", _preference().alias("preference")
    )


def _rank_stored(prediction: PredictionLayout, results: DataFrame) -> DataFrame:
    """Returns `key`, `result` and `rank` of the output's errors and of its reusable results."""
    key = sql.col("key")
    has_error = sql.col("result.error").isNotNull()
    rank = sql.when(has_error, STORED_ERROR).when(prediction.is_from_this_model(key), STORED).otherwise(KEPT)
    return results.where(key.isNotNull() & (has_error | prediction.is_reusable(key))).withColumn("rank", rank)


def _rank_staged(prediction: PredictionLayout, results: DataFrame) -> DataFrame:
    """Returns `key`, `result` and `rank` of this model's staged results."""
    rank = sql.when(sql.col("result.error").isNotNull(), STAGED_ERROR).otherwise(STAGED)
    return results.where(prediction.is_from_this_model(sql.col("key"))).withColumn("rank", rank)


def _preference() -> Column:
    """Returns a number that sorts results by rank, and is odd for a truncated one, which so loses a tie."""
    return sql.col("rank") * 2 + sql.col("result.truncated").eqNullSafe(True).cast("int")
