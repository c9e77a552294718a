"""The settings of the jobs that judge a model. The docstring of a job's class is that job's help."""

import re
from typing import Any

from pydantic import Field, field_validator, model_validator

from sparkhf.settings.base import Arguments, Location, OutputLocation, Reference
from sparkhf.settings.remote import RemoteSettings
from sparkhf.settings.training import (
    QUERY_PREFIX_HELP,
    REQUIRED_SCORE_HELP,
    LabelSettings,
    PromptSettings,
)

MAX_COMPARED_ROWS = 100_000
OVERWRITE_HELP = 'allow the run to replace a "rows_output" that others wrote'
# Of the options of single tasks, `evaluate` takes these besides its own settings.
EVALUATED_OPTIONS = (
    *("labels", "label_descriptions", "hypothesis_template", "multi_label", "choices"),
    *("long_text", "pooling", "normalize", "dimensions", "prompt_name"),
)


class EvaluateSettings(PromptSettings, LabelSettings, RemoteSettings):
    """Scores a labelled table with a model, and reports the metrics."""

    input: Location = Field(
        description="the labelled table: a catalog name, a path (with a / in it) or, in Python, a DataFrame"
    )
    metric: str | None = Field(
        None, description='the metric that gets an interval, and is the summary\'s "score"; by default the usual one'
    )
    threshold: float | None = Field(
        None,
        gt=0,
        lt=1,
        description='the probability from which a two-label model gives "positive_label", or a multi-label model any '
        "label; by default the one that is saved with the model, or else 0.5",
    )
    by: str | None = Field(None, description="a column for each of whose values the metrics are also given")
    rows_output: OutputLocation | None = Field(
        None,
        min_length=1,
        description="a Delta table to write each row to, with its prediction and whether that is right",
    )
    overwrite: bool = Field(False, description=OVERWRITE_HELP)

    @field_validator("threshold", mode="before")
    @classmethod
    def _refuse_goal(cls, value: Any) -> Any:
        if re.search("best_f1|precision|recall", str(value)):
            raise ValueError("Give a number. Only `train` chooses a threshold for a goal, and saves it with the model")
        return value


class CompareSettings(LabelSettings, RemoteSettings):
    """Runs two models, or one with two sets of settings, on a sample of a table, and reports where they differ.

    The model settings and the task options apply to both. Nothing is published.
    """

    candidate: Reference = Field(None, description='the model to compare with "model"; by default that model again')
    input: Location = Field(description="the table: a catalog name, a path (with a / in it) or, in Python, a DataFrame")
    model_settings: Arguments | None = Field(None, description='model settings and task options for "model" alone')
    candidate_settings: Arguments | None = Field(
        None, description='model settings and task options for the candidate alone, as in "{precision: fast}"'
    )
    rows: int = Field(1000, gt=0, le=MAX_COMPARED_ROWS, description="how many rows are drawn")
    seed: int = Field(42, ge=0, lt=2**32, description="the seed by which they are drawn")
    label: str | None = Field(  # type: ignore[assignment]
        None, description="a column of labels, with which the two are also measured and their difference is tested"
    )
    metric: str | None = Field(None, description="the metric whose difference is tested; by default the usual one")
    query_prefix: str | None = Field(None, description=QUERY_PREFIX_HELP)
    rows_output: OutputLocation | None = Field(None, min_length=1, description="a Delta table for all rows that differ")
    overwrite: bool = Field(False, description=OVERWRITE_HELP)


class PromoteSettings(LabelSettings):
    """Moves an alias to a version that beats the one that has it now; or forces a version, or rolls back.

    The rows, columns and metric default to those that the version was trained with.
    """

    model: str = Field(description="the registered model's name, or a URI such as models:/name/3")
    version: int | None = Field(None, gt=0, description="the version to promote; by default the newest")
    alias: str = Field("champion", description="the alias to move")
    validation: Location = Field(
        None, description="the table to compare on; by default the rows that the version was validated on"
    )
    metric: str = Field(
        "loss", description="the metric to compare by; if it is left out, the one that the version was trained with"
    )
    min_improvement: float = Field(0, ge=0, description="by how much the version must be better to get the alias")
    required_score: float | None = Field(None, allow_inf_nan=False, description=REQUIRED_SCORE_HELP)
    trust_remote_code: bool = Field(False, description="run the Python code that comes with the models")
    force: bool = Field(False, description="move the alias without comparing")
    rollback: bool = Field(False, description="give the alias back to the version that had it before")

    @model_validator(mode="after")
    def _check_combinations(self) -> "PromoteSettings":
        if self.rollback and (self.force or self.version):
            raise ValueError('"rollback" finds the version itself, so it takes neither "force" nor "version".')
        asks_for_score = self.min_improvement or self.required_score is not None
        if (self.rollback or self.force) and (self.validation is not None or asks_for_score):
            raise ValueError(
                '"force" and "rollback" compare nothing: leave out "validation", "min_improvement" and '
                '"required_score".'
            )
        return self
