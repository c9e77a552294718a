"""Validates task options with pydantic, like all other settings, although tasks declare them as plain dataclasses."""

from collections import ChainMap
from collections.abc import Collection, Mapping
from dataclasses import fields
from functools import cache
from typing import Any, get_type_hints

from pydantic import Field, create_model

from sparkhf.errors import UsageError
from sparkhf.settings.base import (
    AllOrNames,
    Arguments,
    Mappings,
    Names,
    Settings,
    SettingsT,
    fields_of,
    parse_settings,
    to_label_name,
)
from sparkhf.tasks import TASKS
from sparkhf.tasks.base import Task

# These types also accept what users write: one name for a list of one, and a flag's text for a mapping.
_LENIENT_TYPES: dict[Any, Any] = {
    list[str] | None: Names,
    bool | list[str] | None: AllOrNames,
    dict[str, Any] | None: Arguments,
    list[dict[str, Any]] | None: Mappings,
}


@cache
def _build_settings_class(options_class: Any) -> type[Settings]:
    """Returns a pydantic model that has the fields of a task's `Options` dataclass."""
    type_hints = get_type_hints(options_class)
    definitions: dict[str, Any] = {}
    for field in fields(options_class):
        declared_type = type_hints[field.name]
        field_type = _LENIENT_TYPES.get(declared_type, declared_type)
        # The option's name is only the field's alias, because pydantic itself uses the name "schema".
        definitions[f"{field.name}_"] = (field_type, Field(None, alias=field.name, **field.metadata))
    return create_model(options_class.__name__, __base__=Settings, **definitions)


# The options of all tasks, by name. Where tasks share a name, the first task's description stands for all.
TASK_OPTIONS = dict(ChainMap(*(fields_of(_build_settings_class(task.Options)) for task in TASKS)))


def split_settings(
    settings_class: type[SettingsT], values: Mapping[str, Any], option_names: Collection[str] = TASK_OPTIONS
) -> tuple[SettingsT, dict[str, Any]]:
    """Returns the general settings, validated as the class `settings_class`, and the task options that are set.

    The options are not validated yet. `check_options` does that, once the task is known.
    """
    general_settings = {name: value for name, value in values.items() if name not in option_names}
    options = {name: value for name, value in values.items() if name in option_names and value is not None}
    if isinstance(options.get("labels"), Mapping):
        options |= _split_described_labels(options)
    if "positive_label" in options:
        options["positive_label"] = to_label_name(options["positive_label"])
    return parse_settings(settings_class, general_settings, also_known=option_names), options


def _split_described_labels(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns "labels" and "label_descriptions" for a mapping of labels to descriptions, some of which may be null."""
    if "label_descriptions" in options:
        raise UsageError('Give descriptions either in "labels" or in "label_descriptions".')
    descriptions = {label: description for label, description in options["labels"].items() if description}
    return {"labels": list(options["labels"]), **({"label_descriptions": descriptions} if descriptions else {})}


def check_options(task: type[Task], options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options that are set, each converted to its declared type.

    Raises UsageError for an invalid value, and for an option that the task does not have.
    """
    settings_class = _build_settings_class(task.Options)
    known_options = fields_of(settings_class)
    for name in options:
        if name not in known_options:
            raise UsageError(
                f'"{name}" does not apply to {task.name}. Its own options are: {", ".join(known_options)}.'
            )
    return parse_settings(settings_class, options).model_dump(by_alias=True, exclude_none=True)
