"""What a registered cascade stores besides its student, and the settings that this gives to each of its two models."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sparkhf.engine.fingerprints import EXACT_PRECISIONS
from sparkhf.errors import UsageError
from sparkhf.models.cascade_files import RECORD_FILE, TEACHER_FOLDER

FORMAT_VERSION = 1
# A cascade's result has these fields after those of its teacher's task. The values are Spark SQL types.
CASCADE_FIELDS = {"answered_by": "string"}
# These precisions route a row alike and give it the same label, since "fast" runs close calls again in fp32.
EQUIVALENT_PRECISIONS = (*EXACT_PRECISIONS, "fast")
# The promise is about the teacher with these settings, and with all of its task options but "top_k".
FIXED_SETTINGS = ("task", "max_length", "tokenizer")
RECALIBRATING = "To prove it for that setting, run distill with epochs=0 and this cascade as the student."


@dataclass(frozen=True)
class CascadeRecord:
    """The content of cascade.json, whose fields are a stored format. The threshold is in the student's config.

    Attributes:
        teacher: What messages call the teacher.
        teacher_files: The fingerprint of the teacher's files or, at an endpoint, of its name and revision.
        settings: The teacher's model settings. They have no "model" if its files are stored, and never a secret.
        options: The teacher's task options.
        needs_server_command: Whether the teacher ran under a command of the user's, which is not stored.
        precision: The precision at which the threshold was calibrated.
        agreement: The agreement that is promised.
        confidence: The confidence of that promise.
        per_label: The labels for whose rows it is promised too.
        student_share: The share of the calibration rows that the student answered.
        agreement_bound: The agreement that those rows have proven.
    """

    teacher: str
    teacher_files: str
    settings: dict[str, Any]
    options: dict[str, Any]
    needs_server_command: bool
    precision: str
    agreement: float
    confidence: float
    per_label: list[str]
    student_share: float
    agreement_bound: float

    def write(self, folder: Path) -> None:
        (folder / RECORD_FILE).write_text(json.dumps({"format": FORMAT_VERSION, **asdict(self)}, indent=2))

    @staticmethod
    def read(folder: Path) -> "CascadeRecord":
        entries = json.loads((folder / RECORD_FILE).read_bytes())
        if (version := entries.pop("format")) > FORMAT_VERSION:
            raise UsageError(f"The cascade has format {version}, from a newer sparkhf. Upgrade this one.")
        return CascadeRecord(**entries)

    def settings_to_run(self, folder: Path, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the stored model settings, overridden by those that the user has `given` for the cascade.

        Raises UsageError for a setting under which the promise would not hold.
        """
        for name in given.keys() & FIXED_SETTINGS:
            _check_is_unchanged(name, given[name], self.settings.get(name))
        self._check_precision(given.get("precision", self.precision))
        self._check_way_of_running(given)
        stored = {"model": str(folder / TEACHER_FOLDER), **self.settings, "precision": self.precision}
        return {**stored, **given, "model": stored["model"]}

    def options_to_run(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the teacher's task options. Raises UsageError if the user has `given` any that changes a label."""
        for name in given.keys() - {"top_k"}:
            _check_is_unchanged(name, given[name], self.options.get(name))
        return {**self.options, **given}

    def _check_precision(self, precision: str) -> None:
        # A model that writes its choice has no close calls to run again.
        runs_choices = "choices" in self.options and not self._is_remote
        equivalents = EXACT_PRECISIONS if runs_choices else EQUIVALENT_PRECISIONS
        if precision != self.precision and not {precision, self.precision} <= {*equivalents}:
            raise UsageError(
                f'The cascade\'s agreement is proven for the precision "{self.precision}", and not for "{precision}". '
                f"{RECALIBRATING}"
            )

    @property
    def _is_remote(self) -> bool:
        return self.needs_server_command or bool(self.settings.keys() & {"endpoint", "server"})

    def _check_way_of_running(self, given: Mapping[str, Any]) -> None:
        if self.needs_server_command and "server" not in given:
            raise UsageError('The cascade\'s teacher ran under a command, which is not stored. Give it as "server".')
        ran_with = {"server"} if self.needs_server_command else self.settings.keys()
        for name in given.keys() & {"endpoint", "server"} - ran_with:
            raise UsageError(f'The cascade\'s agreement is proven for a teacher without "{name}". {RECALIBRATING}')


def _check_is_unchanged(name: str, given: Any, stored: Any) -> None:
    if given != stored:
        raise UsageError(
            f'A cascade brings its own "{name}", for which its agreement is proven. Leave it out, or distill again.'
        )
