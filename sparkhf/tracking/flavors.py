"""The forms in which MLflow holds a trained model. Each gives MLflow's function that logs it, and its arguments."""

from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from sparkhf.models.mlflow.connection import import_mlflow
from sparkhf.tasks.base import Task
from sparkhf.training.spec import StartingModel

Flavor = tuple[Callable[..., Any], dict[str, Any]]
COLUMN_TYPES = {"float": "double", "int": "long", "boolean": "boolean"}
ENGINE_NEEDS = ("torch", "transformers", "pandas", "pydantic", "filelock", "cloudpickle")


def transformers_flavor(folder: Path, start: StartingModel, task: Task) -> Flavor:
    mlflow = import_mlflow()
    model: Any = str(folder)
    if tuple(map(int, mlflow.__version__.split(".")[:2])) < (2, 17):  # which takes no folder
        from transformers import pipeline

        model = pipeline(start.task, model, trust_remote_code=start.trust_remote_code)
    # The pipeline's own names for a pair.
    names = [None] if start.columns == 1 else ["text", "text_pair"]
    return mlflow.transformers.log_model, {
        "transformers_model": model,
        "task": start.task,
        "signature": _signature([("string", name) for name in names], [("string", "label"), ("double", "score")]),
        "model_config": {"truncation": True, "max_length": task.max_length},
        "pip_requirements": _pinned(("torch", "transformers")),
    }


def pyfunc_flavor(folder: Path, start: StartingModel, task: Task) -> Flavor:
    """A plain model folder, and a copy of sparkhf to run it: MLflow's pipelines give no spans, and none for answers."""
    sees = task.columns.medium == "image"
    fields = {**task.fields, "truncated": "boolean", "error": "string"}
    inputs = [("binary" if sees else "string", name) for name in task.columns.usual[0]]
    return import_mlflow().pyfunc.log_model, {
        "loader_module": "sparkhf.engine.pyfunc",
        "data_path": str(folder),
        "code_paths": [str(Path(__file__).parents[1])],
        "signature": _signature(inputs, [(COLUMN_TYPES.get(kind, "string"), name) for name, kind in fields.items()]),
        "pip_requirements": _pinned((*ENGINE_NEEDS, *(("pillow", "torchvision") if sees else ()))),
    }


def _signature(*sides: Iterable[tuple[str, str | None]]) -> Any:
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, Schema

    inputs, outputs = (Schema([ColSpec(*column) for column in side]) for side in sides)
    return ModelSignature(inputs, outputs)


def _pinned(packages: Iterable[str]) -> list[str]:
    return [f"{name}=={version(name).partition('+')[0]}" for name in packages]
