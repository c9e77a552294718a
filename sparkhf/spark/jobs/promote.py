"""The promotion job, which moves an alias of a registered model.

The alias moves to a version that beats the version that has it now, or by force, or back to the version that had it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError
from sparkhf.log import log_warnings, logger
from sparkhf.models.mlflow.registry import MODEL_URI, RegisteredModel, check_alias
from sparkhf.settings.base import parse_settings
from sparkhf.settings.judging import PromoteSettings
from sparkhf.settings.model import ModelSettings
from sparkhf.settings.training import TrainSettings
from sparkhf.spark.io.columns import exact_column
from sparkhf.spark.io.tables import Input, Table, job_session, read_input
from sparkhf.spark.labels.labelled import (
    LabelledRows,
    open_labelled,
    select_labelled,
    validation_label_names,
    with_task_defaults,
)
from sparkhf.spark.labels.measure import Question, measure
from sparkhf.spark.udf.models import DeployedModel
from sparkhf.spark.udf.predict import deploy_model
from sparkhf.tasks import trainable_task
from sparkhf.tasks.objectives.baseline import count_true_labels, majority_warnings
from sparkhf.tasks.objectives.metrics import (
    POSITIVE_LABEL_METRICS,
    check_reachable,
    describe_metric,
    improvement,
    is_lower_better,
)
from sparkhf.tracking.run_logger import read_record

# A smaller difference between two scores is rounding noise, such as two copies of one model show.
SCORE_TOLERANCE = 1e-6
# Unless the user gives these settings, they come from the record that was saved with the model in training.
RECORDED_SETTINGS = ("column", "label", "problem", "minus_one", "metric")


@dataclass(frozen=True)
class Promotion:
    """The result of `sparkhf.promote`, and of the setting "promote" in training.

    Attributes:
        promoted: Whether the alias moved to `version`.
        alias: The alias.
        model_uri: The URI of `version`, such as models:/name/3.
        version: The version that was to get the alias.
        holder: The version that had the alias before, or None if no version had it.
        metric: The metric that the versions are compared by, or None if nothing was measured.
        score: That metric for `version`, or None if it was not measured.
        holder_score: That metric, on the same rows, for the version that had the alias, or None if it was not measured.
        warnings: The warnings that were logged.
        positive_label: The class that "f1" and the like are about, for both versions, if there is one.
    """

    promoted: bool
    alias: str
    model_uri: str
    version: int
    holder: int | None
    metric: str | None = None
    score: float | None = None
    holder_score: float | None = None
    warnings: Sequence[str] = ()
    positive_label: str | None = None


def run_promote(**given: Any) -> Promotion:
    """Runs the job with the settings that the user gave. `sparkhf.promote` describes them."""
    settings = parse_settings(PromoteSettings, given)
    check_alias(settings.alias)
    name, version_in_uri, alias_in_uri = _parse_model(settings.model)
    if (version_in_uri or alias_in_uri) and (settings.version or settings.rollback):
        raise UsageError(
            f'{settings.model} names a version. With "version" or "rollback", give the model\'s name alone.'
        )
    registered = RegisteredModel(name)
    current_version = registered.version_with_alias(settings.alias)
    if settings.rollback:
        version = _previous_version(registered, settings.alias, current_version)
    else:
        version = registered.find_version(settings.version or version_in_uri, alias_in_uri)
    promotion = Promotion(
        promoted=False, alias=settings.alias, model_uri=registered.uri(version), version=version, holder=current_version
    )
    if version == current_version:
        logger.info(f'Version {version} already has the alias "{settings.alias}".')
        return promotion
    has_nothing_to_beat = current_version is None and settings.required_score is None
    if settings.force or settings.rollback or has_nothing_to_beat:
        return _move_alias(registered, promotion, remember=not settings.rollback)
    return _measure_and_promote(registered, promotion, settings)


def _parse_model(model: str) -> tuple[str, str | None, str | None]:
    """Returns the name, the version and the alias in a model's URI. A bare name has no version and no alias."""
    uri = MODEL_URI.fullmatch(model)
    if uri is None:
        return model, None, None
    return uri["name"], uri["version"], uri["alias"]


