"""Turns the settings of a model in a server into its task and its `ModelSpec`. It runs on the driver."""

import hashlib
import json
import os
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from sparkhf.engine.spec import ModelSpec
from sparkhf.engine.specify import saved_options_in_force
from sparkhf.errors import UsageError, require
from sparkhf.models import ResolvedModel
from sparkhf.settings.remote import RemoteSettings
from sparkhf.tasks import task_of
from sparkhf.tasks.label_prompt import arguments_without_thinking
from sparkhf.tasks.options import check_options
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.remote import remote_task_for, remote_task_named
from sparkhf.tasks.remote.base import RemoteTask
from sparkhf.tasks.remote.embeddings import RemoteEmbeddings
from sparkhf.tasks.remote.zero_shot import RemoteZeroShot
from sparkhf.tasks.sentence.config import read_sentence_config

# This stands for the precision in a fingerprint and in a table's description, since a server chooses its own.
SERVERS_PRECISION = "own"


def describe_endpoint_model(settings: RemoteSettings) -> ResolvedModel:
    """Returns the model at an endpoint, which has a name and no files."""
    name = f"{settings.model}@{settings.revision}" if settings.revision else settings.model
    return ResolvedModel(name, folder=Path(os.devnull), fingerprint="", size=0, defaults={})


def build_remote_spec(
    resolved: ResolvedModel, settings: RemoteSettings, options: Mapping[str, Any]
) -> tuple[ModelSpec, RemoteTask]:
    """Returns the model's spec and its task. For an endpoint, `resolved` has a name and no files."""
    require("openai", '"endpoint"' if settings.endpoint else '"server"', extra="endpoint")
    if settings.server:
        parts = ModelParts(resolved.folder, settings.trust_remote_code)
        task_class = _choose_task(resolved, parts, settings, options)
        options = _with_saved_options(resolved, parts, task_class, options)
        identity: list[Any] = ["server", settings.server, resolved.fingerprint]
    else:
        task_class = remote_task_named(settings.task) if settings.task else remote_task_for(options)
        identity = ["endpoint", settings.model, settings.revision]
    other_options = dict(options)
    template = None if task_class.generates else other_options.pop("template", None)
    checked_options = check_options(task_class, other_options)
    task = task_class(task_class.Options(**checked_options))
    if template is not None:
        task.columns = task.columns.with_template(template)
    spec = ModelSpec(
        files=hashlib.sha256(json.dumps(identity).encode()).hexdigest(),
        task=task.name,
        options=dict(sorted(checked_options.items())),
        max_length=0,
        precision=SERVERS_PRECISION,
        backend=identity[0],
        option_defaults=task.option_defaults(None),  # type: ignore[arg-type]
    )
    return spec, task


def _choose_task(
    resolved: ResolvedModel, parts: ModelParts, settings: RemoteSettings, options: Mapping[str, Any]
) -> type[RemoteTask]:
    name = settings.task or (RemoteZeroShot.name if "labels" in options else resolved.defaults.get("task"))
    task_class = remote_task_named(name or task_of(parts, options).name)
    if settings.server == "transformers":
        if task_class is RemoteEmbeddings:
            raise UsageError('`transformers serve` gives no embeddings. Leave "server" out, or use "vllm".')
        if version("transformers").startswith("4."):
            raise UsageError('server="transformers" needs transformers 5. Leave "server" out, or give a command.')
    return task_class


def _with_saved_options(
    resolved: ResolvedModel, parts: ModelParts, task_class: type[RemoteTask], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the user's options over those that the model was saved with, which a server does not read."""
    if any(parts.prompt_template):
        raise UsageError('A server cannot apply the prompt template that MLflow logged. Leave "server" out.')
    options = {**saved_options_in_force(resolved, task_class, given), **given}
    if task_class is RemoteEmbeddings:
        config = read_sentence_config(parts, "SentenceTransformer")
        prompt = config.choose_prompt(options.pop("prefix", None), options.pop("prompt_name", None))
        return {**options, "prefix": prompt} if prompt else options
    chat_template = getattr(parts.tokenizer, "chat_template", None)
    if task_class is RemoteZeroShot:
        if not chat_template:
            raise UsageError(f"In a server, {task_class.name} needs a chat model, and this one has no chat template.")
        arguments = arguments_without_thinking(chat_template)
        return {"chat_template_kwargs": arguments, **options} if arguments else options
    trained_options = getattr(parts.config, "sparkhf_prompt", {})
    options = check_options(task_class, {"chat": bool(chat_template), **trained_options, **options})
    generation = {**getattr(parts.config, "sparkhf_generation", {}), **options.pop("generation", {})}
    return {**options, "generation": generation} if generation else options
