"""`sparkhf.predict_udf`. `make api` writes its parameters and their descriptions from the settings."""

from collections.abc import Callable
from typing import Any, Literal

from pyspark.sql import Column

from sparkhf.spark.api.declaring import Arguments, ModelLike, Names, PathLike, SchemaLike, implemented_by
from sparkhf.spark.udf.predict import build_udf


@implemented_by(build_udf)
def predict_udf(
    model: ModelLike,
    task: str | None = None,
    *,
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
    deterministic: bool = True,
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
) -> Callable[..., Column]:
    """Returns a pandas UDF that runs a Hugging Face model on a column of text, images or audio.

    The model's files are sent to each node once. A setting that belongs to some tasks only, such as `labels`, is
    refused by the others.

    Args:
        model: A hub id, a model folder or an MLflow URI (models:/name@alias, runs:/...).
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
        deterministic: False keeps Spark from running the model twice on a row.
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
        A UDF to call with column names or Columns, or to register for SQL. It gives a struct of the task's fields,
        followed by `truncated` and `error`.

    Raises:
        UsageError: A setting is wrong, or does not suit the model or the table. The message names the cure.

    Example:
        >>> sentiment = sparkhf.predict_udf("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
        >>> reviews.withColumn("prediction", sentiment("text")).select("text", "prediction.label").show()
    """
