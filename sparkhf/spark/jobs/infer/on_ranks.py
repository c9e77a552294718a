"""Step 3 of a run with a "launcher": scores on the ranks of a process group.

The executors write the ranks' inputs to a folder that all nodes share, and read their results from there. The ranks
may hold every task slot, so Spark can stage nothing while they run. Their result files are the checkpoints, and go to
the staging table when the ranks end or, after a kill, when the next run starts.

Each prediction of an output table has a folder `infer-<hash>` in the shared one, which holds:

- `attempt-<id>`: the model, the inputs and the ranks' messages, for one start of the ranks.
- `results<format>-<fingerprint>-<id>`: that attempt's results, as Arrow files of `key` and `result`.
"""

import hashlib
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import to_arrow_schema

from sparkhf.distributed.scoring import RankScoringSpec, read_batches, write_batches
from sparkhf.distributed.shared_paths import SharedPath, list_folder, remove_tree, writing_folder
from sparkhf.engine.specify import requested_backend
from sparkhf.engine.worker_metrics import WorkerMetrics
from sparkhf.errors import RunStopped, UsageError
from sparkhf.log import log_warnings
from sparkhf.progress import progress
from sparkhf.settings.scoring import InferSettings
from sparkhf.spark.cluster.resources import scheduled_slots, task_count, task_slots
from sparkhf.spark.jobs.infer.hashing import FINGERPRINT_DIGITS
from sparkhf.spark.jobs.infer.on_udf import SaveResults
from sparkhf.spark.jobs.infer.staging import DEFAULT_NAME
from sparkhf.spark.launchers import Launch, plan_launch
from sparkhf.spark.udf.models import CheckedModel

# This is the format of the result files, and part of their folder's name.
FORMAT_VERSION = 1
# A run that takes over removes this file from an attempt's folder first, since the rest may go only in part.
CLAIM_FILE = "claim"


def plan_ranks(spark: SparkSession, settings: InferSettings) -> Launch:
    """Returns the launcher and the number of ranks. By default, whole tensor-parallel groups fill the task slots."""
    group_size = settings.tensor_parallel
    slots = scheduled_slots(spark, group_size)
    if slots < group_size:
        raise UsageError(
            f'"tensor_parallel" is {group_size}, but the cluster has {slots} task slot(s), and each rank needs one.'
        )
    default_workers = 1 if settings.launcher == "single" else slots // group_size * group_size
    workers = settings.workers or default_workers
    backend = requested_backend(settings)
    packages = backend.packages if backend else ()
    return plan_launch(spark, settings.launcher or "auto", workers, workers, packages, settings.interfaces)


