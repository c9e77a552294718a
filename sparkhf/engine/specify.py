"""Turns a resolved model and the user's settings into the `ModelSpec` that workers are sent. It runs on the driver."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from sparkhf.engine.backends import BACKENDS
from sparkhf.engine.backends.base import AUTO, Backend, refusal
from sparkhf.engine.spec import ModelSpec
from sparkhf.errors import UsageError
from sparkhf.models import ResolvedModel
from sparkhf.settings.model import ModelSettings
from sparkhf.tasks import task_named, task_of
from sparkhf.tasks.base import Task
from sparkhf.tasks.builtin.text_classification import TextClassification
from sparkhf.tasks.inputs.pairs import shows_training_on_pairs
from sparkhf.tasks.inputs.template import TEMPLATE_ENTRY
from sparkhf.tasks.options import check_options
from sparkhf.tasks.parts import ModelParts

# An option that came with a model gives way if the user sets one of these others.
REPLACING_OPTIONS = {
    "prefix": ("prompt_name",),
    "prompt_name": ("prefix",),
    "chat": ("system", "tools", "chat_template_kwargs"),
}


def requested_backend(settings: ModelSettings) -> Backend | None:
    """Returns the backend that the settings ask for, or None for "auto". Raises UsageError if they do not suit it."""
    requested = [backend for backend in BACKENDS.values() if backend.is_requested(settings)]
    for backend in requested:
        backend.check_settings(settings)
    return requested[0] if requested else None


def build_spec(resolved: ResolvedModel, settings: ModelSettings, options: Mapping[str, Any]) -> tuple[ModelSpec, Task]:
    """Returns the model's spec and its task. It checks all that can be checked without loading the weights."""
    parts = ModelParts(resolved.folder, settings.trust_remote_code)
    task_name = settings.task or resolved.defaults.get("task")
    task_class = task_named(task_name) if task_name else task_of(parts, options)
    task_class = task_class.class_for(parts)
    _check_files_are_known(resolved, task_class)
    options_in_name = task_class.options_in(task_name or task_class.name, parts)
    saved_options = saved_options_in_force(resolved, task_class, options)
    all_options = {**saved_options, **options_in_name, **options}
    # Such a template is filled before the text is hashed or scored, so neither a worker nor a fingerprint has it.
    fills_own_template = "template" in {option.name for option in fields(task_class.Options)} and task_class.generates
    template = None if fills_own_template else all_options.pop("template", None)
    checked_options = check_options(task_class, all_options)
    max_length = settings.max_length or resolved.defaults.get("max_length")

    backend = _backend_for(task_class, parts, settings)
    if backend is None:
        task = task_class(parts, task_class.Options(**checked_options), max_length)
    else:
        task = backend.open_task(task_class, parts, task_class.Options(**checked_options), max_length)
        if reason := backend.why_unsupported(task, parts):
            raise refusal(backend, reason)
    _set_columns(task, parts, resolved.name, template)
    spec = ModelSpec(
        files=resolved.fingerprint if task.uses_tools else resolved.fingerprint_without_tools or resolved.fingerprint,
        task=task_class.name,
        options=dict(sorted(checked_options.items())),
        max_length=task.max_length,
        precision=settings.precision,
        backend=backend.name if backend else AUTO,
        trust_remote_code=settings.trust_remote_code,
        device=settings.device,
        kernel_inject=settings.kernel_inject,
        option_defaults=task.option_defaults(parts),
        corrections=tuple(task.corrections),
    )
    return spec, task


def _set_columns(task: Task, parts: ModelParts, model_name: str, template: Any) -> None:
    """Has the task read the columns of the user's template or the model's own, and doubt a pair if it should."""
    if template is None and task.trainable and task.name == getattr(parts.config, "sparkhf_task", None):
        template = getattr(parts.config, TEMPLATE_ENTRY, None)
    if template is not None:
        task.columns = task.columns.with_template(template, task.trained_columns)
    elif isinstance(task, TextClassification) and task.columns.least == 1 and task.trained_columns is None:
        task.doubts_pairs = not shows_training_on_pairs(parts, model_name, task.labels)


def _check_files_are_known(resolved: ResolvedModel, task_class: type[Task]) -> None:
    if unknown_files := sorted(resolved.unknown_files.intersection(task_class.deciding_files)):
        raise UsageError(
            f"The hub does not answer, and its cache does not tell whether {resolved.name} has "
            f"{' or '.join(unknown_files)}, on which {task_class.name} depends. Run once with the hub in reach, or "
            "give the folder of a complete copy as the model."
        )


def saved_options_in_force(resolved: ResolvedModel, task_class: type[Task], given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options that came with the model, except those of other tasks and those that the user's replace."""
    option_names = {option.name for option in fields(task_class.Options)}
    return {
        name: value
        for name, value in resolved.defaults.get("options", {}).items()
        if name in option_names and given.keys().isdisjoint(REPLACING_OPTIONS.get(name, ()))
    }


def _backend_for(task_class: type[Task], parts: ModelParts, settings: ModelSettings) -> Backend | None:
    for backend in BACKENDS.values():
        if backend.is_only_backend_for(task_class, parts):
            backend.check_settings(settings)
            return backend
    return requested_backend(settings)
