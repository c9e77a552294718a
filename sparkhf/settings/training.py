"""The settings of the jobs that work with labelled rows: prepare, train, evaluate and promote."""

from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, model_validator

from sparkhf.settings.base import (
    COLUMN_HELP,
    INTERFACES_HELP,
    Arguments,
    Location,
    Names,
    OutputLocation,
    Reference,
    Settings,
)
from sparkhf.settings.model import ModelChoice, ModelSettings
from sparkhf.settings.scoring import CsvSettings

Problem = Literal["classification", "multi-label", "regression"]


def _distinct(names: list[str]) -> list[str]:
    if len(set(names)) < len(names):
        raise ValueError("A name stands twice")
    return names


def _class_weights(value: Any) -> Any:
    if value is None or value == "balanced":
        return value
    try:
        weights = yaml.load(value, yaml.BaseLoader) if isinstance(value, str) else value
        checked = {str(k).lower() if isinstance(k, bool) else str(k): float(v) for k, v in weights.items()}
    except (yaml.YAMLError, AttributeError, TypeError, ValueError):
        raise ValueError('Give "balanced", or a weight for each label, as in "{spam: 5, ham: 1}"') from None
    if not all(0 < weight < float("inf") for weight in checked.values()):
        raise ValueError("Each weight must be above 0")
    return checked


LabelNames = Annotated[Names, AfterValidator(_distinct)]
ClassWeights = Annotated[Any, BeforeValidator(_class_weights)]


class LabelSettings(Settings):
    """Where a table has its texts and labels, and how its labels are to be read."""

    column: Names = Field(["text"], min_length=1, description=COLUMN_HELP)
    label: str = Field("label", description="the label column, or the text that a model should generate")
    label_names: LabelNames = Field([], description="names for the labels 0, 1, 2 and so on")
    problem: Problem | None = Field(None, description="what the labels are; by default read from their type")
    minus_one: Literal["auto", "unlabelled", "label"] = Field(
        "auto", description="what the label -1 means; auto is unlabelled, unless other labels are negative too"
    )


class PromptSettings(Settings):
    """For a model that generates. Training keeps these with it."""

    prefix: str | None = Field(None, description="text put before every prompt; by default the model's own")
    template: str | None = Field(None, description='a prompt with columns in braces, as in "Summarize: {dialogue}"')
    system: str | None = Field(None, description="the system prompt of a chat model")
    chat: bool | None = Field(None, description="use the tokenizer's chat template; by default if it has one")
    generation: Arguments | None = Field(None, description='arguments of generate, as in "{max_new_tokens: 50}"')

    @property
    def prompt_options(self) -> dict[str, Any]:
        return self.model_dump(include=set(PromptSettings.model_fields), exclude_none=True)


class LoopSettings(Settings):
    """All that shapes the trained weights, besides the model and the data."""

    epochs: int = Field(3, gt=0, description="passes over the training rows")
    batch_size: int = Field(16, gt=0, description="rows in a step, over all workers")
    gradient_accumulation: int = Field(1, gt=0, description="parts that a worker cuts its share of a step into")
    learning_rate: float = Field(2e-5, gt=0, allow_inf_nan=False, description="AdamW's rate after the warm-up")
    warmup_ratio: float = Field(0.1, ge=0, lt=1, description="the share of steps over which the rate rises")
    schedule: Literal["linear", "cosine", "constant"] = Field("linear", description="how the rate falls after that")
    weight_decay: float = Field(0.01, ge=0, allow_inf_nan=False, description="for all weights but biases and norms")
    max_grad_norm: float = Field(1.0, ge=0, allow_inf_nan=False, description="where gradients are clipped; 0 is never")
    class_weights: ClassWeights = Field(None, description='"balanced", or weights by label: "{spam: 5, ham: 1}"')
    dropout: float | None = Field(None, ge=0, lt=1, description="replaces each of the model's dropout rates")
    lora: bool = Field(False, description="train low-rank adapters, at a default rate of 2e-4, and merge them in")
    lora_rank: int = Field(16, gt=0, description="of those adapters")
    gcq: bool = Field(False, description="send gradients in 8 bits, for a slow network")
    gcq_quantile: float = Field(
        0.99, ge=0.5, le=1, description="where gcq clips, from 0.5 to 1; the rest is sent later"
    )
    qat: bool = Field(False, description="train through int8's rounding, for a model that will score in int8")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = Field(
        "auto", description="auto takes mixed precision where the hardware gains by it"
    )
    seed: int = Field(42, ge=0, lt=2**32, description="for the new head, the order of rows and dropout")
    metric: str = Field(
        "loss", description="what picks the best epoch, and decides a promotion; f1 for entities and answers"
    )
    patience: int | None = Field(None, gt=0, description="stop after this many epochs with no better metric")


