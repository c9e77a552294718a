"""Scoring and training as stages of a pyspark.ml.Pipeline. A saved stage names this module and its class.

`make api` writes the constructors' parameters and their descriptions from the settings.
"""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

from pyspark import ml
from pyspark.ml.param import Param, TypeConverters
from pyspark.ml.param.shared import HasInputCols, HasLabelCol, HasOutputCol
from pyspark.ml.util import DefaultParamsReadable, DefaultParamsWritable
from pyspark.sql import DataFrame

from sparkhf.errors import UsageError
from sparkhf.settings.remote import DATABRICKS, check_endpoint
from sparkhf.spark.api.declaring import Arguments, Labels, Names, PathLike, SchemaLike, TableLike, Tools, implemented_by
from sparkhf.spark.cluster import compat
from sparkhf.spark.io.columns import check_name_is_free, find_column, in_backticks
from sparkhf.spark.io.tables import Input
from sparkhf.tasks.inputs.template import template_columns

FORMAT_VERSION = 1
DEFAULT_COLUMNS = ["text"]
Stage = TypeVar("Stage", bound="_Stage")


def _to_model_name(model: Any) -> str:
    if not isinstance(model, str | os.PathLike):
        raise UsageError("A stage is saved by its model's name. Give a hub id, a folder or an MLflow URI.")
    return os.fspath(model)


def _to_saved_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings as plain JSON values, which is how Spark saves a stage's parameters."""
    if "token" in settings:
        raise UsageError('A stage would save its "token". Set HF_TOKEN on the driver instead.')
    if "api_key" in settings:
        raise UsageError('A stage would save its "api_key". Set OPENAI_API_KEY on the driver instead.')
    try:
        check_endpoint(settings.get("endpoint") or DATABRICKS)
    except ValueError as error:
        raise UsageError(f'The setting "endpoint" cannot be as given. {error}.') from None
    try:
        return json.loads(json.dumps(settings, default=os.fspath))
    except TypeError:
        raise UsageError(
            "A stage's settings are saved as JSON, so name tables and files, and give no objects."
        ) from None


def _check_columns(source: Input, names: Sequence[str]) -> None:
    for name in names:
        find_column(source, name)


class _Stage(HasInputCols, HasOutputCol, DefaultParamsReadable, DefaultParamsWritable):
    """The parameters that both stages save: the columns, the model's name, and all other settings in one mapping."""

    model: Param = Param(compat.param_placeholder(), "model", "a hub id, a folder or an MLflow URI", _to_model_name)
    settings: Param = Param(compat.param_placeholder(), "settings", "sparkhf's other settings", _to_saved_settings)
    format: Param = Param(compat.param_placeholder(), "format", "of the saved stage", TypeConverters.toInt)

    def _initialize(
        self, model: Any = None, inputCols: Names = "text", outputCol: str = "prediction", **given: Any
    ) -> None:
        """The code of both stages' constructors."""
        super().__init__()
        if self.hasParam("labelCol"):
            compat.set_params(self, labelCol=given.pop("labelCol", "label"))
        for name in given:
            if name.endswith(("Col", "Cols")):
                column_params = [param.name for param in self.params if "Col" in param.name]
                raise UsageError(f'A stage has no "{name}". Its columns are named by {", ".join(column_params)}.')
        compat.set_param_defaults(self, outputCol="prediction")
        self.setInputCols(inputCols).setOutputCol(outputCol)
        settings = {**given.pop("settings", {}), **given}
        compat.set_params(self, settings=_to_saved_settings(settings), format=FORMAT_VERSION)
        if model is not None:  # To load a stage, Spark makes one with no arguments and then sets its parameters.
            compat.set_params(self, model=_to_model_name(model))

    def setInputCols(self: Stage, value: str | Sequence[str]) -> Stage:
        return compat.set_params(self, inputCols=[value] if isinstance(value, str) else list(value))

    def setOutputCol(self: Stage, value: str) -> Stage:
        return compat.set_params(self, outputCol=value)

    def _leaves_columns_to_template(self, dataset: DataFrame, template_names: Sequence[str]) -> bool:
        """Returns whether "inputCols" is at its default, and that column is not the one to fill the template."""
        text_fills_it = len(template_names) == 1 and "text" in map(str.lower, dataset.columns)
        return self.getInputCols() == DEFAULT_COLUMNS and not text_fills_it

    def _checked_settings(self, dataset: DataFrame) -> dict[str, Any]:
        """Returns the stage's settings and model, once it is clear that the stage can run on this DataFrame."""
        saved_format = self.getOrDefault(self.format)
        if saved_format > FORMAT_VERSION:
            raise UsageError(f"The stage has format {saved_format}, from a newer sparkhf. Upgrade this one.")
        if not self.isSet(self.model):
            raise UsageError('The setting "model" is required.')
        check_name_is_free(Input(dataset, "the DataFrame"), self.getOutputCol(), '"outputCol"')
        return {**self.getOrDefault(self.settings), "model": self.getOrDefault(self.model)}


