"""`sparkhf.score_table`. `make api` writes its parameters and their descriptions from the settings."""

from typing import Any, Literal

from sparkhf.spark.api.declaring import Arguments, ModelLike, Names, PathLike, SchemaLike, TableLike, implemented_by
from sparkhf.spark.jobs.infer.job import run_infer
from sparkhf.spark.jobs.infer.summary import ScoreSummary


@implemented_by(run_infer)
def score_table(
    model: ModelLike,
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
    header: Names = (),
    delimiter: str | None = None,
    encoding: str | None = None,
    column: Names = ("text",),
    key: Names = (),
    select: Names = (),
    output_column: str = "prediction",
    flatten: bool = False,
    overwrite: bool = False,
    where: str | None = None,
    limit: int | None = None,
    dry_run: bool = False,
    stream: Literal["continuous", "available-now"] | bool = False,
    on_model_change: Literal["rescore", "keep", "fail"] = "rescore",
    max_rows_to_score: int | None = None,
    max_error_rate: float | None = None,
    checkpoint_rows: int | None = None,
    launcher: Literal["horovod", "torch", "single", "auto"] | None = None,
    workers: int | None = None,
    interfaces: Names = (),
    tensor_parallel: int = 1,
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
    top_k: int | None = None,
    long_text: Literal["truncate", "window"] | None = None,
    pooling: Literal["mean", "cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"] | None = None,
    normalize: bool | None = None,
    language: str | None = None,
    threshold: float | None = None,
    allow_no_answer: bool | None = None,
    max_answer_tokens: int | None = None,
    aggregation: Literal["first", "average", "max", "simple", "none"] | None = None,
    labels: Names | None = None,
    multi_label: bool | None = None,
    hypothesis_template: str | None = None,
) -> ScoreSummary:
    """Scores what is new in `input`, and keeps its rows and their predictions in the Delta table `output`.

    Each distinct input is scored once, and a run that was killed goes on where it stopped. The output changes in one
    commit. This is the job behind `sparkhf infer`.

    Args:
        model: A hub id, a model folder or an MLflow URI (models:/name@alias, runs:/...).
        input: A catalog name, or the path (with a / in it) of a Delta table or of files.
        output: The Delta table to write: a catalog name, or a path.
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
        header: Column names, for CSV files that have no header line.
        delimiter: Of CSV files; by default found among , ; | and tab.
        encoding: Of CSV files; by default found among utf-8, utf-16 and cp1252.
        column: The column to read, or two for pairs; question and context, image or audio where the task takes those.
        key: Columns that identify a row; they must be unique and not null.
        select: The columns to carry over, besides the key; by default all.
        output_column: The name of the result's column.
        flatten: A column for each field of the result, as in prediction_label.
        overwrite: Replace rows and drop columns of the output that others wrote.
        where: A SQL condition: only these rows are brought up to date.
        limit: Only this many rows are brought up to date.
        dry_run: Count what would be scored, time a sample, and write nothing.
        stream: Follow the input with Structured Streaming; alone, the flag means continuous.
        on_model_change: What becomes of results from another model, or other options.
        max_rows_to_score: Stop, before scoring, a run that needs more.
        max_error_rate: The share of new inputs that may fail; by default 0.05, or 20 if more.
        checkpoint_rows: Inputs between checkpoints; by default 4 minutes' worth.
        launcher: Score on a gang of ranks that this starts; by default with the UDF.
        workers: The launcher's ranks; by default one for each task slot.
        interfaces: The network interfaces that ranks talk over, such as eth1; by default the one that Spark uses.
        tensor_parallel: Slice the model over this many ranks, with DeepSpeed.
        schema: What the model must write, as JSON Schema or as in "name string, age int".
        arguments: Keyword arguments for each call of a pipeline object.
        generation: Arguments of transformers' generate, as in "{num_beams: 5}".
        num_generations: How many texts for each prompt.
        seed: Makes each row's samples the same in every run.
        prefix: Text put before every input; by default the model's default prompt.
        template: A prompt with columns in braces, as in "Put {text} into {language}.".
        system: The system prompt of a chat model.
        chat: Use the tokenizer's chat template; by default if it has one.
        choices: The only texts that the model may give.
        top_k: Keep only the best labels in `scores` (by default all), or candidates (5).
        long_text: Cut text that is past max_length, or read all of it; by default window for entities and answers.
        pooling: How token vectors become one; by default the model's own way, else mean.
        normalize: Scale embeddings to unit length; by default as the model does.
        language: What is spoken, as in "fr"; by default Whisper tells it from each recording.
        threshold: The least score of a label in `labels`, or of an object; by default 0.5.
        allow_no_answer: Give "" where the model finds no answer, as SQuAD 2 models can.
        max_answer_tokens: The longest answer; by default 15.
        aggregation: How tokens' tags become entities; by default first, which keeps words whole.
        labels: The labels to choose from.
        multi_label: Score each label on its own, so that a text can have several or none.
        hypothesis_template: A sentence with {} for the label; by default "This example is {}.".

    Returns:
        What the run read, scored and wrote.

    Raises:
        UsageError: A setting is wrong, or does not suit the model or the table. The message names the cure.
        RunStopped: The run published nothing, because it met one of its limits or another run came first.

    Example:
        >>> summary = sparkhf.score_table("models:/spam@champion", input="./inbox", output="./scored", key="id")
        >>> summary.scored, summary.errors
    """
