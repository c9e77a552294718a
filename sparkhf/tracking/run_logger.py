"""A training run as MLflow keeps it: settings, curves, metrics, and the model with a record of its training."""

import inspect
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import yaml

from sparkhf.errors import UsageError, without_password
from sparkhf.models.mlflow.connection import import_mlflow, mlflow_errors
from sparkhf.tasks.objectives.metrics import Counts, Metrics
from sparkhf.tracking.flavors import pyfunc_flavor, transformers_flavor
from sparkhf.tracking.plots import plot_confusion_matrix
from sparkhf.training.checkpoints import TrainingState
from sparkhf.training.spec import StartingModel

# Of the record in a logged model's metadata.
FORMAT_VERSION = 1
KEY_TAG = "sparkhf.run_key"
# The most that every MLflow takes.
PARAMETER_LENGTH = 500


def find_experiment(name: str | None) -> str | None:
    """The experiment's id; None leaves the choice to MLflow. It is made if it is new."""
    mlflow = import_mlflow()
    with mlflow_errors("open its experiments" if name is None else f'open the experiment "{name}"'):
        client = mlflow.MlflowClient()
        if name is None:
            client.search_experiments(max_results=1)
            return None
        experiment = client.get_experiment_by_name(name)
        if experiment and experiment.lifecycle_stage != "active":
            raise UsageError(f'The MLflow experiment "{name}" is deleted. Restore it, or name another.')
        return experiment.experiment_id if experiment else client.create_experiment(name)


class RunLogger:
    def __init__(self, run_id: str) -> None:
        self.mlflow = import_mlflow()
        self.run_id = run_id
        self.client = self.mlflow.MlflowClient()
        self.points = self.epochs = 0  # how many are logged

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        texts = {name: without_password(str(value))[:PARAMETER_LENGTH] for name, value in settings.items()}
        with mlflow_errors("log the settings"):
            self.client.log_batch(self.run_id, params=[self.mlflow.entities.Param(*item) for item in texts.items()])

    def log_curves(self, state: TrainingState, epoch_steps: int) -> None:
        """Logs what is new since the last call. Any thread may call it."""
        entries = []
        for point in state.curve[self.points :]:
            values = {"train_loss" if name == "loss" else name: value for name, value in point.items()}
            entries += self._entries(values, step=int(values.pop("step")))
        for epoch, metrics in enumerate(state.epochs[self.epochs :], self.epochs + 1):
            overall = {f"validation_{name}": value for name, value in metrics.items() if "/" not in name}
            entries += self._entries(overall, step=epoch * epoch_steps)
        if entries:
            with mlflow_errors("log the curves"):
                self.client.log_batch(self.run_id, metrics=entries)
        self.points = len(state.curve)
        self.epochs = len(state.epochs)

    def _entries(self, metrics: Mapping[str, float | None], step: int) -> list[Any]:
        # A user's label may not suit a metric's name; metrics.json has them all.
        return [
            self.mlflow.entities.Metric(name, value, int(time.time() * 1000), step)
            for name, value in metrics.items()
            if value is not None and re.fullmatch(r"\w+(/[\w-][\w -]{0,99})?", name, re.ASCII)
        ]

    def log_result(self, metrics: Metrics, confusion: Counts, step: int) -> None:
        with mlflow_errors("log the metrics"):
            self.client.log_batch(self.run_id, metrics=self._entries(metrics, step))
            self.client.log_dict(self.run_id, metrics, "metrics.json")
            if confusion:
                self.client.log_figure(self.run_id, plot_confusion_matrix(confusion), "confusion_matrix.png")

    def start_trial(self, name: str, key: str) -> "RunLogger":
        """A run nested in this one. Unlike those of `start_run`, several can be open at once."""
        with mlflow_errors("start a run"):
            experiment = self.client.get_run(self.run_id).info.experiment_id
            tags = {"mlflow.parentRunId": self.run_id, KEY_TAG: key}
            return RunLogger(self.client.create_run(experiment, tags=tags, run_name=name).info.run_id)

    def end_trial(self, outcome: str, status: str) -> None:
        with mlflow_errors("end a run"), redirect_stdout(sys.stderr):
            self.client.set_tag(self.run_id, "sparkhf.trial", outcome)
            self.client.set_terminated(self.run_id, status)

    def log_search(self, table: Mapping[str, list[Any]], picture: Any) -> None:
        with mlflow_errors("log the trials"):
            self.client.log_table(self.run_id, dict(table), "trials.json")
            self.client.log_figure(self.run_id, picture, "trials.png")

    def log_model(self, folder: Path, start: StartingModel, record: Mapping[str, Any]) -> str:
        task = start.open_task()
        log_model, arguments = (transformers_flavor if task.name == "text-classification" else pyfunc_flavor)(
            folder, start, task
        )
        named = "name" if "name" in inspect.signature(log_model).parameters else "artifact_path"
        with mlflow_errors("log the model"):
            return log_model(
                metadata={"sparkhf": {"format": FORMAT_VERSION, **record}}, **arguments, **{named: "model"}
            ).model_uri


@contextmanager
def start_run(experiment_id: str | None, key: str) -> Iterator[RunLogger]:
    """A new MLflow run, within the user's active one if there is one. It ends as failed if the block does."""
    mlflow = import_mlflow()
    status = "FAILED"
    with mlflow_errors("start a run"):
        if experiment_id is None and (parent := mlflow.active_run()):
            experiment_id = parent.info.experiment_id
        run = mlflow.start_run(experiment_id=experiment_id, nested=bool(mlflow.active_run()))
    try:
        run_logger = RunLogger(run.info.run_id)
        with mlflow_errors("start a run"):
            earlier = f"tags.`{KEY_TAG}` = '{key}' and attributes.status = 'RUNNING'"
            for killed in run_logger.client.search_runs([run.info.experiment_id], earlier):
                run_logger.client.set_terminated(killed.info.run_id, "KILLED")
            mlflow.set_tag(KEY_TAG, key)
        yield run_logger
        status = "FINISHED"
    finally:
        with redirect_stdout(sys.stderr):
            mlflow.end_run(status)


def read_record(uri: str) -> dict[str, Any]:
    """What `log_model` recorded; empty for a model that sparkhf did not train."""
    with tempfile.TemporaryDirectory() as folder, mlflow_errors(f"read {uri}"):
        description = Path(import_mlflow().artifacts.download_artifacts(f"{uri}/MLmodel", dst_path=folder))
        record = (yaml.safe_load(description.read_bytes()).get("metadata") or {}).get("sparkhf", {})
    if record.get("format", 0) > FORMAT_VERSION:
        raise UsageError(f"{uri} has format {record['format']}, from a newer sparkhf. Upgrade this one.")
    return record
