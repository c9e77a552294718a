"""The base class of all settings, the types that they share, and the error for settings that are wrong."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError
from pydantic.fields import FieldInfo

from sparkhf.errors import UsageError, did_you_mean


def dbfs_to_local_path(path: str) -> str:
    """Where Databricks mounts a dbfs:/ path, for the files that Python opens itself."""
    return re.sub(r"^dbfs:/+(Volumes/)?", lambda found: "/Volumes/" if found[1] else "/dbfs/", path)


def _path_as_text(value: Any) -> Any:
    return dbfs_to_local_path(os.fspath(value)) if isinstance(value, str | os.PathLike) else value


def _path_as_location(value: Any) -> Any:
    # A bare word names a catalog table, which a Path never does.
    return os.path.abspath(value) if isinstance(value, os.PathLike) else value


def _as_mapping(value: Any) -> Any:
    """A flag holds a mapping as YAML or JSON."""
    with suppress(ValueError, TypeError):
        return json.loads(value)  # YAML would take 1e-05 for text
    try:
        return json.loads(json.dumps(yaml.safe_load(value) if isinstance(value, str) else value))
    except (yaml.YAMLError, TypeError):
        raise ValueError('Give a mapping of plain values, as in "{num_beams: 4}"') from None


Arguments = Annotated[dict[str, Any], BeforeValidator(_as_mapping)]


Reference = Annotated[Any, BeforeValidator(_path_as_text)]


Location = Annotated[Any, BeforeValidator(_path_as_location)]


OutputLocation = Annotated[str, BeforeValidator(_path_as_location)]


Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


Precision = Literal["exact", "fast", "fp32", "bf16", "fp16", "int8"]


BackendName = Literal["auto", "packed", "padded", "deepspeed", "ctranslate2"]


COLUMN_HELP = "the column to read, or two for pairs; question and context, image or audio where the task takes those"


INTERFACES_HELP = "the network interfaces that ranks talk over, such as eth1; by default the one that Spark uses"


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=(), hide_input_in_errors=True)


_OF_GENERATE = ("max_new_tokens", "do_sample", "num_beams", "temperature", "top_p", "stop_strings")


# What people bring along from transformers.pipeline.
_NOT_NEEDED = {
    "batch_size": " Batches are sized by tokens, with no setting.",
    "truncation": ' Long text is cut at "max_length", unless "long_text" is window.',
    "candidate_labels": ' Here it is "labels".',
    "aggregation_strategy": ' Here it is "aggregation".',
    "handle_impossible_answer": ' Here it is "allow_no_answer".',
    **{name: f' It goes in "generation", as in "{{{name}: ...}}".' for name in _OF_GENERATE},
    "padding": " Padding needs no setting.",
    "device": " Training runs on a GPU where there is one.",
    **dict.fromkeys(("launcher", "tensor_parallel"), " Scoring on ranks is for the job: see score_table."),
    "device_map": ' A task takes its GPU from Spark. "tensor_parallel" slices a model over several.',
}


S = TypeVar("S", bound=Settings)


def fields_of(kind: type[Settings]) -> dict[str, FieldInfo]:
    """By the names that users write, the required ones first."""
    fields = sorted(kind.model_fields.items(), key=lambda item: not item[1].is_required())
    return {field.alias or name: field for name, field in fields}


def parse_settings(kind: type[S], values: Mapping[str, Any], also_known: Iterable[str] = ()) -> S:
    """Builds settings from `values`, or says all that is wrong with them in one error."""
    try:
        return kind(**values)
    except ValidationError as invalid:
        known = [*fields_of(kind), *also_known]
        raise UsageError(" ".join(_explain(problem, known) for problem in invalid.errors())) from None


def _explain(problem: Mapping[str, Any], known: list[str]) -> str:
    if not problem["loc"]:
        return str(problem["ctx"]["error"])
    name = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        return f'There is no setting "{name}".{_NOT_NEEDED.get(name) or did_you_mean(name, known)}'
    if problem["type"] == "missing":
        return f'The setting "{name}" is required.'
    given = "as given" if name == "token" else repr(problem["input"])
    return f'The setting "{name}" cannot be {given}. {problem["msg"].removeprefix("Value error, ")}.'
