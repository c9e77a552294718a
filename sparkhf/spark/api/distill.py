"""`sparkhf.distill`. `make api` writes its parameters and their descriptions from the settings."""

from collections.abc import Mapping
from typing import Any, Literal

from sparkhf.spark.api.declaring import Arguments, Labels, ModelLike, Names, PathLike, TableLike, implemented_by
from sparkhf.spark.jobs.distill.job import run_distill
from sparkhf.spark.jobs.distill.summary import DistillSummary


@implemented_by(run_distill)
def distill(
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
    student: PathLike = "sentence-transformers/all-MiniLM-L6-v2",
    agreement: float = 0.95,
    confidence: float = 0.95,
    per_label: bool | Names = False,
    rows: int = 3000,
    calibration_rows: int | None = None,
    calibration: TableLike | None = None,
    seed: int = 42,
    calibration_seed: int | None = None,
    active_learning: bool = True,
    teacher_labels: PathLike | None = None,
    max_tokens_to_spend: int | None = None,
    max_error_rate: float | None = None,
    epochs: int = 3,
    batch_size: int = 16,
    learning_rate: float = 0.0001,
    student_settings: Arguments | None = None,
    workers: int | None = None,
    launcher: Literal["auto", "horovod", "torch", "single"] = "auto",
    deepspeed: PathLike | Mapping[str, Any] | None = None,
    interfaces: Names = (),
    experiment: str | None = None,
    register: str | None = None,
    labels: Labels | None = None,
    label_descriptions: Arguments | None = None,
    hypothesis_template: str | None = None,
    multi_label: bool | None = None,
    top_k: int | None = None,
    threshold: float | None = None,
    positive_label: str | int | None = None,
    long_text: Literal["truncate", "window"] | None = None,
    choices: Names | None = None,
    template: str | None = None,
    prefix: str | None = None,
    system: str | None = None,
    chat: bool | None = None,
    chat_template_kwargs: Arguments | None = None,
    generation: Arguments | None = None,
) -> DistillSummary:
    """Trains a small student on a large teacher's labels, and registers the two as one model, a cascade.

    The student answers only the rows that it is sure enough of, and the teacher answers the rest. With `confidence`,
    the cascade gives the teacher's label for at least `agreement` of rows like those of the input. That is agreement
    with the teacher, and not accuracy. The model settings and the task options are the teacher's.

    Args:
        model: The teacher: a hub id, a model folder, an MLflow URI (models:/name@alias, runs:/...) or, in Python, a
            pipeline.
        input: The table, which needs no labels: a catalog name, a path (with a / in it) or, in Python, a DataFrame.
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
        work_dir: The path or URI of a folder that all nodes share, for the teacher's labels and for checkpoints;
            required on a cluster.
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
        student: The model to train: a hub id, a model folder or an MLflow URI.
        agreement: The share of all rows for which the cascade must give the teacher's label.
        confidence: The probability with which that promise must hold.
        per_label: Demand "agreement" among the rows of each of the teacher's labels too, or of those named.
        rows: The most rows that the teacher labels, to train and to calibrate on.
        calibration_rows: How many of "rows" are to calibrate on; by default half, or fewer if that is ample.
        calibration: The table to draw calibration rows from; by default the input.
        seed: The seed by which rows are drawn, and the student is trained.
        calibration_seed: Another seed for the calibration rows alone, to test a student on fresh ones.
        active_learning: Choose half of the training rows by what a first student is least sure of.
        teacher_labels: The Delta table that keeps the teacher's labels for later runs; by default one in "work_dir".
        max_tokens_to_spend: Stop, and keep the results so far, before requests to servers have cost more tokens than
            this, in and out together.
        max_error_rate: The share of a sample's inputs that the teacher may fail on; by default 0.05, or 20 inputs if
            that is more.
        epochs: How many passes the student trains for; 0 certifies one that is trained already.
        batch_size: The rows in one optimizer step, over all workers together.
        learning_rate: AdamW's learning rate after the warm-up.
        student_settings: Further settings of train for the student, as in "{max_length: 128, dropout: 0}".
        workers: How many ranks train; by default it is chosen from the cluster.
        launcher: What starts the ranks; "auto" is single for one worker, else horovod if installed, else torch.
        deepspeed: Train with DeepSpeed: zero1, zero2, zero3, or a DeepSpeed config as a file or a mapping.
        interfaces: The network interfaces that ranks talk over, such as eth1; by default the one that Spark uses.
        experiment: The MLflow experiment, which is made if it is new.
        register: The registered model to add a version to.
        labels: For zero-shot-classification: the labels to choose from or, in Python and YAML, a mapping of them to
            descriptions.
        label_descriptions: For zero-shot-classification: what some or all of the labels mean, as in "{billing: charges
            and refunds}".
        hypothesis_template: For zero-shot-classification: a sentence with {} where the label goes; by default "This
            example is {}.".
        multi_label: For zero-shot-classification: score each label independently, so that a text can have several or
            none.
        top_k: For text-classification, zero-shot-classification and image-classification: how many of the best labels
            to keep in `scores`, by default all; for fill-mask: how many candidate tokens to give, by default 5.
        threshold: For a classifier with two labels: the probability from which a row gets "positive_label"; for a
            multi-label one: the minimum score of a label in `labels`; for object-detection: the minimum score of an
            object; by default the one that is saved with the model, or else 0.5.
        positive_label: For a classifier with two labels: the label whose probability "threshold" is about; by default
            the one that is saved with the model, or else its second.
        long_text: For tasks that encode text: cut it at max_length, or read all of it in windows; by default window for
            entities and answers.
        choices: For text-generation, summarization and translation: the only texts that the model may generate.
        template: For tasks on text: the text or the prompt to read, with column names in braces, as in "{subject}:
            {body}".
        prefix: For feature-extraction, text-ranking, text-generation, summarization and translation: text to put before
            every input; by default the prompt or prefix that is saved with the model.
        system: For text-generation, summarization, translation and zero-shot-classification: the system prompt of a
            chat model.
        chat: For text-generation, summarization and translation: apply the tokenizer's chat template, by default if it
            has one; for feature-extraction: the same, by default if sentence-transformers would.
        chat_template_kwargs: For text-generation, summarization, translation and zero-shot-classification: variables
            for the chat template, as in "{enable_thinking: false}".
        generation: For text-generation, summarization, translation, automatic-speech-recognition with Whisper, and
            zero-shot-classification in a server: arguments of transformers' generate, as in "{max_new_tokens: 50}".

    Returns:
        The cascade's URI, the student's share of the rows, the agreement that is proven, and the expected speed-up.

    Raises:
        UsageError: A setting is wrong, or `rows` is too small. The teacher has not been paid.
        RunStopped: The student cannot be certified, or a label in `per_label` is too rare. Nothing is registered.

    Example:
        >>> run = sparkhf.distill("google/flan-t5-base", labels=["billing", "other"], input="tickets")
        >>> sparkhf.score_table(run.model_uri, input="tickets", output="tickets_by_topic", key="id", audit=0.01)
    """
