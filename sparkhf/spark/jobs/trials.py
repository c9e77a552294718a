"""Runs the trials of a hyperparameter search side by side, in the cluster's task slots.

Each trial is an ordinary training run, except that its ranks wait after each epoch for the driver's verdict on whether
to go on.
"""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

from sparkhf.distributed.shared_paths import remove_tree
from sparkhf.errors import RankError, UsageError, first_line
from sparkhf.log import logger
from sparkhf.spark.cluster.resources import scheduled_slots
from sparkhf.spark.cluster.session import is_local
from sparkhf.spark.jobs.train.launch import ShardedRun, loop_settings
from sparkhf.spark.jobs.train.registration import run_parameters
from sparkhf.spark.jobs.train.setup import TrainingSetup
from sparkhf.tasks.objectives.metrics import describe_metric
from sparkhf.tracking.run_logger import RunLogger
from sparkhf.training.checkpoints import TrainingState
from sparkhf.training.rank_entry import train_on_rank
from sparkhf.training.spec import TrainingSpec
from sparkhf.tuning.search import Search, Trial

POLL_SECONDS = 0.2
# A trial that loses a rank gets a second launch, because a lost executor is no fault of its settings. It gets no third,
# because a lack of memory is their fault, and comes again.
MAX_LAUNCHES = 2
MLFLOW_STATUS = {"finished": "FINISHED", "stopped": "FINISHED", "failed": "FAILED"}


