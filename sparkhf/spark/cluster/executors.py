"""Runs small Python functions on the executors, and sends sparkhf's code to them."""

import json
import sys
import tempfile
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakSet

from pyspark.errors import PySparkException
from pyspark.sql import SparkSession
from pyspark.sql.functions import udf

from sparkhf.spark.cluster.connect import is_remote

# The Spark contexts and the Spark Connect sessions that `send_code` has dealt with.
_contexts_with_code: WeakSet[Any] = WeakSet()


def run_on_executors(spark: SparkSession, task_function: Callable[[int], Any], tasks: int = 1) -> list[Any]:
    """Calls `task_function` with the task's number in each of `tasks` Spark tasks, and returns the results.

    The results travel as JSON, so a tuple comes back as a list.
    """

    def as_json(task_number: int) -> str:
        return json.dumps(task_function(task_number))

    if is_remote(spark):
        task_numbers = spark.range(0, tasks, step=1, numPartitions=tasks)
        rows = task_numbers.select(udf(as_json, "string", useArrow=False)("id")).collect()
        results = [result for (result,) in rows]
    else:
        results = spark.sparkContext.parallelize(range(tasks), numSlices=tasks).map(as_json).collect()
    return [json.loads(result) for result in results]


def send_code(spark: SparkSession) -> None:
    """Makes the executors run the driver's version of sparkhf, whether or not they have it installed."""
    context = spark if is_remote(spark) else spark.sparkContext
    if context in _contexts_with_code:
        return
    if is_remote(spark):
        # A platform that takes no artifacts installs libraries on all nodes.
        with suppress(PySparkException):
            archive_path, _ = _zip_package()
            spark.addArtifacts(archive_path, pyfile=True)
    elif not _workers_use_driver_python(spark):
        archive_path, _ = _zip_package()
        spark.sparkContext.addPyFile(archive_path)
    _contexts_with_code.add(context)


def _workers_use_driver_python(spark: SparkSession) -> bool:
    """Returns whether the Python workers run on this machine, and with the interpreter of this process."""
    context = spark.sparkContext
    return str(context.master).startswith("local") and context.pythonExec == sys.executable


@cache
def _zip_package() -> tuple[str, tempfile.TemporaryDirectory[str] | None]:
    """Returns the path of a zip file of sparkhf, and the temporary folder that it is in, if any.

    The folder is returned so that the cache keeps it from being deleted until this process ends.
    """
    package = Path(__file__).parents[2]
    if not package.is_dir():
        # The package came by --py-files, so its parent is a zip file already.
        return str(package.parent), None
    folder = tempfile.TemporaryDirectory(prefix="sparkhf-code-")
    archive_path = Path(folder.name, "sparkhf-code.zip")
    with zipfile.ZipFile(archive_path, "w", strict_timestamps=False) as archive:
        for file in package.rglob("*"):
            if file.suffix in (".py", ".txt"):
                archive.write(file, file.relative_to(package.parent))
    return str(archive_path), folder
