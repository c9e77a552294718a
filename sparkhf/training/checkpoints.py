"""A run's folder: its checkpoint and best model, and a folder for each attempt at it."""

import hashlib
import json
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from sparkhf.distributed.messages import read_message, write_message
from sparkhf.errors import UsageError

FORMAT_VERSION = 1


@dataclass
class TrainingState:
    """How far a run has come."""

    step: int = 0
    rows: int = 0
    loss: float | None = None  # of the last few steps
    precision: str | None = None
    finished: bool = False
    checkpoint: str | None = None  # the folder with the weights and optimizer after `step` steps
    best: str | None = None  # the folder with the model of `best_epoch`
    best_epoch: int = 0
    curve: list[dict[str, float]] = field(default_factory=list)
    epochs: list[dict[str, Any]] = field(default_factory=list)  # the validation metrics after each
    bytes_sent: int | None = None
    rows_per_second: float | None = None  # in the last attempt's steps

    def epoch_metric(self, metric: str) -> str:
        """A metric that takes generating is not measured after each epoch, and the loss decides in its place."""
        return metric if metric in self.epochs[-1] else "loss"


def run_key(facts: Any) -> str:
    """Runs with equal facts are one run, and go on from each other's checkpoints."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:24]


@dataclass(frozen=True)
class RunFolder:
    path: Path
    attempt: Path  # holds what is of no use once this attempt ends: shards, the starting model, notes

    def state(self) -> TrainingState:
        """As of the last checkpoint."""
        saved = read_message(self.path / "state.json") or {"format": FORMAT_VERSION}
        if (found := saved.pop("format")) > FORMAT_VERSION:
            raise UsageError(
                f"The checkpoint in {self.path} has format {found}, from a newer sparkhf. Upgrade this one."
            )
        return TrainingState(**saved)

    def name_for(self, kind: str, step: int) -> str:
        return f"saved-{kind}-{step}-{self.attempt.name[-8:]}"

    def commit(self, state: TrainingState) -> None:
        """Makes the folders that `state` names the run's own. A kill at any point leaves the old or the new whole."""
        # By way of the attempt's folder, so that an attempt that was taken over cannot commit.
        write_message(self.attempt / "state.json", {"format": FORMAT_VERSION, **asdict(state)})
        (self.attempt / "state.json").replace(self.path / "state.json")
        for folder in self.path.glob("saved-*"):
            if folder.name not in (state.checkpoint, state.best):
                shutil.rmtree(folder, ignore_errors=True)

    def report_progress(self, state: TrainingState) -> None:
        write_message(self.attempt / "progress.json", asdict(state))

    def send_verdict(self, epochs: int, more: bool) -> None:
        """Tells a trial that has run so many epochs whether to run another."""
        write_message(self.attempt / f"after-epoch-{epochs}.json", more)

    def wait_for_verdict(self, epochs: int) -> bool:
        while (more := read_message(self.attempt / f"after-epoch-{epochs}.json")) is None:
            time.sleep(0.05)
        return more

    def reported_progress(self) -> TrainingState | None:
        note = read_message(self.attempt / "progress.json")
        return note and TrainingState(**note)


@contextmanager
def open_run(work_dir: Path, key: str) -> Iterator[RunFolder]:
    """Takes the run over from earlier attempts. Its checkpoint is kept only if the block fails."""
    path = work_dir / f"run-{key}"
    for earlier in list(path.glob("attempt-*")):
        shutil.rmtree(earlier, ignore_errors=True)
    run = RunFolder(path, path / f"attempt-{uuid.uuid4().hex}")
    run.attempt.mkdir(parents=True)
    keep = True
    try:
        yield run
        keep = False
    finally:
        if run.attempt.exists():
            shutil.rmtree(run.attempt if keep and (path / "state.json").exists() else path, ignore_errors=True)
