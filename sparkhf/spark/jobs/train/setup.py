"""The first step of `train` and `tune`: everything that can be opened and checked before a row is read."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from pyspark.sql import SparkSession

from sparkhf.errors import UsageError
from sparkhf.log import log_warnings, logger
from sparkhf.models import ResolvedModel, resolve_model
from sparkhf.models.mlflow.registry import RegisteredModel, check_alias
from sparkhf.settings.training import TrainSettings
from sparkhf.spark.cluster.connect import require_classic
from sparkhf.spark.cluster.remote_models import RemoteFolderSource
from sparkhf.spark.io.tables import job_session
from sparkhf.spark.jobs.train.advice import (
    ceiling_warnings,
    dropped_setting_warnings,
    hinting_at_task,
    inferred_task_warnings,
)
from sparkhf.spark.jobs.train.data import TrainingTables
from sparkhf.spark.labels.labelled import columns_of
from sparkhf.spark.launchers import Launch, plan_launch
from sparkhf.spark.udf.arrow_limits import limit_arrow_batches
from sparkhf.tasks import task_to_train, trainable_task
from sparkhf.tasks.base import Task
from sparkhf.tasks.builtin.feature_extraction import EmbeddingOptions, FeatureExtraction
from sparkhf.tasks.builtin.text_ranking import TextRanking
from sparkhf.tasks.inputs.template import TEMPLATE_ENTRY
from sparkhf.tasks.objectives.metrics import check_reachable
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.text import TextEncoder
from sparkhf.tracking.run_logger import find_experiment
from sparkhf.training import deepspeed_config

# With fewer rows of each step, a worker spends most of its time exchanging gradients.
MIN_ROWS_PER_WORKER = 8


@dataclass(frozen=True)
class TrainingSetup:
    """What the later steps of a training job are handed.

    Attributes:
        settings: The job's settings, with the task's defaults filled in.
        model: The files of the model that training starts from.
        parts: That model's config and tokenizer.
        task: The task's class, or the task itself if it generates, since its template decides its columns.
        max_length: The tokens that are read of each row. It is 0 for images.
        deepspeed: The DeepSpeed config, if the job uses one.
        registered_model: The name in the MLflow registry that gets a new version, if the job registers one.
        started: When the job began, by `time.monotonic()`.
        warnings: All that `warn` was given, for the summary.
        reports_metrics: Whether the user gets the model's metrics, and so needs warnings about how to read them.
    """

    spark: SparkSession
    settings: TrainSettings
    model: ResolvedModel
    parts: ModelParts
    task: type[Task] | Task
    max_length: int
    tables: TrainingTables
    deepspeed: dict[str, Any] | None
    launch: Launch
    experiment_id: str | None
    registered_model: RegisteredModel | None
    started: float
    warnings: list[str] = field(default_factory=list)
    reports_metrics: bool = True

    @property
    def cell_count(self) -> int:
        """How many texts or images the model gets of each row, once any template is filled."""
        if self.task in (FeatureExtraction, TextRanking):
            return self.task.columns.least
        columns = columns_of(self.task, self.settings)
        return columns.filled.least if columns.template else len(self.settings.column)

    @property
    def template(self) -> str | None:
        """The template that is filled before the task sees a row. A task that generates fills its own."""
        return None if self.task.generates else self.settings.template

    @property
    def prefixes(self) -> dict[str, str]:
        """The prompts that an embedder is trained and saved with, as far as the user gives them."""
        if self.task is not FeatureExtraction:
            return {}
        return self.settings.model_dump(include={"prefix", "query_prefix"}, exclude_none=True)

    def warn(self, warnings: Iterable[str]) -> None:
        """Logs the warnings that are new, and keeps them for the summary."""
        self.warnings.extend(log_warnings(warning for warning in warnings if warning not in self.warnings))


@contextmanager
def set_up(settings: TrainSettings) -> Iterator[TrainingSetup]:
    """Checks the settings, the cheapest checks first. The model's files last while the block runs."""
    started = time.monotonic()
    named_task = trainable_task(settings.task) if settings.task else None
    deepspeed = None if settings.deepspeed is None else deepspeed_config.read_config(settings.deepspeed)
    if settings.promote is not None:
        check_alias(settings.promote)
    spark = job_session(settings.input, settings.validation)
    require_classic(spark, "Training")
    registered = None if settings.register_as is None else RegisteredModel(settings.register_as, must_exist=False)
    with resolve_model(settings, RemoteFolderSource) as model:
        parts = ModelParts(model.folder, settings.trust_remote_code)
        if parts.is_static:
            raise UsageError(f"{model.name} is a static embedder, and sparkhf trains only transformers models.")
        task_class = named_task or task_to_train(parts)
        if not named_task:
            logger.info(f'The task is {task_class.name}, as inferred from the model. "task" names another.')
        task = _open_if_generating(task_class, parts, settings)
        settings = _with_saved_template(settings, parts, task_class)
        if task_class is FeatureExtraction:
            _check_embedder(parts, settings)
        with hinting_at_task(None if named_task else parts, task_class):
            tables = TrainingTables(spark, settings, task)
        check_reachable(tables.settings.metric, settings.required_score)
        max_length = _max_length(parts, task_class, settings.max_length or model.defaults.get("max_length"))
        if task_class.columns.medium != "text":
            limit_arrow_batches(spark)
        experiment_id = find_experiment(settings.experiment)
        launch = plan_launch(
            spark,
            settings.launcher,
            settings.workers,
            max_useful_workers=settings.batch_size // MIN_ROWS_PER_WORKER,
            packages=() if deepspeed is None else ("deepspeed",),
            interfaces=settings.interfaces,
        )
        setup = TrainingSetup(
            spark=spark,
            settings=tables.settings,
            model=model,
            parts=parts,
            task=task,
            max_length=max_length,
            tables=tables,
            deepspeed=deepspeed,
            launch=launch,
            experiment_id=experiment_id,
            registered_model=registered,
            started=started,
        )
        setup.warn([*model.warnings, *task.warnings, *dropped_setting_warnings(model, parts, task.name, settings)])
        setup.warn(ceiling_warnings(settings, setup.settings.metric))
        if not named_task:
            setup.warn(inferred_task_warnings(parts, task_class, column_count=setup.cell_count))
        yield setup