class TrainSettings(LoopSettings, PromptSettings, LabelSettings, ModelChoice):
    """Fine-tunes a model on labelled rows across the cluster, and logs and registers it in MLflow."""

    input: Location = Field(description="the training table: a catalog name, or a path (which has a / in it)")
    validation: Location = Field(None, description="the validation table; by default a part of the input")
    validation_fraction: float = Field(0.1, gt=0, lt=1, description="the share held out when there is no such table")
    group: Names = Field([], description="columns whose equal values are held out together; by default the text")
    workers: int | None = Field(None, gt=0, description="processes that train; by default chosen from the cluster")
    launcher: Literal["auto", "horovod", "torch", "single"] = Field(
        "auto", description="auto is single for one worker, else horovod where it is installed, else torch"
    )
    deepspeed: Reference = Field(None, description="zero1, zero2, zero3, or a DeepSpeed config file")
    interfaces: Names = Field([], description=INTERFACES_HELP)
    work_dir: Reference = Field(None, description="a folder that all nodes share; required on a cluster")
    checkpoint_steps: int | None = Field(
        None, gt=0, description="steps between checkpoints; by default 5 minutes' worth"
    )
    experiment: str | None = Field(None, min_length=1, description="the MLflow experiment; made if it is new")
    register_as: str | None = Field(None, alias="register", description="the registered model to add a version to")
    promote: str | None = Field(None, description="an alias to move to the new version, if that beats its holder")
    min_improvement: float = Field(0, ge=0, description="by how much it must beat the holder")

    @model_validator(mode="after")
    def _fit_together(self) -> "TrainSettings":
        if self.promote is not None and self.register_as is None:
            raise ValueError('"promote" moves an alias of a registered model, so it needs "register".')
        if self.min_improvement and self.promote is None:
            raise ValueError('"min_improvement" applies only with "promote".')
        if self.validation is not None and (given := {"group", "validation_fraction"} & self.model_fields_set):
            raise ValueError(f'"{min(given)}" is for holding rows out, and does not apply with "validation".')
        searched = {name.replace("-", "_") for name in getattr(self, "search", ())}
        for detail, switch in (("lora_rank", "lora"), ("gcq_quantile", "gcq")):
            if detail in self.model_fields_set | searched and not (getattr(self, switch) or switch in searched):
                raise ValueError(f'"{detail}" applies only with "{switch}".')
        if self.launcher == "single" and (self.workers or 1) > 1:
            raise ValueError(f'The launcher "single" runs one worker, not {self.workers}.')
        return self


class TuneSettings(TrainSettings):
    """Trains with many settings side by side, stops the poor trials early, and registers the best model."""

    search: Arguments = Field(
        description='a list or a range for each setting: "{seed: [1, 2], learning_rate: {low: 1e-5, high: 1e-4}}"'
    )
    trials: int | None = Field(None, gt=0, description="how many; by default the whole grid, or 10 with a range")
    parallel: int | None = Field(None, gt=0, description="the most trials at once; by default as many as fit")
    workers: int = Field(1, gt=0, description="processes that train in each trial")
    halving: int = Field(3, gt=0, description="one trial in this many survives a comparison; 1 stops none")
    min_epochs: int = Field(1, gt=0, description="epochs before trials are first compared")


