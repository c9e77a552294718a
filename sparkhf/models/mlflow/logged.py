"""Opens a model that is logged in MLflow, by sparkhf or by anyone else, as a source of model files."""

from pathlib import Path
from typing import Any

import yaml

from sparkhf.errors import UsageError
from sparkhf.models.files import edit_json
from sparkhf.models.in_memory import settings_from_arguments
from sparkhf.models.mlflow.connection import import_mlflow, mlflow_errors
from sparkhf.models.mlflow.registry import pin_version
from sparkhf.models.sources import ADAPTER_CONFIG, FolderSource, HubSource, Source


def is_mlflow_uri(reference: str) -> bool:
    return reference.startswith(("models:", "runs:"))


def open_logged_model(uri: str, folder: Path, token: str | None) -> tuple[str, Source, dict[str, Any]]:
    """Downloads a logged model into `folder`.

    Returns its URI with the version pinned, the source of its files, and the settings that were logged with it.
    """
    mlflow = import_mlflow(must_exist=True)
    uri = pin_version(uri)
    folder.mkdir()
    with mlflow_errors(f"fetch {uri}"):
        root = Path(mlflow.artifacts.download_artifacts(uri, dst_path=str(folder)))

    mlmodel_path = root / "MLmodel"
    mlmodel = yaml.safe_load(mlmodel_path.read_bytes()) if mlmodel_path.is_file() else {}
    flavors = mlmodel.get("flavors", {})
    training_record = (mlmodel.get("metadata") or {}).get("sparkhf", {})
    training_columns = {name: training_record.get(name) for name in ("column", "label")}
    flavor = flavors.get("transformers")
    if flavor is None:
        return uri, FolderSource(_find_model_folder(root, uri), name=uri), training_columns

    # These are the arguments that MLflow would pass to the pipeline.
    arguments = flavors.get("python_function", {}).get("config") or {}
    defaults = settings_from_arguments(flavor.get("task"), arguments)
    defaults.update(training_columns)
    return uri, _open_transformers_flavor(root, uri, flavor, arguments, token), defaults


def _open_transformers_flavor(
    root: Path, uri: str, flavor: dict[str, Any], arguments: dict[str, Any], token: str | None
) -> Source:
    """Returns the files of a model that `mlflow.transformers` logged: an adapter, a hub reference, or full weights."""
    # MLflow keeps the tokenizer and each of the pipeline's other components in a separate folder.
    component_folders = sorted(root.glob("components/*"))
    if adapter_folder := flavor.get("peft_adaptor"):
        return FolderSource(root / adapter_folder, *component_folders, name=uri)
    if revision := flavor.get("source_model_revision"):
        return HubSource(flavor["source_model_name"], revision, token, required_file="config.json")
    model_folder = root / flavor.get("model_binary", "pipeline")
    if function := arguments.get("function_to_apply"):
        edit_json(model_folder / "config.json", sparkhf_function_to_apply=function)
    return FolderSource(model_folder, *component_folders, root / "processor", name=uri)


def _find_model_folder(root: Path, uri: str) -> Path:
    """Returns the outermost folder that holds a model's or an adapter's config. Raises UsageError unless there is one.

    This finds the model in the sentence-transformers flavor, in a pyfunc around a saved model, and among a run's plain
    artifacts.
    """
    folders = {path.parent for path in root.rglob("*config.json") if path.name in ("config.json", ADAPTER_CONFIG)}
    outermost = sorted(folder for folder in folders if folders.isdisjoint(folder.parents))
    if len(outermost) != 1:
        raise UsageError(
            f"{uri} holds {len(outermost) or 'no'} folders with a transformers config.json, and sparkhf needs one. "
            "Log the model with mlflow.transformers or mlflow.sentence_transformers; a pickled one is never loaded."
        )
    return outermost[0]
