"""What `train` and `tune` share: the rows, sharded once, before any rank runs; and what becomes of the best model."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from sparkhf.errors import UsageError, require
from sparkhf.log import log_warnings
from sparkhf.models import resolve_model
from sparkhf.models.mlflow.registry import RegisteredModel, check_alias
from sparkhf.settings.model import ModelSettings
from sparkhf.settings.training import LoopSettings, TrainSettings
from sparkhf.spark.cluster.connect import require_classic
from sparkhf.spark.cluster.work_dir import shared_folder
from sparkhf.spark.io.tables import job_session
from sparkhf.spark.jobs.promote import Promotion, challenge
from sparkhf.spark.jobs.train.data import Tables
from sparkhf.spark.labels.measure import measure
from sparkhf.spark.labels.sharding import write_shards
from sparkhf.spark.launchers import Launch, plan_launch
from sparkhf.spark.udf.arrow_limits import limit_arrow_batches
from sparkhf.spark.udf.broadcast import temporary_broadcast
from sparkhf.spark.udf.predict import DeployedModel, open_model
from sparkhf.tasks import task_to_train, trainable_task
from sparkhf.tasks.base import Task
from sparkhf.tasks.objectives.generation import require_metrics
from sparkhf.tasks.objectives.metrics import Metrics
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.text import TextEncoder
from sparkhf.tracking.run_logger import RunLogger, find_experiment, start_run
from sparkhf.training import deepspeed_config
from sparkhf.training.checkpoints import RunFolder, open_run, run_key
from sparkhf.training.spec import StartingModel, TrainingSpec

# With fewer rows of a step, a worker mostly exchanges gradients.
LEAST_WORKER_ROWS = 8
LORA_RATE = 2e-4


@dataclass(frozen=True)
class TrainSummary:
    model_uri: str
    version: int | None
    run_id: str
    metrics: Metrics
    promotion: Promotion | None
    labels: list[str]
    rows: int
    validation_rows: int
    unlabelled: int
    errors: int
    truncated: int
    epochs: int
    best_epoch: int
    steps: int
    resumed_from: int
    launcher: str
    workers: int
    precision: str | None
    bytes_sent: int | None
    rows_per_second: float | None
    seconds: float
    warnings: list[str]


class TrainingJob:
    """Its steps are `shard`, `start_run` and, after the ranks have run, `finish`. What they hold is on `stack`."""

    def __init__(self, job: TrainSettings, stack: ExitStack) -> None:
        """Checks all that can be checked before a row is read."""
        self.started = time.monotonic()
        self.stack = stack
        kind = trainable_task(job.task) if job.task else None
        self.deepspeed = None if job.deepspeed is None else deepspeed_config.read_config(job.deepspeed)
        if job.promote is not None:
            check_alias(job.promote)
        self.spark = spark = job_session(job.input, job.validation)
        require_classic(spark, "Training")
        self.registered = None if job.register_as is None else RegisteredModel(job.register_as, must_exist=False)
        self.resolved = stack.enter_context(resolve_model(job))
        self.parts = parts = ModelParts(self.resolved.folder, job.trust_remote_code)
        kind = kind or task_to_train(parts)
        self.task = kind.name
        self.taught = _taught(kind, parts, job)
        self.tables = Tables(spark, job, self.taught)
        self.settings = job = self.tables.job
        self.max_length = _max_length(parts, kind, job.max_length or self.resolved.defaults.get("max_length"))
        if kind.columns.medium != "text":
            limit_arrow_batches(spark)
        self.experiment_id = find_experiment(job.experiment)
        most_useful = job.batch_size // LEAST_WORKER_ROWS
        has_deepspeed = self.deepspeed is not None
        self.launch: Launch = plan_launch(spark, job.launcher, job.workers, most_useful, has_deepspeed, job.interfaces)
        self.warnings: list[str] = []

    def loop(self, changes: Mapping[str, Any] | None = None) -> LoopSettings:
        """The settings that the ranks get, with those of a trial."""
        job = self.settings
        workers = self.launch.workers
        given = job.model_dump(include=job.model_fields_set & set(LoopSettings.model_fields))
        loop = LoopSettings(**{**given, **(changes or {})})
        if self.deepspeed is not None:
            loop = deepspeed_config.merge_into_settings(self.deepspeed, loop, workers)
        if loop.qat and loop.lora:
            raise UsageError('"qat" does not go with "lora": merging the adapters would change what is rounded.')
        if loop.lora:
            require("peft", '"lora"', extra="generation")
            if "learning_rate" not in loop.model_fields_set:
                loop = loop.model_copy(update={"learning_rate": LORA_RATE})
        if loop.qat:
            from sparkhf.training.quantization_aware import check_quantizable

            check_quantizable(self.parts.config)
        if loop.gcq and workers == 1 and not self.warnings:
            self.warnings += log_warnings(['"gcq" has nothing to compress on one worker. Set "workers".'])
        if loop.batch_size < workers * loop.gradient_accumulation:
            raise UsageError(
                f'"batch_size" counts a step\'s rows over all workers and passes, and {loop.batch_size} is too few for '
                f'{workers} worker(s) with "gradient_accumulation" {loop.gradient_accumulation}. Raise it.'
            )
        return loop

    def shard(self, loop: LoopSettings, *more_facts: Any) -> TrainingSpec:
        """Takes over the folder of the run that has these rows, settings and facts."""
        job = self.settings
        stack = self.stack
        deepspeed = self.deepspeed
        work_dir = stack.enter_context(shared_folder(self.spark, job.work_dir))
        self.data = data = stack.enter_context(self.tables.read())
        objective = data.objective(job, self.parts.config, self.taught)
        self.warnings += log_warnings(data.warnings)

        # Only DeepSpeed's checkpoints depend on the number of workers. Defaults are left out so that new settings
        # do not orphan old checkpoints.
        names = objective.names or objective.config()
        facts = [self.resolved.fingerprint, self.task, self.max_length, data.fingerprint, names]
        facts += [loop.model_dump(exclude_defaults=True), deepspeed and [deepspeed, self.launch.workers], *more_facts]
        self.key = run_key(facts)
        run: RunFolder = stack.enter_context(open_run(work_dir, self.key))
        start = StartingModel(run.attempt / "model", self.task, job.trust_remote_code, len(job.column))
        start.write(self.resolved, objective, self.max_length)
        training, self.counts = write_shards(data.training, data.rows, start, objective, run.attempt, to_validate=False)
        validation, _ = write_shards(
            data.validation, data.validation_rows, start, objective, run.attempt, to_validate=True
        )
        if not (training and validation):
            raise UsageError(
                "No training row, or no validation row, has an input that the model can read, and a label that fits it."
            )
        return TrainingSpec(run, start, objective, training, validation, loop, deepspeed, job.checkpoint_steps)

    def open_logbook(self) -> RunLogger:
        return self.stack.enter_context(start_run(self.experiment_id, self.key))

    def described(self, loop: LoopSettings) -> dict[str, Any]:
        """The settings as they are used, for MLflow."""
        used = {"model": self.resolved.name, "task": self.task, "max_length": self.max_length}
        used.update(problem=self.data.training.labels.problem, **self.tables.origins())
        used.update(launcher=self.launch.launcher, workers=self.launch.workers, **loop.model_dump())
        return {**self.settings.model_dump(by_alias=True, exclude={"token", "tokenizer", *used}), **used}

    def finish(self, spec: TrainingSpec, run_logger: RunLogger, resumed_from: int) -> TrainSummary:
        """Measures, logs, registers and promotes the model of the recipe's best epoch."""
        data = self.data
        state = spec.run.state()
        objective = spec.objective
        spec.model.complete(best := spec.run.path / str(state.best))
        how: Any = {"precision": "int8", "device": "cpu"} if spec.settings.qat else {}
        scoring = ModelSettings(model=best, task=self.task, trust_remote_code=self.settings.trust_remote_code, **how)
        with open_model(scoring, {}) as model:
            shipped = model.deploy(
                self.spark, self.stack.enter_context(temporary_broadcast(self.spark, model.resolved))
            )
        measured = measure(data.validation, shipped)
        run_logger.log_result(measured.metrics, measured.confusion, state.best_epoch * spec.epoch_steps)
        model_uri = run_logger.log_model(best, spec.model, self._record())
        version = None
        promotion = None
        if self.registered:
            version = self.registered.add_version(model_uri)
            model_uri = self.registered.uri(version)
            promotion = self._promote(self.registered, version, shipped, measured.metrics)
        return TrainSummary(
            model_uri=model_uri,
            version=version,
            run_id=run_logger.run_id,
            metrics=measured.metrics,
            promotion=promotion,
            labels=data.training.labels.names if objective.trains_on_windows else objective.names,
            rows=self.counts["rows"],
            validation_rows=measured.rows,
            unlabelled=data.unlabelled,
            errors=data.rows_without_input + self.counts["errors"] + measured.errors,
            truncated=self.counts["truncated"] + measured.truncated,
            epochs=len(state.epochs),
            best_epoch=state.best_epoch,
            steps=state.step,
            resumed_from=resumed_from,
            launcher=self.launch.launcher,
            workers=self.launch.workers,
            precision=state.precision,
            bytes_sent=state.bytes_sent,
            rows_per_second=state.rows_per_second and round(state.rows_per_second, 2),
            seconds=round(time.monotonic() - self.started, 1),
            warnings=self.warnings,
        )

    def _record(self) -> dict[str, Any]:
        """What `promote` needs to measure another model just as this one was measured."""
        labels = self.data.validation.labels
        return {
            **self.settings.model_dump(include={"column", "label", "metric"}),
            "label_names": labels.given_names,
            "problem": labels.problem,
            "minus_one": labels.minus_one,
            "validation": self.tables.validation_record(),
        }

    def _promote(
        self, registered: RegisteredModel, version: int, model: DeployedModel, metrics: Metrics
    ) -> Promotion | None:
        job = self.settings
        if job.promote is None:
            return None
        uri = registered.uri(version)
        holder = registered.version_with_alias(job.promote)
        promotion = Promotion(False, job.promote, uri, version, holder, job.metric, metrics[job.metric])
        try:
            return challenge(registered, promotion, self.data.validation, model, job)
        except UsageError as error:
            # The version stands registered, and a failed job would be tried again and register it twice.
            self.warnings += log_warnings([f"Version {version} is registered but not promoted. {error}"])
            return promotion


def _taught(kind: type[Task], parts: ModelParts, job: TrainSettings) -> type[Task] | Task:
    """A task that generates is set up at once, since its template decides the columns."""
    if not kind.generates:
        for name in job.prompt_options:
            raise UsageError(f'"{name}" is for training a model to generate, and the task is {kind.name}. Set "task".')
        return kind
    require_metrics(kind.problem)
    options = {**kind.options_in(job.task or kind.name, parts), **job.prompt_options}
    return kind(parts, kind.Options(**options), job.max_length)


def _max_length(parts: ModelParts, task: type[Task], asked: int | None) -> int:
    if task.columns.medium == "text":
        return TextEncoder(parts, asked, task.usual_length(parts)).max_length
    if asked:
        raise UsageError(f'"max_length" does not apply to {task.name}.')
    return 0
