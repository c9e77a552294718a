"""What a training job leaves in MLflow: the run's parameters, the logged model, its version and its alias."""

from dataclasses import dataclass
from typing import Any

from sparkhf.errors import UsageError
from sparkhf.settings.training import LoopSettings
from sparkhf.spark.jobs.promote import Promotion, promote_if_better
from sparkhf.spark.jobs.train.data import TrainingData
from sparkhf.spark.jobs.train.measuring import MeasuredModel
from sparkhf.spark.jobs.train.setup import TrainingSetup
from sparkhf.tracking.run_logger import RunLogger
from sparkhf.training.spec import TrainingSpec


@dataclass(frozen=True)
class Registration:
    """Where the trained model is to be found. It has a `version` only if the job was told to register it."""

    model_uri: str
    version: int | None = None
    promotion: Promotion | None = None


def run_parameters(setup: TrainingSetup, data: TrainingData, loop: LoopSettings) -> dict[str, Any]:
    """Returns the settings as they were used, with "auto" and the defaults settled, and without the token."""
    used = {
        "model": setup.model.name,
        "task": setup.task.name,
        "max_length": setup.max_length,
        "problem": data.training.labels.problem,
        **setup.tables.describe(),
        "launcher": setup.launch.launcher,
        "workers": setup.launch.workers,
        **loop.model_dump(),
    }
    return {**setup.settings.model_dump(by_alias=True, exclude={"token", "tokenizer", *used}), **used}


def register(
    setup: TrainingSetup, data: TrainingData, spec: TrainingSpec, model: MeasuredModel, run_logger: RunLogger
) -> Registration:
    """Logs the model and its metrics. If the settings ask for it, also registers the model and tries to promote it."""
    best_step = spec.run.state().best_epoch * spec.epoch_steps
    findings = model.scored.findings
    run_logger.log_result(findings.metrics, findings.confusion, best_step)
    run_logger.log_decision(findings.metrics, findings.curves, model.scored.objective.positive_label, model.threshold)
    logged_uri = run_logger.log_model(model.folder, spec.model, _training_record(setup, data))
    registered = setup.registered_model
    if registered is None:
        return Registration(logged_uri)
    version = registered.add_version(logged_uri)
    return Registration(registered.uri(version), version, _promote(setup, data, model, version))


def _training_record(setup: TrainingSetup, data: TrainingData) -> dict[str, Any]:
    """Returns what `promote` needs to measure another model just as this one was. It is stored with the model."""
    labels = data.validation.labels
    return {
        **setup.settings.model_dump(include={"column", "label", "metric"}),
        "label_names": labels.given_names,
        "problem": labels.problem,
        "minus_one": labels.minus_one,
        "validation": setup.tables.validation_record(),
    }


def _promote(setup: TrainingSetup, data: TrainingData, model: MeasuredModel, version: int) -> Promotion | None:
    settings = setup.settings
    registered = setup.registered_model
    if registered is None or settings.promote is None:
        return None
    candidate = Promotion(
        promoted=False,
        alias=settings.promote,
        model_uri=registered.uri(version),
        version=version,
        holder=registered.version_with_alias(settings.promote),
        metric=settings.metric,
        score=model.scored.findings.metrics[settings.metric],
        positive_label=model.scored.objective.positive_label,
    )
    try:
        promotion = promote_if_better(registered, candidate, data.validation, model.deployed, settings)
    except UsageError as error:
        # The version stands registered. A failed job would be tried again, and would register it twice.
        setup.warn([f"Version {version} is registered but not promoted. {error}"])
        return candidate
    # They have been logged already.
    setup.warnings.extend(warning for warning in promotion.warnings if warning not in setup.warnings)
    return promotion
