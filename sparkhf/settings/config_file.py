"""Reads a job's settings from a YAML file, which may have a section for each job."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from sparkhf.errors import UsageError
from sparkhf.settings.typed_yaml import load_typed

# These mappings go to libraries that take no text for a number, so their values are read with YAML's own types.
TYPED_SETTINGS = ("generation", "arguments", "schema", "search", "deepspeed", "tools", "chat_template_kwargs")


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
    return {**shared, **sections.get(job, {})}


def _load(path: Path) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Returns the file's content twice: with every value as text, and with YAML's own types."""
    try:
        content = path.read_bytes()
        config = yaml.load(content, _TextLoader) or {}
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
    settings = {}
    for key, value in section.items():
        name = str(key).replace("-", "_")
        if name in TYPED_SETTINGS and isinstance(value, dict | list):
            settings[name] = json.dumps(typed_section[key])
        elif value is not None:
            settings[name] = value
    return settings
