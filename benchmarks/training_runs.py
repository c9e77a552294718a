"""Runs sparkhf's training for the benchmarks. Rows are tokenized once for many runs, and no model is logged."""

import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import sparkhf
from benchmarks.common import QUIET_SPARK
from sparkhf.models.mlflow.connection import import_mlflow
from sparkhf.settings.base import parse_settings
from sparkhf.settings.training import TrainSettings
from sparkhf.spark.jobs.train.launch import loop_settings, shard
from sparkhf.spark.jobs.train.setup import set_up
from sparkhf.spark.launchers import Launch
from sparkhf.training.checkpoints import RunFolder
from sparkhf.training.deepspeed_config import read_config
from sparkhf.training.rank_entry import train_on_rank


@contextmanager
def training_session():
    """Yields a Spark session. In the block, MLflow logs to a temporary store."""
    with tempfile.TemporaryDirectory() as scratch:
        mlflow = import_mlflow()
        mlflow.set_tracking_uri(f"sqlite:///{scratch}/mlflow.db")
        mlflow.set_experiment(experiment_id=mlflow.create_experiment("benchmark", scratch))
        yield sparkhf.spark_session(QUIET_SPARK)


def to_spark(spark, pandas_frame):
    import pyarrow as pa

    return spark.createDataFrame(pa.Table.from_pandas(pandas_frame, preserve_index=False))


class TrainingRuns:
    """Trains any number of times from the same starting model, on the same tokenized rows.

    Attributes:
        setup: The training job's checked settings, its task and its Spark session.
        data: The labelled rows in Spark.
        spec: The training spec that each run starts from.
    """

    def __init__(self, setup, sharded_run):
        self.setup = setup
        self.data = sharded_run.data
        self.spec = sharded_run.spec

    @contextmanager
    def finished_run(self, launcher="single", workers=1, threads=1, deepspeed=None, **loop_changes):
        """Trains, and yields the run's folder, which is deleted after the block.

        `loop_changes` replace settings of the training loop, such as `seed` or `batch_size`.
        """
        path = Path(tempfile.mkdtemp(dir=self.spec.run.attempt))
        run = RunFolder(path, path / "attempt")
        run.attempt.mkdir()
        deepspeed_config = read_config(deepspeed) if deepspeed else None
        spec = replace(self.spec, run=run, settings=loop_settings(self.setup, loop_changes), deepspeed=deepspeed_config)
        try:
            Launch(launcher, workers, threads).run(self.setup.spark, partial(train_on_rank, spec), run.attempt)
            yield run
        finally:
            shutil.rmtree(path)

    def train(self, **settings):
        """Trains with the settings that `finished_run` takes, and returns the final training state."""
        with self.finished_run(**settings) as run:
            return run.state()


@contextmanager
def prepare_runs(**settings):
    """Tokenizes the rows for these settings of `sparkhf.train`, and yields the `TrainingRuns` that use them."""
    with set_up(parse_settings(TrainSettings, settings)) as setup, shard(setup, loop_settings(setup)) as sharded_run:
        yield TrainingRuns(setup, sharded_run)


def map_concurrently(function, arguments):
    """Calls the function with each argument, all at once in threads, and returns the results in order."""
    with ThreadPoolExecutor(max_workers=len(arguments)) as pool:
        return list(pool.map(function, arguments))
