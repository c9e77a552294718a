"""Scores labelled rows with a model, and returns its metrics. Training, evaluation and promotion all measure so."""

from contextlib import ExitStack
from dataclasses import dataclass

from pyspark.sql import Column
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError, quote_names
from sparkhf.progress import progress
from sparkhf.spark.cluster.caching import cached
from sparkhf.spark.cluster.resources import task_count, task_slots
from sparkhf.spark.labels.labelled import LabelledRows
from sparkhf.spark.labels.matching import describe_guess, match_labels
from sparkhf.spark.labels.readers import label_reader_for
from sparkhf.spark.labels.readers.base import LabelReader
from sparkhf.spark.udf.metrics import collect_metrics, metrics_accumulator
from sparkhf.spark.udf.models import DeployedModel
from sparkhf.spark.udf.worker_errors import unwrap_worker_errors
from sparkhf.tasks import trainable_task
from sparkhf.tasks.objectives.metrics import Counts, Metrics


@dataclass(frozen=True)
class Measurement:
    """A model's metrics on some labelled rows. `rows` counts those that were scored, and `errors` the others."""

    metrics: Metrics
    confusion: Counts
    rows: int
    errors: int
    truncated: int
    warnings: list[str]


def measure(
    labelled: LabelledRows, model: DeployedModel, metric: str | None = None, may_guess: bool = True
) -> Measurement:
    """Scores the rows with the model, and compares the results with their labels.

    Before any row is scored, it checks that the model has `metric`. Unless it `may_guess`, it also refuses a model
    whose labels match the table's by nothing but their order.
    """
    trainable_task(model.task.name)
    reader = label_reader_for(model.task)
    problem = labelled.labels.problem
    if reader.model_problem() != problem:
        raise UsageError(f"{model.name} is for {reader.model_problem()}, and the labels are for {problem}.")
    true_label, warnings = _label_in_model_terms(labelled, model, reader, may_guess)
    if metric is not None:
        reader.objective_class(problem).check_metric(metric, problem, model.task.labels)

    spark = labelled.rows.sparkSession
    total = labelled.rows.count()
    accumulator = metrics_accumulator(spark, shows_warnings=False)
    result = reader.predict(model, [sql.col(name) for name in labelled.input_columns], accumulator)
    balanced = labelled.rows.repartition(task_count(total, task_slots(spark)))
    results = balanced.select(true_label.alias("true"), result.alias("result")).select("true", "result.*")
    with ExitStack() as cleanup:
        with progress("Evaluating", total, lambda: accumulator.value.counts["rows"]), unwrap_worker_errors():
            scored = cleanup.enter_context(cached(results))
            errors, truncated = scored.agg(sql.count("error"), sql.count_if("truncated")).collect()[0]
            collect_metrics(accumulator, scored)
        if errors == total:
            raise UsageError(f"No row could be scored. {scored.take(1)[0].error}")
        metrics, confusion = reader.compute_metrics(scored.where(sql.col("error").isNull()))
    warnings += sorted(accumulator.value.warnings)
    return Measurement(metrics, confusion, total - errors, errors, truncated, warnings)


def _label_in_model_terms(
    labelled: LabelledRows, model: DeployedModel, reader: LabelReader, may_guess: bool
) -> tuple[Column, list[str]]:
    """Returns the label column with the model's name for each class, and warnings about how the two were matched."""
    label = sql.col("label")
    if labelled.labels.classes is None:
        reader.check_model_labels(labelled.labels, model.name)
        return label, []
    warnings = []
    matches = match_labels(labelled.labels, list(labelled.class_counts()), model.task.labels)
    if guess := describe_guess(labelled.labels, matches):
        if not may_guess:
            raise UsageError(f'{model.name} has other labels, and it is a guess if {guess}. Give "label_names".')
        warnings.append(f'No label has the name of one of the model\'s, so {guess}. If not, give "label_names".')
    if unknown := [name for name in matches.values() if name not in model.task.labels]:
        warnings.append(f"{model.name} has no label {quote_names(unknown)}, so those rows count as wrong.")
    return reader.rename_classes(label, matches), warnings
