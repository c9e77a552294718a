"""The training spec, which the driver sends to every rank, and the folder of the model that training starts from."""

from __future__ import annotations

import json
import math
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sparkhf.distributed.shared_paths import SharedPath, local_copy, writing_folder
from sparkhf.models import ResolvedModel
from sparkhf.models.files import SENTENCE_TRANSFORMERS_FILES, TOOL_TEMPLATE_FILE, edit_json
from sparkhf.settings.training import LoopSettings
from sparkhf.tasks import task_named
from sparkhf.tasks.base import Task
from sparkhf.tasks.inputs.template import TEMPLATE_ENTRY
from sparkhf.tasks.objectives.base import Objective
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.sentence.pairs import PairEmbedding
from sparkhf.training.checkpoints import RunFolder
from sparkhf.training.sentence_files import MODEL_TYPE_BY_TASK, keeps_modules, write_sentence_files
from sparkhf.training.shards import Shards

# These entries of a config describe the model's old head, as do those whose names start with "sparkhf_".
OLD_HEAD_ENTRIES = (
    "architectures",
    "num_labels",
    "_num_labels",
    "sentence_transformers",
    "sbert_ce_default_activation_function",
)


@dataclass(frozen=True)
class StartingModel:
    """A copy of the model to fine-tune, with the run's labels in its config and the length limit in its tokenizer's.

    Attributes:
        location: Where the copy is, in the folder that all nodes share.
        task: The name of the task to train for.
        trust_remote_code: Whether the Python code that comes with the model may run.
        columns: How many input columns the model is trained on, once any template is filled.
        template: The template that makes its text, unless the task generates and so keeps its own.
        prefixes: An embedder's settings "prefix" and "query_prefix", as far as they are given.
    """

    location: SharedPath
    task: str
    trust_remote_code: bool
    columns: int = 1
    template: str | None = None
    prefixes: Mapping[str, str] = field(default_factory=dict)

    @property
    def folder(self) -> Path:
        """The model's folder on this node."""
        return local_copy(self.location)

    def write(self, resolved: ResolvedModel, objective: Objective, max_length: int) -> None:
        """Creates the folder from the resolved model's files. If `max_length` is 0, the tokenizer keeps its limit."""
        with writing_folder(self.location) as folder:
            self._fill(folder, resolved, objective, max_length)

    def _fill(self, folder: Path, resolved: ResolvedModel, objective: Objective, max_length: int) -> None:
        original = ModelParts(resolved.folder, self.trust_remote_code)
        has_modules = keeps_modules(original, self.task)
        for file in resolved.files:
            is_of_a_module = file in SENTENCE_TRANSFORMERS_FILES or ("/" in file and file != TOOL_TEMPLATE_FILE)
            if has_modules or not is_of_a_module:
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(resolved.folder / file, folder / file)
        config_path = folder / "config.json"
        earlier_entries = [name for name in json.loads(config_path.read_bytes()) if name.startswith("sparkhf_")]
        new_entries = {"sparkhf_task": self.task, "sparkhf_columns": self.columns, **objective.config()}
        if self.template:
            new_entries[TEMPLATE_ENTRY] = self.template
        edit_json(config_path, without=(*OLD_HEAD_ENTRIES, *earlier_entries), **new_entries)
        if max_length:
            edit_json(folder / "tokenizer_config.json", model_max_length=max_length)
        if self.task in MODEL_TYPE_BY_TASK:
            write_sentence_files(folder, original, self.task, max_length, self.prefixes)

    def dropout_config_keys(self) -> list[str]:
        """Returns the names of the entries in the model's config that are dropout rates."""
        config = ModelParts(self.folder, self.trust_remote_code).config
        return [
            name
            for name, value in config.to_dict().items()
            if re.search("dropout|pdrop|layerdrop|drop_path", name) and type(value) in (int, float)
        ]

    def open_task(self) -> Task:
        """Returns the same task that will score with the trained model, so that training and scoring encode alike."""
        task_class = PairEmbedding if self.task == PairEmbedding.name else task_named(self.task)
        return task_class(ModelParts(self.folder, self.trust_remote_code), task_class.Options(), None)

    def copy_supporting_files(self, trained: Path) -> None:
        """Adds the tokenizer or processor and any code to a folder of trained weights and their config."""
        folder = self.folder
        for path in folder.rglob("*"):
            if path.is_file() and path != folder / "config.json" and ".safetensors" not in path.name:
                target = trained / path.relative_to(folder)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target)


@dataclass(frozen=True)
class TrainingSpec:
    """Everything that a rank needs to know about a run. The driver pickles it for the ranks.

    Attributes:
        run: The folder for checkpoints, the best model and messages.
        model: The model to start from.
        objective: The loss and the metrics.
        training: The examples to train on.
        validation: The examples to validate on after each epoch.
        settings: The hyperparameters.
        deepspeed: The DeepSpeed config, or None to train without DeepSpeed.
        checkpoint_steps: The steps between checkpoints, or None to save one every few minutes.
        is_trial: Whether the run is a trial of a hyperparameter search. After each epoch, its ranks then wait for the
            driver to say whether to go on.
    """

    run: RunFolder
    model: StartingModel
    objective: Objective
    training: Shards
    validation: Shards
    settings: LoopSettings
    deepspeed: dict[str, Any] | None = None
    checkpoint_steps: int | None = None
    is_trial: bool = False

    @property
    def epoch_steps(self) -> int:
        """The number of optimizer steps in an epoch, whose last batch may be short."""
        return math.ceil(len(self.training) / self.settings.batch_size)

    @property
    def steps(self) -> int:
        """The number of optimizer steps in the whole run, unless it stops early."""
        return self.epoch_steps * self.settings.epochs
