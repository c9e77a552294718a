"""The search job: trials side by side in the cluster's slots, each a training run on the same shards."""

import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sparkhf.errors import RankError, UsageError, first_line, require
from sparkhf.log import logger
from sparkhf.settings.base import parse_settings
from sparkhf.settings.training import TuneSettings
from sparkhf.spark.cluster.resources import scheduled_slots
from sparkhf.spark.cluster.session import is_local
from sparkhf.spark.jobs.train.job import finish
from sparkhf.spark.jobs.train.launch import ShardedRun, loop_settings, shard
from sparkhf.spark.jobs.train.registration import run_parameters
from sparkhf.spark.jobs.train.setup import TrainingSetup, set_up
from sparkhf.spark.jobs.train.summary import TrainSummary
from sparkhf.tracking.plots import plot_trial_curves
from sparkhf.tracking.run_logger import RunLogger, start_run
from sparkhf.training.rank_entry import train_on_rank
from sparkhf.training.spec import TrainingSpec
from sparkhf.tuning.search import Search, Trial
from sparkhf.tuning.space import SearchSpace

SECONDS_BETWEEN_LOOKS = 0.2
# A lost executor is no fault of a trial's settings; a lack of memory is, and comes again.
TRIES = 2
MLFLOW_STATUS = {"finished": "FINISHED", "stopped": "FINISHED", "failed": "FAILED"}


@dataclass(frozen=True)
class TrialSummary:
    number: int
    settings: dict[str, Any]
    status: str
    epochs: int
    score: float | None
    error: str | None
    run_id: str


@dataclass(frozen=True)
class TuneSummary(TrainSummary):
    best: dict[str, Any]
    trials: list[TrialSummary]


def run_tune(**given: Any) -> TuneSummary:
    """Runs the job with the settings that the user gave. `sparkhf.tune` describes them."""
    asked = parse_settings(TuneSettings, given)
    space = SearchSpace(asked)
    require("optuna", "A search", extra="tune")
    with set_up(asked) as setup:
        loops = [loop_settings(setup, corner) for corner in space.corners()]  # Each is checked before any trial runs.
        search_facts = ("search", space.facts(), asked.halving, asked.min_epochs)
        with (
            shard(setup, loops[0], search_facts) as sharded,
            start_run(setup.experiment_id, sharded.key) as run_logger,
        ):
            search = Search(sharded.spec.run, space, setup.settings.metric, asked.halving, asked.min_epochs)
            trials = Trials(setup, sharded, search, run_logger)
            trials.run(asked.parallel)
            if not (ranking := search.ranking()):
                # Nothing is worth keeping, and a run that finds these failures would not try again.
                (sharded.spec.run.path / "state.json").unlink()
                raise UsageError(f"All {len(search.trials)} trials failed. The first: {search.trials[0].error}")
            best = trials.spec(ranking[0])
            summaries = trials.report(ranking)
            run_logger.log_settings(run_parameters(setup, sharded.data, best.settings))
            summary = finish(setup, replace(sharded, spec=best), run_logger, trials.resumed_from)
    return TuneSummary(**vars(summary), best=space.settings_at(ranking[0].point), trials=summaries)