class RankScoring:
    """Scores on the ranks that a launcher starts. `UdfScoring` offers the same methods for Spark's own tasks.

    Attributes:
        launch: The launcher and the number of ranks.
        parallel_scorers: The number of copies of the model that score at once, one for each tensor-parallel group.
        result_schema: The columns of a result file, `key` and `result`.
        folder: The folder for all attempts at this prediction, named by a hash of its name and of the output's.
        result_prefixes: How the names of the result folders that this model can use begin. It writes to the first.
    """

    def __init__(
        self, spark: SparkSession, model: CheckedModel, settings: InferSettings, work_dir: SharedPath, output_id: str
    ) -> None:
        self.spark = spark
        self.model = model
        self.settings = settings
        self.launch = plan_ranks(spark, settings)
        self.parallel_scorers = self.launch.workers // settings.tensor_parallel
        self.result_schema = spark.createDataFrame([], f"key string, result {model.result_type}").schema
        self.result_prefixes = tuple(
            f"results{FORMAT_VERSION}-{fingerprint[:FINGERPRINT_DIGITS]}"
            for fingerprint in model.spec.accepted_fingerprints
        )
        self.folder = self._choose_folder(work_dir, output_id)

    def _choose_folder(self, work_dir: SharedPath, output_id: str) -> SharedPath:
        def folder_of(owner: str) -> SharedPath:
            return work_dir / f"infer-{hashlib.sha256(owner.encode()).hexdigest()[:16]}"

        # A dry run must not take a real one's files.
        if self.settings.dry_run:
            return folder_of(uuid.uuid4().hex)
        # Release 0.1.0 had one folder for an output, whatever the name of its column.
        name = self.settings.output_column.lower()
        earlier_results = list_folder(folder_of(output_id), "results*")
        if name == DEFAULT_NAME or any(folder.name.startswith(self.result_prefixes) for folder in earlier_results):
            return folder_of(output_id)
        return folder_of(f"{output_id}\n{name}")

    def recover(self, save: SaveResults) -> bool:
        """Takes over from earlier attempts, whose ranks may still run, and saves what those have finished.

        Returns whether there was anything to save.
        """
        for attempt_folder in list_folder(self.folder, "attempt-*"):
            (attempt_folder / CLAIM_FILE).unlink(missing_ok=True)
            # The ranks of an attempt stop when its folder is gone.
            remove_tree(attempt_folder)
        folders = [folder for folder in self.folder.glob("results*") if folder.name.startswith(self.result_prefixes)]
        return self._save_result_files(folders, save)

    def score(self, inputs: DataFrame, input_count: int, save: SaveResults) -> WorkerMetrics:
        """Scores `inputs`, which has `key` and then the model's columns, and calls `save` when the ranks have ended."""
        attempt_id = uuid.uuid4().hex
        attempt_folder = self.folder / f"attempt-{attempt_id}"
        result_folder = self.folder / f"{self.result_prefixes[0]}-{attempt_id}"
        attempt_folder.mkdir(parents=True)
        try:
            (attempt_folder / CLAIM_FILE).touch()
            result_folder.mkdir()
            worker_metrics = self._run_ranks(inputs, input_count, attempt_folder, result_folder)
            log_warnings(sorted(worker_metrics.warnings))
            self._save_result_files([result_folder], save)
        except Exception:
            # A run that was taken over has lost its files, and may have failed with any error.
            self._stop_if_taken_over(attempt_folder)
            raise
        else:
            self._stop_if_taken_over(attempt_folder)
        finally:
            remove_tree(attempt_folder)
            self._remove_empty_folders([result_folder])
        return worker_metrics

    def _run_ranks(
        self, inputs: DataFrame, input_count: int, attempt_folder: SharedPath, result_folder: SharedPath
    ) -> WorkerMetrics:
        """Puts the model and the inputs into the attempt's folder, starts the ranks, and waits for them."""
        settings = self.settings
        model_folder = attempt_folder / "model"
        with writing_folder(model_folder) as local_folder:
            shutil.copytree(self.model.resolved.folder, local_folder, dirs_exist_ok=True)
        file_count = task_count(input_count, self.parallel_scorers)
        input_files = _write_input_files(inputs.repartition(file_count), attempt_folder)
        checkpoint_rows_per_scorer = None
        if settings.checkpoint_rows:
            checkpoint_rows_per_scorer = max(1, settings.checkpoint_rows // self.parallel_scorers)
        spec = RankScoringSpec(
            self.model.spec,
            model_folder,
            input_files,
            result_folder,
            attempt_folder,
            to_arrow_schema(self.result_schema),
            settings.tensor_parallel,
            self.model.fail_on_error,
            checkpoint_rows_per_scorer,
        )
        with progress("Scoring", input_count, lambda: spec.worker_metrics().counts["rows"], excludes_startup=True):
            self.launch.run(self.spark, spec.run, attempt_folder, settings.device)
        return spec.worker_metrics()

    def _stop_if_taken_over(self, attempt_folder: SharedPath) -> None:
        if not (attempt_folder / CLAIM_FILE).exists():
            raise RunStopped(
                f"Another run on {self.settings.output} took over this one's ranks and their results, so this one "
                "published nothing. Run it again if it has newer input or other settings."
            ) from None

    def _save_result_files(self, folders: list[SharedPath], save: SaveResults) -> bool:
        """Saves the results in these folders and then deletes their files. Returns whether there were any."""
        output_folder = self.folder

        def read_files(path_batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for batch in path_batches:
                for path in batch["path"].to_pylist():
                    with suppress(FileNotFoundError):  # Another run has staged the file meanwhile.
                        yield from read_batches(output_folder / path)

        files = sorted((file for folder in folders for file in folder.glob("*.arrow")), key=str)
        if files:
            paths = self.spark.createDataFrame([(f"{file.parent.name}/{file.name}",) for file in files], "path string")
            paths = paths.repartition(min(len(files), task_slots(self.spark)))
            save(paths.mapInArrow(read_files, self.result_schema))
        half_written_files = [file for folder in folders for file in folder.glob(".*.partial")]
        for file in files + half_written_files:
            file.unlink(missing_ok=True)
        self._remove_empty_folders(folders)
        return bool(files)

    def _remove_empty_folders(self, result_folders: list[SharedPath]) -> None:
        """Removes these folders, and then the one that holds them, as far as they are empty."""
        for folder in [*result_folders, self.folder]:
            with suppress(OSError):  # The folder still holds results.
                folder.rmdir()


def _write_input_files(inputs: DataFrame, folder: SharedPath) -> list[SharedPath]:
    """Has the executors write an Arrow file for each partition that has rows, and returns the files in order."""

    def write_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        context = TaskContext.get()
        # A task that runs twice writes two files, and only the name from the run that counts reaches the driver.
        name = f"{context and context.partitionId():06}-{uuid.uuid4().hex}.arrow"
        if write_batches(folder / name, batches):
            yield pa.RecordBatch.from_pydict({"name": [name]})

    names = sorted(row.name for row in inputs.mapInArrow(write_partition, "name string").collect())
    return [folder / name for name in names]
