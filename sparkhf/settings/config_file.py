"""Reads a job's settings from a YAML file, which may have a section for each job."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from sparkhf.errors import UsageError
from sparkhf.log import logger
from sparkhf.settings.typed_yaml import load_typed

# These mappings go to libraries that take no text for a number, so their values are read with YAML's own types.
TYPED_SETTINGS = ("generation", "arguments", "schema", "search", "deepspeed", "tools", "chat_template_kwargs")
# In release 0.1.0 these settings were only other jobs'. So above the sections of a file, they still do not reach these.
ONLY_IN_OWN_SECTION = {
    "train": ("threshold",),
    "tune": ("threshold",),
    "evaluate": ("labels", "hypothesis_template", "multi_label", "choices", "long_text", "pooling", "normalize"),
}


class _TextLoader(yaml.SafeLoader):
    """Reads every value but null as text, like a flag's, so that `revision: 0123456` and `column: no` are kept."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first_character: [resolver for resolver in resolvers if resolver[0].endswith(":null")]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def read_config(path: Path, job: str, names_by_job: Mapping[str, Collection[str]]) -> dict[str, Any]:
    """Returns the settings that the file has for one job. `names_by_job` has every job's settings.

    In a file with sections, a setting above them is for every job that has it. The job tune also takes train's section.
    """
    as_text, typed = _load(path)
    config = _normalize(as_text, typed)
    sections = {
        name: _normalize(value, typed[name])
        for name, value in config.items()
        if name in names_by_job and isinstance(value, dict)
    }
    if not sections:
        return config
    if "train" in sections:
        sections["tune"] = {**sections["train"], **sections.get("tune", {})}
    # A name that no job has stays, so that the job reports it as misspelt.
    only_of_other_jobs = set().union(*names_by_job.values()) - set(names_by_job[job])
    shared = {name: value for name, value in config.items() if name not in sections and name not in only_of_other_jobs}
    own = sections.get(job, {})
    for name in ONLY_IN_OWN_SECTION.get(job, ()):
        if shared.pop(name, None) is not None and name not in own:
            logger.warning(
                f'"{name}" stands above the sections, where it is not for {job}. Put it in {job}\'s section.'
            )
    return {**shared, **own}


def parse_predictions(text: str) -> Any:
    """Returns the value of --predictions, read as it would be in a file. Raises ValueError if it is no YAML."""
    try:
        predictions = yaml.load(text, _TextLoader)
        _check_names_of_predictions(yaml.compose(text, _TextLoader), holds_predictions=True)
        return _normalize_predictions(predictions, load_typed(text)) if isinstance(predictions, dict) else predictions
    except yaml.YAMLError as error:
        raise ValueError(f"It is not valid YAML: {getattr(error, 'problem', None)}") from None


def _check_names_of_predictions(node: yaml.Node | None, holds_predictions: bool = False) -> None:
    """Refuses a name that stands twice under "predictions", where YAML would keep the last and say nothing."""
    entries = node.value if isinstance(node, yaml.MappingNode) else []
    names = [key.value for key, _ in entries]
    for key, value in entries:
        if holds_predictions and names.count(key.value) > 1:
            raise yaml.MarkedYAMLError(
                problem=f'the prediction "{key.value}" stands twice', problem_mark=key.start_mark
            )
        _check_names_of_predictions(value, key.value == "predictions" and not holds_predictions)


def _load(path: Path) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Returns the file's content twice: with every value as text, and with YAML's own types."""
    try:
        content = path.read_bytes()
        config = yaml.load(content, _TextLoader) or {}
        _check_names_of_predictions(yaml.compose(content, _TextLoader))
        typed_config = load_typed(content) or {}
    except OSError as error:
        raise UsageError(f"The config file {path} cannot be read: {error.strerror}.") from None
    except yaml.YAMLError as error:
        # The message leaves out the line that YAML quotes, since that may hold a token.
        position = getattr(error, "problem_mark", None)
        cause = f"line {position.line + 1}: {error.problem}" if position else "it is not UTF-8 text"  # type: ignore[attr-defined]
        raise UsageError(f"The config file {path} is not valid YAML: {cause}.") from None
    if not isinstance(config, dict):
        raise UsageError(f'The config file {path} must hold one setting a line, such as "model: my/model".')
    return config, typed_config


def _normalize(section: Mapping[Any, Any], typed_section: Mapping[Any, Any]) -> dict[str, Any]:
    """Returns the settings as flags would give them: with underscores in their names, and without the empty ones."""
    settings: dict[str, Any] = {}
    for key, value in section.items():
        name = str(key).replace("-", "_")
        if name == "predictions" and isinstance(value, dict):
            settings[name] = _normalize_predictions(value, typed_section[key])
        elif name in TYPED_SETTINGS and isinstance(value, dict | list):
            settings[name] = json.dumps(typed_section[key])
        elif name in ("model_settings", "candidate_settings") and isinstance(value, dict):
            settings[name] = _normalize_predictions({name: value}, {name: typed_section[key]})[name]
        elif value is not None:
            settings[name] = value
    return settings


def _normalize_predictions(predictions: Mapping[Any, Any], typed_predictions: Mapping[Any, Any]) -> dict[Any, Any]:
    """Normalizes each prediction's settings. An empty one stays, since it takes back the setting beside it."""
    normalized = {}
    # The names may differ between the two, as "no" does from false, but their order does not.
    for (name, own), typed in zip(predictions.items(), typed_predictions.values(), strict=True):
        if isinstance(own, dict):
            own = {**dict.fromkeys(str(key).replace("-", "_") for key in own), **_normalize(own, typed)}
        normalized[name] = own
    return normalized
