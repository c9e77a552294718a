"""Measures a classifier in Spark. Each function takes the units of findings.py, and returns each slice's findings."""

import json
from collections import Counter, defaultdict
from typing import Any

import pandas as pd
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.spark.labels.findings import SLICE, Findings
from sparkhf.spark.labels.ranks import with_rank
from sparkhf.tasks.objectives import metrics
from sparkhf.tasks.objectives.classification import (
    MIN_DISTANCE_FROM_ONE,
    MIN_DISTANCE_FROM_ZERO,
    Classes,
    LabelObjective,
    LabelSets,
)
from sparkhf.tasks.objectives.curves import Curve, CurveSummary, curve_metrics
from sparkhf.tasks.objectives.metrics import FOUND, MISSED, WRONG


def measure_classes(units: DataFrame, objective: Classes) -> dict[str, Findings]:
    """Measures one class a row. The metrics that need scores are of the rows that have them."""
    true = units["true"]
    row_loss = sql.when(units["scores"].isNotNull(), _negative_log(units["scores"][true], MIN_DISTANCE_FROM_ZERO))
    cells = units.groupBy(SLICE, "true", "label").agg(sql.count("*"), sql.sum(row_loss), sql.count(row_loss))
    confusions: dict[str, Counter[Any]] = defaultdict(Counter)
    losses = Counter[str]()
    rows_with_loss = Counter[str]()
    for slice_name, true_label, predicted_label, rows, loss, loss_rows in cells.collect():
        confusions[slice_name][true_label, predicted_label] = rows
        losses[slice_name] += loss or 0
        rows_with_loss[slice_name] += loss_rows

    curves_by_slice = summarize_curves(units, objective, true_labels=sql.array(true))
    has_loss = "loss" in objective.metric_names(objective.names)
    findings = {}
    for slice_name, confusion in confusions.items():
        mean_loss = losses[slice_name] / rows_with_loss[slice_name] if rows_with_loss[slice_name] else None
        slice_metrics = {**({"loss": mean_loss} if has_loss else {}), **objective.compute_metrics(confusion, 0)}
        findings[slice_name] = _with_curves(slice_metrics, confusion, objective, curves_by_slice[slice_name])
    return findings


def measure_label_sets(units: DataFrame, objective: LabelSets) -> dict[str, Findings]:
    """Measures multi-label results. The confusion says how often each label was found, missed or wrongly given."""
    true = units["true"]
    predicted = units["labels"]
    labels_by_outcome = {
        FOUND: sql.array_intersect(true, predicted),
        MISSED: sql.array_except(true, predicted),
        WRONG: sql.array_except(predicted, true),
    }
    counts: dict[str, Counter[Any]] = defaultdict(Counter)
    for outcome, labels in labels_by_outcome.items():
        occurrences = units.select(SLICE, sql.explode(labels).alias("name"))
        for slice_name, name, count in occurrences.groupBy(SLICE, "name").count().collect():
            counts[slice_name][name, outcome] = count

    def add_label_loss(total: Column, entry: Column) -> Column:
        if_true = _negative_log(entry["value"], MIN_DISTANCE_FROM_ZERO)
        if_false = _negative_log(1 - entry["value"].cast("double"), MIN_DISTANCE_FROM_ONE)
        return total + sql.when(sql.array_contains(true, entry["key"]), if_true).otherwise(if_false)

    row_loss = sql.aggregate(sql.map_entries("scores"), sql.lit(0.0), add_label_loss) / len(objective.names)
    all_right = sql.size(labels_by_outcome[MISSED]) + sql.size(labels_by_outcome[WRONG]) == 0
    means = units.groupBy(SLICE).agg(sql.avg(row_loss), sql.avg(all_right.cast("double")))
    curves_by_slice = summarize_curves(units, objective, true_labels=true)
    findings = {}
    for slice_name, loss, accuracy in means.collect():
        slice_metrics = {"loss": loss, **metrics.label_set_metrics(counts[slice_name], objective.names, accuracy)}
        findings[slice_name] = _with_curves(slice_metrics, counts[slice_name], objective, curves_by_slice[slice_name])
    return findings


def _with_curves(
    from_labels: metrics.Metrics, confusion: metrics.Counts, objective: LabelObjective, curves: dict[Any, CurveSummary]
) -> Findings:
    all_metrics = from_labels | curve_metrics(objective.curves_by_metric, curves)
    return Findings({name: all_metrics[name] for name in metrics.overall_first(all_metrics)}, confusion, curves)


def summarize_curves(
    units: DataFrame, objective: LabelObjective, true_labels: Column
) -> dict[str, dict[str | None, CurveSummary]]:
    """Returns each slice's curve for each of the objective's `curve_labels`, with the threshold for its goal.

    Spark counts the rows at each distinct score, and one task then goes along each curve.
    """
    summaries: dict[str, dict[str | None, CurveSummary]] = defaultdict(dict)
    if not objective.curve_labels:
        return summaries
    names = [name for name in objective.curve_labels if name is not None]
    entries = sql.filter(sql.map_entries("scores"), lambda entry: entry["key"].isin(names))
    if None in objective.curve_labels:
        given_label = sql.struct(sql.lit(None).cast("string").alias("key"), units["score"].alias("value"))
        entries = sql.concat(entries, sql.array(given_label))
    scores = units.select(SLICE, "label", true_labels.alias("true"), sql.inline(entries))
    has_label = sql.array_contains("true", sql.coalesce("key", "label"))
    counts = scores.groupBy(SLICE, "key", "value").agg(
        sql.count_if(has_label).alias("positives"), sql.count_if(~has_label).alias("negatives")
    )
    goal = objective.threshold

    def summarize(group: pd.DataFrame) -> pd.DataFrame:
        ordered = group.sort_values("value", ascending=False)
        curve = Curve(*(ordered[name].to_numpy(float) for name in ("value", "positives", "negatives")))
        return group[[SLICE, "key"]].head(1).assign(summary=json.dumps(curve.summarize(goal)))

    curves = counts.groupBy(SLICE, "key").applyInPandas(summarize, f"{SLICE} string, key string, summary string")
    for slice_name, label, summary in curves.collect():
        summaries[slice_name][label] = CurveSummary(*json.loads(summary))
    return summaries


def measure_numbers(units: DataFrame) -> dict[str, Findings]:
    """Measures regression. The loss is the mean squared error."""
    pairs = units.select(SLICE, "true", sql.col("score").cast("double").alias("score"))
    ranked = with_rank(with_rank(pairs, "true", "true_rank", within=SLICE), "score", "score_rank", within=SLICE)
    error = sql.col("true") - sql.col("score")
    totals = ranked.groupBy(SLICE).agg(
        sql.avg(error * error),
        sql.avg(sql.abs(error)),
        _correlation("true", "score"),
        _correlation("true_rank", "score_rank"),
    )
    return {
        slice_name: Findings({"loss": squared_error, **metrics.number_metrics(squared_error, *others)})
        for slice_name, squared_error, *others in totals.collect()
    }


def _negative_log(probability: Column, floor: float) -> Column:
    return -sql.log(sql.greatest(probability.cast("double"), sql.lit(floor)))


def _correlation(first: str, second: str) -> Column:
    """Returns Pearson's correlation, or null for a constant column, on which Spark's `corr` fails in ANSI mode."""
    return sql.try_divide(sql.covar_pop(first, second), sql.stddev_pop(first) * sql.stddev_pop(second))
