"""Says for each row of the sample whether the two results agree, and how far the two models agree on the whole."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError, quote_names
from sparkhf.spark.cluster.caching import cached_step
from sparkhf.spark.jobs.compare.sides import Side
from sparkhf.spark.labels.findings import UNIT
from sparkhf.spark.labels.ranks import with_rank
from sparkhf.spark.udf.vector_search import Vectors, find_nearest, vector_id
from sparkhf.tasks.builtin.feature_extraction import FeatureExtraction
from sparkhf.tasks.differences import compare_answers, compare_labels, label_field
from sparkhf.tasks.objectives.numbers import NumberPairs
from sparkhf.tasks.objectives.uncertainty import Interval, bootstrap_interval, wilson_interval

NEIGHBOURS = 10


@dataclass(frozen=True)
class Agreement:
    """How far two models agree. `CompareSummary` describes the fields.

    Attributes:
        verdicts: For each row's UNIT, whether it `differs`, and the `distance` of its two results, from 0 up.
    """

    of: str
    value: float | None
    interval: Interval | None
    verdicts: DataFrame
    transitions: dict[str, dict[str, int]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


# It takes the rows that both sides have scored.
Comparison = Callable[[DataFrame, Side, Side, ExitStack], Agreement]


def choose_comparison(first: Side, second: Side) -> Comparison:
    """Returns how the results of these two are compared. Raises UsageError if they are of different kinds."""
    comparisons = {_comparison_for(side) for side in (first, second)}
    shared_fields = first.model.task.fields.keys() & second.model.task.fields.keys()
    if len(comparisons) > 1 or (comparisons == {_compare_answers} and shared_fields <= {"score"}):
        raise UsageError(
            f"The two give different kinds of result: {first.model.name} does {first.model.task.name}, and "
            f'{second.model.name} does {second.model.task.name}. Set "task", "labels" or "choices" so that they match.'
        )
    return comparisons.pop()


def _comparison_for(side: Side) -> Comparison:
    task = side.model.task
    if side.embeds:
        return _compare_neighbours
    is_classifier = "label" in task.fields and bool(task.labels)
    is_regression = is_classifier and len(task.labels) == 1 and "labels" not in task.fields
    if is_regression or task.fields.keys() == {"score"}:
        return _compare_scores
    return _compare_labels if is_classifier or task.allowed_texts else _compare_answers


def _compare_labels(rows: DataFrame, first: Side, second: Side, cleanup: ExitStack) -> Agreement:
    sides = (first, second)
    are_choices = (bool(first.model.task.allowed_texts), bool(second.model.task.allowed_texts))
    verdicts = _judge_rows(rows, first, second, partial(compare_labels, are_choices=are_choices), cleanup)
    labels = [_label_column(side) for side in sides]
    transitions: dict[str, dict[str, int]] = {}
    for old, new, count in sorted(
        rows.groupBy(*labels).count().collect(), key=lambda cell: (cell[0], -cell[2], cell[1])
    ):
        transitions.setdefault(old, {})[new] = count
    first_names, second_names = (side.model.task.allowed_texts or side.model.task.labels for side in sides)
    warnings = []
    if set(map(str.casefold, first_names)).isdisjoint(map(str.casefold, second_names)):
        warnings.append(
            f"The two have no label in common: {quote_names(first_names, 4)} and {quote_names(second_names, 4)}. So no "
            'row agrees, and only "transitions" shows how their labels correspond.'
        )
    return Agreement("answers", *_share_that_agrees(verdicts), verdicts, transitions, warnings)


def _label_column(side: Side) -> Column:
    """Returns a side's label or, for a multi-label model, all its labels in one text."""
    result = sql.col(side.result_column)
    task = side.model.task
    if "labels" in task.fields:
        return sql.array_join(sql.array_sort(result["labels"]), ", ").alias(side.name)
    return result[label_field(bool(task.allowed_texts))].alias(side.name)


def _compare_answers(rows: DataFrame, first: Side, second: Side, cleanup: ExitStack) -> Agreement:
    verdicts = _judge_rows(rows, first, second, compare_answers, cleanup)
    return Agreement("answers", *_share_that_agrees(verdicts), verdicts)


