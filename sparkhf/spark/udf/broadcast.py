"""Sends a model's files to the executors. All UDFs of a model share one broadcast, and each node writes it once."""

from __future__ import annotations

import shutil
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, ref

from pyspark import Broadcast
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from sparkhf.distributed.shared_paths import SharedPath, copy_from_shared, file_size, writing_file
from sparkhf.engine.runtime import node_cache
from sparkhf.errors import UsageError, first_line
from sparkhf.spark.cluster import compat
from sparkhf.spark.cluster.connect import is_remote
from sparkhf.spark.cluster.work_dir import shared_folder
from sparkhf.spark.udf.weak_broadcast import WeakBroadcast

if TYPE_CHECKING:
    # Workers import this module too, and have no use for the settings and for pydantic.
    from sparkhf.models import ResolvedModel

# A file is broadcast in blocks, each of which is a separate broadcast variable. Small blocks are quicker, since malloc
# reuses their memory. A large model gets larger ones, since every Spark task carries the list of variables.
MIN_BLOCK_BYTES = 16 << 20
MAX_BLOCK_BYTES = 64 << 20
USUAL_MAX_BLOCKS = 64
SENDING_THREADS = 4
# A full garbage collection pauses the driver's JVM, so it is asked for only if it may free models of this total size.
BYTES_WORTH_A_COLLECTION = 64 << 20


@dataclass(frozen=True)
class BroadcastModel:
    """A handle by which an executor gets a model's files. Pickled, it takes only a few bytes for each file or block.

    This class copies the files from a folder that all nodes share. Its subclasses get them through Spark.

    Attributes:
        fingerprint: The fingerprint of the model's files.
        size: Their total size in bytes.
        sources: For each file's name, what `_fetch_file` needs to get the file. In this class that is its shared path.
    """

    fingerprint: str
    size: int
    sources: dict[str, Any]

    def fetch_to_node(self) -> Path:
        """Returns the model's folder in this node's cache. The first worker to ask for it writes it."""
        folder = node_cache.get_or_create(f"files-{self.fingerprint}", self._write_files)
        self._release_memory()
        return folder

    def _release_memory(self) -> None:
        """Frees any copy of the files that Spark has put into this worker's memory, now that the node has them."""

    def _write_files(self, folder: Path) -> None:
        for name, source in self.sources.items():
            target = folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            self._fetch_file(source, target)

    def _fetch_file(self, source: Any, target: Path) -> None:
        """Writes the file that a value of `sources` stands for to `target`."""
        copy_from_shared(source, target)


class _ModelInBroadcastVariables(BroadcastModel):
    """A model that is sent on a classic session. A file's source is the list of its blocks, as broadcast variables."""

    def _fetch_file(self, source: Any, target: Path) -> None:
        with target.open("wb") as file:
            for block in source:
                file.write(compat.take_value(block))

    def _release_memory(self) -> None:
        for blocks in self.sources.values():
            for block in blocks:
                compat.release_value(block)


class _ModelInArtifacts(BroadcastModel):
    """A model that is sent on Spark Connect. A file's source is its name among the session's artifacts."""

    def _fetch_file(self, source: Any, target: Path) -> None:
        from pyspark import SparkFiles

        shutil.copyfile(Path(SparkFiles.getRootDirectory(), source), target)


class _WeakModel:
    """Remembers a model's broadcast variables, and leaves it to its UDFs and DataFrames to keep them alive."""

    def __init__(self, model: BroadcastModel) -> None:
        self.fingerprint = model.fingerprint
        self.size = model.size
        self.handle = ref(model)
        self.blocks_by_file = {name: list(map(WeakBroadcast, blocks)) for name, blocks in model.sources.items()}

    def get(self) -> BroadcastModel | None:
        """Returns a handle to the model, or None if the JVM has collected any of its blocks."""
        if model := self.handle():
            return model
        sources = {name: [block.get() for block in blocks] for name, blocks in self.blocks_by_file.items()}
        if any(None in blocks for blocks in sources.values()):
            return None
        model = _ModelInBroadcastVariables(self.fingerprint, self.size, sources)
        self.handle = ref(model)
        return model

    def delete_files_if_collected(self) -> bool:
        """Deletes the driver's copies of the blocks if the JVM has collected all of them. Returns whether it has."""
        blocks = [block for blocks in self.blocks_by_file.values() for block in blocks]
        if any(block.get() for block in blocks):
            return False
        for block in blocks:
            block.delete_file()
        return True


# For each Spark context, these are the models that were broadcast and may still be in use.
_broadcast_models: WeakKeyDictionary[Any, list[_WeakModel]] = WeakKeyDictionary()
# For each Spark Connect session, these are the models that were sent, by fingerprint. Artifacts cannot be removed.
_artifact_models: WeakKeyDictionary[Any, dict[str, BroadcastModel]] = WeakKeyDictionary()
_sending_lock = threading.Lock()


