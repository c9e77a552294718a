"""Resolves a model reference: pins its version, gathers its files into a temporary folder, and fingerprints them."""

import hashlib
import json
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparkhf.errors import UsageError
from sparkhf.models.adapters import merge_adapter
from sparkhf.models.files import SETTINGS_FILES, TOOL_TEMPLATE_FILE, FileGatherer, edit_json, transformer_source
from sparkhf.models.in_memory import (
    PIPELINE_TASK,
    builtin_task_for,
    read_pipeline_settings,
    save_pipeline,
    save_tokenizer,
)
from sparkhf.models.mlflow.logged import open_logged_model
from sparkhf.models.opened import OpenedModel
from sparkhf.models.pipeline_arguments import SavedSettings
from sparkhf.models.sources import FolderSource, Source, check_model_size, open_source
from sparkhf.settings.model import ModelChoice, is_mlflow_uri

# It takes the URI of a folder, and a local folder for the files that it downloads.
OpenRemoteFolder = Callable[[str, Path], Source]


@dataclass(frozen=True)
class ResolvedModel:
    """A model whose version is pinned, and whose files lie in one folder on the driver.

    Attributes:
        name: What messages call the model, such as a hub id with its commit, a folder, or an MLflow URI.
        folder: The folder that holds just the files that scoring needs. Many of them are symbolic links.
        fingerprint: A hash of the names and contents of those files.
        size: The total size of the files, in bytes.
        defaults: The settings that the model brings along, such as the task and options of a pipeline object.
        fingerprint_without_tools: The fingerprint without the chat template for tools, for results that do not use it.
        unknown_files: The files of settings that the model may have, although they could not be fetched.
        warnings: What the user should know about the files and the settings. They have not been logged yet.
        cascade_folder: For a cascade, the folder of all its files. The other attributes describe its student.
    """

    name: str
    folder: Path
    fingerprint: str
    size: int
    defaults: dict[str, Any]
    fingerprint_without_tools: str | None = None
    unknown_files: frozenset[str] = frozenset()
    warnings: Sequence[str] = ()
    cascade_folder: Path | None = None

    @property
    def files(self) -> list[str]:
        """The sorted paths of the model's files, relative to `folder`."""
        return _list_files(self.folder)


@contextmanager
def resolve_model(settings: ModelChoice, open_remote: OpenRemoteFolder | None = None) -> Iterator[ResolvedModel]:
    """Yields the model that the settings name. Its folder lasts as long as the `with` block.

    Only with `open_remote` may the model and the tokenizer lie in an object store.
    """
    with tempfile.TemporaryDirectory(prefix="sparkhf-model-") as temporary_folder:
        folder = Path(temporary_folder, "model")
        unknown_files: set[str] = set()
        if _needs_pickling(settings):
            model = _pickle_model(settings, folder)
        else:
            model, unknown_files = _gather_files(settings, folder, open_remote)
        name = model.name
        size = sum((folder / file).stat().st_size for file in _list_files(folder))
        check_model_size(name, size)
        warnings = list(model.settings.warnings)
        if unknown_files:
            warnings.append(
                f"The hub does not answer, so it is unknown whether {name} has {', '.join(sorted(unknown_files))}. "
                "It runs with the files that are cached."
            )
        defaults = {**model.settings.defaults, "options": model.settings.options}
        file_hashes = _hash_files(folder)
        fingerprint = _combine_hashes(file_hashes)
        file_hashes.pop(TOOL_TEMPLATE_FILE, None)
        yield ResolvedModel(
            name=name,
            folder=folder,
            fingerprint=fingerprint,
            size=size,
            defaults=defaults,
            fingerprint_without_tools=_combine_hashes(file_hashes),
            unknown_files=frozenset(unknown_files),
            warnings=warnings,
            cascade_folder=model.cascade_folder,
        )


def _needs_pickling(settings: ModelChoice) -> bool:
    """Returns whether the model is a pipeline object that runs as it is, and not as one of sparkhf's tasks."""
    if isinstance(settings.model, str):
        return False
    return not builtin_task_for(settings.model) or settings.task == PIPELINE_TASK


