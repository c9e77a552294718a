"""All that a worker is told about a model besides its files."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparkhf.errors import UsageError
from sparkhf.models import Bundle
from sparkhf.settings import ModelSettings
from sparkhf.tasks import check_options, load_parts, task_named, task_of
from sparkhf.tasks.base import ModelParts, Task


@dataclass(frozen=True)
class Spec:
    files: str  # their fingerprint
    task: str
    options: tuple[tuple[str, Any], ...]
    max_length: int
    precision: str
    backend: str
    trust_remote_code: bool

    @property
    def fingerprint(self) -> str:
        """Changes with whatever can change results, and with nothing else."""
        facts = [self.files, self.task, self.options, self.max_length, self.precision]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def open(self, folder: Path) -> tuple[ModelParts, Task]:
        parts, task = load_parts(folder, self.trust_remote_code), task_named(self.task)
        return parts, task(parts, task.Options(**dict(self.options)), self.max_length)


def specify(bundle: Bundle, settings: ModelSettings, options: Mapping[str, Any]) -> tuple[Spec, Task]:
    """Checks the settings against the model, as far as that can be done without loading its weights."""
    parts = load_parts(bundle.folder, settings.trust_remote_code)
    name = settings.task or bundle.defaults.get("task")
    kind = task_named(name) if name else task_of(parts)
    checked = check_options(kind, options)
    task = kind(parts, checked, settings.max_length or bundle.defaults.get("max_length"))
    if settings.backend == "packed":
        from sparkhf.engine.packed import why_not_packed

        if reason := why_not_packed(parts.config):
            raise UsageError(f'The backend "packed" cannot run this model: {reason}. Leave "backend" at "auto".')
    spec = Spec(
        files=bundle.fingerprint,
        task=kind.name,
        options=tuple(sorted(checked.model_dump(exclude_none=True).items())),
        max_length=task.max_length,
        precision=settings.precision,
        backend=settings.backend,
        trust_remote_code=settings.trust_remote_code,
    )
    return spec, task
