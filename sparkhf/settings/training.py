"""The settings of labelled rows, and of the jobs that train on them. A job's help is the docstring of its class."""

from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, model_validator

from sparkhf.settings.base import (
    COLUMN_HELP,
    INTERFACES_HELP,
    TOKEN_HELP,
    Arguments,
    LabelName,
    Location,
    Mappings,
    Names,
    OutputLocation,
    Reference,
    Settings,
    to_label_name,
)
from sparkhf.settings.files import CsvSettings
from sparkhf.settings.model import ModelChoice
from sparkhf.settings.prompt_help import (
    SOURCE_LANGUAGE_HELP,
    TARGET_LANGUAGE_HELP,
    TEMPLATE_ARGUMENTS_HELP,
    TEMPLATE_HELP,
    TOOLS_HELP,
)
from sparkhf.settings.threshold import parse_threshold_goal

Problem = Literal["classification", "multi-label", "regression"]
ThresholdSetting = Annotated[Any, BeforeValidator(parse_threshold_goal)]
DEFAULT_VALIDATION_FRACTION = 0.1
QUERY_PREFIX_HELP = "for an embedder: text to put before each query; by default the model's prompt for queries"
REQUIRED_SCORE_HELP = (
    'what "metric" must reach for the alias to move, even if no version has it yet; a ceiling where lower is better'
)


def _check_distinct(names: list[str]) -> list[str]:
    if len(set(names)) < len(names):
        raise ValueError("A name appears twice")
    return names


def _to_class_weights(value: Any) -> Any:
    """Returns None, "balanced", or a weight for each label's name, from a mapping or from a flag's YAML."""
    if value is None or value == "balanced":
        return value
    try:
        given = yaml.load(value, yaml.BaseLoader) if isinstance(value, str) else value
        weights = {str(to_label_name(label)): float(weight) for label, weight in given.items()}
    except (yaml.YAMLError, AttributeError, TypeError, ValueError):
        raise ValueError('Give "balanced", or a weight for each label, as in "{spam: 5, ham: 1}"') from None
    if not all(0 < weight < float("inf") for weight in weights.values()):
        raise ValueError("Each weight must be above 0")
    return weights


LabelNames = Annotated[Names, AfterValidator(_check_distinct)]
ClassWeights = Annotated[Any, BeforeValidator(_to_class_weights)]


class LabelSettings(Settings):
    """Where a table has its inputs and labels, and how its labels are to be read."""

    column: Names = Field(["text"], min_length=1, description=COLUMN_HELP)
    label: str = Field(
        "label",
        description="the column of labels, scores or target texts; if it is left out, the task's usual name is taken",
    )
    label_names: LabelNames = Field([], description="names for the labels 0, 1, 2 and so on")
    problem: Problem | None = Field(
        None, description="the kind of a classifier's labels; by default it is read from the column's type"
    )
    minus_one: Literal["auto", "unlabelled", "label"] = Field(
        "auto", description='what the label -1 means; "auto" is unlabelled, unless other labels are negative too'
    )
    positive_label: LabelName | None = Field(
        None,
        description='the class that f1, precision, recall and "threshold" are about; by default the one that is saved '
        "with the model, or else the second of two",
    )


class PromptSettings(Settings):
    """How a model is prompted. Training saves these with it. Most are only for one that generates."""

    prefix: str | None = Field(
        None, description="text to put before every prompt, or an embedder's texts; by default the model's own"
    )
    query_prefix: str | None = Field(None, description=QUERY_PREFIX_HELP)
    template: str | None = Field(None, description=TEMPLATE_HELP)
    system: str | None = Field(None, description="the system prompt of a chat model")
    chat: bool | None = Field(None, description="use the tokenizer's chat template; by default, if it has one")
    generation: Arguments | None = Field(
        None, description='arguments of transformers\' generate, as in "{max_new_tokens: 50}"'
    )
    tools: Mappings | None = Field(None, description=TOOLS_HELP)
    chat_template_kwargs: Arguments | None = Field(None, description=TEMPLATE_ARGUMENTS_HELP)
    src_lang: str | None = Field(None, min_length=1, description=SOURCE_LANGUAGE_HELP)
    tgt_lang: str | None = Field(None, min_length=1, description=TARGET_LANGUAGE_HELP)

    @property
    def prompt_options(self) -> dict[str, Any]:
        """The settings of this class that are set, as task options."""
        return self.model_dump(include=set(PromptSettings.model_fields) - {"query_prefix"}, exclude_none=True)


