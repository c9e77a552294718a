"""Opens a model that is logged in MLflow, by sparkhf or by anyone else, as a source of model files."""

import posixpath
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from sparkhf.errors import UsageError
from sparkhf.models.cascade_files import CASCADE_FOLDER, STUDENT_FOLDER
from sparkhf.models.hub import HubSource
from sparkhf.models.mlflow.connection import import_mlflow, mlflow_errors
from sparkhf.models.mlflow.logged_settings import read_sentence_transformers_settings, read_transformers_settings
from sparkhf.models.mlflow.registry import pin_version
from sparkhf.models.opened import OpenedModel
from sparkhf.models.pipeline_arguments import SavedSettings
from sparkhf.models.sources import ADAPTER_CONFIG, MODULES_FILE, FolderSource, Source, check_model_size, open_source

# A folder with one of these files holds a model.
MODEL_FILES = ("config.json", ADAPTER_CONFIG, MODULES_FILE)


def open_logged_model(uri: str, folder: Path, token: str | None) -> OpenedModel:
    """Downloads a logged model into `folder`. The model's name is its URI, with the version pinned."""
    mlflow = import_mlflow(must_exist=True)
    uri = pin_version(uri)
    folder.mkdir()
    with mlflow_errors(f"fetch {uri}"):
        check_model_size(uri, _measure_weights(uri))
        root = Path(mlflow.artifacts.download_artifacts(uri, dst_path=str(folder)))

    mlmodel_path = root / "MLmodel"
    mlmodel = yaml.safe_load(mlmodel_path.read_bytes()) if mlmodel_path.is_file() else {}
    flavors = mlmodel.get("flavors", {})
    training_record = (mlmodel.get("metadata") or {}).get("sparkhf", {})
    if training_record.get("cascade"):
        cascade_folder = root / "data" / CASCADE_FOLDER
        model = OpenedModel(uri, FolderSource(cascade_folder / STUDENT_FOLDER, name=uri), cascade_folder=cascade_folder)
    elif "transformers" in flavors:
        model = _open_transformers_flavor(root, uri, flavors["transformers"], token)
        model.settings = read_transformers_settings(root, uri, mlmodel, model.base or model.source)
    else:
        is_embedder = "sentence_transformers" in flavors
        settings = read_sentence_transformers_settings(uri, mlmodel) if is_embedder else SavedSettings()
        model = OpenedModel(uri, FolderSource(_find_model_folder(root, uri), name=uri), settings)
    model.settings.defaults |= {name: training_record.get(name) for name in ("column", "label")}
    return model


def _measure_weights(uri: str) -> int:
    """Returns the size of a logged model's weights, from the list of its files. Two formats of them count as one."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    repository = get_artifact_repository(uri)
    sizes = Counter[str]()
    folders = [""]
    while folders:
        folder = folders.pop()
        for entry in repository.list_artifacts(folder or None):
            if entry.is_dir:
                # Under a runs:/ URI, an entry's path begins with the model's name, which a listing does not take.
                folders.append(posixpath.join(folder, posixpath.basename(entry.path)))
            else:
                sizes[Path(entry.path).suffix] += entry.file_size or 0
    return max(sizes[".safetensors"], sizes[".bin"])


def _open_transformers_flavor(root: Path, uri: str, flavor: dict[str, Any], token: str | None) -> OpenedModel:
    """Opens the files of a model that `mlflow.transformers` logged: an adapter, a hub reference, or full weights."""
    # MLflow keeps the tokenizer and each of the pipeline's other components in a separate folder.
    component_folders = [*sorted(root.glob("components/*")), root / "processor"]
    local_base = flavor.get("local_base_model_path")
    revision = flavor.get("source_model_revision")
    weights: Source
    if local_base:
        weights = open_source(local_base, revision=None, token=token)
    elif revision:
        weights = HubSource(flavor["source_model_name"], revision, token, required_file="config.json")
    else:
        weights = FolderSource(root / flavor.get("model_binary", "pipeline"), *component_folders, name=uri)

    model = OpenedModel(uri, weights)
    if adapter_folder := flavor.get("peft_adaptor"):
        model.source = FolderSource(root / adapter_folder, *component_folders, name=uri)
        # Where MLflow saves the base model itself, it saves it with PEFT's layers inside, and so under other names.
        model.base = weights if local_base or revision else None
    if tokenizer_revision := flavor.get("tokenizer_revision"):
        model.tokenizer = HubSource(
            flavor["tokenizer_name"], tokenizer_revision, token, required_file=_tokenizer_file(flavor)
        )
    return model


def _tokenizer_file(flavor: dict[str, Any]) -> str:
    """Returns a file that the repository of a logged tokenizer is sure to have."""
    return "config.json" if flavor["tokenizer_name"] == flavor.get("source_model_name") else "tokenizer_config.json"


def _find_model_folder(root: Path, uri: str) -> Path:
    """Returns the outermost folder that holds a model or an adapter. Raises UsageError unless there is one.

    This finds the model in the sentence-transformers flavor, in a pyfunc around a saved model, and among a run's plain
    artifacts.
    """
    folders = {path.parent for path in root.rglob("*.json") if path.name in MODEL_FILES}
    outermost = sorted(folder for folder in folders if folders.isdisjoint(folder.parents))
    if len(outermost) != 1:
        raise UsageError(
            f"{uri} holds {len(outermost) or 'no'} folders with a transformers config.json, and sparkhf needs one. "
            "Log the model with mlflow.transformers or mlflow.sentence_transformers; a pickled one is never loaded."
        )
    return outermost[0]
