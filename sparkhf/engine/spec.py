"""All that a worker is told about a model besides its files."""

from dataclasses import dataclass, field
from typing import Any

from sparkhf.engine.fingerprints import fingerprints


@dataclass(frozen=True)
class ModelSpec:
    """The checked settings of a model. It is small and hashable, and a worker keeps its loaded models by it.

    Attributes:
        files: The fingerprint of the model's files.
        task: The name of the task.
        options: The task's own options, as far as they were given.
        backend: The name of the backend that must run the model, or "auto" to leave that to each node.
        option_defaults: For each option, the value that means the same as leaving it out.
        corrections: The task's `corrections`.
        student: For a cascade's teacher, the fingerprint of the student. It changes the results, and not the teacher.
    """

    files: str
    task: str
    options: dict[str, Any] = field(hash=False)
    max_length: int
    precision: str = "exact"
    backend: str = "auto"
    trust_remote_code: bool = False
    device: str = "auto"
    kernel_inject: bool | None = None
    option_defaults: dict[str, Any] = field(default_factory=dict, hash=False, repr=False)
    corrections: tuple[str, ...] = ()
    student: str | None = field(default=None, compare=False, repr=False)

    @property
    def fingerprint(self) -> str:
        """The fingerprint of new results. It changes with whatever can change results, and with nothing else."""
        return self.accepted_fingerprints[0]

    @property
    def accepted_fingerprints(self) -> list[str]:
        """The fingerprints of all stored results that this model would give too."""
        files = self.files if self.student is None else f"{self.files} {self.student}"
        return fingerprints(
            files, self.task, self.options, self.option_defaults, self.max_length, self.precision, self.corrections
        )
