"""`sparkhf.train`. `make api` writes its parameters and their descriptions from the settings."""

from collections.abc import Mapping
from typing import Any, Literal

from sparkhf.spark.api.declaring import Arguments, ModelLike, Names, PathLike, TableLike, implemented_by
from sparkhf.spark.jobs.train.job import run_train
from sparkhf.spark.jobs.train.summary import TrainSummary


@implemented_by(run_train)
def train(
    model: ModelLike,
    *,
    input: TableLike,
    task: str | None = None,
    revision: str | None = None,
    token: str | None = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
    max_length: int | None = None,
    column: Names = ("text",),
    label: str = "label",
    label_names: Names = (),
    problem: Literal["classification", "multi-label", "regression"] | None = None,
    minus_one: Literal["auto", "unlabelled", "label"] = "auto",
    prefix: str | None = None,
    template: str | None = None,
    system: str | None = None,
    chat: bool | None = None,
    generation: Arguments | None = None,
    epochs: int = 3,
    batch_size: int = 16,
    gradient_accumulation: int = 1,
    learning_rate: float = 2e-05,
    warmup_ratio: float = 0.1,
    schedule: Literal["linear", "cosine", "constant"] = "linear",
    weight_decay: float = 0.01,
    max_grad_norm: float = 1.0,
    class_weights: Mapping[Any, float] | str | None = None,
    dropout: float | None = None,
    lora: bool = False,
    lora_rank: int = 16,
    gcq: bool = False,
    gcq_quantile: float = 0.99,
    qat: bool = False,
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
    seed: int = 42,
    metric: str = "loss",
    patience: int | None = None,
    validation: TableLike | None = None,
    validation_fraction: float = 0.1,
    group: Names = (),
    workers: int | None = None,
    launcher: Literal["auto", "horovod", "torch", "single"] = "auto",
    deepspeed: PathLike | Mapping[str, Any] | None = None,
    interfaces: Names = (),
    work_dir: PathLike | None = None,
    checkpoint_steps: int | None = None,
    experiment: str | None = None,
    register: str | None = None,
    promote: str | None = None,
    min_improvement: float = 0,
) -> TrainSummary:
    """Fine-tunes a model on a labelled table across the cluster, and logs the best epoch's model to MLflow.

    A run that was killed goes on from its last checkpoint when it is started again with the same rows and settings.

    Args:
        model: A hub id, a model folder or an MLflow URI (models:/name@alias, runs:/...).
        input: The training table: a catalog name, or a path (which has a / in it).
        task: Such as text-classification or translation; by default read from the model.
        revision: The branch, tag or commit of a hub model.
        token: A hub token; by default HF_TOKEN or the saved login.
        tokenizer: A hub id or folder to take the tokenizer from instead.
        trust_remote_code: Run the Python code that comes with the model.
        max_length: Tokens read of each row; by default the model's limit.
        column: The column to read, or two for pairs; question and context, image or audio where the task takes those.
        label: The label column, or the text that a model should generate.
        label_names: Names for the labels 0, 1, 2 and so on.
        problem: What the labels are; by default read from their type.
        minus_one: What the label -1 means; auto is unlabelled, unless other labels are negative too.
        prefix: Text put before every prompt; by default the model's own.
        template: A prompt with columns in braces, as in "Summarize: {dialogue}".
        system: The system prompt of a chat model.
        chat: Use the tokenizer's chat template; by default if it has one.
        generation: Arguments of generate, as in "{max_new_tokens: 50}".
        epochs: Passes over the training rows.
        batch_size: Rows in a step, over all workers.
        gradient_accumulation: Parts that a worker cuts its share of a step into.
        learning_rate: AdamW's rate after the warm-up.
        warmup_ratio: The share of steps over which the rate rises.
        schedule: How the rate falls after that.
        weight_decay: For all weights but biases and norms.
        max_grad_norm: Where gradients are clipped; 0 is never.
        class_weights: "balanced", or weights by label: "{spam: 5, ham: 1}".
        dropout: Replaces each of the model's dropout rates.
        lora: Train low-rank adapters, at a default rate of 2e-4, and merge them in.
        lora_rank: Of those adapters.
        gcq: Send gradients in 8 bits, for a slow network.
        gcq_quantile: Where gcq clips, from 0.5 to 1; the rest is sent later.
        qat: Train through int8's rounding, for a model that will score in int8.
        precision: Auto takes mixed precision where the hardware gains by it.
        seed: For the new head, the order of rows and dropout.
        metric: What picks the best epoch, and decides a promotion; f1 for entities and answers.
        patience: Stop after this many epochs with no better metric.
        validation: The validation table; by default a part of the input.
        validation_fraction: The share held out when there is no such table.
        group: Columns whose equal values are held out together; by default the text.
        workers: Processes that train; by default chosen from the cluster.
        launcher: Auto is single for one worker, else horovod where it is installed, else torch.
        deepspeed: zero1, zero2, zero3, or a DeepSpeed config file.
        interfaces: The network interfaces that ranks talk over, such as eth1; by default the one that Spark uses.
        work_dir: A folder that all nodes share; required on a cluster.
        checkpoint_steps: Steps between checkpoints; by default 5 minutes' worth.
        experiment: The MLflow experiment; made if it is new.
        register: The registered model to add a version to.
        promote: An alias to move to the new version, if that beats its holder.
        min_improvement: By how much it must beat the holder.

    Returns:
        The model's URI, its validation metrics, and how the run went.

    Raises:
        UsageError: A setting is wrong, or does not suit the model or the table. The message names the cure.
        sparkhf.errors.RankError: A rank failed or died. The message has its error and its last output.

    Example:
        >>> run = sparkhf.train("distilbert/distilbert-base-uncased", input="./mail/train", register="spam")
        >>> run.model_uri, run.metrics["accuracy"]
    """
