"""`sparkhf.evaluate`. `make api` writes its parameters and their descriptions from the settings."""

from typing import Any, Literal

from sparkhf.spark.api.declaring import Arguments, ModelLike, Names, PathLike, TableLike, Tools, implemented_by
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
    tools: Tools | None = None,
    chat_template_kwargs: Arguments | None = None,
    src_lang: str | None = None,
    tgt_lang: str | None = None,
    metric: str | None = None,
    threshold: float | None = None,
) -> EvaluateSummary:
    """Scores a labelled table with a model, and returns the metrics of the model's task.

    Args:
        model: A hub id, a model folder, an MLflow URI (models:/name@alias, runs:/...) or, in Python, a pipeline.
        input: The labelled table: a catalog name, a path (with a / in it) or, in Python, a DataFrame.
        task: The task, such as text-classification or translation; by default it is read from the model.
        revision: The branch, tag or commit of a hub model; for an endpoint, any name for the model's version.
        token: A Hugging Face hub token; by default HF_TOKEN or the saved login.
        tokenizer: A hub id, a folder or, in Python, a tokenizer, to use in place of the model's own.
        trust_remote_code: Run the Python code that comes with the model.
        max_length: How many tokens of each row are read; by default the model's limit.
        precision: "exact" gives the answers of transformers in fp32; "fast" takes a lower precision that keeps them.
        backend: What runs the model: "packed" is sparkhf's own forward pass, "padded" is that of transformers, and
            "auto" takes the fastest that gives the same answers.
        device: Where the model runs; "auto" takes a GPU where a Spark task has one.
        kernel_inject: True demands DeepSpeed's fused kernels, and false forbids them; by default the backend
            "deepspeed" uses them where they work.
        work_dir: The path or URI of a folder that all nodes share; on a cluster, launchers and CSV files need one.
        on_error: Whether a row that cannot be scored gets an "error" in its result, or fails the query.
        column: The column to read, or two for a pair of texts; if it is left out, the task's usual name is taken.
        label: The column of labels or target texts; if it is left out, the task's usual name is taken.
        label_names: Names for the labels 0, 1, 2 and so on.
        problem: The kind of a classifier's labels; by default it is read from the column's type.
        minus_one: What the label -1 means; "auto" is unlabelled, unless other labels are negative too.
        prefix: Text to put before every prompt; by default the model's own.
        template: The text or the prompt to read, with column names in braces, as in "{subject}: {body}".
        system: The system prompt of a chat model.
        chat: Use the tokenizer's chat template; by default, if it has one.
        generation: Arguments of transformers' generate, as in "{max_new_tokens: 50}".
        tools: The functions that a chat model may call, as a list of JSON Schemas.
        chat_template_kwargs: Variables for the chat template, as in "{enable_thinking: false}".
        src_lang: The language of the input, in the model's own code, such as deu_Latn for NLLB.
        tgt_lang: The language to translate into, in the model's own code.
        metric: A metric to repeat in the summary, as its "score".
        threshold: The score from which a multi-label model gives a label; by default 0.5.

    Returns:
        The metrics, and how many rows they are of.

    Raises:
        UsageError: A setting is wrong, or does not suit the model or the table. The message names the cure.

    Example:
        >>> report = sparkhf.evaluate("models:/spam@champion", input="./mail/validation")
        >>> report.metrics["macro_f1"]
    """
