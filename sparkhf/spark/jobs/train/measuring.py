"""Measures a trained model by scoring with its saved files, which also proves that those files load."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparkhf.distributed.shared_paths import local_copy
from sparkhf.settings.model import ModelSettings
from sparkhf.spark.jobs.train.setup import TrainingSetup
from sparkhf.spark.labels.labelled import LabelledRows
from sparkhf.spark.labels.measure import Measurement, measure
from sparkhf.spark.udf.broadcast import temporary_broadcast
from sparkhf.spark.udf.models import DeployedModel
from sparkhf.spark.udf.predict import open_model
from sparkhf.training.spec import TrainingSpec


@dataclass(frozen=True)
class MeasuredModel:
    """The model of a run's best epoch: its files, the same model on the executors, and its validation metrics."""

    folder: Path
    deployed: DeployedModel
    measurement: Measurement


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
        deployed = model.deploy(setup.spark, broadcast)
        yield MeasuredModel(folder, deployed, measure(validation, deployed))
