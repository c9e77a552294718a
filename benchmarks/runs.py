"""Training runs for the benchmarks: rows are sharded once, and no model is logged."""

import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

import sparkhf
from benchmarks import DATA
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
def session():
    """Spark, with an MLflow store that is thrown away."""
    with tempfile.TemporaryDirectory() as scratch:
        mlflow = import_mlflow()
        mlflow.set_tracking_uri(f"sqlite:///{scratch}/mlflow.db")
        mlflow.set_experiment(experiment_id=mlflow.create_experiment("benchmark", scratch))
        yield sparkhf.spark_session({"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"})


def sample(file, rows=None, data=DATA):
    whole = pd.read_parquet(data / file)
    return whole.sample(min(rows or len(whole), len(whole)), random_state=0)


def table(spark, frame):
    import pyarrow as pa

    return spark.createDataFrame(pa.Table.from_pandas(frame, preserve_index=False))


class Runs:
    def __init__(self, setup, sharded_run):
        self.setup = setup
        self.data = sharded_run.data
        self.spec = sharded_run.spec

    @contextmanager
    def trained(self, launcher="single", workers=1, threads=1, deepspeed=None, **changes):
        """The finished run's folder."""
        path = Path(tempfile.mkdtemp(dir=self.spec.run.attempt))
        (run := RunFolder(path, path / "attempt")).attempt.mkdir()
        config = deepspeed and read_config(deepspeed)
        spec = replace(self.spec, run=run, settings=loop_settings(self.setup, changes), deepspeed=config)
        try:
            Launch(launcher, workers, threads).run(self.setup.spark, partial(train_on_rank, spec), run.attempt)
            yield run
        finally:
            shutil.rmtree(path)

    def state(self, **how):
        with self.trained(**how) as run:
            return run.state()


@contextmanager
def sharded(**settings):
    with set_up(parse_settings(TrainSettings, settings)) as setup, shard(setup, loop_settings(setup)) as sharded_run:
        yield Runs(setup, sharded_run)


def side_by_side(function, arguments, at_once):
    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(function, arguments))


def show(*rows):
    """A Markdown table, its header first."""
    lines = [f"| {' | '.join(map(str, row))} |" for row in rows]
    print("", lines[0], "| --- " * len(rows[0]) + "|", *lines[1:], sep="\n", flush=True)
