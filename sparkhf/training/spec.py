"""All that the ranks are told about a run, and the folder of the model that they start from."""

from __future__ import annotations

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparkhf.models import ResolvedModel
from sparkhf.models.files import SENTENCE_TRANSFORMERS_FILES, edit_json
from sparkhf.settings.training import LoopSettings
from sparkhf.tasks import task_named
from sparkhf.tasks.base import Task
from sparkhf.tasks.objectives.base import Objective
from sparkhf.tasks.parts import ModelParts
from sparkhf.training.checkpoints import RunFolder
from sparkhf.training.shards import Shards

# The entries of a config that describe the model's old head, besides sparkhf's own.
OLD_HEAD_ENTRIES = (
    "architectures",
    "num_labels",
    "_num_labels",
    "sentence_transformers",
    "sbert_ce_default_activation_function",
)


@dataclass(frozen=True)
class StartingModel:
    """The model's files, with the run's labels and length limit in their settings."""

    folder: Path
    task: str
    trust_remote_code: bool
    columns: int = 1

    def write(self, resolved: ResolvedModel, objective: Objective, max_length: int) -> None:
        self.folder.mkdir()
        for file in resolved.files:
            if "/" not in file and file not in SENTENCE_TRANSFORMERS_FILES:
                shutil.copyfile(resolved.folder / file, self.folder / file)
        config = self.folder / "config.json"
        earlier_entries = [name for name in json.loads(config.read_bytes()) if name.startswith("sparkhf_")]
        new_entries = {"sparkhf_task": self.task, "sparkhf_columns": self.columns, **objective.config()}
        edit_json(config, without=(*OLD_HEAD_ENTRIES, *earlier_entries), **new_entries)
        if max_length:
            edit_json(self.folder / "tokenizer_config.json", model_max_length=max_length)

    def dropout_rates(self) -> list[str]:
        """Their names in the config."""
        return [
            name
            for name, value in ModelParts(self.folder, self.trust_remote_code).config.to_dict().items()
            if re.search("dropout|pdrop|layerdrop|drop_path", name) and type(value) in (int, float)
        ]

    def open_task(self) -> Task:
        """The same task that will score with the trained model, so that both encode alike."""
        kind = task_named(self.task)
        return kind(ModelParts(self.folder, self.trust_remote_code), kind.Options(), None)

    def complete(self, trained: Path) -> None:
        """Adds the tokenizer or processor and any code to a folder of trained weights and their config."""
        for path in self.folder.iterdir():
            if path.name != "config.json" and ".safetensors" not in path.name:
                shutil.copyfile(path, trained / path.name)


@dataclass(frozen=True)
class TrainingSpec:
    run: RunFolder
    model: StartingModel
    objective: Objective
    training: Shards
    validation: Shards
    settings: LoopSettings
    deepspeed: dict[str, Any] | None = None
    checkpoint_steps: int | None = None
    is_trial: bool = False  # after each epoch, the ranks wait for leave to go on

    @property
    def epoch_steps(self) -> int:
        return -(-len(self.training) // self.settings.batch_size)

    @property
    def steps(self) -> int:
        return self.epoch_steps * self.settings.epochs