class Transformer(_Stage, ml.Model):
    """A Spark ML stage that adds the column of `predict_udf`."""

    @implemented_by(_Stage._initialize)  # noqa: SLF001
    def __init__(
        self,
        model: PathLike | None = None,
        *,
        inputCols: Names = "text",
        outputCol: str = "prediction",
        task: str | None = None,
        revision: str | None = None,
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
        server: str | None = None,
        max_concurrency: int | None = None,
        requests_per_minute: int | None = None,
        tokens_per_minute: int | None = None,
        request_timeout: float = 300,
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
    ) -> None:
        """Makes the stage. Its settings are checked when it first transforms a DataFrame.

        Args:
            model: A hub id, a model folder or an MLflow URI.
            inputCols: The column to read, or two for pairs.
            outputCol: The name of the result's column.
            task: The task, such as text-classification or translation; by default it is read from the model.
            revision: The branch, tag or commit of a hub model; for an endpoint, any name for the model's version.
            tokenizer: A hub id, a folder or, in Python, a tokenizer, to use in place of the model's own.
            trust_remote_code: Run the Python code that comes with the model.
            max_length: How many tokens of each row are read; by default the model's limit.
            precision: "exact" gives the answers of transformers in fp32; "fast" takes a lower precision that keeps
                them.
            backend: What runs the model: "packed" is sparkhf's own forward pass, "padded" is that of transformers, and
                "auto" takes the fastest that gives the same answers.
            device: Where the model runs; "auto" takes a GPU where a Spark task has one.
            kernel_inject: True demands DeepSpeed's fused kernels, and false forbids them; by default the backend
                "deepspeed" uses them where they work.
            work_dir: The path or URI of a folder that all nodes share; on a cluster, launchers and CSV files need one.
            on_error: Whether a row that cannot be scored gets an "error" in its result, or fails the query.
            endpoint: The base URL of an OpenAI-compatible server that has the model, or "databricks" for the
                workspace's serving endpoints.
            server: Start a server for the model on each node or GPU: "vllm", "transformers", or a command with {model}
                and {port}.
            max_concurrency: The most requests in flight, over all tasks; by default 16 for an endpoint.
            requests_per_minute: The most requests in a minute, over all tasks.
            tokens_per_minute: The most tokens in a minute, in and out together, over all tasks.
            request_timeout: The seconds after which a request with no reply is tried again.
            deterministic: False keeps Spark from running the model twice on a row, as it may for a filter; with
                "endpoint" or "server" it is false unless it is given.
            schema: For text-generation, summarization and translation: the structure that the model must write, as a
                JSON Schema or a Spark type; for a pipeline object: the Spark type of its result, as in "label string,
                score float".
            arguments: For a pipeline object: the keyword arguments to pass in each call.
            generation: For text-generation, summarization, translation, automatic-speech-recognition with Whisper, and
                zero-shot-classification in a server: arguments of transformers' generate, as in "{max_new_tokens: 50}".
            num_generations: For text-generation, summarization and translation: how many texts to generate for each
                prompt.
            seed: For text-generation, summarization and translation: a seed that makes each row's sampled texts the
                same in every run.
            prefix: For feature-extraction, text-ranking, text-generation, summarization and translation: text to put
                before every input; by default the prompt or prefix that is saved with the model.
            template: For tasks on text: the text or the prompt to read, with column names in braces, as in "{subject}:
                {body}".
            system: For text-generation, summarization, translation and zero-shot-classification: the system prompt of a
                chat model.
            chat: For text-generation, summarization and translation: apply the tokenizer's chat template, by default if
                it has one; for feature-extraction: the same, by default if sentence-transformers would.
            choices: For text-generation, summarization and translation: the only texts that the model may generate.
            tools: For text-generation, summarization and translation: the functions that a chat model may call, as a
                list of JSON Schemas.
            chat_template_kwargs: For text-generation, summarization, translation and zero-shot-classification:
                variables for the chat template, as in "{enable_thinking: false}".
            src_lang: For translation: the language of the input, in the model's own code, such as deu_Latn for NLLB.
            tgt_lang: For translation: the language to translate into, in the model's own code.
            top_k: For text-classification, zero-shot-classification and image-classification: how many of the best
                labels to keep in `scores`, by default all; for fill-mask: how many candidate tokens to give, by default
                5.
            long_text: For tasks that encode text: cut it at max_length, or read all of it in windows; by default window
                for entities and answers.
            pooling: For feature-extraction: how the tokens' hidden states are pooled into one embedding; by default as
                the model specifies, else lasttoken for a causal language model and mean for any other.
            normalize: For feature-extraction and image-feature-extraction: scale embeddings to unit length; by default
                only if the model does.
            prompt_name: For feature-extraction and text-ranking: the name of a prompt that is saved with the model,
                such as "query".
            dimensions: For feature-extraction and image-feature-extraction: keep only the first dimensions of each
                embedding, as Matryoshka models allow.
            language: For automatic-speech-recognition with Whisper: the spoken language, as in "fr"; by default it is
                detected in each recording.
            threshold: For a classifier with two labels: the probability from which a row gets "positive_label"; for a
                multi-label one: the minimum score of a label in `labels`; for object-detection: the minimum score of an
                object; by default the one that is saved with the model, or else 0.5.
            positive_label: For a classifier with two labels: the label whose probability "threshold" is about; by
                default the one that is saved with the model, or else its second.
            allow_no_answer: For question-answering: give an empty answer where the model finds none, as models trained
                on SQuAD 2 can.
            max_answer_tokens: For question-answering: the maximum length of an answer, in tokens; by default 15.
            aggregation: For token-classification: how the tokens' tags are merged into entities, like the pipeline's
                aggregation_strategy; by default first, which keeps words whole.
            redact: For token-classification: add the field "redacted", the text with [LABEL] in place of each entity,
                or of those with these labels.
            labels: For zero-shot-classification: the labels to choose from or, in Python and YAML, a mapping of them to
                descriptions.
            multi_label: For zero-shot-classification: score each label independently, so that a text can have several
                or none.
            hypothesis_template: For zero-shot-classification: a sentence with {} where the label goes; by default "This
                example is {}.".
            label_descriptions: For zero-shot-classification: what some or all of the labels mean, as in "{billing:
                charges and refunds}".

        Example:
            >>> stage = sparkhf.Transformer("models:/spam@champion", inputCols="body", precision="fast")
            >>> stage.transform(mail).select("prediction.label")
        """

    def _transform(self, dataset: DataFrame) -> DataFrame:
        from sparkhf.spark.io.cells import input_cells
        from sparkhf.spark.udf.predict import build_udf_and_task

        source = Input(dataset, "the DataFrame")
        settings = self._checked_settings(dataset)
        names = self.getInputCols()
        if names != DEFAULT_COLUMNS:
            _check_columns(source, names)
        udf, task = build_udf_and_task(settings)
        if task.columns.by_name and self._leaves_columns_to_template(dataset, task.columns.usual[0]):
            names = list(task.columns.usual[0])
        names = task.columns.completed(names)
        _check_columns(source, names)
        result = udf(*(in_backticks(name) if name in dataset.columns else name for name in names))
        input_cells(source, names, task.columns)  # This refuses a column of the wrong type here, and not in a worker.
        return dataset.withColumn(self.getOutputCol(), result)


