"""Runs small Python functions on the executors, and sends sparkhf's code to them."""

import json
import shutil
import sys
import tempfile
import uuid
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

from pyspark.errors import PySparkException
from pyspark.sql import SparkSession
from pyspark.sql.functions import udf

from sparkhf.spark.cluster import compat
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
        with suppress(PySparkException), tempfile.TemporaryDirectory() as folder:
            spark.addArtifacts(str(_zip_package(Path(folder))), pyfile=True)
    elif not _workers_use_driver_python(spark):
        # An executor that starts later fetches every file of the context, also those of a notebook that has closed.
        archive = _zip_package(compat.temporary_folder(spark))
        spark.sparkContext.addPyFile(str(archive))
        # Spark reuses a worker only for tasks with equal variables. Another notebook's may have imported its version.
        spark.sparkContext.environment["SPARKHF_CODE"] = archive.name
    _contexts_with_code.add(context)


def _workers_use_driver_python(spark: SparkSession) -> bool:
    """Returns whether the Python workers run on this machine, and with the interpreter of this process."""
    context = spark.sparkContext
    return str(context.master).startswith("local") and context.pythonExec == sys.executable


def _zip_package(folder: Path) -> Path:
    """Writes sparkhf's code to a zip file in the folder, and returns its path.

    The name is a new one each time, because a context that several processes share takes each name only once.
    """
    package = Path(__file__).parents[2]
    archive_path = folder / f"sparkhf-code-{uuid.uuid4().hex[:12]}.zip"
    if not package.is_dir():
        # The package came by --py-files, so its parent is a zip file already.
        return shutil.copyfile(package.parent, archive_path)
    with zipfile.ZipFile(archive_path, "w", strict_timestamps=False) as archive:
        for file in package.rglob("*"):
            if file.suffix in (".py", ".txt"):
                archive.write(file, file.relative_to(package.parent))
    return archive_path
