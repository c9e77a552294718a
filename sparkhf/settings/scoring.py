"""Settings, each declared once: a field is a Python keyword, a flag and a YAML key."""

from typing import Literal

from pydantic import Field, model_validator

from sparkhf.settings.base import COLUMN_HELP, INTERFACES_HELP, Location, Names, OutputLocation, Settings
from sparkhf.settings.model import ModelSettings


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
