"""The hyperparameter search job. It runs trials on the same tokenized shards, and logs the best trial's model."""

from dataclasses import dataclass, replace
from typing import Any

from sparkhf.errors import UsageError, require
from sparkhf.log import logger
from sparkhf.settings.base import parse_settings
from sparkhf.settings.training import TuneSettings
from sparkhf.spark.jobs.train.job import finish
from sparkhf.spark.jobs.train.launch import loop_settings, shard
from sparkhf.spark.jobs.train.registration import run_parameters
from sparkhf.spark.jobs.train.setup import set_up
from sparkhf.spark.jobs.train.summary import TrainSummary
from sparkhf.spark.jobs.trials import TrialRunner
from sparkhf.tasks.objectives.metrics import describe_metric
from sparkhf.tracking.plots import plot_trial_curves
from sparkhf.tracking.run_logger import start_run
from sparkhf.tuning.search import Search, Trial
from sparkhf.tuning.space import SearchSpace


@dataclass(frozen=True)
class TrialSummary:
    """The result of one trial of a hyperparameter search.

    Attributes:
        number: The trial's number, counted from 0 in the order in which the trials started.
        settings: The trial's value for each setting that "search" names.
        status: "finished", "stopped" if it was ended early because other trials did better, or "failed".
        epochs: The epochs that the trial completed.
        score: The validation metric of the trial's best epoch, or None if no epoch has one. For a metric that needs
            generation, and so is not measured after each epoch, this is the loss.
        error: Why the trial failed, if it did.
        run_id: The trial's MLflow run, which is nested in the search's run.
    """

    number: int
    settings: dict[str, Any]
    status: str
    epochs: int
    score: float | None
    error: str | None
    run_id: str


@dataclass(frozen=True)
class TuneSummary(TrainSummary):
    """The result of `sparkhf.tune`.

    It also has every field of `TrainSummary`. Those describe the best trial, except that `run_id`, `seconds` and
    `warnings` are the whole search's, and `resumed_from` adds up the steps that all trials had saved before.

    Attributes:
        best: The best trial's value for each setting that "search" names.
        trials: The summary of each trial, in the order of their numbers.
    """

    best: dict[str, Any]
    trials: list[TrialSummary]


def run_tune(**given: Any) -> TuneSummary:
    """Runs the job with the settings that the user gave. `sparkhf.tune` describes them."""
    settings = parse_settings(TuneSettings, given)
    space = SearchSpace(settings)
    require("optuna", "A hyperparameter search", extra="tune")
    with set_up(settings) as setup:
        # Building these checks each of them, so that a wrong value is refused before any trial runs.
        checked_settings = [loop_settings(setup, overrides) for overrides in space.settings_to_check()]
        search_facts = ("search", space.run_key_facts(), settings.halving, settings.min_epochs)
        with (
            shard(setup, checked_settings[0], search_facts) as sharded,
            start_run(setup.experiment_id, sharded.key) as run_logger,
        ):
            search = Search(sharded.spec.run, space, setup.settings.metric, settings.halving, settings.min_epochs)
            trials = TrialRunner(setup, sharded, search, run_logger)
            trials.run(settings.parallel)
            ranking = search.ranking()
            if not ranking:
                # Nothing is worth keeping, and a later attempt that found these failures would not try again.
                (sharded.spec.run.path / "state.json").unlink()
                raise UsageError(f"All {len(search.trials)} trials failed. The first: {search.trials[0].error}")
            best_trial = ranking[0]
            best_spec = trials.training_spec(best_trial)
            logger.info(f"{trials.describe(best_trial)} is the best.")
            trial_summaries = [_summarize_trial(trials, trial) for trial in search.trials]
            _report_trials(trials, ranking, trial_summaries)
            run_logger.log_settings(run_parameters(setup, sharded.data, best_spec.settings))
            summary = finish(setup, replace(sharded, spec=best_spec), run_logger, trials.resumed_from)
    return TuneSummary(**vars(summary), best=space.settings_at(best_trial.point), trials=trial_summaries)


def _summarize_trial(trials: TrialRunner, trial: Trial) -> TrialSummary:
    return TrialSummary(
        number=trial.number,
        settings=trials.search.space.settings_at(trial.point),
        status=trial.status,
        epochs=len(trial.scores),
        score=trial.best_score,
        error=trial.error,
        run_id=trials.trial_loggers[trial.number].run_id,
    )


def _report_trials(trials: TrialRunner, ranking: list[Trial], summaries: list[TrialSummary]) -> None:
    """Logs the table of trials and the figure of their curves to MLflow, and warns of each trial that failed."""
    metric = ranking[0].metric
    failed = [trial for trial in trials.search.trials if trial.status == "failed"]
    curves = {trials.describe(trial): trial.scores for trial in ranking + failed}
    axis_title = describe_metric(metric, trials.training_spec(ranking[0]).objective.positive_label)
    trials.run_logger.log_search(_tabulate(summaries, metric), plot_trial_curves(curves, axis_title))
    trials.setup.warn(f"{trials.describe(trial)} failed. {trial.error}" for trial in failed)


def _tabulate(summaries: list[TrialSummary], metric: str) -> dict[str, list[Any]]:
    """Returns the columns of a table that has a row for each trial."""
    rows = [
        {
            "trial": summary.number,
            **summary.settings,
            "status": summary.status,
            "epochs run": summary.epochs,
            metric: summary.score,
            "error": summary.error,
        }
        for summary in summaries
    ]
    return {column: [row[column] for row in rows] for column in rows[0]}
