"""The evaluation job, which scores a labelled table with a model and returns the metrics."""

import time
from dataclasses import dataclass
from typing import Any

from sparkhf.log import log_warnings
from sparkhf.settings.base import parse_settings
from sparkhf.settings.training import EvaluateSettings
from sparkhf.spark.io.tables import job_session, read_input
from sparkhf.spark.labels.labelled import open_labelled, select_labelled, with_task_defaults
from sparkhf.spark.labels.measure import measure
from sparkhf.spark.labels.readers import label_reader_for
from sparkhf.spark.udf.predict import deploy_model
from sparkhf.tasks import trainable_task
from sparkhf.tasks.objectives.metrics import Metrics


@dataclass(frozen=True)
class EvaluateSummary:
    """The result of `sparkhf.evaluate`.

    Attributes:
        metrics: All metrics of the model's task, by name.
        metric: The name of the metric that `score` repeats, if there is one.
        score: The value of that metric.
        rows: The rows that were scored, which the metrics are of.
        unlabelled: The rows that were left out for having no label.
        errors: The labelled rows that were left out because their input is null or could not be scored.
        truncated: The rows that were cut to "max_length".
        seconds: The time of the whole job.
        model: The name of the model that was evaluated.
        warnings: The warnings that were logged.
    """

    metrics: Metrics
    metric: str | None
    score: float | None
    rows: int
    unlabelled: int
    errors: int
    truncated: int
    seconds: float
    model: str
    warnings: list[str]


def run_evaluate(**given: Any) -> EvaluateSummary:
    """Runs the job with the settings that the user gave. `sparkhf.evaluate` describes them."""
    started = time.monotonic()
    settings = parse_settings(EvaluateSettings, given)
    if settings.task:
        # This refuses a task that has no metrics, before the slow work of starting Spark and loading the model.
        trainable_task(settings.task)
    spark = job_session(settings.input)
    source = read_input(spark, settings.input)
    task_options = settings.prompt_options | settings.model_dump(include={"threshold"}, exclude_none=True)
    model = deploy_model(spark, settings, task_options)
    task = model.task
    trainable_task(task.name)
    settings = with_task_defaults(settings, source, task, model.defaults)
    column_warnings = log_warnings(task.column_warnings(len(settings.column)))
    selected = select_labelled(source, settings, task)
    # Where the table alone leaves open how to read its labels, the model decides.
    label_settings = {"problem": settings.problem or label_reader_for(task).model_problem()}
    if settings.minus_one == "auto" and "-1" in task.labels:
        label_settings["minus_one"] = "label"
    with open_labelled(selected, settings.model_copy(update=label_settings), task, source.name) as labelled:
        measurement = measure(labelled, model, settings.metric)
    return EvaluateSummary(
        metrics=measurement.metrics,
        metric=settings.metric,
        score=measurement.metrics[settings.metric] if settings.metric else None,
        rows=measurement.rows,
        unlabelled=labelled.unlabelled,
        errors=measurement.errors + labelled.rows_without_input,
        truncated=measurement.truncated,
        seconds=round(time.monotonic() - started, 1),
        model=model.name,
        warnings=[*model.warnings, *column_warnings, *log_warnings([*labelled.labels.warnings, *measurement.warnings])],
    )
