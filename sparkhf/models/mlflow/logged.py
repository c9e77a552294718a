"""A model that MLflow holds, whoever logged it, as a source of files."""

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


def open_logged(uri: str, folder: Path, token: str | None) -> tuple[str, Source, dict[str, Any]]:
    """Downloads into `folder`. Returns the pinned URI, the files, and the settings that were logged with them."""
    mlflow = import_mlflow(must_exist=True)
    uri = pin_version(uri)
    folder.mkdir()
    with mlflow_errors(f"fetch {uri}"):
        root = Path(mlflow.artifacts.download_artifacts(uri, dst_path=str(folder)))
    description = root / "MLmodel"
    described = yaml.safe_load(description.read_bytes()) if description.is_file() else {}
    flavors = described.get("flavors", {})
    record = (described.get("metadata") or {}).get("sparkhf", {})
    flavor = flavors.get("transformers")
    trained = {name: record.get(name) for name in ("column", "label")}
    if flavor is None:
        return uri, _named(FolderSource(_only_model_folder(root, uri)), uri), trained
    # What MLflow would pass to the pipeline.
    arguments = flavors.get("python_function", {}).get("config") or {}
    defaults = settings_from_arguments(flavor.get("task"), arguments)
    defaults.update(trained)
    if adapter := flavor.get("peft_adaptor"):
        return uri, _named(FolderSource(root / adapter, *sorted(root.glob("components/*"))), uri), defaults
    if revision := flavor.get("source_model_revision"):
        return uri, HubSource(flavor["source_model_name"], revision, token, "config.json"), defaults
    weights = root / flavor.get("model_binary", "pipeline")
    if function := arguments.get("function_to_apply"):
        edit_json(weights / "config.json", sparkhf_function_to_apply=function)
    return uri, _named(FolderSource(weights, *sorted(root.glob("components/*")), root / "processor"), uri), defaults


def _named(folder: FolderSource, uri: str) -> FolderSource:
    folder.name = uri
    return folder


def _only_model_folder(root: Path, uri: str) -> Path:
    """As in the sentence-transformers flavour, a pyfunc around a saved model, or a run's plain artifacts."""
    folders = {path.parent for path in root.rglob("*config.json") if path.name in ("config.json", ADAPTER_CONFIG)}
    outermost = sorted(folder for folder in folders if not folders & set(folder.parents))
    if len(outermost) != 1:
        raise UsageError(
            f"{uri} holds {len(outermost) or 'no'} folders with a transformers config.json, and sparkhf needs one. "
            "Log the model with mlflow.transformers or mlflow.sentence_transformers; a pickled one is never loaded."
        )
    return outermost[0]
