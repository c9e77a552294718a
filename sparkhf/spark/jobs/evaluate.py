"""The evaluation job, which scores a labelled table with a model and returns the metrics."""

import time
from dataclasses import dataclass, field
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkhf.log import log_warnings, logger
from sparkhf.settings.judging import EVALUATED_OPTIONS, EvaluateSettings
from sparkhf.spark.io.report_table import ReportTable, pack_row
from sparkhf.spark.io.tables import job_session, read_input
from sparkhf.spark.labels.interval import find_interval
from sparkhf.spark.labels.labelled import (
    LabelledRows,
    open_labelled,
    select_labelled,
    with_model_labels,
    with_task_defaults,
)
from sparkhf.spark.labels.measure import Question, ScoredRows, measure, plan_measuring
from sparkhf.spark.labels.slices import check_slice_count, measure_slices, slice_column
from sparkhf.spark.udf.models import DeployedModel
from sparkhf.spark.udf.predict import deploy_model
from sparkhf.tasks import check_has_metrics
from sparkhf.tasks.objectives.baseline import count_true_labels, majority_warnings
from sparkhf.tasks.objectives.classification import Classes
from sparkhf.tasks.objectives.metrics import FOUND, MISSED, WRONG, Metrics, describe_metric
from sparkhf.tasks.objectives.uncertainty import Interval, describe_estimate
from sparkhf.tasks.options import split_settings

# The table of "rows_output" has these columns after the input's.
OWN_COLUMNS = ("true_label", "prediction", "correct")
# The confusion matrix of more labels than this leaves out its zeros.
MAX_DENSE_LABELS = 100


@dataclass(frozen=True)
class EvaluateSummary:
    """The result of `sparkhf.evaluate`.

    Attributes:
        metrics: All metrics of the model's task, by name.
        metric: The name of the main metric: the one that was asked for, or else the task's usual one.
        score: The value of that metric.
        rows: The rows that were scored, which the metrics are of.
        unlabelled: The rows that were left out for having no label.
        errors: The labelled rows that were left out because their input is null or could not be scored.
        truncated: The rows that were cut to "max_length".
        seconds: The time of the whole job.
        model: The name of the model that was evaluated.
        warnings: The warnings that were logged.
        interval: The 95% confidence interval of `score`, or None if the rows are too few to give one.
        positive_label: The class that "f1", "precision" and "recall" are about, if there is one.
        confusion: For each true label, how many of its rows were given each label. For entities and multi-label
            models, it has how often each label was "found", "missed" and "wrongly given".
        slices: For each value of the column "by", its "rows" and its metrics.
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
    interval: Interval | None = None
    positive_label: str | None = None
    confusion: dict[str, dict[str, int]] = field(default_factory=dict)
    slices: dict[Any, Metrics] = field(default_factory=dict)


def run_evaluate(**given: Any) -> EvaluateSummary:
    """Runs the job with the settings that the user gave. `sparkhf.evaluate` describes them."""
    started = time.monotonic()
    settings, task_options = split_settings(EvaluateSettings, given, EVALUATED_OPTIONS)
    if settings.task:
        # This refuses a task that has no metrics, before the slow work of starting Spark and loading the model.
        check_has_metrics(settings.task)
    spark = job_session(settings.input, settings.rows_output)
    source = read_input(spark, settings.input)
    carried = [] if settings.by is None else [slice_column(source, settings.by)]
    warnings: list[str] = []
    report = None
    if settings.rows_output:
        report = ReportTable(spark, settings.rows_output, "evaluate", source, settings.overwrite)
        row, renaming_warnings = pack_row(source, OWN_COLUMNS)
        carried.append(row.alias("_row"))
        warnings += [*report.warnings, *log_warnings(renaming_warnings)]

    task_options |= settings.prompt_options | settings.model_dump(include={"threshold"}, exclude_none=True)
    model = deploy_model(spark, settings, task_options)
    task = model.task
    check_has_metrics(task.name)
    settings = with_model_labels(with_task_defaults(settings, source, task, model.defaults), task)
    warnings += [*model.warnings, *log_warnings(task.column_warnings(len(settings.column)))]
    with open_labelled(
        select_labelled(source, settings, task, carried=carried), settings, task, source.name
    ) as labelled:
        if settings.by is not None:
            check_slice_count(labelled, settings.by)
        question = Question(settings.metric, settings.positive_label, settings.query_prefix)
        if settings.threshold is not None and settings.positive_label is not None:
            # The user may have named the label as the table spells it.
            _, objective, _, _ = plan_measuring(labelled, model, question)
            model = model.with_options(positive_label=objective.positive_label)
        with measure(labelled, model, question) as scored:
            if report:
                report.replace(_judged_rows(scored, labelled), {"model": model.name})
            return _summarize(settings, model, labelled, scored, warnings, started)


def _judged_rows(scored: ScoredRows, labelled: LabelledRows) -> DataFrame:
    """Returns every row of the input. Those that were left out have no prediction."""
    result = sql.col("result")
    true = sql.col("true")
    is_correct = scored.reader.is_correct(result, true, scored.objective)
    columns = [scored.reader.shown_label(true).alias("true_label"), result.alias("prediction")]
    if is_correct is not None:
        columns.append(sql.when(result["error"].isNull(), is_correct).alias("correct"))
    judged = scored.rows.select("_row", *columns)
    rows = judged.unionByName(labelled.left_out.select("_row"), allowMissingColumns=True)
    return rows.select("_row.*", *judged.columns[1:])


def _summarize(
    settings: EvaluateSettings,
    model: DeployedModel,
    labelled: LabelledRows,
    scored: ScoredRows,
    earlier_warnings: list[str],
    started: float,
) -> EvaluateSummary:
    findings = scored.findings
    positive_label = scored.objective.positive_label
    metric = settings.metric or scored.objective.main_metric
    score = findings.metrics[metric]
    interval = find_interval(scored, metric)
    slices = {} if settings.by is None else measure_slices(scored)
    logger.info(
        f"{describe_metric(metric, positive_label)}: {describe_estimate(score, interval)} on {scored.describe_size()}."
    )
    majority = majority_warnings(positive_label, count_true_labels(findings.confusion))
    return EvaluateSummary(
        metrics=findings.metrics,
        metric=metric,
        score=score,
        rows=scored.count,
        unlabelled=labelled.unlabelled,
        errors=scored.errors + labelled.rows_without_input,
        truncated=scored.truncated,
        seconds=round(time.monotonic() - started, 1),
        model=model.name,
        warnings=[*earlier_warnings, *log_warnings([*labelled.labels.warnings, *scored.warnings, *majority])],
        interval=interval,
        positive_label=positive_label,
        confusion=_nest_confusion(scored),
        slices=slices,
    )


def _nest_confusion(scored: ScoredRows) -> dict[str, dict[str, int]]:
    """Returns the confusion matrix as a dict of its rows."""
    counts = scored.findings.confusion
    labels = list(dict.fromkeys([*scored.reader.model_labels, *sorted(label for label, _ in counts)])) if counts else []
    columns = labels if isinstance(scored.objective, Classes) else [FOUND, MISSED, WRONG]
    confusion = {label: dict.fromkeys(columns, 0) for label in labels} if len(labels) <= MAX_DENSE_LABELS else {}
    for (label, column), count in sorted(counts.items()):
        confusion.setdefault(label, {})[column] = count
    return confusion
