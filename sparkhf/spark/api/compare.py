"""`sparkhf.compare`. `make api` writes its parameters and their descriptions from the settings."""

from typing import Any, Literal

from sparkhf.spark.api.declaring import (
    Arguments,
    Labels,
    ModelLike,
    Names,
    PathLike,
    SchemaLike,
    TableLike,
    Tools,
    implemented_by,
)
from sparkhf.spark.jobs.compare.job import run_compare
from sparkhf.spark.jobs.compare.summary import CompareSummary


@implemented_by(run_compare)
def compare(
    model: ModelLike,
    candidate: ModelLike | None = None,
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
    label: str | None = None,
    label_names: Names = (),
    problem: Literal["classification", "multi-label", "regression"] | None = None,
    minus_one: Literal["auto", "unlabelled", "label"] = "auto",
    positive_label: str | int | None = None,
    model_settings: Arguments | None = None,
    candidate_settings: Arguments | None = None,
    rows: int = 1000,
    seed: int = 42,
    metric: str | None = None,
    query_prefix: str | None = None,
    rows_output: PathLike | None = None,
    overwrite: bool = False,
    schema: SchemaLike | None = None,
    arguments: Arguments | None = None,
    generation: Arguments | None = None,
    num_generations: int | None = None,
    prefix: str | None = None,
    template: str | None = None,
    system: str | None = None,
    chat: bool | None = None,
    choices: Names | None = None,
    tools: Tools | None = None,
    chat_template_kwargs: Arguments | None = None,
    src_lang: str | None = None,
    tgt_lang: str | None = None,
    top_k: int | None = None,
    long_text: Literal["truncate", "window"] | None = None,
    pooling: Literal["mean", "cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"] | None = None,
    normalize: bool | None = None,
    prompt_name: str | None = None,
    dimensions: int | None = None,
    language: str | None = None,
    threshold: float | None = None,
    allow_no_answer: bool | None = None,
    max_answer_tokens: int | None = None,
    aggregation: Literal["first", "average", "max", "simple", "none"] | None = None,
    redact: bool | Names | None = None,
    labels: Labels | None = None,
    multi_label: bool | None = None,
    hypothesis_template: str | None = None,
    label_descriptions: Arguments | None = None,
) -> CompareSummary:
    """Runs two models, or one with two sets of settings, on a sample of a table, and reports where they differ.

    No labels are needed, and nothing is published. The model settings and the task options apply to both models.

    Args:
        model: A hub id, a model folder, an MLflow URI (models:/name@alias, runs:/...) or, in Python, a pipeline.
        candidate: The model to compare with "model"; by default that model again.
        input: The table: a catalog name, a path (with a / in it) or, in Python, a DataFrame.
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
        label: A column of labels, with which the two are also measured and their difference is tested.
        label_names: Names for the labels 0, 1, 2 and so on.
        problem: The kind of a classifier's labels; by default it is read from the column's type.
        minus_one: What the label -1 means; "auto" is unlabelled, unless other labels are negative too.
        positive_label: The class that f1, precision, recall and "threshold" are about; by default the one that is saved
            with the model, or else the second of two.
        model_settings: Model settings and task options for "model" alone.
        candidate_settings: Model settings and task options for the candidate alone, as in "{precision: fast}".
        rows: How many rows are drawn.
        seed: The seed by which they are drawn.
        metric: The metric whose difference is tested; by default the usual one.
        query_prefix: For an embedder: text to put before each query; by default the model's prompt for queries.
        rows_output: A Delta table for all rows that differ.
        overwrite: Allow the run to replace a "rows_output" that others wrote.
        schema: For text-generation, summarization and translation: the structure that the model must write, as a JSON
            Schema or a Spark type; for a pipeline object: the Spark type of its result, as in "label string, score
            float".
        arguments: For a pipeline object: the keyword arguments to pass in each call.
        generation: For text-generation, summarization, translation, automatic-speech-recognition with Whisper, and
            zero-shot-classification in a server: arguments of transformers' generate, as in "{max_new_tokens: 50}".
        num_generations: For text-generation, summarization and translation: how many texts to generate for each prompt.
        prefix: For feature-extraction, text-ranking, text-generation, summarization and translation: text to put before
            every input; by default the prompt or prefix that is saved with the model.
        template: For tasks on text: the text or the prompt to read, with column names in braces, as in "{subject}:
            {body}".
        system: For text-generation, summarization, translation and zero-shot-classification: the system prompt of a
            chat model.
        chat: For text-generation, summarization and translation: apply the tokenizer's chat template, by default if it
            has one; for feature-extraction: the same, by default if sentence-transformers would.
        choices: For text-generation, summarization and translation: the only texts that the model may generate.
        tools: For text-generation, summarization and translation: the functions that a chat model may call, as a list
            of JSON Schemas.
        chat_template_kwargs: For text-generation, summarization, translation and zero-shot-classification: variables
            for the chat template, as in "{enable_thinking: false}".
        src_lang: For translation: the language of the input, in the model's own code, such as deu_Latn for NLLB.
        tgt_lang: For translation: the language to translate into, in the model's own code.
        top_k: For text-classification, zero-shot-classification and image-classification: how many of the best labels
            to keep in `scores`, by default all; for fill-mask: how many candidate tokens to give, by default 5.
        long_text: For tasks that encode text: cut it at max_length, or read all of it in windows; by default window for
            entities and answers.
        pooling: For feature-extraction: how the tokens' hidden states are pooled into one embedding; by default as the
            model specifies, else lasttoken for a causal language model and mean for any other.
        normalize: For feature-extraction and image-feature-extraction: scale embeddings to unit length; by default only
            if the model does.
        prompt_name: For feature-extraction and text-ranking: the name of a prompt that is saved with the model, such as
            "query".
        dimensions: For feature-extraction and image-feature-extraction: keep only the first dimensions of each
            embedding, as Matryoshka models allow.
        language: For automatic-speech-recognition with Whisper: the spoken language, as in "fr"; by default it is
            detected in each recording.
        threshold: For a classifier with two labels: the probability from which a row gets "positive_label"; for a
            multi-label one: the minimum score of a label in `labels`; for object-detection: the minimum score of an
            object; by default the one that is saved with the model, or else 0.5.
        allow_no_answer: For question-answering: give an empty answer where the model finds none, as models trained on
            SQuAD 2 can.
        max_answer_tokens: For question-answering: the maximum length of an answer, in tokens; by default 15.
        aggregation: For token-classification: how the tokens' tags are merged into entities, like the pipeline's
            aggregation_strategy; by default first, which keeps words whole.
        redact: For token-classification: add the field "redacted", the text with [LABEL] in place of each entity, or of
            those with these labels.
        labels: For zero-shot-classification: the labels to choose from or, in Python and YAML, a mapping of them to
            descriptions.
        multi_label: For zero-shot-classification: score each label independently, so that a text can have several or
            none.
        hypothesis_template: For zero-shot-classification: a sentence with {} where the label goes; by default "This
            example is {}.".
        label_descriptions: For zero-shot-classification: what some or all of the labels mean, as in "{billing: charges
            and refunds}".

    Returns:
        Their agreement, the rows that differ most and their speeds. With "label", it also has a test of their metrics.

    Raises:
        UsageError: A setting is wrong, or does not suit a model or the table. The message names the cause.

    Example:
        >>> sparkhf.compare("models:/topics@champion", "models:/topics/7", input="tickets").agreement
        >>> sparkhf.compare("models:/topics/7", input="tickets", candidate_settings={"precision": "fast"}).speedup
    """
