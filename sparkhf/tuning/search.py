"""The state of a hyperparameter search: which settings are tried next, and which trials stop early.

Optuna decides both. It stops (prunes) trials by successive halving, which compares them at certain numbers of epochs,
called *rungs*, and lets only the best go on.
"""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from sparkhf.distributed.messages import read_message
from sparkhf.distributed.shared_paths import remove_tree
from sparkhf.errors import UsageError
from sparkhf.tasks.objectives.metrics import is_lower_better
from sparkhf.training.checkpoints import RunFolder, TrainingState
from sparkhf.tuning.space import SearchSpace

# This is the version of a search's state.json.
FORMAT_VERSION = 1
Status = Literal["running", "finished", "stopped", "failed"]


@dataclass
class Trial:
    """One training run of a search. Its fields are stored, under their names, in the search's state.json.

    Attributes:
        number: The trial's number, from 0.
        point: The trial's point in the search space. `SearchSpace.settings_at` turns it into settings.
        status: How the trial stands. A "stopped" trial was pruned, and one that was interrupted is still "running".
        scores: The validation metric after each epoch that has been judged, or None where it is undefined.
        metric: The name of that metric.
        error: Why the trial failed, if it did.
    """

    number: int
    point: dict[str, Any]
    status: Status = "running"
    scores: list[float | None] = field(default_factory=list)
    metric: str = "loss"
    error: str | None = None

    @property
    def best_score(self) -> float | None:
        """The score of the best epoch, or None if no epoch has a score."""
        scores = [score for score in self.scores if score is not None]
        choose_best = min if is_lower_better(self.metric) else max
        return choose_best(scores, default=None)

    def cost(self, epochs: int | None = None) -> float:
        """Returns the best score of the first `epochs` epochs, or of all, with a sign that makes lower better.

        The best epoch counts, and not the last, since its model is the one that would be kept.
        """
        sign = 1 if is_lower_better(self.metric) else -1
        return min((sign * score for score in self.scores[:epochs] if score is not None), default=math.inf)