def _measure_and_promote(registered: RegisteredModel, promotion: Promotion, settings: PromoteSettings) -> Promotion:
    """Measures the version to promote on the validation rows, and then promotes it if it is the better one."""
    record = read_record(promotion.model_uri)
    recorded_settings = {
        name: record[name] for name in RECORDED_SETTINGS if name in record and name not in settings.model_fields_set
    }
    settings = settings.model_copy(update=recorded_settings)
    source, recorded_validation = _read_validation_table(settings, record, promotion.model_uri)
    challenger = _deploy_version(source.rows.sparkSession, promotion.model_uri, settings.trust_remote_code)
    task = challenger.task
    trainable_task(task.name)  # This refuses a task that has no metrics.
    settings = with_task_defaults(settings, source, task, {})
    check_reachable(settings.metric, settings.required_score)
    selected = select_labelled(source, settings, task, recorded_validation.get("group", ()))
    recorded_names = record.get("label_names", [])
    if recorded_validation:
        label_names = settings.label_names or recorded_names
    else:
        label_names = validation_label_names(selected, settings.label_names, recorded_names)

    with open_labelled(selected, settings.model_copy(update={"label_names": label_names}), task, source.name) as rows:
        # A version that was validated on rows held out of its training table is measured on those rows again.
        if held_out_fraction := recorded_validation.get("fraction"):
            _, rows = rows.split(held_out_fraction)
        with measure(rows, challenger, Question(settings.metric, settings.positive_label, may_guess=False)) as scored:
            findings = scored.findings
        positive_label = scored.objective.positive_label
        warnings = [
            *_replaced_table_warnings(source, recorded_validation),
            *rows.labels.warnings,
            *majority_warnings(positive_label, count_true_labels(findings.confusion)),
            *scored.warnings,
        ]
        promotion = replace(
            promotion,
            metric=settings.metric,
            score=findings.metrics[settings.metric],
            warnings=log_warnings(warnings),
            positive_label=positive_label,
        )
        return promote_if_better(registered, promotion, rows, challenger, settings)


def promote_if_better(
    registered: RegisteredModel,
    promotion: Promotion,
    rows: LabelledRows,
    challenger: DeployedModel,
    settings: PromoteSettings | TrainSettings,
) -> Promotion:
    """Measures the version that has the alias, and moves the alias if the challenger beats it by "min_improvement".

    The challenger must first have any "required_score". If no version has the alias, that is all it needs.

    Args:
        registered: The registered model that both are versions of.
        promotion: The promotion so far, with the metric and the challenger's score.
        rows: The rows that the challenger's score is of.
        challenger: The version to promote.
        settings: The job's settings.
    """
    metric = str(promotion.metric)
    metric_name = describe_metric(metric, promotion.positive_label)
    required = settings.required_score
    if required is not None and improvement(metric, promotion.score, required) < -SCORE_TOLERANCE:
        bound = "at most" if is_lower_better(metric) else "at least"
        refusal = (
            f'Version {promotion.version} does not get the alias "{promotion.alias}": its {metric_name} is '
            f'{_describe_score(promotion.score)}, and "required_score" asks for {bound} {required:g}.'
        )
        return replace(promotion, warnings=[*promotion.warnings, *log_warnings([refusal])])
    if promotion.holder is None:
        return _move_alias(registered, promotion)
    current_model = _deploy_version(
        rows.rows.sparkSession, registered.uri(promotion.holder), settings.trust_remote_code
    )
    # The two versions may have their labels in opposite orders, or other positive labels.
    is_about_label = metric in POSITIVE_LABEL_METRICS
    question = Question(metric, promotion.positive_label if is_about_label else None, may_guess=False)
    with measure(rows, current_model, question) as scored:
        score_to_beat = scored.findings.metrics[metric]
    warnings = list(promotion.warnings)
    if current_model.task.columns.template != challenger.task.columns.template:
        warnings += log_warnings(
            [
                f"Version {promotion.holder} was not trained with the template of version {promotion.version}. Both "
                f"are measured on the text that version {promotion.version} reads."
            ]
        )
    warnings += log_warnings(scored.warnings)
    promotion = replace(promotion, holder_score=score_to_beat, warnings=warnings)
    direction = "Lower" if is_lower_better(metric) else "Higher"
    logger.info(
        f"{metric_name}: {_describe_score(promotion.score)} for version {promotion.version}, "
        f"{_describe_score(score_to_beat)} for version {promotion.holder}. {direction} is better."
    )
    gain = improvement(metric, promotion.score, score_to_beat)
    if gain > SCORE_TOLERANCE and gain >= settings.min_improvement - SCORE_TOLERANCE:
        return _move_alias(registered, promotion)
    logger.info(f'Version {promotion.holder} keeps the alias "{promotion.alias}".')
    return promotion


