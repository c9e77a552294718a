"""The folder of a training run, which holds its checkpoint, its best model, and a subfolder for the current attempt.

A *run* is one training with given rows and settings. An *attempt* is one execution of the job. If an attempt fails,
the next attempt at the same run resumes from the last checkpoint.
"""

import hashlib
import json
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from sparkhf.distributed.messages import read_message, write_message
from sparkhf.distributed.shared_paths import SharedPath, list_folder, poll_seconds, remove_tree
from sparkhf.errors import UsageError

FORMAT_VERSION = 1
STATE_FILE = "state.json"
PROGRESS_FILE = "progress.json"


@dataclass
class TrainingState:
    """How far a run has come. It is saved with each checkpoint, so the names of its fields are a stored format.

    Attributes:
        step: The optimizer steps that were taken.
        rows: The rows that were trained on, over all epochs.
        loss: The mean training loss of the last few steps.
        precision: The precision that the run trains in. A resumed run keeps it.
        finished: Whether the last epoch has run, or the run has stopped early.
        checkpoint: The name of the folder with the weights and the optimizer's state after `step` steps.
        best: The name of the folder with the model of `best_epoch`.
        best_epoch: The epoch, counted from 1, with the best validation metric so far, or 0 before the first.
        curve: The points of the training curve: "step", "loss", "learning_rate" and, where known, "grad_norm".
        epochs: The validation metrics after each epoch.
        bytes_sent: What the ranks sent each other over TCP, where the system counts it.
        rows_per_second: The throughput of the last attempt's steps.
    """

    step: int = 0
    rows: int = 0
    loss: float | None = None
    precision: str | None = None
    finished: bool = False
    checkpoint: str | None = None
    best: str | None = None
    best_epoch: int = 0
    curve: list[dict[str, float]] = field(default_factory=list)
    epochs: list[dict[str, Any]] = field(default_factory=list)
    bytes_sent: int | None = None
    rows_per_second: float | None = None

    def epoch_metric(self, metric: str) -> str:
        """Returns the metric that epochs are compared by: `metric` if it was measured, or else "loss".

        A metric that needs generated text is not measured after each epoch.
        """
        return metric if metric in self.epochs[-1] else "loss"


def run_key(facts: Any) -> str:
    """Returns the digest that names a run. Attempts with equal `facts` resume from each other's checkpoints."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:24]


@dataclass(frozen=True)
class RunFolder:
    """Reads and writes a run's state, and the messages that pass between its ranks and the driver.

    Attributes:
        path: The run's folder, with what outlives an attempt: the state, the checkpoint and the best model.
        attempt: The subfolder for what is of no use once this attempt ends: shards, the starting model and messages.
    """

    path: SharedPath
    attempt: SharedPath

    def state(self) -> TrainingState:
        """Returns the state at the last checkpoint, or that of a new run if there is no checkpoint."""
        saved = read_message(self.path / STATE_FILE) or {"format": FORMAT_VERSION}
        saved_format = saved.pop("format")
        if saved_format > FORMAT_VERSION:
            raise UsageError(
                f"The checkpoint in {self.path} has format {saved_format}, from a newer sparkhf. Upgrade this one."
            )
        return TrainingState(**saved)

    def saved_folder_name(self, content: str, step: int) -> str:
        """Returns the name of the folder for a "model" or a "checkpoint" that this attempt saves at `step`."""
        return f"saved-{content}-{step}-{self.attempt.name[-8:]}"

    def commit(self, state: TrainingState) -> None:
        """Makes `state` the run's state, and deletes the saved folders that it does not name.

        If the process is killed at any point, either the old state or the new one is left whole.
        """
        self.write_state_file({"format": FORMAT_VERSION, **asdict(state)})
        for folder in self.path.glob("saved-*"):
            if folder.name not in (state.checkpoint, state.best):
                remove_tree(folder)

    def write_state_file(self, content: dict[str, Any]) -> None:
        """Replaces the run's state.json. Raises FileNotFoundError if another attempt has taken the run over."""
        # That attempt has removed this one's folder, which is why the file passes through there.
        staged_file: Any = self.attempt / STATE_FILE
        write_message(staged_file, content)
        staged_file.replace(self.path / STATE_FILE)

    def report_progress(self, state: TrainingState) -> None:
        """Publishes the current state for the driver to show. Unlike a committed state, it is never resumed from."""
        write_message(self.attempt / PROGRESS_FILE, asdict(state))

    def reported_progress(self) -> TrainingState | None:
        """Returns the state that this attempt last reported, or None if it has reported none."""
        message = read_message(self.attempt / PROGRESS_FILE)
        return None if message is None else TrainingState(**message)

    def send_verdict(self, epochs: int, should_continue: bool) -> None:
        """Tells a trial of a hyperparameter search, which has run so many `epochs`, whether to run another."""
        write_message(self._verdict_file(epochs), should_continue)

    def wait_for_verdict(self, epochs: int) -> bool:
        """Waits until the driver has called `send_verdict`, and returns whether the trial is to run another epoch."""
        while (should_continue := read_message(self._verdict_file(epochs))) is None:
            time.sleep(poll_seconds(self.attempt))
        return should_continue

    def _verdict_file(self, epochs: int) -> SharedPath:
        return self.attempt / f"after-epoch-{epochs}.json"


@contextmanager
def open_run(work_dir: SharedPath, key: str) -> Iterator[RunFolder]:
    """Starts a new attempt at the run with this key, and takes the run over from any earlier attempts.

    The run's folder is deleted when the block ends. Only if the block fails is its checkpoint kept, to resume from.
    """
    path = work_dir / f"run-{key}"
    for earlier_attempt in list_folder(path, "attempt-*"):
        remove_tree(earlier_attempt)
    run = RunFolder(path, attempt=path / f"attempt-{uuid.uuid4().hex}")
    run.attempt.mkdir(parents=True)
    succeeded = False
    try:
        yield run
        succeeded = True
    finally:
        # If the attempt's folder is gone, a later attempt has taken the run over, and the files belong to that one.
        if run.attempt.exists():
            can_resume = not succeeded and (path / STATE_FILE).exists()
            remove_tree(run.attempt if can_resume else path)
