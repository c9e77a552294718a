"""Checks tasks' own options as other settings are checked. The tasks declare them without pydantic."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from typing import Any, get_type_hints

from pydantic import Field, create_model

from sparkhf.errors import UsageError
from sparkhf.settings.base import Arguments, Names, Settings, SettingsT, fields_of, parse_settings
from sparkhf.tasks import TASKS
from sparkhf.tasks.base import Task

# One name stands for a list of one, and a flag gives a mapping as text.
_AS_WRITTEN: dict[Any, Any] = {list[str] | None: Names, dict[str, Any] | None: Arguments}


@cache
def _as_settings(options: Any) -> type[Settings]:
    kinds = {name: _AS_WRITTEN.get(kind, kind) for name, kind in get_type_hints(options).items()}
    # By alias, since pydantic has its own use for the name "schema".
    declared: dict[str, Any] = {
        f"{one.name}_": (kinds[one.name], Field(None, alias=one.name, **one.metadata)) for one in fields(options)
    }
    return create_model(options.__name__, __base__=Settings, **declared)


# Where tasks share a name, the first one's description stands for all.
TASK_OPTIONS = dict(ChainMap(*(fields_of(_as_settings(task.Options)) for task in TASKS)))


def split_settings(kind: type[SettingsT], values: Mapping[str, Any]) -> tuple[SettingsT, dict[str, Any]]:
    """The checked settings, and apart from them the options that only the task can check."""
    general = {name: value for name, value in values.items() if name not in TASK_OPTIONS}
    options = {name: value for name, value in values.items() if name in TASK_OPTIONS and value is not None}
    return parse_settings(kind, general, also_known=TASK_OPTIONS), options


def check_options(task: type[Task], options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are set, each in its own type."""
    own = fields_of(settings := _as_settings(task.Options))
    for name in options:
        if name not in own:
            raise UsageError(f'"{name}" does not apply to {task.name}. Its own options are: {", ".join(own)}.')
    return parse_settings(settings, options).model_dump(by_alias=True, exclude_none=True)