def broadcast_model(spark: SparkSession, resolved: ResolvedModel, work_dir: Any = None) -> BroadcastModel:
    """Sends a model's files to the executors, unless they still have them, and returns the handle to them.

    They go as broadcast variables, which Spark frees once no handle, UDF, DataFrame or SQL function refers to them.
    Spark Connect has none, so there they go through `work_dir` if it is given, and otherwise as session artifacts.
    """
    if is_remote(spark) and work_dir is not None:
        return _send_through_folder(spark, resolved, work_dir)
    with _sending_lock:
        if not is_remote(spark):
            return _get_or_broadcast(spark, resolved)
        sent_models = _artifact_models.setdefault(spark, {})
        if resolved.fingerprint not in sent_models:
            sent_models[resolved.fingerprint] = _send_as_artifacts(spark, resolved)
        return sent_models[resolved.fingerprint]


def _get_or_broadcast(spark: SparkSession, resolved: ResolvedModel) -> BroadcastModel:
    weak_models = _broadcast_models.setdefault(spark.sparkContext, [])
    for weak_model in weak_models:
        if weak_model.fingerprint == resolved.fingerprint and (model := weak_model.get()):
            return model
    _free_unused_models(weak_models)
    model = _send_as_broadcast_variables(spark, resolved)
    weak_models.append(_WeakModel(model))
    return model


def _free_unused_models(weak_models: list[_WeakModel]) -> None:
    """Makes room for another model, by freeing those that nothing refers to. It removes them from the list."""
    without_handle = [weak_model for weak_model in weak_models if weak_model.handle() is None]
    if sum(weak_model.size for weak_model in without_handle) >= BYTES_WORTH_A_COLLECTION:
        # Spark's cleaner waits for the JVM's garbage collector, which Spark itself calls only every 30 minutes.
        compat.jvm().System.gc()
    for weak_model in without_handle:
        if weak_model.delete_files_if_collected():
            weak_models.remove(weak_model)


@contextmanager
def temporary_broadcast(spark: SparkSession, resolved: ResolvedModel) -> Iterator[BroadcastModel]:
    """Broadcasts a model that is needed only once, and destroys the broadcast variables when the `with` block ends.

    After an error they are left to Spark's cleaner.
    """
    broadcast = _send_as_broadcast_variables(spark, resolved)
    yield broadcast
    for blocks in broadcast.sources.values():
        for block in blocks:
            block.destroy()


def _send_as_broadcast_variables(spark: SparkSession, resolved: ResolvedModel) -> BroadcastModel:
    block_bytes = min(max(resolved.size // USUAL_MAX_BLOCKS, MIN_BLOCK_BYTES), MAX_BLOCK_BYTES)

    def broadcast_block(name: str, offset: int) -> Broadcast[bytes]:
        with (resolved.folder / name).open("rb") as file:
            file.seek(offset)
            return spark.sparkContext.broadcast(file.read(block_bytes))

    # The JVM compresses a block in the thread that broadcasts it, and that takes most of the time.
    with ThreadPoolExecutor(SENDING_THREADS) as pool:
        results_by_file = {}
        for name in resolved.files:
            offsets = range(0, (resolved.folder / name).stat().st_size, block_bytes)
            results_by_file[name] = pool.map(broadcast_block, repeat(name), offsets)
        blocks_by_file = {name: list(results) for name, results in results_by_file.items()}
    return _ModelInBroadcastVariables(resolved.fingerprint, resolved.size, sources=blocks_by_file)


def _send_as_artifacts(spark: SparkSession, resolved: ResolvedModel) -> BroadcastModel:
    # All artifacts of a session share a folder, so each file is uploaded through a link that has a unique name.
    artifact_names = {
        name: f"sparkhf-{resolved.fingerprint[:24]}-{number}" for number, name in enumerate(resolved.files)
    }
    with tempfile.TemporaryDirectory() as link_folder:
        links = []
        for name, artifact_name in artifact_names.items():
            link = Path(link_folder, artifact_name)
            link.symlink_to((resolved.folder / name).resolve())
            links.append(str(link))
        try:
            spark.addArtifacts(*links, file=True)
        except PySparkException as error:
            raise UsageError(
                f'The Spark Connect server does not take the model\'s files: {first_line(error)} Set "work_dir" to a '
                "folder that this process and the executors share, such as a Volume."
            ) from error
    return _ModelInArtifacts(resolved.fingerprint, resolved.size, sources=artifact_names)


def _send_through_folder(spark: SparkSession, resolved: ResolvedModel, work_dir: Any) -> BroadcastModel:
    """Copies the model's files into `work_dir`.

    The copy is never deleted, because a UDF may be run at any later time. Later sessions use it too.
    """
    with shared_folder(spark, work_dir) as shared:
        model_folder = shared / f"model-{resolved.fingerprint[:24]}"
        shared_paths = {name: model_folder / name for name in resolved.files}
        for name, shared_path in shared_paths.items():
            _copy_unless_present(resolved.folder / name, shared_path)
    return BroadcastModel(resolved.fingerprint, resolved.size, sources=shared_paths)


def _copy_unless_present(source: Path, target: SharedPath) -> None:
    """Copies a file, unless `target` exists and has the same size. No reader ever sees a partial copy."""
    if file_size(target) == source.stat().st_size:
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with writing_file(target) as local_file:
        shutil.copyfile(source, local_file)
