"""Opens the folder that the driver and the executors share, which the setting "work_dir" names."""

import re
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from py4j.protocol import Py4JError
from pyarrow.fs import LocalFileSystem
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from sparkhf.distributed.shared_paths import ObjectPath, SharedPath, Store, remove_tree
from sparkhf.distributed.stores import is_uri, open_store
from sparkhf.engine.runtime import node_cache
from sparkhf.errors import UsageError, first_line, without_password
from sparkhf.spark.cluster.executors import run_on_executors
from sparkhf.spark.cluster.file_systems import file_system
from sparkhf.spark.cluster.resources import present_slots
from sparkhf.spark.cluster.session import is_local

DEFAULT_LOCAL_FOLDER = "sparkhf-work"


@contextmanager
def shared_folder(spark: SparkSession, asked: Any) -> Iterator[SharedPath]:
    """Yields the shared folder, after checking that the driver and the executors can write there.

    `asked` is the value of the setting "work_dir", a path or a URI. In local mode it may be None. A default folder is
    then used, and is removed at the end of the block if it is empty.
    """
    if asked is None and not is_local(spark):
        raise UsageError(
            'On a cluster, "work_dir" is required: a folder that the driver and all executors share, such as '
            "s3a://bucket/work, an NFS mount or a Volume."
        )
    if not isinstance(asked, str | None):
        raise UsageError('"work_dir" must be the path or the URI of a folder that all nodes share.')
    folder = _open_folder(spark, asked or DEFAULT_LOCAL_FOLDER)
    try:
        _check_folder_is_shared(spark, folder)
        yield folder
    finally:
        if isinstance(folder, ObjectPath):
            _remove_local_copies(spark, folder.store.copy_prefix)
        if asked is None:
            # The folder stays if it holds a checkpoint, or the files of another run.
            with suppress(OSError):
                folder.rmdir()


@contextmanager
def scratch_folder(spark: SparkSession, asked: Any, prefix: str) -> Iterator[SharedPath]:
    """Yields a new folder inside `shared_folder(spark, asked)`, and deletes it when the block ends."""
    with shared_folder(spark, asked) as work_dir:
        folder = work_dir / f"{prefix}{uuid.uuid4().hex}"
        folder.mkdir()
        try:
            yield folder
        finally:
            remove_tree(folder)


def _open_folder(spark: SparkSession, reference: str) -> SharedPath:
    reference = re.sub("^file:/+", "/", reference)
    if without_password(reference) != reference:
        raise UsageError('"work_dir" must hold no password. Give the keys in Spark\'s settings, or through a role.')
    try:
        if not is_uri(reference):
            return _open_mounted_folder(Path(reference).expanduser().absolute())
        uri = reference.rstrip("/")
        return ObjectPath(Store(uri, *open_store(uri, file_system(spark).hadoop_setting)))
    except (OSError, ValueError) as error:
        raise UsageError(f'The driver cannot write in "work_dir" {reference}: {_describe(error)}.') from None


def _open_mounted_folder(folder: Path) -> SharedPath:
    """Returns the folder itself if it can do all that a local disk does, and otherwise opens it as an object store."""
    test_file = folder / f"probe-{uuid.uuid4().hex}"
    renamed_file = test_file.with_suffix(".renamed")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        test_file.write_bytes(b"probe")
        is_like_a_disk = _succeeds(partial(test_file.chmod, 0o644)) and _succeeds(partial(_edit_in_place, test_file))
        renames = _succeeds(partial(test_file.replace, renamed_file))
    finally:
        test_file.unlink(missing_ok=True)
        renamed_file.unlink(missing_ok=True)
    if is_like_a_disk and renames:
        return folder
    return ObjectPath(Store(str(folder), LocalFileSystem(), str(folder), renames))


def _edit_in_place(file: Path) -> None:
    with file.open("r+b") as stream:
        stream.seek(1)
        stream.write(b"R")


def _succeeds(operation: Callable[[], Any]) -> bool:
    try:
        operation()
    except OSError:
        return False
    return True


def _describe(error: Exception) -> str:
    return getattr(error, "strerror", None) or first_line(error).rstrip(".")


def _check_folder_is_shared(spark: SparkSession, folder: SharedPath) -> None:
    """Raises UsageError unless the driver can make a subfolder in `folder`, and every executor can write in that."""
    test_folder = folder / f"probe-{uuid.uuid4().hex}"
    try:
        test_folder.mkdir(parents=True)
    except OSError as error:
        raise UsageError(f'The driver cannot write in "work_dir" {folder}: {_describe(error)}.') from None

    def try_to_write(task_number: int) -> tuple[str, str | None]:
        """Returns the executor's host name, and the reason if it could not write."""
        try:
            (test_folder / str(task_number)).touch()
        except OSError as error:
            return socket.gethostname(), _describe(error)
        return socket.gethostname(), None

    try:
        outcomes = _run_on_every_executor(spark, try_to_write)
    finally:
        remove_tree(test_folder)
    for host, problem in outcomes:
        if problem:
            raise UsageError(
                f'An executor on {host} cannot see or write in "work_dir" {folder} ({problem}). It must be one folder '
                "that the driver and all executors share."
            )


def _remove_local_copies(spark: SparkSession, prefix: str) -> None:
    """Deletes what the nodes have downloaded from a store. A node that is missed deletes it after a week."""
    node_cache.remove_all(prefix)
    if not is_local(spark):
        with suppress(PySparkException, Py4JError):
            _run_on_every_executor(spark, lambda _: node_cache.remove_all(prefix))


def _run_on_every_executor(spark: SparkSession, task_function: Callable[[int], Any]) -> list[Any]:
    def wait_and_run(task_number: int) -> Any:
        # The task lasts so long that no task slot takes a second, and so every executor gets a task.
        time.sleep(0.2)
        return task_function(task_number)

    return run_on_executors(spark, wait_and_run, tasks=present_slots(spark))
