"""The MLflow flavors in which a trained model is logged: a transformers pipeline, or a pyfunc that runs sparkhf.

An embedder has the sentence-transformers flavor beside that pyfunc.
"""

import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, packages_distributions, version
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from sparkhf.engine.cascade.record import CASCADE_FIELDS
from sparkhf.models.cascade_files import STUDENT_FOLDER
from sparkhf.models.mlflow.connection import import_mlflow
from sparkhf.tasks.base import Task
from sparkhf.training.spec import StartingModel

# A flavor is given as its `log_model` function, and the keyword arguments to call that with.
Flavor = tuple[Callable[..., Any], dict[str, Any]]
# A column of a model's signature has an MLflow type, and a name unless it is the only column.
SignatureColumn = tuple[str, str | None]

# These are the MLflow types of a result's fields. A field of any other type is a string.
MLFLOW_TYPES = {"float": "double", "int": "long", "boolean": "boolean", "array<float>": "array<float>"}
# MLflow's sentence-transformers flavor looks for its model in this folder.
SENTENCE_FOLDER = "model.sentence_transformer"
ENGINE_PACKAGES = (
    "torch",
    "transformers",
    "pandas",
    "pydantic",
    "filelock",
    "cloudpickle",
    "jinja2",
    "packaging",
    "pyyaml",
)
IMAGE_PACKAGES = ("pillow", "torchvision")
ENDPOINT_PACKAGES = ("openai", "jsonschema", "databricks-sdk")
# transformers needs these packages for a tokenizer that has one of these files, even beside a tokenizer.json.
SENTENCEPIECE_SUFFIXES = (".model", ".spm")
SENTENCEPIECE_PACKAGES = ("sentencepiece", "protobuf")
# These tokenizers split words with packages of their own.
PACKAGES_BY_TOKENIZER = {
    "BertJapaneseTokenizer": ("fugashi", "ipadic", "unidic-lite", "unidic", "sudachipy", "sudachidict-core", "rhoknp"),
    "RoFormerTokenizer": ("rjieba",),
    **{f"{family}Tokenizer": ("sacremoses",) for family in ("BioGpt", "Flaubert", "FSMT", "Herbert", "Marian", "XLM")},
}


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
        "pip_requirements": _pin_requirements(["torch", "transformers", *_list_model_packages(folder)]),
    }


def pyfunc_flavor(folder: Path, starting_model: StartingModel, task: Task) -> Flavor:
    """Returns how to log the model as a plain folder, with a copy of sparkhf to run it.

    MLflow's transformers flavor does not serve here, because it returns no spans, either for entities or for answers.
    """
    columns = task.columns.with_template(starting_model.template) if starting_model.template else task.columns
    arguments = _pyfunc_arguments(columns.medium, columns.usual[0], task.fields, _list_model_packages(folder))
    return import_mlflow().pyfunc.log_model, {
        **arguments,
        "loader_module": "sparkhf.engine.pyfunc",
        "data_path": str(folder),
        "model_config": {"trust_remote_code": starting_model.trust_remote_code},
    }


def cascade_flavor(
    folder: Path, teacher: Task, columns: Sequence[str], teacher_folder: Path | None, trust_remote_code: bool
) -> Flavor:
    """Returns how to log the cascade in `folder`, which reads these `columns`. A teacher in a server has no folder."""
    packages = _list_model_packages(folder / STUDENT_FOLDER)
    packages += _list_model_packages(teacher_folder) if teacher_folder else ENDPOINT_PACKAGES
    input_names = teacher.columns.usual[0] if teacher.columns.by_name else columns
    arguments = _pyfunc_arguments(teacher.columns.medium, input_names, {**teacher.fields, **CASCADE_FIELDS}, packages)
    return import_mlflow().pyfunc.log_model, {
        **arguments,
        "loader_module": "sparkhf.engine.cascade.pyfunc",
        "data_path": str(folder),
        "model_config": {"trust_remote_code": trust_remote_code},
    }


