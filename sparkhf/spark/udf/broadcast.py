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
from sparkhf.models import Bundle
from sparkhf.spark.cluster import compat
from sparkhf.spark.cluster.connect import is_remote
from sparkhf.spark.cluster.work_dir import shared_folder

PIECE_BYTES = 64 << 20


@dataclass(frozen=True)
class Shipment:
    """Pickles to a few bytes a piece."""

    fingerprint: str
    size: int
    pieces: dict[str, Any]  # for each file, where it is to be had

    def stage(self) -> Path:
        return node_cache.ensure(f"files-{self.fingerprint}", self._write)

    def _write(self, folder: Path) -> None:
        for name, source in self.pieces.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            self._fetch(source, folder / name)

    def _fetch(self, source: Any, target: Path) -> None:
        """From a path that all nodes share."""
        shutil.copyfile(source, target)


class _Broadcasts(Shipment):
    def _fetch(self, source: Any, target: Path) -> None:
        with target.open("wb") as file:
            for piece in source:
                file.write(piece.value)
                compat.release_value(piece)


class _Artifacts(Shipment):
    def _fetch(self, source: Any, target: Path) -> None:
        from pyspark import SparkFiles

        shutil.copyfile(Path(SparkFiles.getRootDirectory(), source), target)


_shipped: WeakKeyDictionary[Any, dict[str, Shipment]] = WeakKeyDictionary()


def ship(spark: SparkSession, bundle: Bundle, work_dir: Any = None) -> Shipment:
    """As broadcasts. Spark Connect has none, and there they go through `work_dir`, or else as session artifacts."""
    if is_remote(spark) and work_dir is not None:
        return _through_folder(spark, bundle, work_dir)
    shipped = _shipped.setdefault(spark if is_remote(spark) else spark.sparkContext, {})
    if bundle.fingerprint not in shipped:
        shipped[bundle.fingerprint] = (_as_artifacts if is_remote(spark) else _as_broadcasts)(spark, bundle)
    return shipped[bundle.fingerprint]


@contextmanager
def shipped_briefly(spark: SparkSession, bundle: Bundle) -> Iterator[Shipment]:
    """For a model that is scored once. After an error, Spark's own cleaner takes the pieces."""
    yield (shipment := _as_broadcasts(spark, bundle))
    for pieces in shipment.pieces.values():
        for piece in pieces:
            piece.destroy()


def _as_broadcasts(spark: SparkSession, bundle: Bundle) -> Shipment:
    pieces = {}
    for name in bundle.files:
        with (bundle.folder / name).open("rb") as file:
            pieces[name] = [spark.sparkContext.broadcast(piece) for piece in iter(lambda: file.read(PIECE_BYTES), b"")]
    return _Broadcasts(bundle.fingerprint, bundle.size, pieces)


def _as_artifacts(spark: SparkSession, bundle: Bundle) -> Shipment:
    # A session's artifacts share one folder.
    names = {name: f"sparkhf-{bundle.fingerprint[:24]}-{number}" for number, name in enumerate(bundle.files)}
    with tempfile.TemporaryDirectory() as links:
        for name, own in names.items():
            Path(links, own).symlink_to((bundle.folder / name).resolve())
        try:
            spark.addArtifacts(*(str(Path(links, own)) for own in names.values()), file=True)
        except PySparkException as error:
            raise UsageError(
                f'The Spark Connect server does not take the model\'s files: {first_line(error)} Set "work_dir" to a '
                "folder that this process and the executors share, such as a Volume."
            ) from error
    return _Artifacts(bundle.fingerprint, bundle.size, names)


def _through_folder(spark: SparkSession, bundle: Bundle, work_dir: Any) -> Shipment:
    """The copy stays, since a UDF may be run at any later time, and serves later sessions too."""
    with shared_folder(spark, work_dir) as shared:
        paths = {name: shared / f"model-{bundle.fingerprint[:24]}" / name for name in bundle.files}
        for name, path in paths.items():
            is_whole = path.exists() and path.stat().st_size == (bundle.folder / name).stat().st_size
            if not is_whole:
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(bundle.folder / name, path.with_name(f".{uuid.uuid4().hex}.partial")).replace(path)
    return Shipment(bundle.fingerprint, bundle.size, paths)
