"""What each task means. A new task is one file here and one entry in TASKS."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sparkhf.compat import quiet_transformers
from sparkhf.errors import UsageError, did_you_mean, first_line
from sparkhf.settings import S, Settings, check
from sparkhf.tasks.base import ModelParts, Task
from sparkhf.tasks.feature_extraction import FeatureExtraction
from sparkhf.tasks.text_classification import TextClassification

# A model's task is the first of these that recognizes it.
TASKS: tuple[type[Task], ...] = (TextClassification, FeatureExtraction)
TASK_OPTIONS = {name: field for task in TASKS for name, field in task.Options.model_fields.items()}
_NAMES = ", ".join(task.name for task in TASKS)


def split_settings(kind: type[S], values: Mapping[str, Any]) -> tuple[S, dict[str, Any]]:
    """The checked settings, and apart from them the options that only the task can check."""
    general = {name: value for name, value in values.items() if name not in TASK_OPTIONS}
    options = {name: value for name, value in values.items() if name in TASK_OPTIONS and value is not None}
    return check(kind, general, also_known=TASK_OPTIONS), options


def task_named(name: str) -> type[Task]:
    for task in TASKS:
        if name in (task.name, *task.aliases):
            return task
    raise UsageError(f'sparkhf has no task "{name}".{did_you_mean(name, (t.name for t in TASKS))} It has: {_NAMES}.')


def trainable_task(name: str | None, columns: int) -> type[Task]:
    task = task_named(name or TextClassification.name)
    if not task.trainable:
        able = ", ".join(task.name for task in TASKS if task.trainable)
        raise UsageError(f"sparkhf does not train or evaluate {task.name} models. It does: {able}.")
    if columns > task.max_columns:
        raise UsageError(f"{task.name} takes 1 to {task.max_columns} columns, and was given {columns}.")
    return task


def task_of(parts: ModelParts) -> type[Task]:
    architecture = (parts.config.architectures or ["model of no stated class"])[0]
    for task in TASKS:
        if task.recognizes(architecture, parts.folder):
            return task
    raise UsageError(
        f"A {architecture} is not made for any task that sparkhf runs ({_NAMES}). "
        'Set "task" to use it for one all the same, as any encoder can be for feature-extraction.'
    )


def check_options(task: type[Task], options: Mapping[str, Any]) -> Settings:
    own = task.Options.model_fields
    for name in options:
        if name not in own:
            raise UsageError(f'"{name}" does not apply to {task.name}. Its own options are: {", ".join(own)}.')
    return check(task.Options, options)


def load_parts(folder: Path, trust_remote_code: bool) -> ModelParts:
    from transformers import AutoConfig, AutoTokenizer

    try:
        with quiet_transformers():
            config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
            tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=trust_remote_code)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise UsageError(
                'The model comes with Python code of its own. Read it, then set "trust_remote_code" to run it.'
            ) from None
        raise UsageError(f"transformers cannot load the model's config and tokenizer: {first_line(error)}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError('The model has no vocabulary file. Name a tokenizer with the setting "tokenizer".')
    return ModelParts(folder, config, tokenizer)
