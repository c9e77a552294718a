"""`sparkhf.train`. `make api` writes its parameters and their descriptions from the settings."""

from collections.abc import Mapping
from typing import Any, Literal

from sparkhf.spark.api.declaring import Arguments, ModelLike, Names, PathLike, TableLike, Tools, implemented_by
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
    positive_label: str | int | None = None,
    prefix: str | None = None,
    query_prefix: str | None = None,
    template: str | None = None,
    system: str | None = None,
    chat: bool | None = None,
    generation: Arguments | None = None,
    tools: Tools | None = None,
    chat_template_kwargs: Arguments | None = None,
    src_lang: str | None = None,
    tgt_lang: str | None = None,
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
    threshold: float | str | Mapping[str, float] | None = None,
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
    required_score: float | None = None,
) -> TrainSummary:
    """Fine-tunes a model on a labelled table across the cluster, and logs the best epoch's model to MLflow.

    A run that was killed goes on from its last checkpoint when it is started again with the same rows and settings.

    Args:
        model: A hub id, a model folder, an MLflow URI (models:/name@alias, runs:/...) or, in Python, a pipeline.
        input: The training table: a catalog name, a path (with a / in it) or, in Python, a DataFrame.
        task: The task, such as text-classification or translation; by default it is read from the model.
        revision: The branch, tag or commit of a hub model; for an endpoint, any name for the model's version.
        token: A Hugging Face hub token; by default HF_TOKEN or the saved login.
        tokenizer: A hub id, a folder or, in Python, a tokenizer, to use in place of the model's own.
        trust_remote_code: Run the Python code that comes with the model.
        max_length: How many tokens of each row are read; by default the model's limit.
        column: The column to read, or two for a pair of texts; if it is left out, the task's usual name is taken.
        label: The column of labels, scores or target texts; if it is left out, the task's usual name is taken.
        label_names: Names for the labels 0, 1, 2 and so on.
        problem: The kind of a classifier's labels; by default it is read from the column's type.
        minus_one: What the label -1 means; "auto" is unlabelled, unless other labels are negative too.
        positive_label: The class that f1, precision, recall and "threshold" are about; by default the one that is saved
            with the model, or else the second of two.
        prefix: Text to put before every prompt, or an embedder's texts; by default the model's own.
        query_prefix: For an embedder: text to put before each query; by default the model's prompt for queries.
        template: The text or the prompt to read, with column names in braces, as in "{subject}: {body}".
        system: The system prompt of a chat model.
        chat: Use the tokenizer's chat template; by default, if it has one.
        generation: Arguments of transformers' generate, as in "{max_new_tokens: 50}".
        tools: The functions that a chat model may call, as a list of JSON Schemas.
        chat_template_kwargs: Variables for the chat template, as in "{enable_thinking: false}".
        src_lang: The language of the input, in the model's own code, such as deu_Latn for NLLB.
        tgt_lang: The language to translate into, in the model's own code.
        epochs: How many passes are made over the training rows.
        batch_size: The rows in one optimizer step, over all workers together.
        gradient_accumulation: Into how many forward passes a worker cuts its share of a step, to save memory.
        learning_rate: AdamW's learning rate after the warm-up.
        warmup_ratio: The share of steps over which the learning rate rises.
        schedule: How the learning rate falls after the warm-up.
        weight_decay: AdamW's weight decay, for all weights but biases and norms.
        max_grad_norm: The norm at which gradients are clipped; 0 turns clipping off.
        class_weights: "balanced", or a weight for each label, as in "{spam: 5, ham: 1}".
        dropout: A rate that replaces each of the model's dropout rates.
        lora: Train LoRA adapters, at a default learning rate of 2e-4, and merge them into the model.
        lora_rank: The rank of the LoRA adapters.
        gcq: Send gradients between ranks in 8 bits, for a slow network.
        gcq_quantile: The quantile at which "gcq" clips gradients; the rest is sent in later steps.
        qat: Use quantization-aware training, for a model that will score in int8.
        precision: The precision of training; "auto" takes mixed precision where the hardware gains by it.
        seed: The seed for the new head, the order of rows and dropout.
        metric: The metric that picks the best epoch and decides a promotion; if it is left out, it is f1 with
            "positive_label" or "threshold", and a task may take its own, as entities take f1 and pairs ndcg_at_10.
        patience: Stop after this many epochs without a better metric.
        validation: The validation table; by default a part of the input is held out.
        validation_fraction: The share that is held out if there is no "validation".
        group: Rows with equal values in these columns are held out together; by default equal texts are.
        threshold: The probability of "positive_label" from which a row gets it, which is saved with the model: a
            number, or a goal for the validation rows, which is "best_f1", "{precision: 0.9}" or "{recall: 0.9}".
        workers: How many ranks train; by default it is chosen from the cluster.
        launcher: What starts the ranks; "auto" is single for one worker, else horovod if installed, else torch.
        deepspeed: Train with DeepSpeed: zero1, zero2, zero3, or a DeepSpeed config as a file or a mapping.
        interfaces: The network interfaces that ranks talk over, such as eth1; by default the one that Spark uses.
        work_dir: The path or URI of a folder that all nodes share, for checkpoints; required on a cluster.
        checkpoint_steps: How many steps lie between checkpoints; by default 5 minutes' worth.
        experiment: The MLflow experiment, which is made if it is new.
        register: The registered model to add a version to.
        promote: An alias to move to the new version, if that beats the version that has the alias.
        min_improvement: By how much the new version must be better to get the alias.
        required_score: What "metric" must reach for the alias to move, even if no version has it yet; a ceiling where
            lower is better.

    Returns:
        The model's URI, its validation metrics, and how the run went.

    Raises:
        UsageError: A setting is wrong, or does not suit the model or the table. The message names the cure.
        sparkhf.errors.RankError: A rank failed or died. The message has its error and its last output.

    Example:
        >>> run = sparkhf.train("distilbert/distilbert-base-uncased", input="./mail/train", register="spam")
        >>> run.model_uri, run.metrics["accuracy"]
    """