class Estimator(_Stage, HasLabelCol, ml.Estimator):
    """A Spark ML stage whose `fit` runs `train`, and returns a Transformer of the model that MLflow then holds."""

    @implemented_by(_Stage._initialize)  # noqa: SLF001
    def __init__(
        self,
        model: PathLike | None = None,
        *,
        inputCols: Names = "text",
        labelCol: str = "label",
        outputCol: str = "prediction",
        task: str | None = None,
        revision: str | None = None,
        tokenizer: Any = None,
        trust_remote_code: bool = False,
        max_length: int | None = None,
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
    ) -> None:
        """Makes the stage. Its settings are checked when it is fitted.

        Args:
            model: The model to start from: a hub id, a model folder or an MLflow URI.
            inputCols: The column to read, or two for pairs.
            labelCol: The label column.
            outputCol: The name of the result's column, in the Transformer that `fit` returns.
            task: The task, such as text-classification or translation; by default it is read from the model.
            revision: The branch, tag or commit of a hub model; for an endpoint, any name for the model's version.
            tokenizer: A hub id, a folder or, in Python, a tokenizer, to use in place of the model's own.
            trust_remote_code: Run the Python code that comes with the model.
            max_length: How many tokens of each row are read; by default the model's limit.
            label_names: Names for the labels 0, 1, 2 and so on.
            problem: The kind of a classifier's labels; by default it is read from the column's type.
            minus_one: What the label -1 means; "auto" is unlabelled, unless other labels are negative too.
            positive_label: The class that f1, precision, recall and "threshold" are about; by default the one that is
                saved with the model, or else the second of two.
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
            required_score: What "metric" must reach for the alias to move, even if no version has it yet; a ceiling
                where lower is better.

        Example:
            >>> stage = sparkhf.Estimator("distilbert/distilbert-base-uncased", labelCol="is_spam", epochs=2)
            >>> stage.fit(labelled_mail).transform(new_mail)
        """

    def setLabelCol(self, value: str) -> "Estimator":
        return compat.set_params(self, labelCol=value)

    def _fit(self, dataset: DataFrame) -> Transformer:
        from sparkhf.spark.jobs.train.job import run_train

        settings = self._checked_settings(dataset)
        columns = self.getInputCols()
        template = settings.get("template")
        if not (template and self._leaves_columns_to_template(dataset, template_columns(template))):
            settings["column"] = columns
        label = self.getLabelCol()
        # An embedder's or a reranker's rows need no label, so theirs is left to `train` unless the user has named one.
        if not (label == "label" and settings.get("task") in ("feature-extraction", "text-ranking")):
            settings["label"] = label
        run = run_train(**{**settings, "input": dataset})
        # An embedder then embeds the rows' documents, and a reranker scores each query with its positive.
        if len(columns) > 1 and not template:
            columns = {"feature-extraction": columns[1:2], "text-ranking": columns[:2]}.get(run.task, columns)
        scoring: dict[str, Any] = {"trust_remote_code": True} if settings.get("trust_remote_code") else {}
        return Transformer(run.model_uri, inputCols=columns, outputCol=self.getOutputCol(), **scoring)
