"""`sparkhf.chunk_udf`. `make api` writes its parameters and their descriptions from the settings."""

from collections.abc import Callable
from typing import Any, Literal

from pyspark.sql import Column

from sparkhf.spark.api.declaring import Arguments, Labels, ModelLike, Names, PathLike, SchemaLike, Tools, implemented_by
from sparkhf.spark.udf.chunks import build_chunk_udf


@implemented_by(build_chunk_udf)
def chunk_udf(
    model: ModelLike,
    *,
    chunk_tokens: int,
    task: str | None = None,
    revision: str | None = None,
    token: str | None = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
    max_length: int | None = None,
    chunk_overlap: int = 0,
    work_dir: PathLike | None = None,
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
) -> Callable[..., Column]:
    """Returns a UDF that cuts a text into the chunks that `score_table` would, with the same settings.

    Give it the options that the model will have, such as `prefix`, since a prompt takes some of a chunk's tokens.

    Args:
        model: A hub id, a model folder, an MLflow URI (models:/name@alias, runs:/...) or, in Python, a pipeline.
        chunk_tokens: Cut each text into chunks of at most this many tokens, with the model's prompt and special tokens.
        task: The task, such as text-classification or translation; by default it is read from the model.
        revision: The branch, tag or commit of a hub model; for an endpoint, any name for the model's version.
        token: A Hugging Face hub token; by default HF_TOKEN or the saved login.
        tokenizer: A hub id, a folder or, in Python, a tokenizer, to use in place of the model's own.
        trust_remote_code: Run the Python code that comes with the model.
        max_length: How many tokens of each row are read; by default the model's limit.
        chunk_overlap: How many tokens of the chunk before it a chunk may repeat.
        work_dir: The path or URI of a folder that all nodes share; on a cluster, launchers and CSV files need one.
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
        A UDF to call with one column of text. It gives an array of structs of `index`, `text`, `start` and `end`, which
        is empty for a blank text. A text that is over 16 MiB, or is not valid UTF-8, fails the query.

    Raises:
        UsageError: A setting is wrong, or does not suit the model. The message names the cure.

    Example:
        >>> chunks = sparkhf.chunk_udf("sentence-transformers/all-MiniLM-L6-v2", chunk_tokens=256)
        >>> articles.select("id", explode(chunks("text")).alias("chunk")).show()
    """
