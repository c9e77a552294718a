"""The base class of all settings, the types that they share, and the error for settings that are wrong.

A field's `description` is shown by `--help`, in the public docstrings and in the docs. It is a phrase in lower case,
with no full stop. After a change to a field, run `make api`.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError
from pydantic.fields import FieldInfo

from sparkhf.errors import UsageError, did_you_mean
from sparkhf.settings.typed_yaml import load_typed


def dbfs_to_local_path(path: str) -> str:
    """Returns where Databricks mounts a dbfs:/ path, for the files that Python opens itself. Other paths stay."""
    return re.sub(r"^dbfs:/+(Volumes/)?", lambda match: "/Volumes/" if match[1] else "/dbfs/", path)


def _to_local_path(value: Any) -> Any:
    return dbfs_to_local_path(os.fspath(value)) if isinstance(value, str | os.PathLike) else value


def _to_table_location(value: Any) -> Any:
    """Makes a Path absolute, since a bare word would name a catalog table, and a Path never does."""
    return os.path.abspath(value) if isinstance(value, os.PathLike) else value


def _to_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def to_label_name(label: Any) -> Any:
    """Returns a number or a boolean as Spark would cast it to text, which spells booleans in lower case."""
    return str(label).lower() if isinstance(label, bool | int | float) else label


def _to_switch_or_list(value: Any) -> Any:
    """Returns a flag's or a YAML file's "true" or "false" as a bool, and any other name as a list of one."""
    names = _to_list(value)
    is_one_text = isinstance(names, list) and len(names) == 1 and isinstance(names[0], str)
    switches = {"true": True, "yes": True, "false": False, "no": False}
    return switches.get(names[0].lower(), names) if is_one_text else names


def _to_mapping(value: Any) -> Any:
    """Returns a mapping of plain JSON values, from one or from a flag's YAML or JSON."""
    with suppress(ValueError, TypeError):
        return json.loads(value)  # JSON comes first, since YAML refuses the tabs that it may be indented with.
    try:
        return json.loads(json.dumps(load_typed(value) if isinstance(value, str) else value))
    except (yaml.YAMLError, TypeError):
        raise ValueError('Give a mapping of plain values, as in "{num_beams: 4}"') from None


def _to_mappings(value: Any) -> Any:
    """Returns a list of mappings, from such a list, from one mapping, or from texts that each hold either."""
    mappings = []
    for item in value if isinstance(value, list | tuple) else [value]:
        parsed = _to_mapping(item)
        mappings += parsed if isinstance(parsed, list) else [parsed]
    return mappings


# A mapping, which a flag gives as text.
Arguments = Annotated[dict[str, Any], BeforeValidator(_to_mapping)]
# A list of mappings, which a flag gives as text.
Mappings = Annotated[list[dict[str, Any]], BeforeValidator(_to_mappings)]
# A name or path that Python opens itself, or an object such as a pipeline.
Reference = Annotated[Any, BeforeValidator(_to_local_path)]
# A catalog name or path that Spark opens, or a DataFrame.
Location = Annotated[Any, BeforeValidator(_to_table_location)]
OutputLocation = Annotated[str, BeforeValidator(_to_table_location)]
# A list of names, or a single one.
Names = Annotated[list[str], BeforeValidator(_to_list)]
# A label, which Python may give as a number or a boolean.
LabelName = Annotated[str, BeforeValidator(to_label_name)]
# True for all, false for none, or the names of some.
AllOrNames = Annotated[bool | list[str], BeforeValidator(_to_switch_or_list)]

COLUMN_HELP = "the column to read, or two for a pair of texts; if it is left out, the task's usual name is taken"
INTERFACES_HELP = "the network interfaces that ranks talk over, such as eth1; by default the one that Spark uses"
TOKEN_HELP = "a Hugging Face hub token; by default HF_TOKEN or the saved login"

# No message shows the value of these settings, which may hold a token or a key.
SECRET_SETTINGS = ("token", "api_key", "endpoint", "server", "predictions", "model_settings", "candidate_settings")

# What to write in place of the arguments that people bring along from `transformers.pipeline`, or from another job.
_HINTS = {
    "batch_size": " Batches are sized by tokens, with no setting.",
    "truncation": ' Long text is cut at "max_length", unless "long_text" is window.',
    "candidate_labels": ' Here it is "labels".',
    "aggregation_strategy": ' Here it is "aggregation".',
    "handle_impossible_answer": ' Here it is "allow_no_answer".',
    "base_url": ' Here it is "endpoint".',
    "padding": " Padding needs no setting.",
    "device": " Training runs on a GPU where there is one.",
    "device_map": ' A task takes its GPU from Spark. "tensor_parallel" shards a model over several.',
    **dict.fromkeys(("launcher", "tensor_parallel"), " Scoring on ranks is for the job: see score_table."),
    **dict.fromkeys(("dry_run", "max_tokens_to_spend", "audit"), " It is for the scoring job: see score_table."),
    "max_tokens": ' The limit on a reply goes in "generation", as in "{max_new_tokens: ...}".',
    **{
        name: f' It goes in "generation", as in "{{{name}: ...}}".'
        for name in ("max_new_tokens", "do_sample", "num_beams", "temperature", "top_p", "stop_strings")
    },
}


class Settings(BaseModel):
    """Checked settings that cannot change. `model_fields_set` has the names of those that the user gave."""

    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=(), hide_input_in_errors=True)


SettingsT = TypeVar("SettingsT", bound=Settings)


def fields_of(settings_class: type[Settings]) -> dict[str, FieldInfo]:
    """Returns the fields by the names that users write, the required ones first."""
    fields = sorted(settings_class.model_fields.items(), key=lambda item: not item[1].is_required())
    return {field.alias or name: field for name, field in fields}


def parse_settings(
    settings_class: type[SettingsT], values: Mapping[str, Any], also_known: Iterable[str] = ()
) -> SettingsT:
    """Returns the checked settings, or raises one UsageError with all that is wrong.

    `also_known` has further names to suggest for a misspelt one.
    """
    try:
        return settings_class(**values)
    except ValidationError as error:
        known = [*fields_of(settings_class), *also_known]
        raise UsageError(" ".join(_explain(problem, known) for problem in error.errors())) from None


def hint_for(unknown_setting: str) -> str:
    """Returns a sentence, with a leading space, on what to write in place of a usual slip; or "" for another name."""
    return _HINTS.get(unknown_setting, "")


def _explain(problem: Mapping[str, Any], known: list[str]) -> str:
    """Returns one of pydantic's errors as a sentence for the user."""
    if not problem["loc"]:  # It comes from a check of several settings together.
        return str(problem["ctx"]["error"])
    name = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        return f'There is no setting "{name}".{hint_for(name) or did_you_mean(name, known)}'
    if problem["type"] == "missing":
        return f'The setting "{name}" is required.'
    shown_value = "as given" if name in SECRET_SETTINGS else repr(problem["input"])
    return f'The setting "{name}" cannot be {shown_value}. {problem["msg"].removeprefix("Value error, ")}.'