class LoopSettings(Settings):
    """The hyperparameters: all that shapes the trained weights, besides the model and the data."""

    epochs: int = Field(3, gt=0, description="how many passes are made over the training rows")
    batch_size: int = Field(16, gt=0, description="the rows in one optimizer step, over all workers together")
    gradient_accumulation: int = Field(
        1, gt=0, description="into how many forward passes a worker cuts its share of a step, to save memory"
    )
    learning_rate: float = Field(2e-5, gt=0, allow_inf_nan=False, description="AdamW's learning rate after the warm-up")
    warmup_ratio: float = Field(0.1, ge=0, lt=1, description="the share of steps over which the learning rate rises")
    schedule: Literal["linear", "cosine", "constant"] = Field(
        "linear", description="how the learning rate falls after the warm-up"
    )
    weight_decay: float = Field(
        0.01, ge=0, allow_inf_nan=False, description="AdamW's weight decay, for all weights but biases and norms"
    )
    max_grad_norm: float = Field(
        1.0, ge=0, allow_inf_nan=False, description="the norm at which gradients are clipped; 0 turns clipping off"
    )
    class_weights: ClassWeights = Field(
        None, description='"balanced", or a weight for each label, as in "{spam: 5, ham: 1}"'
    )
    dropout: float | None = Field(
        None, ge=0, lt=1, description="a rate that replaces each of the model's dropout rates"
    )
    lora: bool = Field(
        False, description="train LoRA adapters, at a default learning rate of 2e-4, and merge them into the model"
    )
    lora_rank: int = Field(16, gt=0, description="the rank of the LoRA adapters")
    gcq: bool = Field(False, description="send gradients between ranks in 8 bits, for a slow network")
    gcq_quantile: float = Field(
        0.99, ge=0.5, le=1, description='the quantile at which "gcq" clips gradients; the rest is sent in later steps'
    )
    qat: bool = Field(False, description="use quantization-aware training, for a model that will score in int8")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = Field(
        "auto", description='the precision of training; "auto" takes mixed precision where the hardware gains by it'
    )
    seed: int = Field(42, ge=0, lt=2**32, description="the seed for the new head, the order of rows and dropout")
    metric: str = Field(
        "loss",
        description="the metric that picks the best epoch and decides a promotion; if it is left out, it is f1 "
        'with "positive_label" or "threshold", and a task may take its own, as entities take f1 and pairs ndcg_at_10',
    )
    patience: int | None = Field(None, gt=0, description="stop after this many epochs without a better metric")


class TrainSettings(LoopSettings, PromptSettings, LabelSettings, ModelChoice):
    """Fine-tunes a model on labelled rows across the cluster, and logs and registers it in MLflow."""

    input: Location = Field(
        description="the training table: a catalog name, a path (with a / in it) or, in Python, a DataFrame"
    )
    validation: Location = Field(None, description="the validation table; by default a part of the input is held out")
    validation_fraction: float = Field(
        DEFAULT_VALIDATION_FRACTION, gt=0, lt=1, description='the share that is held out if there is no "validation"'
    )
    group: Names = Field(
        [], description="rows with equal values in these columns are held out together; by default equal texts are"
    )
    threshold: ThresholdSetting = Field(
        None,
        description='the probability of "positive_label" from which a row gets it, which is saved with the model: '
        'a number, or a goal for the validation rows, which is "best_f1", "{precision: 0.9}" or "{recall: 0.9}"',
    )
    workers: int | None = Field(
        None, gt=0, description="how many ranks train; by default it is chosen from the cluster"
    )
    launcher: Literal["auto", "horovod", "torch", "single"] = Field(
        "auto",
        description='what starts the ranks; "auto" is single for one worker, else horovod if installed, else torch',
    )
    deepspeed: Reference = Field(
        None, description="train with DeepSpeed: zero1, zero2, zero3, or a DeepSpeed config as a file or a mapping"
    )
    interfaces: Names = Field([], description=INTERFACES_HELP)
    work_dir: Reference = Field(
        None, description="the path or URI of a folder that all nodes share, for checkpoints; required on a cluster"
    )
    checkpoint_steps: int | None = Field(
        None, gt=0, description="how many steps lie between checkpoints; by default 5 minutes' worth"
    )
    experiment: str | None = Field(None, min_length=1, description="the MLflow experiment, which is made if it is new")
    # pydantic's classes have a method "register" of their own.
    register_as: str | None = Field(None, alias="register", description="the registered model to add a version to")
    promote: str | None = Field(
        None, description="an alias to move to the new version, if that beats the version that has the alias"
    )
    min_improvement: float = Field(0, ge=0, description="by how much the new version must be better to get the alias")
    required_score: float | None = Field(None, allow_inf_nan=False, description=REQUIRED_SCORE_HELP)

    @model_validator(mode="after")
    def _check_combinations(self) -> "TrainSettings":
        if self.promote is not None and self.register_as is None:
            raise ValueError('"promote" moves an alias of a registered model, so it needs "register".')
        if self.min_improvement and self.promote is None:
            raise ValueError('"min_improvement" applies only with "promote".')
        if self.required_score is not None and self.promote is None:
            raise ValueError('"required_score" applies only with "promote".')
        holdout_settings = {"group", "validation_fraction"} & self.model_fields_set
        if self.validation is not None and holdout_settings:
            raise ValueError(
                f'"{min(holdout_settings)}" is for holding rows out, and does not apply with "validation".'
            )
        self._check_switch("lora", detail="lora_rank")
        self._check_switch("gcq", detail="gcq_quantile")
        if self.launcher == "single" and (self.workers or 1) > 1:
            raise ValueError(f'The launcher "single" runs one worker, not {self.workers}.')
        return self

    def _check_switch(self, switch: str, detail: str) -> None:
        """Refuses a `detail` that is given or searched while its `switch` is off, and so would have no effect."""
        searched = {name.replace("-", "_") for name in getattr(self, "search", ())}
        may_be_on = getattr(self, switch) or switch in searched
        if detail in self.model_fields_set | searched and not may_be_on:
            raise ValueError(f'"{detail}" applies only with "{switch}".')


