"""The evaluation job."""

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
    job = parse_settings(EvaluateSettings, given)
    if job.task:
        trainable_task(job.task)
    spark = job_session(job.input)
    source = read_input(spark, job.input)
    shipped = deploy_model(spark, job, job.prompt_options | job.model_dump(include={"threshold"}, exclude_none=True))
    trainable_task((task := shipped.task).name)
    job = with_task_defaults(job, source, task, shipped.defaults)
    selected = select_labelled(source, job, task)
    # The model settles what the table alone leaves open.
    reading = {"problem": job.problem or label_reader_for(task).model_problem()}
    if job.minus_one == "auto" and "-1" in task.labels:
        reading["minus_one"] = "label"
    with open_labelled(selected, job.model_copy(update=reading), task, source.name) as labelled:
        measured = measure(labelled, shipped, job.metric)
    return EvaluateSummary(
        metrics=measured.metrics,
        metric=job.metric,
        score=measured.metrics[job.metric] if job.metric else None,
        rows=measured.rows,
        unlabelled=labelled.unlabelled,
        errors=measured.errors + labelled.rows_without_input,
        truncated=measured.truncated,
        seconds=round(time.monotonic() - started, 1),
        model=shipped.name,
        warnings=log_warnings([*labelled.labels.warnings, *measured.warnings]),
    )
