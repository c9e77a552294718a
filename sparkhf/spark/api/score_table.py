"""`sparkhf.score_table`. `make api` writes its parameters and their descriptions from the settings."""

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
from sparkhf.spark.jobs.infer.job import run_infer
from sparkhf.spark.jobs.infer.summary import ScoreSummary


@implemented_by(run_infer)
def score_table(
    model: ModelLike | None = None,
    *,
    input: TableLike,
    output: PathLike,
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
    header: Names = (),
    delimiter: str | None = None,
    encoding: str | None = None,
    quoting: bool | None = None,
    chunk_tokens: int | None = None,
    chunk_overlap: int = 0,
    column: Names = ("text",),
    key: Names = (),
    select: Names = (),
    output_column: str = "prediction",
    parse: bool = False,
    predictions: Arguments | None = None,
    drop_predictions: Names = (),
    run_log: PathLike | None = None,
    flatten: bool = False,
    overwrite: bool = False,
    deletion_vectors: bool = False,
    cluster_by_key: bool = False,
    where: str | None = None,
    limit: int | None = None,
    dry_run: bool = False,
    stream: Literal["continuous", "available-now"] | bool = False,
    on_model_change: Literal["rescore", "keep", "fail"] = "rescore",
    max_rows_to_score: int | None = None,
    max_tokens_to_spend: int | None = None,
    max_error_rate: float | None = None,
    checkpoint_rows: int | None = None,
    launcher: Literal["horovod", "torch", "single", "auto"] | None = None,
    workers: int | None = None,
    interfaces: Names = (),
    tensor_parallel: int = 1,
    audit: float | None = None,
    schema: SchemaLike | None = None,
    arguments: Arguments | None = None,
    generation: Arguments | None = None,
    num_generations: int | None = None,
    seed: int | None = None,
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
    positive_label: str | int | None = None,
    allow_no_answer: bool | None = None,
    max_answer_tokens: int | None = None,
    aggregation: Literal["first", "average", "max", "simple", "none"] | None = None,
    redact: bool | Names | None = None,
    labels: Labels | None = None,
    multi_label: bool | None = None,
    hypothesis_template: str | None = None,
    label_descriptions: Arguments | None = None,
) -> ScoreSummary:
    """Scores what is new in `input`, and keeps its rows and their predictions in the Delta table `output`.

    Each distinct input is scored once, and a run that was killed goes on where it stopped. The output changes in one
    commit. This is the job behind `sparkhf infer`.

    Args:
        model: A hub id, a model folder, an MLflow URI (models:/name@alias, runs:/...) or, in Python, a pipeline;
            required unless each of "predictions" has its own.
        input: A catalog name, the path (with a / in it) of a Delta table or of files or, in Python, a DataFrame.
        output: The Delta table to write: a catalog name, or a path.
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
        header: The column names, for CSV files that have no header line.
        delimiter: The delimiter of CSV files; by default it is found among comma, semicolon, pipe and tab.
        encoding: The encoding of CSV files; by default it is found among utf-8, utf-16 and cp1252.
        quoting: Whether a double quote at the start of a cell in a CSV file opens a quoted cell; by default it does,
            except in a TSV file that has a row on each line without that.
        chunk_tokens: Cut each text into chunks of at most this many tokens, with the model's prompt and special tokens;
            each chunk is a row.
        chunk_overlap: How many tokens of the chunk before it a chunk may repeat.
        column: The column to read, or two for a pair of texts; if it is left out, the task's usual name is taken.
        key: The columns that identify a row; they must be unique and not null.
        select: The columns to copy to the output, besides the key; by default all.
        output_column: The name of the result's column.
        parse: Read the column, by default "content", as PDF, HTML, DOCX or text files; a folder needs none.
        predictions: Several models to score in one run: for the name of each column, its settings, which override those
            beside it, as in "{topic: {model: my/model, column: body}}".
        drop_predictions: The predictions whose columns are to be removed from the output.
        run_log: A Delta table to append each run to, even one that publishes nothing or is stopped.
        flatten: Write a column for each field of the result, as in prediction_label.
        overwrite: Allow the run to replace rows and drop columns that others wrote.
        deletion_vectors: Turn on the output's deletion vectors, so that an update does not rewrite whole files.
        cluster_by_key: Write the output in ranges of the key, and have OPTIMIZE keep it so (liquid clustering).
        where: A SQL condition; only the rows that meet it are brought up to date.
        limit: Bring only this many rows up to date.
        dry_run: Count what would be scored, time a sample, and write nothing.
        stream: Follow the input with Structured Streaming; true means "continuous".
        on_model_change: What becomes of stored results that came from another model or other options.
        max_rows_to_score: Stop before scoring anything if the run would have to score more inputs than this.
        max_tokens_to_spend: Stop, and keep the results so far, before requests to servers have cost more tokens than
            this, in and out together.
        max_error_rate: The share of new inputs that may fail before the run refuses to publish; by default 0.05, or 20
            inputs if that is more.
        checkpoint_rows: How many inputs are scored between checkpoints; by default 4 minutes' worth, or 45 seconds'
            with a server.
        launcher: Score on ranks that this launcher starts; by default the UDF scores.
        workers: How many ranks the launcher starts; by default one for each task slot.
        interfaces: The network interfaces that ranks talk over, such as eth1; by default the one that Spark uses.
        tensor_parallel: Shard the model over this many ranks, with DeepSpeed.
        audit: For a cascade: the share of the student's new rows that the teacher labels too, to measure their
            agreement.
        schema: For text-generation, summarization and translation: the structure that the model must write, as a JSON
            Schema or a Spark type; for a pipeline object: the Spark type of its result, as in "label string, score
            float".
        arguments: For a pipeline object: the keyword arguments to pass in each call.
        generation: For text-generation, summarization, translation, automatic-speech-recognition with Whisper, and
            zero-shot-classification in a server: arguments of transformers' generate, as in "{max_new_tokens: 50}".
        num_generations: For text-generation, summarization and translation: how many texts to generate for each prompt.
        seed: For text-generation, summarization and translation: a seed that makes each row's sampled texts the same in
            every run.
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
        positive_label: For a classifier with two labels: the label whose probability "threshold" is about; by default
            the one that is saved with the model, or else its second.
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
        What the run read, scored and wrote.

    Raises:
        UsageError: A setting is wrong, or does not suit the model or the table. The message names the cure.
        RunStopped: The run published nothing, because it met one of its limits or another run came first.

    Example:
        >>> summary = sparkhf.score_table("models:/spam@champion", input="./inbox", output="./scored", key="id")
        >>> summary.scored, summary.errors
        >>> models = {"spam": "models:/spam@champion", "names": {"model": "dslim/bert-base-NER", "redact": True}}
        >>> sparkhf.score_table(input="./inbox", output="./enriched", key="id", predictions=models)
    """
