"""Scores on a gang of ranks. The executors write its inputs to the shared folder, and read its results from there.

The gang may hold every task slot, so Spark can stage nothing while it runs. Its result files are the checkpoints, and
go to the staging table when it ends or, after a kill, when the next run starts.
"""

import hashlib
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import to_arrow_schema

from sparkhf.distributed.scoring import RankScoringSpec, read_batches, write_batches
from sparkhf.engine.specify import requested_backend
from sparkhf.engine.worker_metrics import WorkerMetrics
from sparkhf.errors import RunStopped, UsageError
from sparkhf.log import log_warnings
from sparkhf.progress import progress
from sparkhf.settings.scoring import InferSettings
from sparkhf.spark.cluster.resources import scheduled_slots, task_count, task_slots
from sparkhf.spark.jobs.infer.layout import MODEL_DIGITS
from sparkhf.spark.jobs.infer.on_udf import SaveResults
from sparkhf.spark.launchers import Launch, plan_launch
from sparkhf.spark.udf.predict import CheckedModel

# Of the result files, and part of their folder's name.
FORMAT_VERSION = 1
# A run that takes over removes this file from an attempt's folder first, since the rest may go only in part.
CLAIM = "claim"


def plan_ranks(spark: SparkSession, job: InferSettings) -> Launch:
    team = job.tensor_parallel
    if (slots := scheduled_slots(spark, team)) < team:
        raise UsageError(
            f'"tensor_parallel" is {team}, but the cluster has {slots} task slot(s), and each rank needs one.'
        )
    workers = job.workers or (1 if job.launcher == "single" else slots // team * team)
    backend = requested_backend(job)
    packages = backend.packages if backend else ()
    return plan_launch(spark, job.launcher or "auto", workers, workers, packages, job.interfaces)


class RankScoring:
    def __init__(self, spark: SparkSession, model: CheckedModel, job: InferSettings, shared: Path, output: str) -> None:
        self.spark = spark
        self.model = model
        self.job = job
        self.launch = plan_ranks(spark, job)
        self.parallel_scorers = self.launch.workers // job.tensor_parallel
        self.schema = spark.createDataFrame([], f"key string, result {model.result_type}").schema
        # A dry run must not take a real one's files.
        owner = uuid.uuid4().hex if job.dry_run else output
        self.folder = shared / f"infer-{hashlib.sha256(owner.encode()).hexdigest()[:16]}"
        self.result_prefixes = tuple(
            f"results{FORMAT_VERSION}-{fingerprint[:MODEL_DIGITS]}" for fingerprint in model.spec.accepted_fingerprints
        )

    def recover(self, keep: SaveResults) -> bool:
        """Takes over from earlier attempts, whose ranks may still run, and stages what those have finished.

        Returns whether there was anything to stage.
        """
        for attempt in list(self.folder.glob("attempt-*")):
            (attempt / CLAIM).unlink(missing_ok=True)
            shutil.rmtree(attempt, ignore_errors=True)  # which calls its ranks off
        folders = [folder for folder in self.folder.glob("results*") if folder.name.startswith(self.result_prefixes)]
        return self._stage(folders, keep)

    def score(self, work: DataFrame, rows: int, keep: SaveResults) -> WorkerMetrics:
        """`work` has a key and then the texts. `keep` stores their keys and results."""
        name = uuid.uuid4().hex
        attempt = self.folder / f"attempt-{name}"
        results = self.folder / f"{self.result_prefixes[0]}-{name}"
        attempt.mkdir(parents=True)
        try:
            (attempt / CLAIM).touch()
            results.mkdir()
            worker_metrics = self._run_ranks(work, rows, attempt, results)
            log_warnings(sorted(worker_metrics.warnings))
            self._stage([results], keep)
        except Exception:
            # A run that was taken over has lost its files, and may have failed in any way.
            self._stop_if_taken_over(attempt)
            raise
        else:
            self._stop_if_taken_over(attempt)
        finally:
            shutil.rmtree(attempt, ignore_errors=True)
            self._tidy(results)
        return worker_metrics

    def _run_ranks(self, work: DataFrame, rows: int, attempt: Path, results: Path) -> WorkerMetrics:
        job = self.job
        scoring = RankScoringSpec(
            self.model.spec,
            shutil.copytree(self.model.resolved.folder, attempt / "model"),
            _write_inputs(work.repartition(task_count(rows, self.parallel_scorers)), attempt),
            results,
            attempt,
            to_arrow_schema(self.schema),
            job.tensor_parallel,
            self.model.fail_on_error,
            job.checkpoint_rows and max(1, job.checkpoint_rows // self.parallel_scorers),
        )
        with progress("RankScoringSpec", rows, lambda: scoring.worker_metrics().counts["rows"], starts_late=True):
            self.launch.run(self.spark, scoring.run, attempt, job.device)
        return scoring.worker_metrics()

    def _stop_if_taken_over(self, attempt: Path) -> None:
        if not (attempt / CLAIM).exists():
            raise RunStopped(
                f"Another run on {self.job.output} took over this one's ranks and their results, so this one published "
                "nothing. Run it again if it has newer input or other settings."
            ) from None

    def _stage(self, folders: list[Path], keep: SaveResults) -> bool:
        """Moves the result files in these folders to the staging table, and returns whether there were any."""

        def read(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for batch in batches:
                for path in batch["path"].to_pylist():
                    with suppress(FileNotFoundError):  # Another run has staged the file meanwhile.
                        yield from read_batches(Path(path))

        if files := sorted(file for folder in folders for file in folder.glob("*.arrow")):
            paths = self.spark.createDataFrame([(str(path),) for path in files], "path string")
            keep(paths.repartition(min(len(files), task_slots(self.spark))).mapInArrow(read, self.schema))
        for path in (*files, *(partial for folder in folders for partial in folder.glob(".*.partial"))):
            path.unlink(missing_ok=True)
        self._tidy(*folders)
        return bool(files)

    def _tidy(self, *folders: Path) -> None:
        for folder in (*folders, self.folder):
            with suppress(OSError):  # it holds results
                folder.rmdir()


def _write_inputs(work: DataFrame, folder: Path) -> list[Path]:
    def write(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        context = TaskContext.get()
        # A task that runs twice writes two files, and only the name from the run that counts reaches the driver.
        name = f"{context and context.partitionId():06}-{uuid.uuid4().hex}.arrow"
        if write_batches(folder / name, batches):
            yield pa.RecordBatch.from_pydict({"name": [name]})

    return sorted(folder / row.name for row in work.mapInArrow(write, "name string").collect())