class TuneSettings(TrainSettings):
    """Searches for hyperparameters: trains trials side by side, stops poor ones early, and logs the best model."""

    search: Arguments = Field(
        description='a list or a range for each setting to vary, as in "{seed: [1, 2], learning_rate: {low: 1e-5, '
        'high: 1e-4}}"'
    )
    trials: int | None = Field(
        None, gt=0, description="how many trials run; by default the whole grid, or 10 if there is a range"
    )
    parallel: int | None = Field(None, gt=0, description="the most trials at once; by default as many as fit")
    workers: int = Field(1, gt=0, description="how many ranks train in each trial")
    halving: int = Field(3, gt=0, description="one trial in this many survives each comparison; 1 stops none")
    min_epochs: int = Field(1, gt=0, description="how many epochs run before trials are first compared")


class PrepareSettings(CsvSettings):
    """Turns a Hugging Face dataset or files into Delta tables, one for each split."""

    input: Reference = Field(
        description="a hub dataset's id; a Parquet, JSON or CSV file, folder or pattern; schema.table; or a DataFrame"
    )
    output: OutputLocation = Field(
        min_length=1, description="a folder, for OUTPUT/train and so on; or a catalog name, for OUTPUT_train and so on"
    )
    subset: str | None = Field(None, description="a hub dataset's configuration, such as cola")
    revision: str | None = Field(None, description="a hub dataset's branch, tag or commit")
    token: SecretStr | None = Field(None, description=TOKEN_HELP)
    column: Names = Field(
        [], description="rows with equal values in these columns stay in one split; by default all text columns count"
    )
    label: str = Field("label", description="the label column, by which the splits are stratified")
    stratify: bool = Field(
        True, description="set it to false for rows that have no classes, as for generation; no label is read then"
    )
    label_names: LabelNames = Field([], description="names for the labels 0, 1, 2 and so on; by default the dataset's")
    validation_fraction: float | None = Field(
        None,
        ge=0,
        lt=1,
        description="the share of the training rows to split off; by default 0.1 if there is no validation split",
    )
    test_fraction: float = Field(0, ge=0, lt=1, description="the share of the training rows to split off for testing")
    seed: int = Field(42, ge=0, lt=2**32, description="the seed for the splits")
    decimal: Literal[".", ","] | None = Field(None, description="the decimal mark of the labels in CSV files")
    work_dir: Reference = Field(
        None, description="the path or URI of a folder that all nodes share; on a cluster, CSV and hub input need one"
    )
    overwrite: bool = Field(False, description="allow the run to replace rows and drop columns that others wrote")

    @model_validator(mode="after")
    def _check_combinations(self) -> "PrepareSettings":
        validation = DEFAULT_VALIDATION_FRACTION if self.validation_fraction is None else self.validation_fraction
        if validation + self.test_fraction >= 1:
            raise ValueError('"validation_fraction" and "test_fraction" leave no rows to train on.')
        return self
