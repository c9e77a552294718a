"""Opens the folder that the driver and the executors share, which the setting "work_dir" names."""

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
from sparkhf.spark.cluster.executors import run_on_executors
from sparkhf.spark.cluster.resources import task_slots
from sparkhf.spark.cluster.session import is_local

DEFAULT_LOCAL_FOLDER = "sparkhf-work"


@contextmanager
def shared_folder(spark: SparkSession, asked: Any) -> Iterator[Path]:
    """Yields the absolute path of the shared folder, after checking that the driver and the executors can write there.

    `asked` is the value of the setting "work_dir". In local mode it may be None. A default folder is then used, and is
    removed at the end of the block if it is empty.
    """
    if asked is None and not is_local(spark):
        raise UsageError(
            'On a cluster, "work_dir" is required: a folder that the driver and all executors share, such as an NFS '
            "mount, a Volume or a path under /dbfs."
        )
    is_plain_path = isinstance(asked, str) and ":/" not in asked
    if asked is not None and not is_plain_path:
        raise UsageError('"work_dir" must be the plain path of a folder that is mounted on all nodes, and no URI.')
    folder = Path(asked or DEFAULT_LOCAL_FOLDER).expanduser().absolute()
    try:
        _check_folder_is_shared(spark, folder)
        yield folder
    finally:
        if asked is None:
            # The folder stays if it holds a checkpoint, or the files of another run.
            with suppress(OSError):
                folder.rmdir()


@contextmanager
def scratch_folder(spark: SparkSession, asked: Any, prefix: str) -> Iterator[Path]:
    """Yields a new folder inside `shared_folder(spark, asked)`, and deletes it when the block ends."""
    with shared_folder(spark, asked) as work_dir, tempfile.TemporaryDirectory(prefix=prefix, dir=work_dir) as folder:
        yield Path(folder)


def _check_folder_is_shared(spark: SparkSession, folder: Path) -> None:
    """Raises UsageError unless the driver can make a subfolder in `folder`, and every executor can write in that."""
    test_folder = folder / f"probe-{uuid.uuid4().hex}"
    try:
        test_folder.mkdir(parents=True)
    except OSError as error:
        raise UsageError(f'The driver cannot write in "work_dir" {folder}: {error.strerror}.') from None

    def try_to_write(task_number: int) -> tuple[str, str | None]:
        """Returns the executor's host name, and the reason if it could not write."""
        # The task lasts so long that no task slot takes a second, and so every executor gets a task.
        time.sleep(0.2)
        try:
            (test_folder / str(task_number)).touch()
        except OSError as error:
            return socket.gethostname(), error.strerror
        return socket.gethostname(), None

    try:
        outcomes = run_on_executors(spark, try_to_write, tasks=task_slots(spark))
    finally:
        shutil.rmtree(test_folder, ignore_errors=True)
    for host, problem in outcomes:
        if problem:
            raise UsageError(
                f'An executor on {host} cannot see or write in "work_dir" {folder} ({problem}). It must be one folder '
                "that the driver and all executors share."
            )
