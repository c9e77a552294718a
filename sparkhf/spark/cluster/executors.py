"""Small errands on the executors, and getting sparkhf's own code there."""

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

_have_the_code: WeakSet[Any] = WeakSet()


def on_executors(spark: SparkSession, task_function: Callable[[int], Any], tasks: int = 1) -> list[Any]:
    """What `task_function` returns in each task, by way of JSON. It gets the task's number."""

    def as_json(number: int) -> str:
        return json.dumps(task_function(number))

    if not is_remote(spark):
        return list(map(json.loads, spark.sparkContext.parallelize(range(tasks), tasks).map(as_json).collect()))
    rows = spark.range(0, tasks, 1, tasks).select(udf(as_json, "string", useArrow=False)("id")).collect()
    return [json.loads(answer) for (answer,) in rows]


def send_code(spark: SparkSession) -> None:
    """Executors then run the driver's version of sparkhf, whether or not they have one."""
    owner = spark if is_remote(spark) else spark.sparkContext
    if owner in _have_the_code:
        return
    if is_remote(spark):
        with suppress(PySparkException):  # A platform that takes no artifacts installs libraries on all nodes.
            spark.addArtifacts(_zipped()[0], pyfile=True)
    elif not (str(spark.sparkContext.master).startswith("local") and spark.sparkContext.pythonExec == sys.executable):
        spark.sparkContext.addPyFile(_zipped()[0])
    _have_the_code.add(owner)


@cache
def _zipped() -> tuple[str, Any]:
    """The file, and its folder, which lasts as long as this process."""
    package = Path(__file__).parents[2]
    folder = tempfile.TemporaryDirectory(prefix="sparkhf-code-")
    if not package.is_dir():  # it came by --py-files
        return str(package.parent), None
    with zipfile.ZipFile(path := Path(folder.name, "sparkhf-code.zip"), "w", strict_timestamps=False) as archive:
        for file in package.rglob("*"):
            if file.suffix in (".py", ".txt"):
                archive.write(file, file.relative_to(package.parent))
    return str(path), folder