def _describe_score(score: float | None) -> str:
    return "undefined" if score is None else f"{score:.6g}"


def _move_alias(registered: RegisteredModel, promotion: Promotion, remember: bool = True) -> Promotion:
    """Moves the alias. With `remember`, the version that loses it is recorded, so that a rollback can find it."""
    registered.move_alias(promotion.alias, promotion.version, promotion.holder, remember)
    logger.info(f"models:/{registered.name}@{promotion.alias} is now version {promotion.version}.")
    return replace(promotion, promoted=True)


def _previous_version(registered: RegisteredModel, alias: str, current_version: int | None) -> int:
    """Returns the version that had the alias before `current_version`. Raises UsageError if none is recorded."""
    previous_version = (
        None if current_version is None else registered.previous_version_with_alias(current_version, alias)
    )
    if previous_version is None:
        raise UsageError(
            f'sparkhf knows of no version of "{registered.name}" that had the alias "{alias}" earlier. Name one with '
            '"version" and "force".'
        )
    return previous_version


def _deploy_version(spark: SparkSession, uri: str, trust_remote_code: bool) -> DeployedModel:
    return deploy_model(spark, ModelSettings(model=uri, trust_remote_code=trust_remote_code), {})


def _replaced_table_warnings(source: Input, recorded_validation: Mapping[str, Any]) -> list[str]:
    """Returns a warning if the table's version is not the commit that the model was validated on.

    A table that was created anew, or restored from a backup, has other commits under the same version numbers.
    """
    recorded_version = recorded_validation.get("version")
    if recorded_version is not None and source.version != recorded_version:
        return [
            f"The model was validated on version {recorded_version} of {source.name}, which can no longer be read, as "
            'after a VACUUM. Both models are measured on the rows that the table has now. "validation" names another.'
        ]
    recorded_timestamp = recorded_validation.get("timestamp")
    if not recorded_timestamp or not source.commit or source.commit.timestamp == recorded_timestamp:
        return []
    return [
        f"Version {source.version} of {source.name} has another time than the one that the model was validated on. If "
        'the table was replaced and not just copied, its rows may differ: name the right ones with "validation".'
    ]


def _read_validation_table(
    settings: PromoteSettings, record: Mapping[str, Any], uri: str
) -> tuple[Input, Mapping[str, Any]]:
    """Returns the table to compare the versions on, and what the model's record says about it.

    If the user named a table, the second is empty. Otherwise the table is the one that the model was validated on in
    training, at the version that it had then if that can still be read.
    """
    if settings.validation is not None:
        return read_input(job_session(settings.validation), settings.validation), {}
    recorded_validation = record.get("validation", {})
    table_name = recorded_validation.get("table")
    if not table_name:
        raise UsageError(f'{uri} has no record of a table that it was validated on. Name one with "validation".')
    table = Table(job_session(table_name), table_name)
    current = table.read()
    version = recorded_validation["version"]
    if version is None or version == current.version:
        return current, recorded_validation
    try:
        source = table.read(version)
        # The log may still have a version whose files are gone.
        source.rows.agg(sql.max(exact_column(source.rows.columns[0]).isNull())).collect()
    except (UsageError, PySparkException, Py4JJavaError):
        source = current
    return source, recorded_validation
