"""A resolved model: pinned, gathered into a temporary folder, and fingerprinted."""

import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparkhf.errors import UsageError
from sparkhf.models.adapters import merge_adapter
from sparkhf.models.files import FileGatherer
from sparkhf.models.in_memory import PIPELINE_TASK, builtin_task_for, pipeline_settings, save_pipeline, save_tokenizer
from sparkhf.models.mlflow.logged import is_mlflow_uri, open_logged
from sparkhf.models.sources import Source, open_source
from sparkhf.settings.model import ModelChoice

MAX_MODEL_BYTES = 64 << 30


@dataclass(frozen=True)
class ResolvedModel:
    name: str
    folder: Path
    fingerprint: str
    size: int
    defaults: dict[str, Any]  # settings that the model brings along

    @property
    def files(self) -> list[str]:
        return _files(self.folder)


@contextmanager
def resolve_model(settings: ModelChoice) -> Iterator[ResolvedModel]:
    """The bundle's folder lasts as long as the `with` block."""
    with tempfile.TemporaryDirectory(prefix="sparkhf-model-") as scratch:
        folder = Path(scratch, "bundle")
        if isinstance(settings.model, str) or (builtin_task_for(settings.model) and settings.task != PIPELINE_TASK):
            name, defaults = _gather(settings, folder)
        else:
            name, defaults = _freeze(settings, folder)
        size = sum((folder / file).stat().st_size for file in _files(folder))
        if size > MAX_MODEL_BYTES:
            raise UsageError(f"{name} is {size >> 30} GiB, and at most {MAX_MODEL_BYTES >> 30} GiB are broadcast.")
        yield ResolvedModel(name, folder, fingerprint_folder(folder), size, defaults)


def _gather(settings: ModelChoice, folder: Path) -> tuple[str, dict[str, Any]]:
    token = settings.token.get_secret_value() if settings.token else None
    source: Source
    if isinstance(settings.model, str) and is_mlflow_uri(settings.model):
        if settings.revision:
            raise UsageError('"revision" is for hub models. Put the version in the URI: models:/name/3.')
        name, source, defaults = open_logged(settings.model, folder.with_name("logged"), token)
    elif isinstance(settings.model, str):
        source = open_source(settings.model, settings.revision, token)
        name = source.name
        defaults = {}
    elif settings.revision:
        raise UsageError('"revision" is for hub models, and this model is already in memory.')
    else:
        name = _name_of(settings.model)
        defaults = pipeline_settings(settings.model)
        source = save_pipeline(settings.model, folder.with_name("pipeline"))
        source.name = name

    source = merge_adapter(source, folder.with_name("adapted"), token, settings.trust_remote_code)
    gatherer = FileGatherer(folder, token, settings.trust_remote_code)
    gatherer.add_model(source)
    if isinstance(settings.tokenizer, str):
        source = open_source(settings.tokenizer, None, token, marker="tokenizer_config.json")
    elif settings.tokenizer is not None:
        source = save_tokenizer(settings.tokenizer, folder.with_name("tokenizer"))
    gatherer.add_tokenizer(source)
    return name, defaults


def _freeze(settings: ModelChoice, folder: Path) -> tuple[str, dict[str, Any]]:
    from sparkhf.models.pickled_pipeline import pickle_pipeline

    if settings.revision or settings.tokenizer is not None or settings.task not in (None, PIPELINE_TASK):
        raise UsageError(
            f'This {type(settings.model).__name__} runs as it is, so "task", "revision" and "tokenizer" do not apply.'
        )
    pickle_pipeline(settings.model, folder)
    return _name_of(settings.model), {"task": PIPELINE_TASK}


def _name_of(pipeline: Any) -> str:
    return f"pipeline({getattr(pipeline.model, 'name_or_path', None) or type(pipeline.model).__name__})"


def _files(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def fingerprint_folder(folder: Path) -> str:
    return hashlib.sha256(json.dumps([(file, _digest(folder / file)) for file in _files(folder)]).encode()).hexdigest()


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    if path.name in ("config.json", "generation_config.json"):
        config = json.loads(path.read_bytes())
        # These say where and by what the model was saved, not what it computes.
        for incidental in ("_name_or_path", "transformers_version"):
            config.pop(incidental, None)
        digest.update(json.dumps(config, sort_keys=True).encode())
    else:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()