def _pyfunc_arguments(
    medium: str, input_names: Sequence[str], task_fields: Mapping[str, str], model_packages: Sequence[str]
) -> dict[str, Any]:
    """Returns the signature, the code and the requirements of a pyfunc that runs sparkhf's engine."""
    reads_images = medium == "image"
    inputs = [("binary" if reads_images else "string", name) for name in dict.fromkeys(input_names)]
    fields = {**task_fields, "truncated": "boolean", "error": "string"}
    outputs = [(MLFLOW_TYPES.get(field_type, "string"), name) for name, field_type in fields.items()]
    packages = ENGINE_PACKAGES + IMAGE_PACKAGES if reads_images else ENGINE_PACKAGES
    sparkhf_folder = Path(__file__).parents[1]
    return {
        "code_paths": [str(sparkhf_folder)],
        "signature": _build_signature(inputs, outputs),
        "pip_requirements": _pin_requirements([*packages, *model_packages]),
    }


def sentence_flavor(folder: Path, starting_model: StartingModel, task: Task) -> Flavor:
    """Returns how to log an embedder or a reranker: as a pyfunc, with its files where sentence-transformers finds them.

    MLflow's own function for that flavor would need the library on the driver, and would save the model again.
    """
    mlflow = import_mlflow()
    _, arguments = pyfunc_flavor(folder, starting_model, task)

    def save_model(path: str, mlflow_model: Any, **pyfunc_arguments: Any) -> None:
        mlflow.pyfunc.save_model(path, mlflow_model=mlflow_model, **pyfunc_arguments)
        pyfunc = mlflow_model.flavors["python_function"]
        data_folder = Path(path, pyfunc["data"])
        data_folder.rename(Path(path, SENTENCE_FOLDER))
        data_folder.parent.rmdir()
        pyfunc["data"] = SENTENCE_FOLDER
        if task.name == "feature-extraction":
            mlflow_model.add_flavor("sentence_transformers", code=None)
        mlflow_model.save(str(Path(path, "MLmodel")))

    flavor = SimpleNamespace(__name__="mlflow.pyfunc", save_model=save_model)
    # MLflow 3 requires "artifact_path" here, even beside the "name" that has replaced it.
    has_name = "name" in inspect.signature(mlflow.models.Model.log).parameters
    return mlflow.models.Model.log, {**arguments, "flavor": flavor, **({"artifact_path": None} if has_name else {})}


# Any other task has `pyfunc_flavor`.
FLAVOR_BY_TASK = {
    "text-classification": transformers_flavor,
    "feature-extraction": sentence_flavor,
    "text-ranking": sentence_flavor,
}


def _build_signature(inputs: Iterable[SignatureColumn], outputs: Iterable[SignatureColumn]) -> Any:
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, DataType, Schema
    from mlflow.types.schema import Array

    def to_schema(columns: Iterable[SignatureColumn]) -> Any:
        array_types = {"array<float>": Array(DataType.float)}
        return Schema([ColSpec(array_types.get(column_type, column_type), name) for column_type, name in columns])

    return ModelSignature(to_schema(inputs), to_schema(outputs))


def _list_model_packages(folder: Path) -> list[str]:
    """Returns the packages that the model's tokenizer, its backbone and its own code need, besides transformers."""
    from transformers.dynamic_module_utils import get_imports

    packages: list[str] = []
    if any(file.suffix in SENTENCEPIECE_SUFFIXES for file in folder.iterdir()):
        packages += SENTENCEPIECE_PACKAGES
    tokenizer_config_path = folder / "tokenizer_config.json"
    tokenizer_config = json.loads(tokenizer_config_path.read_bytes()) if tokenizer_config_path.exists() else {}
    packages += PACKAGES_BY_TOKENIZER.get(str(tokenizer_config.get("tokenizer_class")).removesuffix("Fast"), ())
    config = json.loads((folder / "config.json").read_bytes())
    if config.get("model_type") == "timm_wrapper" or config.get("use_timm_backbone"):
        packages.append("timm")
    if imported_modules := [module for file in sorted(folder.glob("*.py")) for module in get_imports(file)]:
        distributions = packages_distributions()
        packages += [name for module in sorted(imported_modules) for name in distributions.get(module, ())]
    return packages


def _pin_requirements(packages: Iterable[str]) -> list[str]:
    """Returns a pip requirement for each installed package's version, without a local suffix such as "+cpu".

    The model has just been trained and run here, so it does without any of the packages that is not installed.
    """
    requirements = []
    for name in dict.fromkeys(package.lower() for package in packages):
        with suppress(PackageNotFoundError):
            requirements.append(f"{name}=={version(name).partition('+')[0]}")
    return requirements
