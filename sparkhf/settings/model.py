"""The settings that choose a model and say how it runs."""

from typing import Literal

from pydantic import Field, SecretStr

from sparkhf.settings.base import TOKEN_HELP, Reference, Settings

MODEL_HELP = "a hub id, a model folder, an MLflow URI (models:/name@alias, runs:/...) or, in Python, a pipeline"
WORK_DIR_HELP = "the path or URI of a folder that all nodes share; on a cluster, launchers and CSV files need one"
Precision = Literal["exact", "fast", "fp32", "bf16", "fp16", "int8"]
# "auto", and the selectable backends of `sparkhf.engine.backends`.
BackendName = Literal["auto", "packed", "padded", "deepspeed", "ctranslate2"]


def is_mlflow_uri(reference: object) -> bool:
    return isinstance(reference, str) and reference.startswith(("models:", "runs:"))


class ModelChoice(Settings):
    """The settings that say which model is meant, in scoring and in training."""

    model: Reference = Field(description=MODEL_HELP)
    task: str | None = Field(
        None, description="the task, such as text-classification or translation; by default it is read from the model"
    )
    revision: str | None = Field(
        None, description="the branch, tag or commit of a hub model; for an endpoint, any name for the model's version"
    )
    token: SecretStr | None = Field(None, description=TOKEN_HELP)
    tokenizer: Reference = Field(
        None, description="a hub id, a folder or, in Python, a tokenizer, to use in place of the model's own"
    )
    trust_remote_code: bool = Field(False, description="run the Python code that comes with the model")
    max_length: int | None = Field(
        None, gt=0, description="how many tokens of each row are read; by default the model's limit"
    )


class ModelSettings(ModelChoice):
    """The settings that say which model scores, and how it runs."""

    precision: Precision = Field(
        "exact",
        description='"exact" gives the answers of transformers in fp32; "fast" takes a lower precision that keeps them',
    )
    backend: BackendName = Field(
        "auto",
        description='what runs the model: "packed" is sparkhf\'s own forward pass, "padded" is that of transformers, '
        'and "auto" takes the fastest that gives the same answers',
    )
    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description='where the model runs; "auto" takes a GPU where a Spark task has one'
    )
    kernel_inject: bool | None = Field(
        None,
        description="true demands DeepSpeed's fused kernels, and false forbids them; by default the backend "
        '"deepspeed" uses them where they work',
    )
    work_dir: Reference = Field(None, description=WORK_DIR_HELP)
    on_error: Literal["record", "fail"] = Field(
        "record", description='whether a row that cannot be scored gets an "error" in its result, or fails the query'
    )

    @property
    def ranks_per_model(self) -> int:
        """How many ranks the model is sharded over. Only the scoring job can have more than one."""
        return 1
