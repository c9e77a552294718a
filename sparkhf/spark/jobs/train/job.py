"""The training job: shard the rows, run the ranks, then measure, log, register and promote the best model."""

from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from sparkhf.errors import UsageError
from sparkhf.log import logger
from sparkhf.progress import progress
from sparkhf.settings.base import parse_settings
from sparkhf.settings.training import TrainSettings
from sparkhf.spark.jobs.train.training_job import TrainingJob, TrainSummary
from sparkhf.tracking.run_logger import RunLogger
from sparkhf.training.rank_entry import train_on_rank
from sparkhf.training.spec import TrainingSpec


def train(model: Any = None, **settings: Any) -> TrainSummary:
    """Fine-tunes `model` on `input`, a labelled table or DataFrame, and logs the best epoch's model to MLflow.

    The settings are those of `sparkhf train --help`, with underscores.
    """
    with ExitStack() as stack:
        job = TrainingJob(
            parse_settings(TrainSettings, settings if model is None else {"model": model, **settings}), stack
        )
        spec = job.shard(job.loop())
        run_logger = job.open_logbook()
        resumed_from = spec.run.state().step
        run_logger.log_settings(job.described(spec.settings))
        _fit(job, spec, run_logger)
        return job.finish(spec, run_logger, resumed_from)


def _fit(job: TrainingJob, spec: TrainingSpec, run_logger: RunLogger) -> None:
    """Runs the ranks, and meanwhile passes their news on to the user and to MLflow."""
    seen = spec.run.state()
    settings = spec.settings
    data = job.data
    launch = job.launch

    def follow() -> int:
        nonlocal seen
        state = spec.run.reported_progress() or seen
        for number, metrics in enumerate(state.epochs[len(seen.epochs) :], len(seen.epochs) + 1):
            overall = (
                f"{name} {value:.4f}" for name, value in metrics.items() if "/" not in name and value is not None
            )
            logger.info(f"Epoch {number}: validation {', '.join(overall)}")
        seen = state
        with suppress(UsageError):  # A tracking server's hiccup does not end the run: the next call sends it all.
            run_logger.log_curves(state, spec.epoch_steps)
        return state.rows

    def note() -> str:
        return "" if seen.loss is None else f"loss {seen.loss:.4f}"

    logger.info(
        f"Training on {data.rows:,} rows, validating on {data.validation_rows:,}; {data.unlabelled:,} are "
        f"unlabelled. Each of {launch.workers} worker(s) ({launch.launcher}, {launch.threads} thread(s)) takes "
        f"{settings.batch_size / launch.workers:.3g} of a step's {settings.batch_size} rows."
    )
    if seen.step:
        logger.info(f"Going on from the checkpoint at step {seen.step:,} of {spec.steps:,}.")
    if not seen.finished:
        total = len(spec.training) * settings.epochs
        with progress("Training", total, follow, note, starts_late=True):
            launch.run(job.spark, partial(train_on_rank, spec), spec.run.attempt)
    run_logger.log_curves(spec.run.state(), spec.epoch_steps)
