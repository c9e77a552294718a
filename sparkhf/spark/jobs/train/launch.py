"""Gets a run onto the ranks: settles the training loop's settings, shards the rows, and follows the ranks' progress."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from sparkhf.errors import UsageError, require
from sparkhf.log import logger
from sparkhf.progress import progress
from sparkhf.settings.training import LoopSettings
from sparkhf.spark.cluster.work_dir import shared_folder
from sparkhf.spark.jobs.train.data import TrainingData
from sparkhf.spark.jobs.train.setup import TrainingSetup
from sparkhf.spark.labels.sharding import write_shards
from sparkhf.tasks.builtin.feature_extraction import FeatureExtraction
from sparkhf.tasks.objectives.base import Objective
from sparkhf.tasks.objectives.baseline import majority_warnings
from sparkhf.tasks.objectives.metrics import describe_metrics
from sparkhf.tasks.objectives.rerankers import RerankerObjective
from sparkhf.tracking.run_logger import RunLogger
from sparkhf.training import deepspeed_config
from sparkhf.training.checkpoints import open_run, run_key
from sparkhf.training.rank_entry import train_on_rank
from sparkhf.training.spec import StartingModel, TrainingSpec

LORA_LEARNING_RATE = 2e-4


@dataclass(frozen=True)
class ShardedRun:
    """A run whose rows are tokenized into shards, and ready for the ranks.

    Attributes:
        key: Identifies the run, so that another attempt at it finds its checkpoint.
        data: The labelled rows in Spark.
        spec: All that the ranks are told.
        counts: How many training "rows" are in the shards, how many were "truncated", and how many were "errors".
    """

    key: str
    data: TrainingData
    spec: TrainingSpec
    counts: Counter[str]


def loop_settings(setup: TrainingSetup, changes: Mapping[str, Any] | None = None) -> LoopSettings:
    """Returns the checked settings that the ranks get. `changes` are those of one trial of a search."""
    given = setup.settings.model_dump(include=setup.settings.model_fields_set & set(LoopSettings.model_fields))
    loop = LoopSettings(**{**given, **(changes or {})})
    if setup.deepspeed is not None:
        loop = deepspeed_config.merge_into_settings(setup.deepspeed, loop, setup.launch.workers)
    _check_loop_settings(setup, loop)
    if loop.lora and "learning_rate" not in loop.model_fields_set:
        loop = loop.model_copy(update={"learning_rate": LORA_LEARNING_RATE})
    return loop


def _check_loop_settings(setup: TrainingSetup, loop: LoopSettings) -> None:
    workers = setup.launch.workers
    if loop.qat and loop.lora:
        raise UsageError('"qat" does not go with "lora": merging the adapters would change what is quantized.')
    if loop.lora:
        require("peft", '"lora"', extra="generation")
    if loop.qat:
        from sparkhf.training.quantization_aware import check_quantizable

        check_quantizable(setup.parts.config)
    if setup.task is FeatureExtraction and loop.batch_size == 1 and len(setup.settings.column) == 2:
        raise UsageError('An embedder learns by comparing the pairs of a batch, so "batch_size" must be 2 or more.')
    if loop.gcq and workers == 1:
        setup.warn(['"gcq" has nothing to compress on one worker. Set "workers".'])
    if loop.batch_size < workers * loop.gradient_accumulation:
        raise UsageError(
            f'"batch_size" counts a step\'s rows over all workers and passes, and {loop.batch_size} is too few for '
            f'{workers} worker(s) with "gradient_accumulation" {loop.gradient_accumulation}. Raise it.'
        )


@contextmanager
def shard(setup: TrainingSetup, loop: LoopSettings, search_facts: Sequence[Any] = ()) -> Iterator[ShardedRun]:
    """Reads the rows, and writes their shards and the starting model into the run's folder in "work_dir".

    An earlier attempt with the same rows, settings and `search_facts` has the same folder, and is taken over.
    """
    settings = setup.settings
    with shared_folder(setup.spark, settings.work_dir) as work_dir, setup.tables.read() as data:
        objective = data.build_objective(settings, setup.parts, setup.task)
        setup.warn([*data.warnings, *_label_warnings(setup, data, objective)])
        key = run_key([*_run_facts(setup, loop, data, objective), *search_facts])
        with open_run(work_dir, key) as run:
            model = StartingModel(
                run.attempt / "model",
                setup.task.name,
                settings.trust_remote_code,
                setup.cell_count,
                setup.template,
                setup.prefixes,
            )
            model.write(setup.model, objective, setup.max_length)
            write = partial(write_shards, model=model, objective=objective, folder=run.attempt)
            training, counts = write(data.training, data.rows, for_validation=False)
            validation, _ = write(data.validation, data.validation_rows, for_validation=True)
            if not (training and validation):
                raise UsageError(
                    "No training row, or no validation row, has an input that the model can read and a label that "
                    "fits it."
                )
            spec = TrainingSpec(
                run, model, objective, training, validation, loop, setup.deepspeed, settings.checkpoint_steps
            )
            yield ShardedRun(key, data, spec, counts)


def _label_warnings(setup: TrainingSetup, data: TrainingData, objective: Objective) -> list[str]:
    if objective.positive_label is None or not setup.reports_metrics:
        return []
    return majority_warnings(objective.positive_label, data.training.class_counts)


def _run_facts(setup: TrainingSetup, loop: LoopSettings, data: TrainingData, objective: Objective) -> list[Any]:
    """Returns all that makes two runs the same one. A change here orphans the checkpoints that users have stored."""
    # These count only where they are given, so that a run of an earlier release keeps its key.
    later_facts = setup.settings.model_dump(include={"positive_label", "threshold"}, exclude_none=True) | setup.prefixes
    if isinstance(objective, RerankerObjective):
        later_facts["problem"] = data.training.labels.problem
    return [
        setup.model.fingerprint,
        setup.task.name,
        setup.max_length,
        data.fingerprint,
        objective.names or objective.config(),
        # Defaults are left out, so that a new setting does not change the key.
        loop.model_dump(exclude_defaults=True),
        # Only DeepSpeed's checkpoints depend on the number of workers.
        setup.deepspeed and [setup.deepspeed, setup.launch.workers],
        *([setup.template] if setup.template else []),
        *([later_facts] if later_facts else []),
    ]


def run_ranks(setup: TrainingSetup, sharded: ShardedRun, run_logger: RunLogger) -> None:
    """Trains until the run is finished, and meanwhile passes the ranks' progress on to the user and to MLflow."""
    spec = sharded.spec
    data = sharded.data
    launch = setup.launch
    batch_size = spec.settings.batch_size
    follower = _ProgressFollower(spec, run_logger)
    logger.info(
        f"Training on {data.rows:,} rows, validating on {data.validation_rows:,}; {data.unlabelled:,} are "
        f"unlabelled. The launcher {launch.launcher} starts {launch.workers} worker(s) with {launch.threads} "
        f"thread(s). A worker takes {batch_size / launch.workers:.3g} of a step's {batch_size} rows."
    )
    if follower.state.step:
        logger.info(f"Going on from the checkpoint at step {follower.state.step:,} of {spec.steps:,}.")
    if not follower.state.finished:
        total_rows = len(spec.training) * spec.settings.epochs
        with progress("Training", total_rows, follower.poll, follower.describe_loss, excludes_startup=True):
            launch.run(setup.spark, partial(train_on_rank, spec), spec.run.attempt)
    run_logger.log_curves(spec.run.state(), spec.epoch_steps)


class _ProgressFollower:
    """Reads the progress that rank 0 reports in the run's folder."""

    def __init__(self, spec: TrainingSpec, run_logger: RunLogger) -> None:
        self.spec = spec
        self.run_logger = run_logger
        self.state = spec.run.state()

    def poll(self) -> int:
        """Logs any new epochs and points of the loss curve, and returns how many rows have been trained on."""
        known_epochs = len(self.state.epochs)
        self.state = self.spec.run.reported_progress() or self.state
        for number, metrics in enumerate(self.state.epochs[known_epochs:], known_epochs + 1):
            logger.info(f"Epoch {number}: validation {describe_metrics(metrics, self.spec.objective.positive_label)}")
        with suppress(UsageError):  # A tracking server's hiccup does not end the run: the next call sends it all.
            self.run_logger.log_curves(self.state, self.spec.epoch_steps)
        return self.state.rows

    def describe_loss(self) -> str:
        return "" if self.state.loss is None else f"loss {self.state.loss:.4f}"
