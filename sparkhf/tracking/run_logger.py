"""Logs a training run to MLflow: its settings, curves and metrics, and the model with a record of its training."""

import inspect
import re
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import yaml

from sparkhf.errors import UsageError, without_password
from sparkhf.models.mlflow.connection import import_mlflow, mlflow_errors
from sparkhf.tasks.objectives.curves import CurveSummary
from sparkhf.tasks.objectives.metrics import Counts, Metrics
from sparkhf.tracking.flavors import FLAVOR_BY_TASK, Flavor, pyfunc_flavor
from sparkhf.tracking.plots import plot_confusion_matrix, plot_precision_recall
from sparkhf.training.checkpoints import TrainingState
from sparkhf.training.spec import StartingModel

# This is the version of the training record in a logged model's metadata.
FORMAT_VERSION = 1
# This tag holds the run key, which is the same for all attempts at a run with the same data and settings.
RUN_KEY_TAG = "sparkhf.run_key"
# Every version of MLflow takes a parameter of this length.
MAX_PARAMETER_LENGTH = 500
# The name of a per-label metric ends in the user's label, which may not suit MLflow. metrics.json has all metrics.
LOGGABLE_METRIC_NAME = re.compile(r"\w+(/[\w-][\w -]{0,99})?", re.ASCII)


def find_experiment(name: str | None) -> str | None:
    """Returns the id of the experiment, and creates the experiment if it is new.

    Without a name, it only checks that MLflow can be reached, and returns None, which leaves the choice to MLflow.
    """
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
    """Writes to one MLflow run. MLflow's errors are raised as UsageError.

    Attributes:
        run_key: What RUN_KEY_TAG holds, for this run and for those that are nested in it.
        logged_points: The number of points of the training curve that have been logged.
        logged_epochs: The number of epochs whose validation metrics have been logged.
    """

    def __init__(self, run_id: str, run_key: str) -> None:
        self.mlflow = import_mlflow()
        self.run_id = run_id
        self.run_key = run_key
        self.client = self.mlflow.MlflowClient()
        self.logged_points = 0
        self.logged_epochs = 0

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        """Logs the settings as the run's parameters, without passwords and cut to a length that MLflow takes."""
        texts = {name: without_password(str(value))[:MAX_PARAMETER_LENGTH] for name, value in settings.items()}
        with mlflow_errors("log the settings"):
            parameters = [self.mlflow.entities.Param(name, text) for name, text in texts.items()]
            self.client.log_batch(self.run_id, params=parameters)

    def log_curves(self, state: TrainingState, epoch_steps: int) -> None:
        """Logs the training curve and the validation metrics that are new since the last call. Any thread may call it.

        `epoch_steps` is the number of optimizer steps in an epoch.
        """
        entities = []
        for point in state.curve[self.logged_points :]:
            values = {"train_loss" if name == "loss" else name: value for name, value in point.items()}
            step = int(values.pop("step"))
            entities += self._build_metric_entities(values, step)
        for epoch, metrics in enumerate(state.epochs[self.logged_epochs :], start=self.logged_epochs + 1):
            # Per-label metrics have a "/" in their names, and get no curve.
            overall_metrics = {f"validation_{name}": value for name, value in metrics.items() if "/" not in name}
            entities += self._build_metric_entities(overall_metrics, step=epoch * epoch_steps)
        if entities:
            with mlflow_errors("log the curves"):
                self.client.log_batch(self.run_id, metrics=entities)
        self.logged_points = len(state.curve)
        self.logged_epochs = len(state.epochs)

    def _build_metric_entities(self, metrics: Mapping[str, float | None], step: int) -> list[Any]:
        """Returns an MLflow Metric for each metric that has a value and a name that MLflow takes."""
        return [
            self.mlflow.entities.Metric(name, value, timestamp=int(time.time() * 1000), step=step)
            for name, value in metrics.items()
            if value is not None and LOGGABLE_METRIC_NAME.fullmatch(name)
        ]

    def log_result(self, metrics: Metrics, confusion: Counts, step: int) -> None:
        """Logs the final metrics at `step` and as metrics.json, and plots the confusion matrix if there is one."""
        with mlflow_errors("log the metrics"):
            self.client.log_batch(self.run_id, metrics=self._build_metric_entities(metrics, step))
            self.client.log_dict(self.run_id, metrics, "metrics.json")
            if confusion:
                self.client.log_figure(self.run_id, plot_confusion_matrix(confusion), "confusion_matrix.png")

    def log_decision(
        self,
        metrics: Metrics,
        curves: Mapping[str | None, CurveSummary],
        positive_label: str | None,
        threshold: float | None,
    ) -> None:
        """Plots a classifier's precision-recall curves, and tags the run with its positive label and its threshold."""
        tags = {"sparkhf.positive_label": positive_label, "sparkhf.threshold": threshold}
        self.set_tags({name: str(value)[:MAX_PARAMETER_LENGTH] for name, value in tags.items() if value is not None})
        with mlflow_errors("log the metrics"):
            if figure := plot_precision_recall(metrics, curves, positive_label):
                self.client.log_figure(self.run_id, figure, "precision_recall.png")

    def log_findings(self, metrics: Metrics, findings: Mapping[str, Any], figure: Any, name: str) -> None:
        """Logs the metrics, and the findings and their figure as NAME.json and NAME.png."""
        with mlflow_errors("log the metrics"):
            self.client.log_batch(self.run_id, metrics=self._build_metric_entities(metrics, step=0))
            self.client.log_dict(self.run_id, dict(findings), f"{name}.json")
            self.client.log_figure(self.run_id, figure, f"{name}.png")

    def set_tags(self, tags: Mapping[str, str]) -> None:
        with mlflow_errors("tag the run"):
            for name, value in tags.items():
                self.client.set_tag(self.run_id, name, value)

    def find_runs(self, tag: str, digest: str) -> list[dict[str, str]]:
        """Returns all tags of each run in this run's experiment whose `tag` is this hex digest."""
        with mlflow_errors("search the runs"):
            experiment_id = self.client.get_run(self.run_id).info.experiment_id
            return [run.data.tags for run in self.client.search_runs([experiment_id], f"tags.`{tag}` = '{digest}'")]

    @contextmanager
    def nested(self, name: str) -> Iterator["RunLogger"]:
        """Yields the logger of a run that is nested in this one, and ends with the block."""
        nested_run = self.start_trial(name)
        outcome = ("failed", "FAILED")
        try:
            yield nested_run
            outcome = ("finished", "FINISHED")
        finally:
            nested_run.end_trial(*outcome)

    def start_trial(self, name: str) -> "RunLogger":
        """Starts a run that is nested in this one, and returns its logger.

        It does not become MLflow's active run, as a run from `start_run` does. So several can be open at once.
        """
        with mlflow_errors("start a run"):
            experiment_id = self.client.get_run(self.run_id).info.experiment_id
            tags = {"mlflow.parentRunId": self.run_id, RUN_KEY_TAG: self.run_key}
            trial_run = self.client.create_run(experiment_id, tags=tags, run_name=name)
            return RunLogger(trial_run.info.run_id, self.run_key)

    def end_trial(self, outcome: str, mlflow_status: str) -> None:
        """Ends a run that `start_trial` started, and tags it with the trial's outcome, such as "stopped"."""
        with mlflow_errors("end a run"), redirect_stdout(sys.stderr):
            self.client.set_tag(self.run_id, "sparkhf.trial", outcome)
            self.client.set_terminated(self.run_id, mlflow_status)

    def log_search(self, table: Mapping[str, list[Any]], figure: Any) -> None:
        """Logs a hyperparameter search's table of trials, given by columns, and the figure of their curves."""
        with mlflow_errors("log the trials"):
            self.client.log_table(self.run_id, dict(table), "trials.json")
            self.client.log_figure(self.run_id, figure, "trials.png")

    def log_model(self, folder: Path, starting_model: StartingModel, record: Mapping[str, Any]) -> str:
        """Logs the trained model in `folder` to MLflow's active run, and returns its URI.

        `record` goes into the model's metadata, where `read_record` finds it.
        """
        task = starting_model.open_task()
        make_flavor = FLAVOR_BY_TASK.get(task.name, pyfunc_flavor)
        return self.log_flavor(make_flavor(folder, starting_model, task), record)

    def log_flavor(self, flavor: Flavor, record: Mapping[str, Any]) -> str:
        """Logs a model to MLflow's active run as the flavor says, with `record` in its metadata. Returns its URI."""
        log_model, arguments = flavor
        # MLflow 3 calls this parameter "name", and MLflow 2 calls it "artifact_path".
        name_parameter = "name" if "name" in inspect.signature(log_model).parameters else "artifact_path"
        arguments[name_parameter] = "model"
        metadata = {"sparkhf": {"format": FORMAT_VERSION, **record}}
        with mlflow_errors("log the model"), warnings.catch_warnings():
            # An example would put a row of the user's text into MLflow.
            warnings.filterwarnings("ignore", message=".*input example was not provided")
            return log_model(metadata=metadata, **arguments).model_uri