class TrialRunner:
    """Launches a search's trials, has the search judge each of their epochs, and logs each trial as an MLflow run.

    Only the launches run in other threads. Optuna and MLflow are called from the thread that calls `run`.

    Attributes:
        run_logger: The logger of the search's MLflow run, in which the trials' runs are nested.
        launch: How each trial's ranks are started.
        specs: The training spec of each trial, by its number.
        trial_loggers: The logger of each trial's MLflow run, by its number.
        running: The future of each launch that is under way, by its trial's number.
        resumed_from: The steps that earlier attempts had saved, added up over all trials.
    """

    def __init__(self, setup: TrainingSetup, sharded: ShardedRun, search: Search, run_logger: RunLogger) -> None:
        self.setup = setup
        self.sharded = sharded
        self.search = search
        self.run_logger = run_logger
        self.launch = setup.launch
        self.specs: dict[int, TrainingSpec] = {}
        self.trial_loggers: dict[int, RunLogger] = {}
        self.running: dict[int, Future[None]] = {}
        self.resumed_from = sum(search.trial_folder(trial).state().step for trial in search.trials)

    def run(self, max_parallel: int | None) -> None:
        """Runs trials until all have ended, as many at once as the task slots and `max_parallel` allow."""
        search = self.search
        interrupted = [trial for trial in search.trials if trial.status == "running"]
        remaining = len(interrupted) + search.space.trial_count - len(search.trials)
        parallel = self._plan_parallelism(remaining, max_parallel)
        logger.info(
            f"The search has {remaining} trial(s) to run, {parallel} at a time, on {self.sharded.data.rows:,} rows."
        )
        # Trials that ended in an earlier attempt are logged again, so that this attempt's MLflow run has them all.
        for trial in search.trials:
            if trial.status != "running":
                self._end_mlflow_run(trial)
        with ThreadPoolExecutor(parallel) as pool:
            try:
                while True:
                    self._start_trials(pool, parallel, interrupted)
                    if not self.running:
                        return
                    time.sleep(POLL_SECONDS)
                    for number in list(self.running):
                        self._poll(search.trials[number])
            finally:
                self._interrupt_running_trials()

    def training_spec(self, trial: Trial) -> TrainingSpec:
        """Returns the trial's training spec: the search's, with the trial's settings and its own folder."""
        if trial.number not in self.specs:
            self.specs[trial.number] = self._build_training_spec(trial)
        return self.specs[trial.number]

    def describe(self, trial: Trial) -> str:
        """Returns the trial's name for logs and for MLflow, such as "Trial 2 (learning_rate 5e-05, epochs 4)"."""
        settings = [
            f"{name} {value:.3g}" if isinstance(value, float) else f"{name} {value}"
            for name, value in self.search.space.settings_at(trial.point).items()
        ]
        return f"Trial {trial.number} ({', '.join(settings)})"

    def _build_training_spec(self, trial: Trial) -> TrainingSpec:
        setup = self.setup
        overrides = self.search.space.settings_at(trial.point)
        objective = self.sharded.spec.objective
        if "class_weights" in overrides:
            trial_settings = setup.settings.model_copy(update=overrides)
            objective = self.sharded.data.build_objective(trial_settings, setup.parts.config, setup.task)
        return replace(
            self.sharded.spec,
            run=self.search.trial_folder(trial),
            settings=loop_settings(setup, overrides),
            objective=objective,
            is_trial=True,
        )

    def _plan_parallelism(self, remaining: int, max_parallel: int | None) -> int:
        """Returns how many trials run at once. In local mode, it also divides the launch's threads among them."""
        launch = self.setup.launch
        cluster_capacity = scheduled_slots(self.setup.spark) // launch.workers
        parallel = max(1, min(cluster_capacity, remaining, max_parallel or remaining))
        if is_local(self.setup.spark):
            self.launch = replace(launch, threads=launch.threads // parallel or 1)
        return parallel

    def _start_trials(self, pool: ThreadPoolExecutor, parallel: int, interrupted: list[Trial]) -> None:
        """Starts trials until `parallel` are running. It takes them out of `interrupted` before it adds new ones."""
        while len(self.running) < parallel:
            trial = interrupted.pop(0) if interrupted else self.search.new_trial()
            if trial is None:
                return
            self._start_mlflow_run(trial)
            self.running[trial.number] = pool.submit(self._fit, self.training_spec(trial), len(trial.scores))

    def _interrupt_running_trials(self) -> None:
        for number in self.running:
            # Removing the attempt's folder stops the trial's ranks.
            remove_tree(self.specs[number].run.attempt)
            with suppress(UsageError):
                self.trial_loggers[number].end_trial("interrupted", mlflow_status="KILLED")

    def _fit(self, spec: TrainingSpec, judged_epochs: int) -> None:
        """Trains a trial in a thread of the pool, and returns when its ranks have ended.

        `judged_epochs` counts the trial's epochs that an earlier attempt has judged, and has let it go on from.
        """
        run = spec.run
        run.path.mkdir(exist_ok=True)
        run.attempt.mkdir()
        run.send_verdict(judged_epochs, should_continue=True)
        for launches_left in reversed(range(MAX_LAUNCHES)):
            message_folder = run.attempt / f"ranks-{launches_left}"
            message_folder.mkdir()
            try:
                if not run.state().finished:
                    self.launch.run(self.setup.spark, partial(train_on_rank, spec), message_folder)
                return
            except RankError:
                if not launches_left:
                    raise

    def _poll(self, trial: Trial) -> None:
        """Judges a running trial's new epoch if it has one, and ends the trial if its launch has ended."""
        spec = self.specs[trial.number]
        if not self.search.run.attempt.exists():
            raise UsageError(
                "Another search with the same data and settings took this one over, or its folder is gone."
            )
        # This is asked first, so that the state that is read for an ended launch is its last.
        has_ended = self.running[trial.number].done()
        state = spec.run.state()
        has_new_epoch = len(state.epochs) > len(trial.scores)
        if has_new_epoch and spec.run.attempt.exists():
            self._judge_epoch(trial, state)
        if has_ended:
            self._end_trial(trial)

    def _judge_epoch(self, trial: Trial, state: TrainingState) -> None:
        """Tells the trial's ranks whether to go on after their new epoch, and logs that epoch."""
        spec = self.specs[trial.number]
        self.search.judge(trial, state)
        spec.run.send_verdict(len(trial.scores), should_continue=trial.status == "running")
        score = "undefined" if trial.scores[-1] is None else f"{trial.scores[-1]:.4f}"
        metric = describe_metric(trial.metric, spec.objective.positive_label)
        logger.info(f"{self.describe(trial)}, epoch {len(trial.scores)}: validation {metric} {score}")
        with suppress(UsageError):  # A passing fault of the tracking server does not end the search.
            self.trial_loggers[trial.number].log_curves(state, spec.epoch_steps)

    def _end_trial(self, trial: Trial) -> None:
        """Records the outcome of a trial whose launch has ended, and frees its disk space."""
        error = self._why_launch_failed(self.running[trial.number])
        if trial.status == "running":
            self.search.end(trial, "failed" if error else "finished", error)
        del self.running[trial.number]
        self.search.delete_unneeded_files()
        self._end_mlflow_run(trial)
        reason = "Others did better." if trial.status == "stopped" else (trial.error or "")
        logger.info(f"{self.describe(trial)} {trial.status} after {len(trial.scores)} epoch(s). {reason}".strip())

    def _why_launch_failed(self, future: Future[None]) -> str | None:
        """Returns the error of a launch that has ended, in one line, or None if it succeeded."""
        try:
            future.result()
        except (UsageError, RankError) as failure:
            # If Spark itself is gone, this raises, and the trial stays as it is for the next attempt.
            self.setup.spark.range(1).count()
            message = str(failure.args[0])  # This leaves out the rank's output.
            return message.strip().splitlines()[-1] if "Traceback" in message else first_line(failure)
        return None

    def _start_mlflow_run(self, trial: Trial) -> RunLogger:
        """Starts the trial's MLflow run and logs its settings, unless that has been done. Returns the run's logger."""
        if trial.number not in self.trial_loggers:
            trial_logger = self.run_logger.start_trial(self.describe(trial))
            self.trial_loggers[trial.number] = trial_logger
            trial_logger.log_settings(run_parameters(self.setup, self.sharded.data, self.training_spec(trial).settings))
        return self.trial_loggers[trial.number]

    def _end_mlflow_run(self, trial: Trial) -> None:
        """Logs the rest of the trial's curves, and ends its MLflow run."""
        spec = self.training_spec(trial)
        trial_logger = self._start_mlflow_run(trial)
        trial_logger.log_curves(spec.run.state(), spec.epoch_steps)
        trial_logger.end_trial(trial.status, MLFLOW_STATUS[trial.status])
