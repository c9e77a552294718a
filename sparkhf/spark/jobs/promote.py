"""Moves a registered model's alias: to a version that beats the holder, by force, or back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pyspark.sql import SparkSession

from sparkhf.errors import UsageError
from sparkhf.log import log_warnings, logger
from sparkhf.models.mlflow.registry import MODEL_URI, RegisteredModel, check_alias
from sparkhf.settings.base import parse_settings
from sparkhf.settings.model import ModelSettings
from sparkhf.settings.training import PromoteSettings, TrainSettings
from sparkhf.spark.io.tables import Input, Table, job_session, read_input
from sparkhf.spark.labels.labelled import (
    LabelledRows,
    open_labelled,
    select_labelled,
    validation_label_names,
    with_task_defaults,
)
from sparkhf.spark.labels.measure import measure
from sparkhf.spark.labels.readers import label_reader_for
from sparkhf.spark.udf.predict import DeployedModel, deploy_model
from sparkhf.tasks import trainable_task
from sparkhf.tasks.base import Task
from sparkhf.tasks.objectives.metrics import improvement
from sparkhf.tracking.run_logger import read_record

# Less than this is rounding, as between two copies of one model.
LEAST_IMPROVEMENT = 1e-6
# The settings that a model's record supplies.
RECORDED = ("column", "label", "problem", "minus_one", "metric")


@dataclass(frozen=True)
class Promotion:
    promoted: bool  # whether the alias moved
    alias: str
    model_uri: str
    version: int
    holder: int | None  # the version that had the alias before
    metric: str | None = None
    score: float | None = None
    holder_score: float | None = None
    warnings: Sequence[str] = ()


def run_promote(**given: Any) -> Promotion:
    """Runs the job with the settings that the user gave. `sparkhf.promote` describes them."""
    job = parse_settings(PromoteSettings, given)
    check_alias(job.alias)
    uri = MODEL_URI.fullmatch(job.model)
    in_uri = (uri["version"], uri["alias"]) if uri else (None, None)
    if any(in_uri) and (job.version or job.rollback):
        raise UsageError(f'{job.model} names a version. With "version" or "rollback", give the model\'s name alone.')
    registered = RegisteredModel(uri["name"] if uri else job.model)
    holder = registered.version_with_alias(job.alias)
    version = (
        _previous(registered, job.alias, holder)
        if job.rollback
        else registered.find(job.version or in_uri[0], in_uri[1])
    )
    promotion = Promotion(False, job.alias, registered.uri(version), version, holder)
    if version == holder:
        logger.info(f'Version {version} already has the alias "{job.alias}".')
        return promotion
    if job.force or job.rollback or holder is None:
        return _move(registered, promotion, remember=not job.rollback)

    record = read_record(promotion.model_uri)
    recorded = {name: record[name] for name in RECORDED if name in record and name not in job.model_fields_set}
    job = job.model_copy(update=recorded)
    source, own = _validation_table(job, record, promotion.model_uri)
    shipped = _shipped(source.rows.sparkSession, promotion.model_uri, job.trust_remote_code)
    trainable_task((task := shipped.task).name)
    job = with_task_defaults(job, source, task, {})
    selected = select_labelled(source, job, task, own.get("group", ()))
    recorded_names = record.get("label_names", [])
    names = (
        (job.label_names or recorded_names)
        if own
        else validation_label_names(selected, job.label_names, recorded_names)
    )
    with open_labelled(selected, job.model_copy(update={"label_names": names}), task, source.name) as rows:
        rows = rows.split(own["fraction"])[1] if own.get("fraction") else rows
        measured = measure(rows, shipped, job.metric, may_guess=False)
        warnings = log_warnings([*_replaced_version_warnings(source, own), *rows.labels.warnings, *measured.warnings])
        promotion = replace(promotion, metric=job.metric, score=measured.metrics[job.metric], warnings=warnings)
        return promote_if_better(registered, promotion, rows, shipped, job)


def promote_if_better(
    registered: RegisteredModel,
    promotion: Promotion,
    rows: LabelledRows,
    challenger: DeployedModel,
    job: PromoteSettings | TrainSettings,
) -> Promotion:
    """Scores the holder on the `rows` that gave the promotion its score, and moves the alias if the holder loses."""
    metric = str(promotion.metric)
    if promotion.holder is None:
        return _move(registered, promotion)
    holder = _shipped(rows.rows.sparkSession, registered.uri(promotion.holder), job.trust_remote_code)
    measured = measure(rows, holder, metric, may_guess=False)
    to_beat = measured.metrics[_holders_name(metric, challenger.task, holder.task)]
    promotion = replace(
        promotion, holder_score=to_beat, warnings=[*promotion.warnings, *log_warnings(measured.warnings)]
    )
    logger.info(
        f"{metric}: {promotion.score} for version {promotion.version}, {to_beat} for version {promotion.holder}."
    )
    gain = improvement(metric, promotion.score, to_beat)
    if gain > LEAST_IMPROVEMENT and gain >= job.min_improvement - LEAST_IMPROVEMENT:
        return _move(registered, promotion)
    logger.info(f'Version {promotion.holder} keeps the alias "{promotion.alias}".')
    return promotion


def _holders_name(metric: str, challenger: Task, holder: Task) -> str:
    """A classifier's `f1` is of its second label, and the holder may have the two the other way round."""
    if metric != "f1" or label_reader_for(challenger).model_problem() != "classification":
        return metric
    return next((f"f1/{name}" for name in holder.labels if name.casefold() == challenger.labels[1].casefold()), metric)


def _move(registered: RegisteredModel, promotion: Promotion, remember: bool = True) -> Promotion:
    registered.move(promotion.alias, promotion.version, promotion.holder, remember)
    logger.info(f"models:/{registered.name}@{promotion.alias} is now version {promotion.version}.")
    return replace(promotion, promoted=True)


def _previous(registered: RegisteredModel, alias: str, holder: int | None) -> int:
    if holder is None or (previous := registered.replaced_by(holder, alias)) is None:
        raise UsageError(
            f'sparkhf knows no earlier holder of "{alias}" in "{registered.name}". Name one with "version" and "force".'
        )
    return previous


def _shipped(spark: SparkSession, uri: str, trust_remote_code: bool) -> DeployedModel:
    return deploy_model(spark, ModelSettings(model=uri, trust_remote_code=trust_remote_code), {})


def _replaced_version_warnings(source: Input, recorded: Mapping[str, Any]) -> list[str]:
    """A table that was made anew, or put back from a backup, has other commits under the same version numbers."""
    if not (recorded.get("timestamp") and source.commit) or source.commit.timestamp == recorded["timestamp"]:
        return []
    return [
        f"Version {source.version} of {source.name} has another time than the one that the model was validated on. If "
        'the table was replaced and not just copied, its rows may differ: name the right ones with "validation".'
    ]


def _validation_table(job: PromoteSettings, record: Mapping[str, Any], uri: str) -> tuple[Input, Mapping[str, Any]]:
    """And, if it is the version's own, what was recorded of it."""
    if job.validation is not None:
        return read_input(job_session(job.validation), job.validation), {}
    if not (own := record.get("validation", {})).get("table"):
        raise UsageError(f'{uri} has no record of a table that it was validated on. Name one with "validation".')
    return Table(job_session(own["table"]), own["table"]).read(own["version"]), own
