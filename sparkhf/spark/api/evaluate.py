"""`sparkhf.evaluate`. `make api` writes its parameters and their descriptions from the settings."""

from typing import Any, Literal

from sparkhf.spark.api.declaring import Arguments, ModelLike, Names, PathLike, TableLike, implemented_by
from sparkhf.spark.jobs.evaluate import EvaluateSummary, run_evaluate


@implemented_by(run_evaluate)
def evaluate(
    model: ModelLike,
    *,
    input: TableLike,
    task: str | None = None,
    revision: str | None = None,
    token: str | None = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
    max_length: int | None = None,
    precision: Literal["exact", "fast", "fp32", "bf16", "fp16", "int8"] = "exact",
    backend: Literal["auto", "packed", "padded", "deepspeed", "ctranslate2"] = "auto",
    device: Literal["auto", "cpu", "cuda"] = "auto",
    kernel_inject: bool | None = None,
    work_dir: PathLike | None = None,
    on_error: Literal["record", "fail"] = "record",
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
    metric: str | None = None,
    threshold: float | None = None,
) -> EvaluateSummary:
    """Scores a labelled table with a model, and returns the metrics of the model's task.

    Args:
        model: A hub id, a model folder or an MLflow URI (models:/name@alias, runs:/...).
        input: The labelled table: a catalog name, or a path (which has a / in it).
        task: Such as text-classification or translation; by default read from the model.
        revision: The branch, tag or commit of a hub model.
        token: A hub token; by default HF_TOKEN or the saved login.
        tokenizer: A hub id or folder to take the tokenizer from instead.
        trust_remote_code: Run the Python code that comes with the model.
        max_length: Tokens read of each row; by default the model's limit.
        precision: Exact gives the plain model's answers, fast nearly so.
        backend: Packed is sparkhf's own for common models, padded is transformers', and auto the quickest.
        device: Auto takes a GPU where a task has one.
        kernel_inject: True demands DeepSpeed's fused kernels, false forbids them; by default where they work.
        work_dir: A folder that the driver and all executors share: for ranks, CSV files or Spark Connect.
        on_error: What a row that cannot be scored does.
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
        metric: A metric to repeat in the summary, as its score.
        threshold: For multi-label models; by default 0.5.

    Returns:
        The metrics, and how many rows they are of.

    Raises:
        UsageError: A setting is wrong, or does not suit the model or the table. The message names the cure.

    Example:
        >>> report = sparkhf.evaluate("models:/spam@champion", input="./mail/validation")
        >>> report.metrics["macro_f1"]
    """
