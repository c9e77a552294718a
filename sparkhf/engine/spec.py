"""All that a worker is told about a model besides its files."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sparkhf.engine.fingerprints import fingerprints
from sparkhf.tasks import task_named
from sparkhf.tasks.base import Task
from sparkhf.tasks.generation.likelihood import Likelihood
from sparkhf.tasks.generation.task import GenerationTask
from sparkhf.tasks.parts import ModelParts


@dataclass(frozen=True)
class ModelSpec:
    files: str  # their fingerprint
    task: str
    options: dict[str, Any] = field(hash=False)
    max_length: int
    precision: str = "exact"
    backend: str = "auto"
    trust_remote_code: bool = False
    device: str = "auto"
    kernel_inject: bool | None = None
    likelihood: bool = False  # of given text, instead of new text
    option_defaults: dict[str, Any] = field(default_factory=dict, hash=False, repr=False)

    @property
    def fingerprint(self) -> str:
        """The fingerprint of new results. It changes with whatever can change results, and with nothing else."""
        return self.accepted_fingerprints[0]

    @property
    def accepted_fingerprints(self) -> list[str]:
        """The fingerprints of all stored results that this model would give too."""
        return fingerprints(self.files, self.task, self.options, self.option_defaults, self.max_length, self.precision)

    def open(self, folder: Path) -> tuple[ModelParts, Task]:
        parts = ModelParts(folder, self.trust_remote_code)
        task = task_named(self.task)
        opened = task(parts, task.Options(**self.options), self.max_length)
        return parts, Likelihood(opened) if self.likelihood and isinstance(opened, GenerationTask) else opened
