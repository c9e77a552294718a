"""Settings, each declared once: a field is a Python keyword, a flag and a YAML key."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SecretStr, ValidationError, model_validator
from pydantic.fields import FieldInfo

from sparkhf.errors import UsageError, did_you_mean


def mounted(path: str) -> str:
    """Where Databricks mounts a dbfs:/ path, for the files that Python opens itself."""
    return re.sub(r"^dbfs:/+(Volumes/)?", lambda found: "/Volumes/" if found[1] else "/dbfs/", path)


def _path_as_text(value: Any) -> Any:
    return mounted(os.fspath(value)) if isinstance(value, str | os.PathLike) else value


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


class ModelChoice(Settings):
    """Which model."""

    model: Reference = Field(description="a hub id, a model folder or an MLflow URI (models:/name@alias, runs:/...)")
    task: str | None = Field(
        None, description="such as text-classification or translation; by default read from the model"
    )
    revision: str | None = Field(None, description="the branch, tag or commit of a hub model")
    token: SecretStr | None = Field(None, description="a hub token; by default HF_TOKEN or the saved login")
    tokenizer: Reference = Field(None, description="a hub id or folder to take the tokenizer from instead")
    trust_remote_code: bool = Field(False, description="run the Python code that comes with the model")
    max_length: int | None = Field(None, gt=0, description="tokens read of each row; by default the model's limit")


class ModelSettings(ModelChoice):
    """Which model scores, and how."""

    precision: Precision = Field("exact", description="exact gives the plain model's answers, fast nearly so")
    backend: BackendName = Field(
        "auto", description="packed is sparkhf's own for common models, padded is transformers', and auto the quickest"
    )
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto takes a GPU where a task has one")
    kernel_inject: bool | None = Field(
        None, description="true demands DeepSpeed's fused kernels, false forbids them; by default where they work"
    )
    work_dir: Reference = Field(
        None, description="a folder that the driver and all executors share: for ranks, CSV files or Spark Connect"
    )
    on_error: Literal["record", "fail"] = Field("record", description="what a row that cannot be scored does")

    @property
    def needs_deepspeed(self) -> bool:
        return self.backend == "deepspeed" or bool(self.kernel_inject)

    @model_validator(mode="after")
    def _suits_deepspeed(self) -> "ModelSettings":
        if self.needs_deepspeed and self.backend not in ("auto", "deepspeed"):
            raise ValueError(
                f'"kernel_inject" and "tensor_parallel" need the backend "deepspeed", not "{self.backend}".'
            )
        if self.needs_deepspeed and self.precision == "int8":
            raise ValueError('The backend "deepspeed" does not run int8. Try the precision "fast".')
        return self


class UdfSettings(ModelSettings):
    deterministic: bool = Field(True, description="false keeps Spark from running the model twice on a row")


class DoctorSettings(Settings):
    """Reports the versions and devices of the driver and each executor, and the cure for what is wrong."""


class CsvSettings(Settings):
    header: Names = Field([], description="column names, for CSV files that have no header line")
    delimiter: str | None = Field(None, description="of CSV files; by default found among , ; | and tab")
    encoding: str | None = Field(None, description="of CSV files; by default found among utf-8, utf-16 and cp1252")


class InferSettings(CsvSettings, ModelSettings):
    """Scores what is new in a table with a Hugging Face model, and keeps its rows and predictions in a Delta table."""

    input: Location = Field(description="a catalog name, or the path (with a / in it) of a Delta table or of files")
    output: OutputLocation = Field(min_length=1, description="the Delta table to write: a catalog name, or a path")
    column: Names = Field(["text"], min_length=1, description=COLUMN_HELP)
    key: Names = Field([], description="columns that identify a row; they must be unique and not null")
    select: Names = Field([], description="the columns to carry over, besides the key; by default all")
    output_column: str = Field("prediction", min_length=1, description="the name of the result's column")
    flatten: bool = Field(False, description="a column for each field of the result, as in prediction_label")
    overwrite: bool = Field(False, description="replace rows and drop columns of the output that others wrote")
    where: str | None = Field(None, min_length=1, description="a SQL condition: only these rows are brought up to date")
    limit: int | None = Field(None, gt=0, lt=2**31, description="only this many rows are brought up to date")
    dry_run: bool = Field(False, description="count what would be scored, time a sample, and write nothing")
    stream: Literal["continuous", "available-now"] | bool = Field(
        False, description="follow the input with Structured Streaming; alone, the flag means continuous"
    )
    on_model_change: Literal["rescore", "keep", "fail"] = Field(
        "rescore", description="what becomes of results from another model, or other options"
    )
    max_rows_to_score: int | None = Field(None, ge=0, description="stop, before scoring, a run that needs more")
    max_error_rate: float | None = Field(
        None, ge=0, le=1, description="the share of new inputs that may fail; by default 0.05, or 20 if more"
    )
    checkpoint_rows: int | None = Field(
        None, gt=0, description="inputs between checkpoints; by default 4 minutes' worth"
    )
    launcher: Literal["horovod", "torch", "single", "auto"] | None = Field(
        None, description="score on a gang of ranks that this starts; by default with the UDF"
    )
    workers: int | None = Field(None, gt=0, description="the launcher's ranks; by default one for each task slot")
    interfaces: Names = Field([], description=INTERFACES_HELP)
    tensor_parallel: int = Field(1, gt=0, description="slice the model over this many ranks, with DeepSpeed")

    @property
    def needs_deepspeed(self) -> bool:
        return super().needs_deepspeed or self.tensor_parallel > 1

    @property
    def on_ranks(self) -> bool:
        return self.launcher is not None or self.tensor_parallel > 1

    @property
    def narrows(self) -> bool:
        return self.where is not None or self.limit is not None

    @model_validator(mode="after")
    def _fit_together(self) -> "InferSettings":
        if self.stream and (self.limit or self.dry_run):
            raise ValueError('"stream" does not go with "limit" or "dry_run".')
        for name in ("workers", "interfaces"):
            if not self.on_ranks and getattr(self, name):
                raise ValueError(f'"{name}" applies only with a "launcher". The UDF runs in every task slot.')
        if self.kernel_inject and self.tensor_parallel > 1:
            raise ValueError('"kernel_inject" does not go with "tensor_parallel".')
        if (self.workers or 0) % self.tensor_parallel:
            raise ValueError(f'"workers" must be a multiple of "tensor_parallel", which is {self.tensor_parallel}.')
        if self.launcher == "single" and max(self.workers or 1, self.tensor_parallel) > 1:
            raise ValueError('The launcher "single" runs one worker. For more, use "horovod" or "torch".')
        return self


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


def check(kind: type[S], values: Mapping[str, Any], also_known: Iterable[str] = ()) -> S:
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
