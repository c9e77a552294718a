"""Settles on the driver what a worker is told about a model."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from sparkhf.engine.spec import ModelSpec
from sparkhf.errors import UsageError
from sparkhf.models import ResolvedModel
from sparkhf.settings.model import ModelSettings
from sparkhf.tasks import task_named, task_of
from sparkhf.tasks.base import Task
from sparkhf.tasks.builtin.any_pipeline import AnyPipeline
from sparkhf.tasks.generation.task import GenerationTask
from sparkhf.tasks.options import check_options
from sparkhf.tasks.parts import ModelParts


def build_spec(resolved: ResolvedModel, settings: ModelSettings, options: Mapping[str, Any]) -> tuple[ModelSpec, Task]:
    """Checks the settings against the model, as far as that can be done without loading its weights."""
    parts = ModelParts(resolved.folder, settings.trust_remote_code)
    name = settings.task or resolved.defaults.get("task")
    kind = task_named(name) if name else task_of(parts, options)
    own = {one.name for one in fields(kind.Options)}
    brought = {name: value for name, value in resolved.defaults.get("options", {}).items() if name in own}
    checked = check_options(kind, {**brought, **kind.options_in(name or kind.name, parts), **options})
    task = kind(parts, kind.Options(**checked), settings.max_length or resolved.defaults.get("max_length"))
    _check_backend(settings, task, parts)
    spec = ModelSpec(
        files=resolved.fingerprint,
        task=kind.name,
        options=dict(sorted(checked.items())),
        max_length=task.max_length,
        precision=settings.precision,
        backend="deepspeed" if settings.needs_deepspeed else settings.backend,
        trust_remote_code=settings.trust_remote_code,
        device=settings.device,
        kernel_inject=settings.kernel_inject,
        option_defaults=task.option_defaults(parts),
    )
    return spec, task


def _check_backend(settings: ModelSettings, task: Task, parts: ModelParts) -> None:
    if isinstance(task, AnyPipeline):
        if settings.backend != "auto" or settings.needs_deepspeed or settings.precision != "exact":
            raise UsageError('A pipeline that runs as it is takes no "backend" and no "precision".')
    elif settings.needs_deepspeed and task.columns.medium != "text":
        raise UsageError(f'The backend "deepspeed" runs models for text, and not {task.name}.')
    elif isinstance(task, GenerationTask):
        from sparkhf.engine.generation.plan import check_backend

        check_backend(settings.backend, task, parts.config)
    elif settings.backend == "ctranslate2":
        raise UsageError(f'The backend "ctranslate2" generates text, and does not run {task.name}.')
    elif settings.backend == "packed":
        from sparkhf.engine.forward.packed import why_not_packed

        if reason := why_not_packed(parts.config):
            raise UsageError(f'The backend "packed" cannot run this model: {reason}. Leave "backend" at "auto".')
