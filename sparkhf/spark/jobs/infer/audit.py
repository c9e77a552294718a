"""Counts the rows that a cascade's student has answered in a run, and has the teacher check some of them."""

import copy
from collections import Counter
from dataclasses import replace

from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkhf.engine.worker_metrics import WorkerMetrics
from sparkhf.spark.cluster.caching import cached
from sparkhf.spark.jobs.infer.cascade_counts import CascadeCounts
from sparkhf.spark.jobs.infer.on_server import ServerScoring
from sparkhf.spark.jobs.infer.on_udf import UdfScoring
from sparkhf.spark.jobs.infer.work import Work
from sparkhf.tasks.differences import label_field

HASH_RANGE = 1 << 40


def audit_cascade(
    work: Work, changes: DataFrame, staged_results: DataFrame, scoring: UdfScoring | ServerScoring
) -> tuple[CascadeCounts, WorkerMetrics]:
    """Returns the counts of the rows that get a new result, and what auditing them has cost. No result is changed."""
    prediction = work.prediction
    new_results = work.best_results(staged_results, with_stored=False).where("result.error IS NULL")
    answered = new_results.join(work.inputs.where("NOT stored").select("hash", "new_rows"), "hash")
    is_by_student = sql.col("result.answered_by") == "student"
    with work.planner.running(changes.sparkSession):
        sums = answered.agg(sql.sum("new_rows"), sql.sum(sql.when(is_by_student, sql.col("new_rows")))).collect()[0]
    counts = CascadeCounts(rows=sums[0] or 0, student_rows=sums[1] or 0)
    if not (prediction.settings.audit and counts.student_rows):
        return counts, WorkerMetrics()

    # An input is drawn once for every 1 / audit of its rows, and its hash rounds that number up or down.
    rounding = sql.pmod(sql.xxhash64("hash"), sql.lit(HASH_RANGE)) / HASH_RANGE
    draws = sql.floor(sql.col("new_rows") * prediction.settings.audit + rounding).alias("draws")
    label = label_field(bool(prediction.task.allowed_texts))
    drawn = answered.where(is_by_student).select("hash", "key", sql.col("result")[label].alias("label"), draws)
    texts = changes.select(sql.col(prediction.hash_name).alias("hash"), sql.col(prediction.texts_name).alias("texts"))
    with cached(drawn.where("draws > 0").join(texts, "hash").dropDuplicates(["hash"])) as audited:
        outcomes, metrics = _ask_teacher(audited, label, scoring)
    if outcomes[None]:
        metrics.warnings.add(f"The audit leaves out {outcomes[None]:,} row(s), which the teacher could not score.")
    return replace(counts, audited=outcomes[True] + outcomes[False], disagreeing=outcomes[False]), metrics


def _ask_teacher(
    audited: DataFrame, label: str, scoring: UdfScoring | ServerScoring
) -> tuple[Counter[bool | None], WorkerMetrics]:
    """Returns the draws by whether the teacher gives the student's label, or None for an error; and its tokens."""
    outcomes = Counter[bool | None]()
    input_count = audited.count()
    if not input_count:
        return outcomes, WorkerMetrics()

    def add_outcomes(results: DataFrame) -> None:
        agrees = sql.col("result")[label] == sql.col("label")
        with cached(results) as kept:
            kept.count()  # Within the join, Spark might broadcast the results, and give up on a slow teacher.
            outcomes.update(dict(kept.join(audited, "key").groupBy(agrees).sum("draws").collect()))

    teacher_scoring = copy.copy(scoring)
    teacher_scoring.model = scoring.model.without_student()
    teacher_scoring.title = "Auditing"
    metrics = teacher_scoring.score(audited.select("key", "texts.*"), input_count, add_outcomes)
    tokens = Counter({name: metrics.counts[name] for name in ("input_tokens", "output_tokens")})
    return outcomes, replace(metrics, counts=tokens)
