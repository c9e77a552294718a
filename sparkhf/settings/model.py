"""The settings that choose a model and say how it runs."""

from typing import Literal

from pydantic import Field, SecretStr, model_validator

from sparkhf.settings.base import BackendName, Precision, Reference, Settings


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
