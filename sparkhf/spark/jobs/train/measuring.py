"""Measures a trained model by scoring with its saved files, which also proves that those files load."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sparkhf.distributed.shared_paths import local_copy
from sparkhf.log import logger
from sparkhf.models.files import edit_json
from sparkhf.settings.model import ModelSettings
from sparkhf.spark.jobs.train.setup import TrainingSetup
from sparkhf.spark.labels.labelled import LabelledRows
from sparkhf.spark.labels.measure import Question, ScoredRows, measure
from sparkhf.spark.udf.broadcast import temporary_broadcast
from sparkhf.spark.udf.models import DeployedModel
from sparkhf.spark.udf.predict import open_model
from sparkhf.tasks.objectives.baseline import count_true_labels
from sparkhf.tasks.positive_label import THRESHOLD_ENTRY, Threshold
from sparkhf.training.spec import TrainingSpec


@dataclass(frozen=True)
class MeasuredModel:
    """The model of a run's best epoch: its files, the same model on the executors, and the rows that it has scored."""

    folder: Path
    deployed: DeployedModel
    scored: ScoredRows
    threshold: float | None


@contextmanager
def measure_best_model(setup: TrainingSetup, spec: TrainingSpec, validation: LabelledRows) -> Iterator[MeasuredModel]:
    """Scores all validation rows with the best epoch's model, which stays on the executors while the block runs."""
    folder = local_copy(spec.run.path / str(spec.run.state().best))
    spec.model.copy_supporting_files(folder)
    # A model from quantization-aware training is measured as it will be used.
    in_int8: dict[str, Any] = {"precision": "int8", "device": "cpu"} if spec.settings.qat else {}
    settings = ModelSettings(
        model=folder, task=setup.task.name, trust_remote_code=setup.settings.trust_remote_code, **in_int8
    )
    with open_model(settings, {}) as model, temporary_broadcast(setup.spark, model.resolved) as broadcast:
        deployed = replace(model.deploy(setup.spark, broadcast), name="The trained model")
        with measure(validation, deployed, Question()) as scored:
            threshold = setup.settings.threshold
            if isinstance(threshold, str | dict):
                threshold, scored = _choose_threshold(setup, scored, threshold)
            if threshold is not None:
                edit_json(folder / "config.json", **{THRESHOLD_ENTRY: threshold})
            if scored.objective.measures_queries:
                logger.info(f"The metrics are of {scored.describe_size()}.")
            setup.warn(scored.warnings)
            yield MeasuredModel(folder, deployed, scored, threshold)


def _choose_threshold(
    setup: TrainingSetup, scored: ScoredRows, goal: str | dict[str, float]
) -> tuple[float | None, ScoredRows]:
    """Returns the threshold that meets the goal best on the validation rows, and those rows as it labels them."""
    objective = scored.objective
    objective.set_threshold(goal)
    label = str(objective.positive_label)
    value = scored.findings.curves[label].threshold
    if value is None:
        setup.warn([f'No validation row has the label "{label}", so no threshold is chosen or saved.'])
        return None, scored
    scored = scored.with_threshold(Threshold.between(objective.names, value, label))
    metrics = scored.findings.metrics
    logger.info(
        f'The threshold for "{label}" is {value:.4g}: precision {metrics["precision"]:.3f} and recall '
        f"{metrics['recall']:.3f}, on the {count_true_labels(scored.findings.confusion)[label]:,} validation row(s) "
        "with that label."
    )
    precision = metrics["precision"] or 0
    if isinstance(goal, dict) and precision < goal.get("precision", 0):
        setup.warn(
            [
                f'No threshold gives "{label}" a precision of {goal["precision"]:g}. The model is saved with the one '
                f"that comes nearest, at {precision:.3f}."
            ]
        )
    return value, scored
