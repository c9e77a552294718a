"""What the training job returns."""

from dataclasses import dataclass, field

from sparkhf.spark.jobs.promote import Promotion
from sparkhf.tasks.objectives.metrics import Metrics


@dataclass(frozen=True)
class TrainSummary:
    """The result of `sparkhf.train`.

    Attributes:
        model_uri: Where the model is in MLflow. Give it to `predict_udf` or `score_table`.
        version: The new version of the registered model, if "register" was given.
        run_id: The MLflow run.
        metrics: The best epoch's metrics, on all validation rows.
        promotion: What became of the alias, if "promote" was given.
        labels: The labels that the model gives.
        rows: The rows that were trained on.
        validation_rows: The rows that the metrics are of.
        unlabelled: The rows that were left out for having no label.
        errors: The labelled rows that were left out because their input is null or cannot be read.
        truncated: The rows that were cut to "max_length".
        epochs: The epochs that ran.
        best_epoch: The epoch, counted from 1, whose weights the model has.
        steps: The optimizer steps of the whole run.
        resumed_from: The step of the checkpoint that this attempt started from, or 0.
        launcher: The launcher that started the ranks.
        workers: The number of ranks.
        precision: The precision that training ran in.
        bytes_sent: What the ranks sent each other over TCP, where the system counts it.
        rows_per_second: The throughput of this attempt's training steps.
        seconds: The time of the whole job.
        warnings: The warnings that were logged.
        task: The task that the model was trained for: the one that was named, or else the one that was inferred.
        positive_label: The class that "f1", "precision", "recall" and the threshold are about, if there is one.
        threshold: The threshold that is saved with the model, if "threshold" was given.
    """

    model_uri: str
    version: int | None
    run_id: str
    metrics: Metrics
    promotion: Promotion | None
    labels: list[str]
    rows: int
    validation_rows: int
    unlabelled: int
    errors: int
    truncated: int
    epochs: int
    best_epoch: int
    steps: int
    resumed_from: int
    launcher: str
    workers: int
    precision: str | None
    bytes_sent: int | None
    rows_per_second: float | None
    seconds: float
    warnings: list[str]
    task: str = field(default="", kw_only=True)
    positive_label: str | None = field(default=None, kw_only=True)
    threshold: float | None = field(default=None, kw_only=True)