class Search:
    """The trials of a search, and the Optuna study that samples and prunes them. It resumes an interrupted search.

    The trials are saved as state.json in the run's folder, and the study is rebuilt from that file. Optuna's storages
    do not serve, because they need a database or a file to append to, and a mounted object store offers neither.

    Args:
        run: The folder of the whole search.
        space: The settings to search.
        metric: The validation metric by which trials are compared.
        halving: One trial in this many survives a rung. With 1, no trial is stopped.
        min_epochs: The number of epochs at the first rung.

    Attributes:
        trials: The trials that have been started. A trial's number is its index.
        optuna_trials: Optuna's trial for each of those.
        grid: The points to try, in order. It is empty if Optuna samples them.
    """

    def __init__(self, run: RunFolder, space: SearchSpace, metric: str, halving: int, min_epochs: int) -> None:
        self.run = run
        self.space = space
        self.metric = metric
        self.halving = halving
        self.rungs = {min_epochs * halving**power for power in range(32)} if halving > 1 else set()
        self.trials = _load_trials(run)
        # The seed moves on with the trials, or else a resumed search would draw its first points again.
        seed = (space.seed + len(self.trials)) % 2**32
        self.study = _create_study(seed, halving, min_epochs)
        self.grid = space.grid() if space.is_grid else []
        self.optuna_trials: list[Any] = []
        for trial in self.trials:
            self._replay(trial)

    def trial_folder(self, trial: Trial) -> RunFolder:
        """Returns the folder of a trial's training run.

        The trial's attempt folder lies in the search's. So another search that takes this one over, and removes that
        folder, also stops the trial's ranks.
        """
        attempt = self.run.attempt
        return RunFolder(self.run.path / f"trial-{trial.number}", attempt / f"trial-{trial.number}-{attempt.name}")

    def new_trial(self) -> Trial | None:
        """Adds a trial at the next point and returns it, or returns None if the search has all of its trials."""
        number = len(self.trials)
        if number >= self.space.trial_count:
            return None
        point = self._ask_optuna(self.grid[number] if self.grid else None)
        trial = Trial(number, point)
        self.trials.append(trial)
        self._save()
        return trial

    def judge(self, trial: Trial, state: TrainingState) -> None:
        """Records the score of the trial's new epoch, if `state` has one, and stops the trial if others do better."""
        if len(state.epochs) <= len(trial.scores):
            return
        trial.metric = state.epoch_metric(self.metric)
        trial.scores = [metrics[trial.metric] for metrics in state.epochs]
        should_stop = self._report_epoch(trial, len(trial.scores)) or self._is_beaten_already(trial)
        if should_stop and not state.finished:
            self.end(trial, "stopped")
        self._save()

    def end(self, trial: Trial, status: Status, error: str | None = None) -> None:
        """Records how a trial ended, in the study and in state.json."""
        trial.status = status
        trial.error = error
        self._tell_optuna(trial)
        self._save()

    def ranking(self) -> list[Trial]:
        """Returns the trials that have ended with a model, with the best first."""
        return sorted((trial for trial in self.trials if trial.status in ("finished", "stopped")), key=Trial.cost)

    def delete_unneeded_files(self) -> None:
        """Deletes the checkpoints and the models of the trials that have ended, except the best trial's model."""
        best_trial = next(iter(self.ranking()), None)
        for trial in self.trials:
            if trial.status == "running":
                continue
            folder = self.trial_folder(trial)
            name_to_keep = folder.state().best if trial is best_trial else None
            for saved in folder.path.glob("saved-*"):
                if saved.name != name_to_keep:
                    remove_tree(saved)

    def _replay(self, trial: Trial) -> None:
        """Tells the new study all that is known of a trial from an earlier attempt."""
        self._ask_optuna(trial.point)
        for epochs in range(1, len(trial.scores) + 1):
            self._report_epoch(trial, epochs)
        if trial.status != "running":
            self._tell_optuna(trial)

    def _ask_optuna(self, point: dict[str, Any] | None) -> dict[str, Any]:
        """Starts a trial in the study, at `point` or else at a sampled point, and returns its point."""
        if point is not None:
            self.study.enqueue_trial(point)
        optuna_trial = self.study.ask(self.space.distributions())
        self.optuna_trials.append(optuna_trial)
        return dict(optuna_trial.params)

    def _report_epoch(self, trial: Trial, epochs: int) -> bool:
        """Reports the trial's cost after that many epochs to Optuna, and returns whether Optuna would prune it."""
        optuna_trial = self.optuna_trials[trial.number]
        optuna_trial.report(trial.cost(epochs), step=epochs)
        return bool(optuna_trial.should_prune())

    def _is_beaten_already(self, trial: Trial) -> bool:
        """Returns whether the trial is at a rung where it is sure to be outdone, counting trials that are behind it.

        Optuna lets the first trial at a rung pass. But a cost never rises, so a running trial that is better after
        fewer epochs will be better at the rung too.
        """
        epochs = len(trial.scores)
        if epochs not in self.rungs:
            return False
        cost = trial.cost()
        costs_at_rung = []
        for other in self.trials:
            has_reached_rung = len(other.scores) >= epochs
            will_be_better = other.status == "running" and other.cost() < cost
            if has_reached_rung or will_be_better:
                costs_at_rung.append(other.cost(epochs))
        better_trials = sum(other_cost < cost for other_cost in costs_at_rung)
        survivors = max(1, len(costs_at_rung) // self.halving)
        return better_trials >= survivors

    def _tell_optuna(self, trial: Trial) -> None:
        """Ends a trial in the study."""
        from optuna.trial import TrialState

        if trial.status == "stopped":
            self.study.tell(trial.number, state=TrialState.PRUNED)
        else:
            # A failure counts as the worst result, so that the sampler keeps away from it.
            self.study.tell(trial.number, trial.cost() if trial.status == "finished" else math.inf)

    def _save(self) -> None:
        self.run.write_state_file({"format": FORMAT_VERSION, "trials": [asdict(trial) for trial in self.trials]})


def _load_trials(run: RunFolder) -> list[Trial]:
    """Returns the trials that earlier attempts at the search have saved."""
    saved = read_message(run.path / "state.json") or {"format": FORMAT_VERSION, "trials": []}
    if saved["format"] > FORMAT_VERSION:
        raise UsageError(f"The search in {run.path} has format {saved['format']}, from a newer sparkhf. Upgrade.")
    return [Trial(**fields) for fields in saved["trials"]]


def _create_study(seed: int, halving: int, min_epochs: int) -> Any:
    """Returns an empty Optuna study in memory, without the log line that Optuna would write about it."""
    import optuna

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=5)
    pruner: optuna.pruners.BasePruner
    if halving > 1:
        pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=min_epochs, reduction_factor=halving)
    else:
        pruner = optuna.pruners.NopPruner()
    study = optuna.create_study(sampler=sampler, pruner=pruner)
    optuna.logging.set_verbosity(verbosity)
    return study
