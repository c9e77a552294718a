"""Turns a resolved model and the user's settings into the `ModelSpec` that workers are sent. It runs on the driver."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from sparkhf.engine.backends import BACKENDS
from sparkhf.engine.backends.base import AUTO, Backend, refusal
from sparkhf.engine.spec import ModelSpec
from sparkhf.models import ResolvedModel
from sparkhf.settings.model import ModelSettings
from sparkhf.tasks import task_named, task_of
from sparkhf.tasks.base import Task
from sparkhf.tasks.options import check_options
from sparkhf.tasks.parts import ModelParts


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
    option_names = {option.name for option in fields(task_class.Options)}
    saved_options = {
        name: value for name, value in resolved.defaults.get("options", {}).items() if name in option_names
    }
    options_in_name = task_class.options_in(task_name or task_class.name, parts)
    checked_options = check_options(task_class, {**saved_options, **options_in_name, **options})
    max_length = settings.max_length or resolved.defaults.get("max_length")

    backend = _backend_for(task_class, settings)
    if backend is None:
        task = task_class(parts, task_class.Options(**checked_options), max_length)
    else:
        task = backend.open_task(task_class, parts, task_class.Options(**checked_options), max_length)
        if reason := backend.why_unsupported(task, parts):
            raise refusal(backend, reason)
    spec = ModelSpec(
        files=resolved.fingerprint,
        task=task_class.name,
        options=dict(sorted(checked_options.items())),
        max_length=task.max_length,
        precision=settings.precision,
        backend=backend.name if backend else AUTO,
        trust_remote_code=settings.trust_remote_code,
        device=settings.device,
        kernel_inject=settings.kernel_inject,
        option_defaults=task.option_defaults(parts),
    )
    return spec, task


def _backend_for(task_class: type[Task], settings: ModelSettings) -> Backend | None:
    for backend in BACKENDS.values():
        if backend.is_only_backend_for(task_class):
            backend.check_settings(settings)
            return backend
    return requested_backend(settings)
