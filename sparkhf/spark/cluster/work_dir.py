"""The folder that the driver and the executors share."""

import shutil
import socket
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pyspark.sql import SparkSession

from sparkhf.errors import UsageError
from sparkhf.spark.cluster.executors import on_executors
from sparkhf.spark.cluster.resources import task_slots
from sparkhf.spark.cluster.session import is_local

LOCAL_DEFAULT = "sparkhf-work"


@contextmanager
def shared_folder(spark: SparkSession, asked: Any) -> Iterator[Path]:
    """The setting "work_dir", once the executors have read and written there."""
    if asked is None and not is_local(spark):
        raise UsageError(
            'On a cluster, "work_dir" is required: a folder that the driver and all executors share, such as an NFS '
            "mount, a Volume or a path under /dbfs."
        )
    if asked is not None and (not isinstance(asked, str) or ":/" in asked):
        raise UsageError('"work_dir" must be the plain path of a folder that is mounted on all nodes, and no URI.')
    folder = Path(asked or LOCAL_DEFAULT).expanduser().absolute()
    try:
        _probe(spark, folder)
        yield folder
    finally:
        if asked is None:
            with suppress(OSError):  # it holds a checkpoint, or another run
                folder.rmdir()


@contextmanager
def scratch_folder(spark: SparkSession, asked: Any, prefix: str) -> Iterator[Path]:
    """A new folder in "work_dir", which lasts while the block runs."""
    with shared_folder(spark, asked) as shared, tempfile.TemporaryDirectory(prefix=prefix, dir=shared) as folder:
        yield Path(folder)


def _probe(spark: SparkSession, folder: Path) -> None:
    probe = folder / f"probe-{uuid.uuid4().hex}"
    try:
        probe.mkdir(parents=True)
    except OSError as error:
        raise UsageError(f'The driver cannot write in "work_dir" {folder}: {error.strerror}.') from None

    def answer(number: int) -> tuple[str, str | None]:
        # Long enough that no slot takes two, and so every executor gets one.
        time.sleep(0.2)
        try:
            (probe / str(number)).touch()
        except OSError as error:
            return socket.gethostname(), error.strerror
        return socket.gethostname(), None

    try:
        answers = on_executors(spark, answer, task_slots(spark))
    finally:
        shutil.rmtree(probe, ignore_errors=True)
    for host, problem in answers:
        if problem:
            raise UsageError(
                f'An executor on {host} cannot see or write in "work_dir" {folder} ({problem}). It must be one folder '
                "that the driver and all executors share."
            )