@contextmanager
def start_run(experiment_id: str | None, key: str) -> Iterator[RunLogger]:
    """Starts an MLflow run, nested in the user's active run if there is one, and yields its logger.

    The run ends as failed if the block raises. Earlier runs with the same `key` that MLflow still shows as
    running are ended as killed.
    """
    mlflow = import_mlflow()
    status = "FAILED"
    with mlflow_errors("start a run"):
        parent = mlflow.active_run()
        if experiment_id is None and parent:
            experiment_id = parent.info.experiment_id
        run = mlflow.start_run(experiment_id=experiment_id, nested=bool(parent))
    try:
        run_logger = RunLogger(run.info.run_id, key)
        with mlflow_errors("start a run"):
            stale_runs_filter = f"tags.`{RUN_KEY_TAG}` = '{key}' and attributes.status = 'RUNNING'"
            for stale_run in run_logger.client.search_runs([run.info.experiment_id], stale_runs_filter):
                run_logger.client.set_terminated(stale_run.info.run_id, "KILLED")
            mlflow.set_tag(RUN_KEY_TAG, key)
        yield run_logger
        status = "FINISHED"
    finally:
        with redirect_stdout(sys.stderr):
            mlflow.end_run(status)


def read_record(uri: str) -> dict[str, Any]:
    """Returns the record that `RunLogger.log_model` stored with a model. It is empty if sparkhf did not train that."""
    with tempfile.TemporaryDirectory() as folder, mlflow_errors(f"read {uri}"):
        mlmodel_file = Path(import_mlflow().artifacts.download_artifacts(f"{uri}/MLmodel", dst_path=folder))
        metadata = yaml.safe_load(mlmodel_file.read_bytes()).get("metadata") or {}
        record = metadata.get("sparkhf", {})
    if record.get("format", 0) > FORMAT_VERSION:
        raise UsageError(f"{uri} has format {record['format']}, from a newer sparkhf. Upgrade this one.")
    return record
