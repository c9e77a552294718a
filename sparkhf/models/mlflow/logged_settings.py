"""Reads the settings that were logged with a model, and that its MLflow pyfunc would apply to every row."""

import json
from pathlib import Path
from string import Formatter
from typing import Any

from sparkhf.compat import pipeline_samples_by_default
from sparkhf.errors import UsageError
from sparkhf.models.files import read_optional_json
from sparkhf.models.pipeline_arguments import SavedSettings, generates_text, translate_arguments
from sparkhf.models.sources import Source

CURE = "Log the model again without it."
# MLflow's llm/v1 tasks have names of their own for these arguments of `generate`.
ARGUMENT_BY_LLM_PARAMETER = {"max_tokens": "max_new_tokens", "stop": "stop_strings", "n": "num_return_sequences"}
SAMPLING_ARGUMENTS = {"temperature", "top_k", "top_p", "min_p", "typical_p"}
BEAM_ARGUMENTS = {"length_penalty", "early_stopping"}
# The task option that each argument of sentence-transformers' `encode` becomes.
OPTION_BY_ENCODE_ARGUMENT = {
    "prompt": "prefix",
    "prompt_name": "prompt_name",
    "truncate_dim": "dimensions",
    "normalize_embeddings": "normalize",
}
HARMLESS_ENCODE_ARGUMENTS = {"batch_size", "show_progress_bar", "convert_to_numpy", "convert_to_tensor", "device"}
NEUTRAL_ENCODE_VALUES = {"precision": "float32", "output_value": "sentence_embedding"}


def read_transformers_settings(root: Path, uri: str, mlmodel: dict[str, Any], source: Source) -> SavedSettings:
    """Returns the settings of a model in the transformers flavor, whose artifacts are in `root`.

    Raises UsageError for a setting that sparkhf cannot follow.
    """
    flavor = mlmodel["flavors"]["transformers"]
    task = flavor.get("task")
    llm_task = flavor.get("inference_task")
    # The pyfunc lets the defaults of its signature's parameters override its config.
    arguments = {**_read_model_config(root, mlmodel), **_read_parameter_defaults(mlmodel)}
    if llm_task:
        arguments = {ARGUMENT_BY_LLM_PARAMETER.get(name, name): value for name, value in arguments.items()}
    has_timestamps = arguments.pop("return_timestamps", None)
    settings = translate_arguments(task, arguments, uri, CURE)
    if has_timestamps:
        settings.warnings.append(f'{uri} has "return_timestamps". sparkhf gives the text alone.')

    template = (mlmodel.get("metadata") or {}).get("prompt_template")
    if template:
        settings.config_entries["sparkhf_prompt_template"] = _split_template(template)
    if llm_task == "llm/v1/embeddings":
        settings.options["pooling"] = "cls"
    # The pyfunc gives a text to the model as it is. Only its chat task applies the chat template.
    has_prompt_settings = template or llm_task or settings.generation
    if generates_text(task) and has_prompt_settings and llm_task != "llm/v1/chat" and "tools" not in settings.options:
        settings.options["chat"] = False
    if settings.generation and generates_text(task):
        # In the config, these arguments stay in force beside those of the user's "generation".
        settings.config_entries["sparkhf_generation"] = _with_strategy(settings.generation, task, source)
    elif settings.generation:
        settings.options["generation"] = settings.generation
    return settings


def read_sentence_transformers_settings(uri: str, mlmodel: dict[str, Any]) -> SavedSettings:
    """Returns the settings of a model in the sentence-transformers flavor, which has them in its signature."""
    settings = SavedSettings()
    for name, value in _read_parameter_defaults(mlmodel).items():
        if name in OPTION_BY_ENCODE_ARGUMENT:
            # `normalize_embeddings=False` leaves a model's Normalize module in place, unlike "normalize".
            if value:
                settings.options[OPTION_BY_ENCODE_ARGUMENT[name]] = value
        elif name not in HARMLESS_ENCODE_ARGUMENTS and value != NEUTRAL_ENCODE_VALUES.get(name):
            raise UsageError(f'{uri} has the parameter "{name}", which feature-extraction lacks. {CURE}')
    return settings


def _read_model_config(root: Path, mlmodel: dict[str, Any]) -> dict[str, Any]:
    # Before "model_config", MLflow kept the same settings in a file.
    for path in (root / "components/inference_config.txt", root / "inference_config.txt"):
        if path.is_file():
            return json.loads(path.read_bytes())
    return mlmodel["flavors"].get("python_function", {}).get("config") or {}


def _read_parameter_defaults(mlmodel: dict[str, Any]) -> dict[str, Any]:
    parameters = json.loads((mlmodel.get("signature") or {}).get("params") or "[]")
    return {parameter["name"]: parameter["default"] for parameter in parameters if parameter.get("default") is not None}


def _split_template(template: str) -> list[str]:
    """Returns the literal texts around each {prompt} of a template that is written for `str.format`."""
    segments = [""]
    for literal, field_name, _, _ in Formatter().parse(template):
        segments[-1] += literal
        if field_name is not None:
            segments.append("")
    return segments


def _with_strategy(generation: dict[str, Any], task: str, source: Source) -> dict[str, Any]:
    """Returns the arguments with "do_sample" and "num_beams" spelled out, where others depend on those two."""
    saved = read_optional_json(source, "generation_config.json")
    strategy: dict[str, Any] = {}
    if generation.keys() & SAMPLING_ARGUMENTS:
        strategy["do_sample"] = saved.get("do_sample", task == "text-generation" and pipeline_samples_by_default())
    if generation.keys() & BEAM_ARGUMENTS:
        strategy["num_beams"] = saved.get("num_beams", 1)
    return {**strategy, **generation}
