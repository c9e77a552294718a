"""The settings of the job that makes a cascade, and how model settings are divided between a cascade's two models."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from sparkhf.errors import did_you_mean
from sparkhf.settings.base import (
    COLUMN_HELP,
    AllOrNames,
    Arguments,
    Location,
    Names,
    OutputLocation,
    Reference,
    parse_settings,
)
from sparkhf.settings.model import MODEL_HELP, ModelSettings
from sparkhf.settings.remote import RemoteSettings, settings_without_effect
from sparkhf.settings.scoring import InferSettings
from sparkhf.settings.training import LoopSettings, TrainSettings

DEFAULT_STUDENT = "sentence-transformers/all-MiniLM-L6-v2"
MAX_ROWS = 200_000
# These model settings are for the student too. All others are the teacher's alone.
SETTINGS_OF_BOTH = ("token", "trust_remote_code", "precision", "device")
# The job passes these on to `train`.
TRAINING_SETTINGS = ("epochs", "batch_size", "learning_rate", "workers", "launcher", "deepspeed", "interfaces")
# "student_settings" takes these further settings of `train`.
STUDENT_SETTINGS = (
    *("revision", "tokenizer", "max_length", "checkpoint_steps"),
    *(name for name in LoopSettings.model_fields if name not in TRAINING_SETTINGS),
)
# Of the options of single tasks, the job takes those that a teacher can have.
TEACHER_OPTIONS = (
    *("labels", "label_descriptions", "hypothesis_template", "multi_label", "top_k", "threshold", "positive_label"),
    *("long_text", "choices", "template", "prefix", "system", "chat", "chat_template_kwargs", "generation"),
)


def _check_probability(value: float) -> float:
    if not 0.5 <= value < 1:
        raise ValueError("Give a share, such as 0.95, that is at least 0.5 and less than 1")
    return value


Probability = Annotated[float, AfterValidator(_check_probability)]


def _as_in(settings_class: type[TrainSettings | InferSettings], name: str) -> Any:
    return settings_class.model_fields[name]


class DistillSettings(RemoteSettings):
    """Trains a small student on a large teacher's labels, and registers the two as a cascade with a proven agreement.

    The model settings and the task options are the teacher's. "precision" and "device" are for both models.
    """

    model: Reference = Field(description=f"the teacher: {MODEL_HELP}")
    input: Location = Field(
        description="the table, which needs no labels: a catalog name, a path (with a / in it) or, in Python, a "
        "DataFrame"
    )
    column: Names = Field(["text"], min_length=1, description=COLUMN_HELP)
    student: Reference = Field(
        DEFAULT_STUDENT, description="the model to train: a hub id, a model folder or an MLflow URI"
    )
    agreement: Probability = Field(
        0.95, description="the share of all rows for which the cascade must give the teacher's label"
    )
    confidence: Probability = Field(0.95, description="the probability with which that promise must hold")
    per_label: AllOrNames = Field(
        False, description='demand "agreement" among the rows of each of the teacher\'s labels too, or of those named'
    )
    rows: int = Field(
        3000, gt=0, le=MAX_ROWS, description="the most rows that the teacher labels, to train and to calibrate on"
    )
    calibration_rows: int | None = Field(
        None, gt=0, description='how many of "rows" are to calibrate on; by default half, or fewer if that is ample'
    )
    calibration: Location = Field(None, description="the table to draw calibration rows from; by default the input")
    seed: int = Field(42, ge=0, lt=2**32, description="the seed by which rows are drawn, and the student is trained")
    calibration_seed: int | None = Field(
        None, ge=0, lt=2**32, description="another seed for the calibration rows alone, to test a student on fresh ones"
    )
    active_learning: bool = Field(
        True, description="choose half of the training rows by what a first student is least sure of"
    )
    teacher_labels: OutputLocation | None = Field(
        None,
        min_length=1,
        description='the Delta table that keeps the teacher\'s labels for later runs; by default one in "work_dir"',
    )
    max_tokens_to_spend: int | None = _as_in(InferSettings, "max_tokens_to_spend")
    max_error_rate: float | None = Field(
        None,
        ge=0,
        le=1,
        description="the share of a sample's inputs that the teacher may fail on; by default 0.05, or 20 inputs if "
        "that is more",
    )
    epochs: int = Field(
        3, ge=0, description="how many passes the student trains for; 0 certifies one that is trained already"
    )
    batch_size: int = _as_in(TrainSettings, "batch_size")
    learning_rate: float = Field(1e-4, gt=0, allow_inf_nan=False, description="AdamW's learning rate after the warm-up")
    student_settings: Arguments | None = Field(
        None, description='further settings of train for the student, as in "{max_length: 128, dropout: 0}"'
    )
    workers: int | None = _as_in(TrainSettings, "workers")
    launcher: Literal["auto", "horovod", "torch", "single"] = _as_in(TrainSettings, "launcher")
    deepspeed: Reference = _as_in(TrainSettings, "deepspeed")
    interfaces: Names = _as_in(TrainSettings, "interfaces")
    work_dir: Reference = Field(
        None,
        description="the path or URI of a folder that all nodes share, for the teacher's labels and for checkpoints; "
        "required on a cluster",
    )
    experiment: str | None = _as_in(TrainSettings, "experiment")
    register_as: str | None = _as_in(TrainSettings, "register_as")

    @property
    def is_for_one_model(self) -> bool:
        return False

    @property
    def model_values(self) -> dict[str, Any]:
        """The model settings that the user gave."""
        return {name: getattr(self, name) for name in self.model_fields_set & RemoteSettings.model_fields.keys()}

    @model_validator(mode="after")
    def _check_combinations(self) -> "DistillSettings":
        for name in self.student_settings or {}:
            if name not in STUDENT_SETTINGS:
                is_own_setting = name in type(self).model_fields
                hint = (
                    " That is a setting of distill itself." if is_own_setting else did_you_mean(name, STUDENT_SETTINGS)
                )
                raise ValueError(f'"student_settings" does not take "{name}".{hint}')
        if not self.epochs:
            self._check_nothing_is_for_training()
        if self.max_tokens_to_spend and not self.is_remote:
            raise ValueError('"max_tokens_to_spend" applies only with "endpoint" or "server".')
        return self

    def _check_nothing_is_for_training(self) -> None:
        if "student" not in self.model_fields_set:
            raise ValueError('With "epochs" at 0 nothing is trained, so "student" must name a trained classifier.')
        for name in ("student_settings", "calibration_rows", "active_learning", *TRAINING_SETTINGS):
            if name != "epochs" and getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f'With "epochs" at 0 nothing is trained, so "{name}" does not apply.')


def settings_of_teacher(values: Mapping[str, Any]) -> RemoteSettings:
    """Returns the teacher's part of a cascade's model settings."""
    unused = settings_without_effect(bool(values.get("endpoint")), bool(values.get("server")))
    only_for_student = set(SETTINGS_OF_BOTH).intersection(unused)
    return parse_settings(RemoteSettings, {name: values[name] for name in values.keys() - only_for_student})


def settings_of_student(student: str | Path, values: Mapping[str, Any]) -> ModelSettings:
    """Returns the student's part of a cascade's model settings."""
    shared = {name: values[name] for name in (*SETTINGS_OF_BOTH, "work_dir") if name in values}
    return parse_settings(ModelSettings, {"model": student, **shared})
