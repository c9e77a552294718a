"""Finds or starts the Spark session, sets it up for Delta Lake, and tells what sort of cluster it runs on."""

import os
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pyspark
from py4j.protocol import Py4JJavaError
from pyspark import SparkConf
from pyspark.errors import ParseException, PySparkException
from pyspark.sql import SparkSession

from sparkhf.errors import UsageError
from sparkhf.spark.cluster import compat, delta_jars
from sparkhf.spark.cluster.connect import is_remote
from sparkhf.spark.cluster.executors import send_code
from sparkhf.spark.cluster.start_up import JVM_OPTIONS

EXTENSIONS_SETTING = "spark.sql.extensions"
DELTA_EXTENSION = "io.delta.sql.DeltaSparkSessionExtension"
DELTA_SETTINGS = {
    EXTENSIONS_SETTING: DELTA_EXTENSION,
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
}
# By default Delta reads a table's log in 50 tasks, which on a single machine takes ten seconds for each table.
SNAPSHOT_PARTITIONS_SETTING = "spark.databricks.delta.snapshotPartitions"
# A Python worker sends nothing until this many bytes wait. At Spark's 64 KB, `.show(5)` waits for a thousand rows.
UDF_BUFFER_SETTING = "spark.sql.execution.pandas.udf.buffer.size"
UDF_BUFFER_BYTES = "256"
QUICK_START_DEFAULTS = {
    # A job's queries need more generated classes than the 100 that Spark keeps, so each run would compile them again.
    "spark.sql.codegen.cache.maxEntries": "1000",
    # Spark 4 otherwise gives each session a class loader, and so compiles all again in the clone that a MERGE runs in.
    "spark.sql.artifact.isolation.enabled": "false",
}
# Spark's UI and event log show the job's command line, unless it matches. This adds --api-key to Spark's own pattern.
REDACTION_DEFAULTS = {"spark.redaction.regex": "(?i)secret|password|token|access[.]?key|api.key"}


def spark_session(conf: Mapping[str, str] | None = None) -> SparkSession:
    """Returns the active Spark session, or starts a session that has Delta Lake.

    A new session is local, unless spark-submit or `conf` names a master. If "spark.remote" or SPARK_REMOTE is set, it
    connects to that Spark Connect server instead. In every case, the executors get this process's version of sparkhf.

    Args:
        conf: Spark settings for a new session, which override those of spark-submit. They are ignored if a session
            is running already.

    Returns:
        The session, which sparkhf's jobs and UDFs then use too.

    Raises:
        UsageError: Java is not installed, or Delta's JARs cannot be fetched. The message names the cure.

    Example:
        >>> spark = sparkhf.spark_session({"spark.driver.memory": "8g"})
        >>> reviews = spark.read.format("delta").load("./reviews")
    """
    return get_or_start_session(conf or {}, defaults={})


def get_or_start_session(conf: Mapping[str, str], defaults: Mapping[str, str]) -> SparkSession:
    """Returns the running session, or starts a new session with these settings.

    `conf` overrides the settings that spark-submit was given, and those override `defaults`.
    """
    spark = SparkSession.getActiveSession()
    # A session is active only in its thread. A notebook's other threads find it as the default session.
    if spark is None and compat.has_default_session():
        spark = SparkSession.builder.getOrCreate()
    if spark is None and _has_databricks_connect():
        spark = import_module("databricks.connect").DatabricksSession.builder.getOrCreate()
    if spark is None and ("spark.remote" in conf or "SPARK_REMOTE" in os.environ):
        spark = SparkSession.builder.config(map={**conf}).getOrCreate()
    if spark is None:
        spark = _start_classic_session(conf, defaults)
    # Serverless Databricks lets few settings be read or changed.
    with suppress(PySparkException):
        if spark.conf.get(UDF_BUFFER_SETTING, None) is None:
            spark.conf.set(UDF_BUFFER_SETTING, UDF_BUFFER_BYTES)
    send_code(spark)
    return spark


def _has_databricks_connect() -> bool:
    """Returns whether this PySpark is Databricks Connect's, which starts its own kind of session and no other."""
    return find_spec("databricks") is not None and find_spec("databricks.connect") is not None


def _start_classic_session(conf: Mapping[str, str], defaults: Mapping[str, str]) -> SparkSession:
    """Starts a session that is not of Spark Connect, with Delta turned on if the JVM has its classes."""
    spark_home = compat.spark_home()
    # Under spark-submit the JVM is up already, and its class path can no longer change.
    jvm_conf = conf if compat.is_jvm_running() else _prepare_jvm_launch(conf, spark_home)
    compat.start_jvm(jvm_conf)

    settings = {**QUICK_START_DEFAULTS, **REDACTION_DEFAULTS, **defaults, **dict(SparkConf().getAll()), **conf}
    if _has_delta_classes():
        settings = _add_delta_settings(settings)
    spark = SparkSession.builder.config(map={**settings}).getOrCreate()
    if not is_local(spark):
        # Executors on other nodes have a separate Spark, without the JARs that were added to the driver's.
        for jar in delta_jars.list_fetched_jars(spark_home / "jars"):
            compat.java_context(spark).addJar(jar.as_uri())
    elif SNAPSHOT_PARTITIONS_SETTING not in settings:
        spark.conf.set(SNAPSHOT_PARTITIONS_SETTING, str(min(spark.sparkContext.defaultParallelism, 4)))
    return spark


