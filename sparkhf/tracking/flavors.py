"""The MLflow flavors in which a trained model is logged: a transformers pipeline, or a pyfunc that runs sparkhf."""

from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from sparkhf.models.mlflow.connection import import_mlflow
from sparkhf.tasks.base import Task
from sparkhf.training.spec import StartingModel

# A flavor is given as its `log_model` function, and the keyword arguments to call that with.
Flavor = tuple[Callable[..., Any], dict[str, Any]]
# A column of a model's signature has an MLflow type, and a name unless it is the only column.
SignatureColumn = tuple[str, str | None]

# These are the MLflow types of a result's fields. A field of any other type is a string.
MLFLOW_TYPES = {"float": "double", "int": "long", "boolean": "boolean"}
ENGINE_PACKAGES = ("torch", "transformers", "pandas", "pydantic", "filelock", "cloudpickle")
IMAGE_PACKAGES = ("pillow", "torchvision")


def transformers_flavor(folder: Path, starting_model: StartingModel, task: Task) -> Flavor:
    """Returns how to log the text classifier in `folder` as a pipeline, which loads without sparkhf."""
    mlflow = import_mlflow()
    model: Any = str(folder)
    mlflow_version = tuple(map(int, mlflow.__version__.split(".")[:2]))
    if mlflow_version < (2, 17):
        # These versions of MLflow do not take a folder.
        from transformers import pipeline

        model = pipeline(starting_model.task, model, trust_remote_code=starting_model.trust_remote_code)
    # The two texts of a pair have the names that the pipeline gives them.
    input_names = [None] if starting_model.columns == 1 else ["text", "text_pair"]
    inputs = [("string", name) for name in input_names]
    outputs = [("string", "label"), ("double", "score")]
    return mlflow.transformers.log_model, {
        "transformers_model": model,
        "task": starting_model.task,
        "signature": _build_signature(inputs, outputs),
        "model_config": {"truncation": True, "max_length": task.max_length},
        "pip_requirements": _pin_requirements(("torch", "transformers")),
    }


def pyfunc_flavor(folder: Path, starting_model: StartingModel, task: Task) -> Flavor:
    """Returns how to log the model as a plain folder, with a copy of sparkhf to run it.

    MLflow's transformers flavor does not serve here, because it returns no spans, either for entities or for answers.
    """
    reads_images = task.columns.medium == "image"
    input_type = "binary" if reads_images else "string"
    inputs = [(input_type, name) for name in task.columns.usual[0]]
    fields = {**task.fields, "truncated": "boolean", "error": "string"}
    outputs = [(MLFLOW_TYPES.get(field_type, "string"), name) for name, field_type in fields.items()]
    packages = ENGINE_PACKAGES + IMAGE_PACKAGES if reads_images else ENGINE_PACKAGES
    sparkhf_folder = Path(__file__).parents[1]
    return import_mlflow().pyfunc.log_model, {
        "loader_module": "sparkhf.engine.pyfunc",
        "data_path": str(folder),
        "code_paths": [str(sparkhf_folder)],
        "signature": _build_signature(inputs, outputs),
        "pip_requirements": _pin_requirements(packages),
    }


def _build_signature(inputs: Iterable[SignatureColumn], outputs: Iterable[SignatureColumn]) -> Any:
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, Schema

    input_schema = Schema([ColSpec(column_type, name) for column_type, name in inputs])
    output_schema = Schema([ColSpec(column_type, name) for column_type, name in outputs])
    return ModelSignature(input_schema, output_schema)


def _pin_requirements(packages: Iterable[str]) -> list[str]:
    """Returns a pip requirement for each package's installed version, without a local suffix such as "+cpu"."""
    return [f"{name}=={version(name).partition('+')[0]}" for name in packages]