class Trials:
    """Only the launches run in threads. Optuna and MLflow are called from this one."""

    def __init__(self, setup: TrainingSetup, sharded: ShardedRun, search: Search, run_logger: RunLogger) -> None:
        self.setup = setup
        self.sharded = sharded
        self.search = search
        self.run_logger = run_logger
        self.recipes: dict[int, TrainingSpec] = {}
        self.books: dict[int, RunLogger] = {}
        self.running: dict[int, Future[None]] = {}
        self.resumed_from = sum(search.folder(trial).state().step for trial in search.trials)

    def spec(self, trial: Trial) -> TrainingSpec:
        if trial.number not in self.recipes:
            setup = self.setup
            shared = self.sharded.spec
            own = self.search.space.settings_at(trial.point)
            objective = shared.objective
            if "class_weights" in own:
                objective = self.sharded.data.build_objective(
                    setup.settings.model_copy(update=own), setup.parts.config, setup.task
                )
            changes: Any = {
                "run": self.search.folder(trial),
                "settings": loop_settings(setup, own),
                "objective": objective,
            }
            self.recipes[trial.number] = replace(shared, **changes, is_trial=True)
        return self.recipes[trial.number]

    def run(self, most: int | None) -> None:
        setup = self.setup
        search = self.search
        launch = self.setup.launch
        waiting = [trial for trial in search.trials if trial.status == "running"]
        left = len(waiting) + search.space.trials - len(search.trials)
        at_once = max(1, min(scheduled_slots(setup.spark) // launch.workers, left, most or left))
        self.launch = replace(launch, threads=launch.threads // at_once or 1) if is_local(setup.spark) else launch
        logger.info(f"The search has {left} trial(s) to run, {at_once} at a time, on {self.sharded.data.rows:,} rows.")
        for trial in search.trials:
            if trial.status != "running":
                self._close_book(trial)
        with ThreadPoolExecutor(at_once) as pool:
            try:
                while True:
                    while len(self.running) < at_once and (new := waiting.pop(0) if waiting else search.new_trial()):
                        self._book(new)
                        self.running[new.number] = pool.submit(self._fit, self.spec(new), len(new.scores))
                    if not self.running:
                        return
                    time.sleep(SECONDS_BETWEEN_LOOKS)
                    for number in list(self.running):
                        self._follow(search.trials[number])
            finally:
                for number in self.running:
                    shutil.rmtree(self.recipes[number].run.attempt, ignore_errors=True)  # calls its ranks off
                    with suppress(UsageError):
                        self.books[number].end_trial("interrupted", "KILLED")

    def _fit(self, spec: TrainingSpec, judged: int) -> None:
        run = spec.run
        run.path.mkdir(exist_ok=True)
        run.attempt.mkdir()
        run.send_verdict(judged, True)
        for tries_left in reversed(range(TRIES)):
            (notes := run.attempt / f"ranks-{tries_left}").mkdir()
            try:
                if not run.state().finished:
                    self.launch.run(self.setup.spark, partial(train_on_rank, spec), notes)
                return
            except RankError:
                if not tries_left:
                    raise

    def _follow(self, trial: Trial) -> None:
        spec = self.recipes[trial.number]
        launched = self.running[trial.number]
        search = self.search
        if not search.run.attempt.exists():
            raise UsageError(
                "Another search with the same data and settings took this one over, or its folder is gone."
            )
        has_ended = launched.done()  # before the state is read, which is then the last
        if len((state := spec.run.state()).epochs) > len(trial.scores) and spec.run.attempt.exists():
            search.judge(trial, state)
            spec.run.send_verdict(len(trial.scores), trial.status == "running")
            score = "undefined" if trial.scores[-1] is None else f"{trial.scores[-1]:.4f}"
            logger.info(f"{self._name(trial)}, epoch {len(trial.scores)}: validation {trial.metric} {score}")
            with suppress(UsageError):  # A tracking server's hiccup does not end the search.
                self.books[trial.number].log_curves(state, spec.epoch_steps)
        if not has_ended:
            return
        try:
            launched.result()
            error = None
        except (UsageError, RankError) as failure:
            # If Spark itself is gone, this raises, and the trial stays as it is for the next attempt.
            self.setup.spark.range(1).count()
            message = str(failure.args[0])  # This leaves out the rank's output.
            error = message.strip().splitlines()[-1] if "Traceback" in message else first_line(failure)
        if trial.status == "running":
            search.end(trial, "failed" if error else "finished", error)
        del self.running[trial.number]
        search.tidy()
        self._close_book(trial)
        why = "Others did better." if trial.status == "stopped" else trial.error or ""
        logger.info(f"{self._name(trial)} {trial.status} after {len(trial.scores)} epoch(s). {why}".strip())

    def _name(self, trial: Trial) -> str:
        own = self.search.space.settings_at(trial.point).items()
        shown = (f"{name} {value:.3g}" if isinstance(value, float) else f"{name} {value}" for name, value in own)
        return f"Trial {trial.number} ({', '.join(shown)})"

    def _book(self, trial: Trial) -> RunLogger:
        if trial.number not in self.books:
            self.books[trial.number] = self.run_logger.start_trial(self._name(trial), self.sharded.key)
            self.books[trial.number].log_settings(
                run_parameters(self.setup, self.sharded.data, self.spec(trial).settings)
            )
        return self.books[trial.number]

    def _close_book(self, trial: Trial) -> None:
        spec = self.spec(trial)
        book = self._book(trial)
        book.log_curves(spec.run.state(), spec.epoch_steps)
        book.end_trial(trial.status, MLFLOW_STATUS[trial.status])

    def report(self, ranking: list[Trial]) -> list[TrialSummary]:
        """Also logs the table and the picture."""
        space = self.search.space
        metric = ranking[0].metric
        logger.info(f"{self._name(ranking[0])} is the best.")
        summaries = [
            TrialSummary(
                *(trial.number, space.settings_at(trial.point), trial.status, len(trial.scores)),
                *(trial.best_score, trial.error, self.books[trial.number].run_id),
            )
            for trial in self.search.trials
        ]
        lines = [
            {"trial": one.number, **one.settings, "status": one.status, "epochs run": one.epochs} for one in summaries
        ]
        table = {name: [line[name] for line in lines] for name in lines[0]}
        table |= {metric: [one.score for one in summaries], "error": [one.error for one in summaries]}
        failed = [trial for trial in self.search.trials if trial.status == "failed"]
        curves = {self._name(trial): trial.scores for trial in (*ranking, *failed)}
        self.run_logger.log_search(table, plot_trial_curves(curves, metric))
        self.setup.warn(f"{self._name(trial)} failed. {trial.error}" for trial in failed)
        return summaries
