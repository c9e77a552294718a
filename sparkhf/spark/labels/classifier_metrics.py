"""Measures a classifier with Spark's own aggregates.

Each function takes `scored`: the fields of the classifier's results, and each row's label in the column `true`.
"""

from collections import Counter
from collections.abc import Sequence

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.spark.labels.ranks import with_rank
from sparkhf.tasks.objectives import metrics
from sparkhf.tasks.objectives.metrics import FOUND, MISSED, WRONG, Counts, Metrics

# Scores are float32, which cannot hold a probability that is nearer to 0, or to 1, than these.
MIN_DISTANCE_FROM_ZERO = 1e-38
MIN_DISTANCE_FROM_ONE = 2**-24


def measure_classes(scored: DataFrame, names: Sequence[str]) -> tuple[Metrics, Counts]:
    """Returns the metrics of one class a row, and the count for each true and predicted class."""
    row_loss = _negative_log(scored["scores"][scored["true"]], MIN_DISTANCE_FROM_ZERO)
    cells = scored.groupBy("true", "label").agg(sql.count("*").alias("rows"), sql.sum(row_loss).alias("loss")).collect()
    confusion = Counter({(cell.true, cell.label): cell.rows for cell in cells})
    loss = sum(cell.loss for cell in cells) / confusion.total()
    return {"loss": loss, **metrics.class_metrics(confusion, names)}, confusion


def measure_label_sets(scored: DataFrame, names: Sequence[str]) -> tuple[Metrics, Counts]:
    """Returns the multi-label metrics, and how often each label was found, missed or wrongly given."""
    true = scored["true"]
    predicted = scored["labels"]
    labels_by_outcome = {
        FOUND: sql.array_intersect(true, predicted),
        MISSED: sql.array_except(true, predicted),
        WRONG: sql.array_except(predicted, true),
    }
    counts = {
        (name, outcome): count
        for outcome, labels in labels_by_outcome.items()
        for name, count in scored.select(sql.explode(labels).alias("name")).groupBy("name").count().collect()
    }

    def add_label_loss(total: Column, entry: Column) -> Column:
        if_true = _negative_log(entry["value"], MIN_DISTANCE_FROM_ZERO)
        if_false = _negative_log(1 - entry["value"].cast("double"), MIN_DISTANCE_FROM_ONE)
        return total + sql.when(sql.array_contains(true, entry["key"]), if_true).otherwise(if_false)

    row_loss = sql.aggregate(sql.map_entries("scores"), sql.lit(0.0), add_label_loss) / len(names)
    all_right = sql.size(labels_by_outcome[MISSED]) + sql.size(labels_by_outcome[WRONG]) == 0
    loss, accuracy = scored.agg(sql.avg(row_loss), sql.avg(all_right.cast("double"))).collect()[0]
    return {"loss": loss, **metrics.label_set_metrics(counts, names, accuracy)}, counts


def measure_numbers(scored: DataFrame) -> Metrics:
    """Returns the regression metrics. The loss is the mean squared error."""
    pairs = scored.select("true", sql.col("score").cast("double").alias("score"))
    ranked = with_rank(with_rank(pairs, "true", "true_rank"), "score", "score_rank")
    error = sql.col("true") - sql.col("score")
    totals = ranked.agg(
        sql.avg(error * error).alias("squared_error"),
        sql.avg(sql.abs(error)).alias("absolute_error"),
        _correlation("true", "score").alias("pearson"),
        _correlation("true_rank", "score_rank").alias("spearman"),
    ).collect()[0]
    return {"loss": totals.squared_error, **metrics.number_metrics(**totals.asDict())}


def _negative_log(probability: Column, floor: float) -> Column:
    return -sql.log(sql.greatest(probability.cast("double"), sql.lit(floor)))


def _correlation(first: str, second: str) -> Column:
    """Returns Pearson's correlation, or null for a constant column, on which Spark's `corr` fails in ANSI mode."""
    return sql.try_divide(sql.covar_pop(first, second), sql.stddev_pop(first) * sql.stddev_pop(second))
