"""A model's files on their way to the nodes: sent once a session, and written out once a node."""

import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from sparkhf.engine.runtime import node_cache
from sparkhf.errors import UsageError, first_line
from sparkhf.models import ResolvedModel
from sparkhf.spark.cluster import compat
from sparkhf.spark.cluster.connect import is_remote
from sparkhf.spark.cluster.work_dir import shared_folder

BLOCK_BYTES = 64 << 20


@dataclass(frozen=True)
class BroadcastModel:
    """Pickles to a few bytes a piece."""

    fingerprint: str
    size: int
    blocks: dict[str, Any]  # for each file, where it is to be had

    def stage(self) -> Path:
        return node_cache.get_or_create(f"files-{self.fingerprint}", self._write)

    def _write(self, folder: Path) -> None:
        for name, source in self.blocks.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            self._fetch(source, folder / name)

    def _fetch(self, source: Any, target: Path) -> None:
        """From a path that all nodes share."""
        shutil.copyfile(source, target)


class _Broadcasts(BroadcastModel):
    def _fetch(self, source: Any, target: Path) -> None:
        with target.open("wb") as file:
            for block in source:
                file.write(block.value)
                compat.release_value(block)


class _Artifacts(BroadcastModel):
    def _fetch(self, source: Any, target: Path) -> None:
        from pyspark import SparkFiles

        shutil.copyfile(Path(SparkFiles.getRootDirectory(), source), target)


_shipped: WeakKeyDictionary[Any, dict[str, BroadcastModel]] = WeakKeyDictionary()


def broadcast_model(spark: SparkSession, resolved: ResolvedModel, work_dir: Any = None) -> BroadcastModel:
    """As broadcasts. Spark Connect has none, and there they go through `work_dir`, or else as session artifacts."""
    if is_remote(spark) and work_dir is not None:
        return _through_folder(spark, resolved, work_dir)
    shipped = _shipped.setdefault(spark if is_remote(spark) else spark.sparkContext, {})
    if resolved.fingerprint not in shipped:
        shipped[resolved.fingerprint] = (_as_artifacts if is_remote(spark) else _as_broadcasts)(spark, resolved)
    return shipped[resolved.fingerprint]


@contextmanager
def temporary_broadcast(spark: SparkSession, resolved: ResolvedModel) -> Iterator[BroadcastModel]:
    """For a model that is scored once. After an error, Spark's own cleaner takes the pieces."""
    yield (broadcast := _as_broadcasts(spark, resolved))
    for blocks in broadcast.blocks.values():
        for block in blocks:
            block.destroy()


def _as_broadcasts(spark: SparkSession, resolved: ResolvedModel) -> BroadcastModel:
    blocks = {}
    for name in resolved.files:
        with (resolved.folder / name).open("rb") as file:
            blocks[name] = [spark.sparkContext.broadcast(block) for block in iter(lambda: file.read(BLOCK_BYTES), b"")]
    return _Broadcasts(resolved.fingerprint, resolved.size, blocks)


def _as_artifacts(spark: SparkSession, resolved: ResolvedModel) -> BroadcastModel:
    # A session's artifacts share one folder.
    names = {name: f"sparkhf-{resolved.fingerprint[:24]}-{number}" for number, name in enumerate(resolved.files)}
    with tempfile.TemporaryDirectory() as links:
        for name, own in names.items():
            Path(links, own).symlink_to((resolved.folder / name).resolve())
        try:
            spark.addArtifacts(*(str(Path(links, own)) for own in names.values()), file=True)
        except PySparkException as error:
            raise UsageError(
                f'The Spark Connect server does not take the model\'s files: {first_line(error)} Set "work_dir" to a '
                "folder that this process and the executors share, such as a Volume."
            ) from error
    return _Artifacts(resolved.fingerprint, resolved.size, names)


def _through_folder(spark: SparkSession, resolved: ResolvedModel, work_dir: Any) -> BroadcastModel:
    """The copy stays, since a UDF may be run at any later time, and serves later sessions too."""
    with shared_folder(spark, work_dir) as shared:
        paths = {name: shared / f"model-{resolved.fingerprint[:24]}" / name for name in resolved.files}
        for name, path in paths.items():
            is_whole = path.exists() and path.stat().st_size == (resolved.folder / name).stat().st_size
            if not is_whole:
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(resolved.folder / name, path.with_name(f".{uuid.uuid4().hex}.partial")).replace(path)
    return BroadcastModel(resolved.fingerprint, resolved.size, paths)