def _gather_files(
    settings: ModelChoice, folder: Path, open_remote: OpenRemoteFolder | None
) -> tuple[OpenedModel, set[str]]:
    """Fills `folder` with the model's and the tokenizer's files. Returns the model, and its unknown files."""
    token = settings.token.get_secret_value() if settings.token else None
    model = _open_model(settings, folder, token, open_remote)
    source = merge_adapter(model.source, folder.with_name("adapted"), token, settings.trust_remote_code, model.base)
    gatherer = FileGatherer(folder, token, settings.trust_remote_code)
    gatherer.add_model(source)
    _add_config_entries(folder / "config.json", model.settings.config_entries)

    if settings.tokenizer is None:
        tokenizer = model.tokenizer or transformer_source(source)
    elif open_remote and _is_in_store(settings.tokenizer):
        tokenizer = open_remote(settings.tokenizer, folder.with_name("tokenizer"))
    elif isinstance(settings.tokenizer, str):
        tokenizer = open_source(settings.tokenizer, revision=None, token=token, required_file="tokenizer_config.json")
    else:
        tokenizer = save_tokenizer(settings.tokenizer, folder.with_name("tokenizer"))
    gatherer.add_tokenizer(tokenizer)
    return model, (source.unknown_files() | tokenizer.unknown_files()) & set(SETTINGS_FILES)


def _add_config_entries(config_path: Path, entries: dict[str, Any]) -> None:
    """Writes entries into the gathered config.json. One that is a mapping is merged into what the config has."""
    for name, value in entries.items():
        saved = json.loads(config_path.read_bytes()).get(name)
        edit_json(config_path, **{name: {**saved, **value} if isinstance(saved, dict) else value})


def _open_model(
    settings: ModelChoice, folder: Path, token: str | None, open_remote: OpenRemoteFolder | None
) -> OpenedModel:
    """Opens the model that the settings name. One from MLflow, a store or memory is first written beside `folder`."""
    model = settings.model
    if not isinstance(model, str):
        if settings.revision:
            raise UsageError('"revision" is for hub models, and this model is already in memory.')
        name = _describe_pipeline(model)
        pipeline_settings = read_pipeline_settings(model)
        saved_pipeline = save_pipeline(model, folder.with_name("pipeline"))
        saved_pipeline.name = name
        return OpenedModel(name, saved_pipeline, pipeline_settings)
    if is_mlflow_uri(model):
        if settings.revision:
            raise UsageError('"revision" is for hub models. Put the version in the URI: models:/name/3.')
        return open_logged_model(model, folder.with_name("logged"), token)
    if open_remote and _is_in_store(model):
        if settings.revision:
            raise UsageError('"revision" is for hub models, and this model is a folder.')
        source = open_remote(model, folder.with_name("downloaded"))
    else:
        source = open_source(model, settings.revision, token)
    return OpenedModel(source.name, source)


def _is_in_store(reference: Any) -> bool:
    """Returns whether a model or a tokenizer is a URI such as s3a://bucket/folder, and no web address."""
    return isinstance(reference, str) and bool(re.match(r"(?!https?:)[A-Za-z][\w+.-]+:/", reference))


def _pickle_model(settings: ModelChoice, folder: Path) -> OpenedModel:
    """Pickles a pipeline object into `folder`."""
    from sparkhf.models.pickled_pipeline import pickle_pipeline

    if settings.revision or settings.tokenizer is not None or settings.task not in (None, PIPELINE_TASK):
        raise UsageError(
            f'This {type(settings.model).__name__} runs as it is, so "task", "revision" and "tokenizer" do not apply.'
        )
    pickle_pipeline(settings.model, folder)
    return OpenedModel(_describe_pipeline(settings.model), FolderSource(folder), SavedSettings({"task": PIPELINE_TASK}))


def _describe_pipeline(pipeline: Any) -> str:
    model_name = getattr(pipeline.model, "name_or_path", None) or type(pipeline.model).__name__
    return f"pipeline({model_name})"


def _list_files(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def fingerprint_folder(folder: Path) -> str:
    """Returns a hash of the relative path and the content of every file in the folder."""
    return _combine_hashes(_hash_files(folder))


def _hash_files(folder: Path) -> dict[str, str]:
    return {file: _hash_file(folder / file) for file in _list_files(folder)}


def _combine_hashes(file_hashes: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps(list(file_hashes.items())).encode()).hexdigest()


def _hash_file(path: Path) -> str:
    """Returns the SHA-256 of a file. A config is hashed by its entries, so that its formatting does not count."""
    digest = hashlib.sha256()
    if path.name in ("config.json", "generation_config.json"):
        config = json.loads(path.read_bytes())
        # These entries say where and by what the model was saved, not what it computes.
        for key in ("_name_or_path", "transformers_version"):
            config.pop(key, None)
        digest.update(json.dumps(config, sort_keys=True).encode())
    else:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()
