"""The Spark session, and what it must have."""

import os
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pyspark
from pyspark import SparkConf
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from sparkhf.errors import UsageError
from sparkhf.spark.cluster import compat, delta_jars
from sparkhf.spark.cluster.connect import is_remote
from sparkhf.spark.cluster.executors import send_code

EXTENSIONS = "spark.sql.extensions"
DELTA_SETTINGS = {
    EXTENSIONS: "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
}
# Delta reads a table's log in 50 tasks, which on one machine takes ten seconds for each table.
SNAPSHOT_TASKS = "spark.databricks.delta.snapshotPartitions"
# A Python worker sends nothing until this many bytes wait. At Spark's 64 KB, `.show(5)` waits for a thousand rows.
PROMPT_RESULTS = {"spark.sql.execution.pandas.udf.buffer.size": "256"}


def spark_session(conf: Mapping[str, str] | None = None) -> SparkSession:
    """The active session, else a new one with Delta: local, unless spark-submit or `conf` names a master.

    `conf` holds Spark settings for a new session.
    """
    return session_with(conf or {}, defaults={})


def session_with(conf: Mapping[str, str], defaults: Mapping[str, str]) -> SparkSession:
    """`conf` beats what spark-submit was given, and that beats `defaults`."""
    # The active session belongs to one thread; a notebook's other threads find it as the default one.
    spark = SparkSession.getActiveSession() or (
        SparkSession.builder.getOrCreate() if compat.has_default_session() else None
    )
    if spark is None and ("spark.remote" in conf or "SPARK_REMOTE" in os.environ):
        spark = SparkSession.builder.config(map={**conf}).getOrCreate()
    spark = spark or _new_session(conf, defaults)
    with suppress(PySparkException):  # serverless Databricks lets few settings be read or changed
        for name, value in PROMPT_RESULTS.items():
            if spark.conf.get(name, None) is None:
                spark.conf.set(name, value)
    send_code(spark)
    return spark


def _new_session(conf: Mapping[str, str], defaults: Mapping[str, str]) -> SparkSession:
    own_jars = compat.spark_home() / "jars"
    launch = dict(conf)
    # Under spark-submit the JVM is up already, and its class path can no longer change.
    if not compat.is_jvm_running():
        _require_java(own_jars.parent)
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        if "ipykernel" in sys.modules:  # Spark's bar would draw over a job's, on the same line of the cell
            launch.setdefault("spark.ui.showConsoleProgress", "false")
        named = launch.get("spark.jars", "") + launch.get("spark.jars.packages", "")
        if not any(own_jars.glob("*delta-spark*.jar")) and "delta-spark" not in named:
            fetched = delta_jars.fetch(Path.home() / ".cache/sparkhf" / pyspark.__version__, pyspark.__version__)
            launch["spark.jars"] = ",".join(filter(None, [launch.get("spark.jars"), *map(str, fetched)]))
    compat.start_jvm(launch)

    settings = {**defaults, **dict(SparkConf().getAll()), **conf}
    if _has_delta_classes():
        extensions = dict.fromkeys([*settings.get(EXTENSIONS, "").split(","), DELTA_SETTINGS[EXTENSIONS]])
        settings = {**DELTA_SETTINGS, **settings, EXTENSIONS: ",".join(filter(None, extensions))}
    spark = SparkSession.builder.config(map={**settings}).getOrCreate()
    if is_local(spark) and SNAPSHOT_TASKS not in settings:
        spark.conf.set(SNAPSHOT_TASKS, str(min(spark.sparkContext.defaultParallelism, 4)))
    if not is_local(spark):
        # Executors elsewhere have a Spark of their own, without the JARs that were added to this one.
        for jar in delta_jars.listed(own_jars):
            compat.java_context(spark).addJar(jar.as_uri())
    return spark


def _require_java(spark_home: Path) -> None:
    if not (os.environ.get("JAVA_HOME") or shutil.which("java") or (spark_home / "conf/spark-env.sh").exists()):
        raise UsageError(
            "Spark needs Java 17 or 21. Install it (apt-get install openjdk-17-jre-headless), or set JAVA_HOME."
        )


def _has_delta_classes() -> bool:
    loader = compat.jvm().Thread.currentThread().getContextClassLoader()
    return loader.getResource(DELTA_SETTINGS[EXTENSIONS].replace(".", "/") + ".class") is not None


def require_delta(spark: SparkSession) -> None:
    if "DATABRICKS_RUNTIME_VERSION" in os.environ:
        return
    flags = (
        []
        if is_remote(spark) or _has_delta_classes()
        else [f"--packages {':'.join(delta_jars.candidates(spark.version)[0])}"]
    )
    if DELTA_SETTINGS[EXTENSIONS] not in (spark.conf.get(EXTENSIONS, None) or ""):
        flags += [f"--conf {name}={value}" for name, value in DELTA_SETTINGS.items()]
    if flags:
        where = "the Connect server's start" if is_remote(spark) else "spark-submit, before the job's file"
        own = "" if is_remote(spark) else " In Python, start the session with sparkhf.spark_session()."
        raise UsageError(f"This Spark has no Delta Lake. Add to {where}: {' '.join(flags)}{own}")
    if find_spec("delta") is None and not is_remote(spark):
        raise UsageError("Delta's Python package is missing. Install it: pip install --no-deps delta-spark")


def is_local(spark: SparkSession) -> bool:
    return not is_remote(spark) and compat.java_context(spark).sc().isLocal()


def stays_on_loopback(spark: SparkSession) -> bool:
    """Whether the master is `local` or `local-cluster`."""
    return str(spark.sparkContext.master).startswith("local")


def allocates_dynamically(spark: SparkSession) -> bool:
    return (cluster_setting(spark, "spark.dynamicAllocation.enabled") or "").lower() == "true" and not is_local(spark)


def cluster_setting(spark: SparkSession, name: str) -> str | None:
    if not is_remote(spark):
        return compat.context_setting(spark, name)
    with suppress(PySparkException):
        return spark.conf.get(name, None)
    return None