class EvaluateSettings(PromptSettings, LabelSettings, ModelSettings):
    """Scores a labelled table with a model, and reports the metrics."""

    input: Location = Field(description="the labelled table: a catalog name, or a path (which has a / in it)")
    metric: str | None = Field(None, description="a metric to repeat in the summary, as its score")
    threshold: float | None = Field(None, gt=0, lt=1, description="for multi-label models; by default 0.5")


class PromoteSettings(LabelSettings):
    """Moves an alias to a version that beats its holder; or forces a version, or rolls back.

    The rows, columns and metric default to those that the version was trained with.
    """

    model: str = Field(description="the registered model's name, or a URI such as models:/name/3")
    version: int | None = Field(None, gt=0, description="the version to promote; by default the newest")
    alias: str = Field("champion", description="the alias to move")
    validation: Location = Field(None, description="the table to compare on; by default the version's own rows")
    metric: str = Field("loss", description="what the two are compared by, if the version records none")
    min_improvement: float = Field(0, ge=0, description="by how much the version must beat the holder")
    trust_remote_code: bool = Field(False, description="run the Python code that comes with the models")
    force: bool = Field(False, description="move the alias without comparing")
    rollback: bool = Field(False, description="give the alias back to its previous holder")

    @model_validator(mode="after")
    def _fit_together(self) -> "PromoteSettings":
        if self.rollback and (self.force or self.version):
            raise ValueError('"rollback" finds the version itself, so it takes neither "force" nor "version".')
        if (self.rollback or self.force) and (self.validation is not None or self.min_improvement):
            raise ValueError('"force" and "rollback" compare nothing: leave out "validation" and "min_improvement".')
        return self


class PrepareSettings(CsvSettings):
    """Turns a Hugging Face dataset or files into Delta tables, one for each split."""

    input: Reference = Field(description="a hub dataset's id, or a Parquet, JSON, CSV or TSV file, folder or pattern")
    output: OutputLocation = Field(
        min_length=1, description="a folder, for OUTPUT/train and so on; or a catalog name, for OUTPUT_train"
    )
    subset: str | None = Field(None, description="a hub dataset's configuration, such as cola")
    revision: str | None = Field(None, description="a hub dataset's branch, tag or commit")
    token: SecretStr | None = Field(None, description="a hub token; by default HF_TOKEN or the saved login")
    column: Names = Field([], description="columns whose equal values stay in one split; by default all text")
    label: str = Field("label", description="the label column, which the splits are stratified by")
    stratify: bool = Field(True, description="false for rows with no classes, as for generation: no label is read")
    label_names: LabelNames = Field([], description="names for the labels 0, 1, 2 and so on; by default the dataset's")
    validation_fraction: float | None = Field(
        None, ge=0, lt=1, description="the share of train to split off; by default 0.1 if there is no such split"
    )
    test_fraction: float = Field(0, ge=0, lt=1, description="the share of train to split off for testing")
    seed: int = Field(42, ge=0, lt=2**32, description="for the splits")
    decimal: Literal[".", ","] | None = Field(None, description="the decimal mark of labels in CSV files")
    work_dir: Reference = Field(None, description="a folder that all nodes share; on a cluster, for CSV and datasets")
    overwrite: bool = Field(False, description="replace rows and drop columns of the tables that others wrote")

    @model_validator(mode="after")
    def _fit_together(self) -> "PrepareSettings":
        if (0.1 if self.validation_fraction is None else self.validation_fraction) + self.test_fraction >= 1:
            raise ValueError('"validation_fraction" and "test_fraction" leave no rows to train on.')
        return self
