"""The training job, step by step."""

import time
from typing import Any

from sparkhf.settings.base import parse_settings
from sparkhf.settings.training import TrainSettings
from sparkhf.spark.jobs.train.launch import ShardedRun, loop_settings, run_ranks, shard
from sparkhf.spark.jobs.train.measuring import measure_best_model
from sparkhf.spark.jobs.train.registration import register, run_parameters
from sparkhf.spark.jobs.train.setup import TrainingSetup, set_up
from sparkhf.spark.jobs.train.summary import TrainSummary
from sparkhf.tracking.run_logger import RunLogger, start_run


def run_train(**given: Any) -> TrainSummary:
    """Runs the training job with the settings that the user gave. `sparkhf.train` describes them."""
    with (
        set_up(parse_settings(TrainSettings, given)) as setup,
        shard(setup, loop_settings(setup)) as sharded,
        start_run(setup.experiment_id, sharded.key) as run_logger,
    ):
        resumed_from = sharded.spec.run.state().step
        run_logger.log_settings(run_parameters(setup, sharded.data, sharded.spec.settings))
        run_ranks(setup, sharded, run_logger)
        return finish(setup, sharded, run_logger, resumed_from)


def finish(setup: TrainingSetup, sharded: ShardedRun, run_logger: RunLogger, resumed_from: int) -> TrainSummary:
    """Measures and registers the best model of a run whose ranks have ended, and returns the job's summary."""
    data = sharded.data
    spec = sharded.spec
    with measure_best_model(setup, spec, data.validation) as model:
        registration = register(setup, data, spec, model, run_logger)
    scored = model.scored
    state = spec.run.state()
    return TrainSummary(
        model_uri=registration.model_uri,
        version=registration.version,
        run_id=run_logger.run_id,
        metrics=scored.findings.metrics,
        promotion=registration.promotion,
        labels=data.label_names(spec.objective),
        rows=sharded.counts["rows"],
        validation_rows=scored.count,
        unlabelled=data.unlabelled,
        errors=data.rows_without_input + sharded.counts["errors"] + scored.errors,
        truncated=sharded.counts["truncated"] + scored.truncated,
        epochs=len(state.epochs),
        best_epoch=state.best_epoch,
        steps=state.step,
        resumed_from=resumed_from,
        launcher=setup.launch.launcher,
        workers=setup.launch.workers,
        precision=state.precision,
        bytes_sent=state.bytes_sent,
        rows_per_second=state.rows_per_second and round(state.rows_per_second, 2),
        seconds=round(time.monotonic() - setup.started, 1),
        warnings=setup.warnings,
        task=setup.task.name,
        positive_label=scored.objective.positive_label,
        threshold=model.threshold,
    )
