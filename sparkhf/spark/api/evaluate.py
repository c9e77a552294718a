"""`sparkhf.evaluate`. `make api` writes its parameters and their descriptions from the settings."""

from typing import Any, Literal

from sparkhf.spark.api.declaring import Arguments, Labels, ModelLike, Names, PathLike, TableLike, Tools, implemented_by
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
    endpoint: str | None = None,
    api_key: str | None = None,
    server: str | None = None,
    max_concurrency: int | None = None,
    requests_per_minute: int | None = None,
    tokens_per_minute: int | None = None,
    request_timeout: float = 300,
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
    metric: str | None = None,
    threshold: float | None = None,
    by: str | None = None,
    rows_output: PathLike | None = None,
    overwrite: bool = False,
    labels: Labels | None = None,
    label_descriptions: Arguments | None = None,
    hypothesis_template: str | None = None,
    multi_label: bool | None = None,
    choices: Names | None = None,
    long_text: Literal["truncate", "window"] | None = None,
    pooling: Literal["mean", "cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"] | None = None,
    normalize: bool | None = None,
    dimensions: int | None = None,
    prompt_name: str | None = None,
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
        endpoint: The base URL of an OpenAI-compatible server that has the model, or "databricks" for the workspace's
            serving endpoints.
        api_key: The endpoint's key; by default OPENAI_API_KEY on the driver or, for Databricks, the session's login.
        server: Start a server for the model on each node or GPU: "vllm", "transformers", or a command with {model} and
            {port}.
        max_concurrency: The most requests in flight, over all tasks; by default 16 for an endpoint.
        requests_per_minute: The most requests in a minute, over all tasks.
        tokens_per_minute: The most tokens in a minute, in and out together, over all tasks.
        request_timeout: The seconds after which a request with no reply is tried again.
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
        metric: The metric that gets an interval, and is the summary's "score"; by default the usual one.
        threshold: The probability from which a two-label model gives "positive_label", or a multi-label model any
            label; by default the one that is saved with the model, or else 0.5.
        by: A column for each of whose values the metrics are also given.
        rows_output: A Delta table to write each row to, with its prediction and whether that is right.
        overwrite: Allow the run to replace a "rows_output" that others wrote.
        labels: For zero-shot-classification: the labels to choose from or, in Python and YAML, a mapping of them to
            descriptions.
        label_descriptions: For zero-shot-classification: what some or all of the labels mean, as in "{billing: charges
            and refunds}".
        hypothesis_template: For zero-shot-classification: a sentence with {} where the label goes; by default "This
            example is {}.".
        multi_label: For zero-shot-classification: score each label independently, so that a text can have several or
            none.
        choices: For text-generation, summarization and translation: the only texts that the model may generate.
        long_text: For tasks that encode text: cut it at max_length, or read all of it in windows; by default window for
            entities and answers.
        pooling: For feature-extraction: how the tokens' hidden states are pooled into one embedding; by default as the
            model specifies, else lasttoken for a causal language model and mean for any other.
        normalize: For feature-extraction and image-feature-extraction: scale embeddings to unit length; by default only
            if the model does.
        dimensions: For feature-extraction and image-feature-extraction: keep only the first dimensions of each
            embedding, as Matryoshka models allow.
        prompt_name: For feature-extraction and text-ranking: the name of a prompt that is saved with the model, such as
            "query".

    Returns:
        The metrics, and how many rows they are of.

    Raises:
        UsageError: A setting is wrong, or does not suit the model or the table. The message names the cure.

    Example:
        >>> report = sparkhf.evaluate("models:/spam@champion", input="./mail/validation")
        >>> report.metrics["macro_f1"]
    """