def _judge_rows(
    rows: DataFrame, first: Side, second: Side, compare: Callable[..., Any], cleanup: ExitStack
) -> DataFrame:
    def judge(first_result: Any, second_result: Any) -> tuple[bool, float]:
        agrees, distance = compare(first_result.asDict(recursive=True), second_result.asDict(recursive=True))
        return not agrees, float(distance)

    judge_udf = sql.udf(judge, "differs boolean, distance double", useArrow=False)
    verdict = judge_udf(first.result_column, second.result_column)
    return cleanup.enter_context(cached_step(rows.select(UNIT, verdict.alias("verdict")).select(UNIT, "verdict.*")))


def _share_that_agrees(verdicts: DataFrame) -> tuple[float, Interval | None]:
    agreeing, total = verdicts.agg(sql.count_if(~sql.col("differs")), sql.count("*")).collect()[0]
    return agreeing / total, wilson_interval(agreeing, total)


def _compare_scores(rows: DataFrame, first: Side, second: Side, cleanup: ExitStack) -> Agreement:
    """Compares the order of the scores, since two rerankers have scales of their own."""
    scores = rows.select(
        UNIT, *(sql.col(side.result_column)["score"].cast("double").alias(side.name) for side in (first, second))
    )
    pairs = [(row[first.name], row[second.name]) for row in sorted(scores.collect())]
    numbers = NumberPairs(pairs)

    def correlation(weights: np.ndarray) -> float | None:
        return numbers.metrics(weights)["spearman"]

    ranked = with_rank(with_rank(scores, first.name, "first_rank"), second.name, "second_rank")
    distance = sql.abs(sql.col("first_rank") - sql.col("second_rank")) / len(pairs)
    verdicts = ranked.select(UNIT, (distance > 0).alias("differs"), distance.alias("distance"))
    return Agreement("scores", correlation(np.ones(len(pairs))), bootstrap_interval(correlation, len(pairs)), verdicts)


def _compare_neighbours(rows: DataFrame, first: Side, second: Side, cleanup: ExitStack) -> Agreement:
    """Compares each distinct input's nearest others in the sample, since two embedders' vectors do not compare."""
    rows = rows.withColumn("id", vector_id(sql.xxhash64(f"_{first.name}")))
    inputs = cleanup.enter_context(cached_step(rows.dropDuplicates(["id"])))
    count = inputs.count()
    # Among 11 inputs or fewer, all the others are the nearest 10, whatever the model.
    k = min(NEIGHBOURS, math.ceil((count - 1) / 2))
    if count < 3:
        raise UsageError(
            f"Embedders are compared by their neighbours, and the sample has only {count} distinct input(s)."
        )
    first_neighbours, second_neighbours = (_find_neighbours(inputs, side, count, k) for side in (first, second))
    overlap = sql.size(sql.array_intersect(first_neighbours["neighbours"], second_neighbours["neighbours"])) / k
    overlaps = first_neighbours.join(second_neighbours, "id").select("id", overlap.alias("overlap"))
    overlaps = cleanup.enter_context(cached_step(overlaps))
    values = np.array([row.overlap for row in sorted(overlaps.collect())])
    interval = bootstrap_interval(lambda weights: float(np.average(values, weights=weights)), len(values))
    distance = 1 - sql.col("overlap")
    verdicts = rows.join(overlaps, "id").select(UNIT, (distance > 0).alias("differs"), distance.alias("distance"))
    warnings = (
        [f"The sample has only {count} distinct inputs, so the nearest {k} are compared."] if k < NEIGHBOURS else []
    )
    return Agreement("neighbours", float(values.mean()), interval, verdicts, warnings=warnings)


def _find_neighbours(inputs: DataFrame, side: Side, count: int, k: int) -> DataFrame:
    """Returns each input's `id`, and the ids of its `neighbours`."""
    task = side.model.task
    is_cosine = task.saved.is_cosine if isinstance(task, FeatureExtraction) else True
    vectors = Vectors(inputs.select("id", sql.col(side.result_column)["embedding"].alias("vector")), count)
    (dimensions,) = vectors.rows.select(sql.size("vector")).take(1)[0]
    nearest = find_nearest(vectors, vectors, dimensions, k + 1, is_cosine, min_similarity=None)
    rank = sql.row_number().over(Window.partitionBy("query").orderBy(sql.desc("score"), "row"))
    others = nearest.where(sql.col("query") != sql.col("row")).withColumn("rank", rank).where(sql.col("rank") <= k)
    return others.groupBy(sql.col("query").alias("id")).agg(sql.collect_list(sql.hex("row")).alias("neighbours"))