def _prepare_jvm_launch(conf: Mapping[str, str], spark_home: Path) -> dict[str, str]:
    """Checks for Java, chooses the workers' Python and fetches Delta if need be. Returns the JVM's settings."""
    _require_java(spark_home)
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    os.environ.setdefault("SPARK_SUBMIT_OPTS", JVM_OPTIONS)
    jvm_conf = dict(conf)
    if "ipykernel" in sys.modules:
        # In a notebook, Spark's progress bar would draw over a job's, on the same line of the cell.
        jvm_conf.setdefault("spark.ui.showConsoleProgress", "false")
    is_delta_installed = any((spark_home / "jars").glob("*delta-spark*.jar"))
    is_delta_requested = "delta-spark" in conf.get("spark.jars", "") + conf.get("spark.jars.packages", "")
    if not is_delta_installed and not is_delta_requested:
        cache_folder = Path.home() / ".cache/sparkhf" / pyspark.__version__
        fetched_jars = delta_jars.fetch(cache_folder, pyspark.__version__)
        jars = [conf.get("spark.jars"), *map(str, fetched_jars)]
        jvm_conf["spark.jars"] = ",".join(jar for jar in jars if jar)
    return jvm_conf


def _add_delta_settings(settings: Mapping[str, str]) -> dict[str, str]:
    """Returns the settings with Delta's extension after the user's, and Delta's catalog unless they name another."""
    user_extensions = settings.get(EXTENSIONS_SETTING, "").split(",")
    distinct_extensions = dict.fromkeys([*user_extensions, DELTA_EXTENSION])
    extensions = ",".join(extension for extension in distinct_extensions if extension)
    return {**DELTA_SETTINGS, **settings, EXTENSIONS_SETTING: extensions}


def _require_java(spark_home: Path) -> None:
    # Spark's launch scripts read spark-env.sh, which may set JAVA_HOME.
    may_find_java = os.environ.get("JAVA_HOME") or shutil.which("java") or (spark_home / "conf/spark-env.sh").exists()
    if not may_find_java:
        raise UsageError(
            "Spark needs Java 17 or 21. Install it (apt-get install openjdk-17-jre-headless), or set JAVA_HOME."
        )


def _has_delta_classes() -> bool:
    """Returns whether Delta is on the class path of the running JVM."""
    class_loader = compat.jvm().Thread.currentThread().getContextClassLoader()
    return class_loader.getResource(DELTA_EXTENSION.replace(".", "/") + ".class") is not None


def require_delta(spark: SparkSession) -> None:
    """Raises UsageError, with the cure, if the session cannot read and write Delta tables."""
    if "DATABRICKS_RUNTIME_VERSION" in os.environ:
        return
    flags = " ".join(_missing_delta_flags(spark))
    if flags and is_remote(spark):
        if _parses_delta_sql(spark):
            return
        raise UsageError(f"This Spark has no Delta Lake. Add to the Connect server's start: {flags}")
    if flags:
        raise UsageError(
            f"This Spark has no Delta Lake. Add to spark-submit, before the job's file: {flags} "
            "In Python, start the session with sparkhf.spark_session()."
        )
    if find_spec("delta") is None and not is_remote(spark):
        raise UsageError("Delta's Python package is missing. Install it: pip install --no-deps delta-spark")


def _parses_delta_sql(spark: SparkSession) -> bool:
    """Returns whether the server knows Delta's statements. Databricks does, and names no extension for them."""
    try:
        spark.sql("DESCRIBE HISTORY sparkhf_no_such_table LIMIT 1")
    except PySparkException as error:
        return not isinstance(error, ParseException)
    return True


def _missing_delta_flags(spark: SparkSession) -> list[str]:
    """Returns the command-line flags that Spark should have been started with for Delta, and was not."""
    flags = []
    if not is_remote(spark) and not _has_delta_classes():
        best_artifact = delta_jars.compatible_artifacts(spark.version)[0]
        flags.append(f"--packages {':'.join(best_artifact)}")
    extensions = session_setting(spark, EXTENSIONS_SETTING) or ""
    if DELTA_EXTENSION not in extensions:
        flags += [f"--conf {name}={value}" for name, value in DELTA_SETTINGS.items()]
    return flags


def is_local(spark: SparkSession) -> bool:
    """Returns whether Spark runs in local mode, in which the tasks run in the driver's JVM."""
    return not is_remote(spark) and compat.java_context(spark).sc().isLocal()


def is_single_machine(spark: SparkSession) -> bool:
    """Returns whether all executors are on the driver's machine, because the master is `local` or `local-cluster`."""
    return str(spark.sparkContext.master).startswith("local")


def allocates_dynamically(spark: SparkSession) -> bool:
    """Returns whether Spark adds and removes executors by dynamic allocation, which it never does in local mode."""
    enabled = cluster_setting(spark, "spark.dynamicAllocation.enabled") or ""
    return enabled.lower() == "true" and not is_local(spark)


def cluster_setting(spark: SparkSession, name: str) -> str | None:
    """Returns a setting that the cluster was started with, or None if it is not set or a Connect server hides it."""
    if not is_remote(spark):
        return compat.context_setting(spark, name)
    with suppress(PySparkException):
        return spark.conf.get(name, None)
    return None


def session_setting(spark: SparkSession, name: str) -> str | None:
    """Returns a setting of the session, which may be its default, or None if it is not set or the server hides it."""
    # Given a default, Spark would return that in place of its own. For a setting that it does not know, it raises.
    with suppress(PySparkException, Py4JJavaError):
        return spark.conf.get(name)
    return None
