"""A search's trials: which settings come next, and which trials stop. Optuna decides both."""

import math
import shutil
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from sparkhf.distributed.messages import read_message, write_message
from sparkhf.errors import UsageError
from sparkhf.tasks.objectives.metrics import LOWER_IS_BETTER
from sparkhf.training.checkpoints import RunFolder, TrainingState
from sparkhf.tuning.space import SearchSpace

FORMAT_VERSION = 1
Status = Literal["running", "finished", "stopped", "failed"]


@dataclass
class Trial:
    number: int
    point: dict[str, Any]
    status: Status = "running"
    scores: list[float | None] = field(default_factory=list)  # of the epochs that have been judged
    metric: str = "loss"
    error: str | None = None

    @property
    def best_score(self) -> float | None:
        scores = [score for score in self.scores if score is not None]
        return (min if self.metric in LOWER_IS_BETTER else max)(scores, default=None)

    def cost(self, epochs: int | None = None) -> float:
        """The best of its first epochs, since that is the one that would be kept. Lower is better."""
        sign = 1 if self.metric in LOWER_IS_BETTER else -1
        return min((sign * score for score in self.scores[:epochs] if score is not None), default=math.inf)


class Search:
    """Its record is in the run's folder. Optuna's study is made anew from that, since its own stores need a database
    or a file to append to, which a mounted object store is not."""

    def __init__(self, run: RunFolder, space: SearchSpace, metric: str, halving: int, min_epochs: int) -> None:
        import optuna

        self.run = run
        self.space = space
        self.metric = metric
        self.halving = halving
        self.rungs = {min_epochs * halving**power for power in range(32)} if halving > 1 else set()
        saved = read_message(run.path / "state.json") or {"format": FORMAT_VERSION, "trials": []}
        if saved["format"] > FORMAT_VERSION:
            raise UsageError(f"The search in {run.path} has format {saved['format']}, from a newer sparkhf. Upgrade.")
        self.trials = [Trial(**trial) for trial in saved["trials"]]
        pruners = optuna.pruners
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.study = optuna.create_study(
            # Else a resumed search would draw its first points again.
            sampler=optuna.samplers.TPESampler(seed=(space.seed + len(self.trials)) % 2**32, n_startup_trials=5),
            pruner=pruners.SuccessiveHalvingPruner(min_epochs, halving) if halving > 1 else pruners.NopPruner(),
        )
        optuna.logging.set_verbosity(verbosity)
        self.grid = space.grid() if space.is_grid else []
        self.asked: list[Any] = []
        for trial in self.trials:
            self._ask(trial.point)
            for epochs in range(1, len(trial.scores) + 1):
                self._is_poor(trial, epochs)
            if trial.status != "running":
                self._tell(trial)

    def folder(self, trial: Trial) -> RunFolder:
        """Its attempt lies in the search's, so that a search that takes over calls its ranks off too."""
        attempt = self.run.attempt
        return RunFolder(self.run.path / f"trial-{trial.number}", attempt / f"trial-{trial.number}-{attempt.name}")

    def new_trial(self) -> Trial | None:
        if (number := len(self.trials)) >= self.space.trials:
            return None
        self.trials.append(trial := Trial(number, self._ask(self.grid[number] if self.grid else None)))
        self._save()
        return trial

    def judge(self, trial: Trial, state: TrainingState) -> None:
        """Takes in the trial's new epoch, if it has one, and stops it there if it is among the poor."""
        if len(state.epochs) > len(trial.scores):
            trial.metric = state.epoch_metric(self.metric)
            trial.scores = [metrics[trial.metric] for metrics in state.epochs]
            if (self._is_poor(trial, len(trial.scores)) or self._is_beaten_already(trial)) and not state.finished:
                self.end(trial, "stopped")
            self._save()

    def end(self, trial: Trial, status: Status, error: str | None = None) -> None:
        trial.status = status
        trial.error = error
        self._tell(trial)
        self._save()

    def ranking(self) -> list[Trial]:
        """The trials that have ended with a model, the best first."""
        return sorted((trial for trial in self.trials if trial.status in ("finished", "stopped")), key=Trial.cost)

    def tidy(self) -> None:
        """Of the trials that have ended, only the best keeps its model, and none its checkpoint."""
        for trial in self.trials:
            if trial.status != "running":
                folder = self.folder(trial)
                kept = folder.state().best if [trial] == self.ranking()[:1] else None
                for saved in folder.path.glob("saved-*"):
                    if saved.name != kept:
                        shutil.rmtree(saved, ignore_errors=True)

    def _ask(self, point: dict[str, Any] | None) -> dict[str, Any]:
        if point is not None:
            self.study.enqueue_trial(point)
        self.asked.append(self.study.ask(self.space.distributions()))
        return dict(self.asked[-1].params)

    def _is_poor(self, trial: Trial, epochs: int) -> bool:
        self.asked[trial.number].report(trial.cost(epochs), epochs)
        return bool(self.asked[trial.number].should_prune())

    def _is_beaten_already(self, trial: Trial) -> bool:
        """Optuna lets the first at a rung pass. But a trial that is better after fewer epochs will be so there too."""
        epochs = len(trial.scores)
        cost = trial.cost()
        rivals = [
            other.cost(epochs)
            for other in self.trials
            if len(other.scores) >= epochs or (other.status == "running" and other.cost() < cost)
        ]
        return epochs in self.rungs and sum(own < cost for own in rivals) >= max(1, len(rivals) // self.halving)

    def _tell(self, trial: Trial) -> None:
        from optuna.trial import TrialState

        if trial.status == "stopped":
            self.study.tell(trial.number, state=TrialState.PRUNED)
        else:
            # A failure counts as the worst result, so that the sampler keeps away from it.
            self.study.tell(trial.number, trial.cost() if trial.status == "finished" else math.inf)

    def _save(self) -> None:
        # By way of the attempt's folder, so that a search that was taken over cannot write.
        record = {"format": FORMAT_VERSION, "trials": list(map(asdict, self.trials))}
        write_message(self.run.attempt / "state.json", record)
        (self.run.attempt / "state.json").replace(self.run.path / "state.json")