def _check_embedder(parts: ModelParts, settings: TrainSettings) -> None:
    embedder = FeatureExtraction(parts, EmbeddingOptions(), settings.max_length)
    if embedder.reads == "features":
        raise UsageError(
            "The model makes its embedding in a way of its own, as CLIP does, and sparkhf cannot train that."
        )
    if embedder.saved.role_lengths and not settings.max_length:
        raise UsageError('The model has one length for queries and another for documents. Give one "max_length".')


def _with_saved_template(settings: TrainSettings, parts: ModelParts, task_class: type[Task]) -> TrainSettings:
    """Returns the settings with the template that the model was trained with, unless the user has said what to read."""
    is_same_task = getattr(parts.config, "sparkhf_task", None) == task_class.name
    if not is_same_task or settings.template is not None or "column" in settings.model_fields_set:
        return settings
    return settings.model_copy(update={"template": getattr(parts.config, TEMPLATE_ENTRY, None)})


def _open_if_generating(task_class: type[Task], parts: ModelParts, settings: TrainSettings) -> type[Task] | Task:
    """Returns the task itself if it generates. Any other task can be opened only once the model has its head."""
    if task_class.objective:
        task_class.objective.require_packages()
    if settings.query_prefix is not None and task_class is not FeatureExtraction:
        raise UsageError(f'"query_prefix" is for training an embedder, and the task is {task_class.name}.')
    if task_class.generates:
        options = {**task_class.options_in(settings.task or task_class.name, parts), **settings.prompt_options}
        return task_class(parts, task_class.Options(**options), settings.max_length)
    own_options = ("template", "prefix") if task_class is FeatureExtraction else ("template",)
    if generation_options := [name for name in settings.prompt_options if name not in own_options]:
        name = generation_options[0]
        raise UsageError(
            f'"{name}" is for training a model to generate, and the task is {task_class.name}. Set "task".'
        )
    return task_class


def _max_length(parts: ModelParts, task_class: type[Task], asked: int | None) -> int:
    if task_class.columns.medium == "text":
        return TextEncoder(parts, asked, task_class.usual_length(parts)).max_length
    if asked:
        raise UsageError(f'"max_length" does not apply to {task_class.name}.')
    return 0
