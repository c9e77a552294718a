"""Every use of PySpark's private names, but for the launchers' patches. Look here first when Spark is upgraded.

Most of these reach the JVM, so they work only on a classic session, and not on Spark Connect.
"""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pyspark import Broadcast, SparkConf, SparkContext
from pyspark.find_spark_home import _find_spark_home
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import DataType, _parse_datatype_string


def spark_home() -> Path:
    """Returns the folder of the Spark that PySpark would start."""
    return Path(_find_spark_home())


def has_default_session() -> bool:
    """Returns whether any thread of this process has started a session, classic or remote."""
    connect = sys.modules.get("pyspark.sql.connect.session")
    return bool(SparkContext._active_spark_context or (connect and connect.SparkSession._default_session))


def is_jvm_running() -> bool:
    """Returns whether Spark's JVM is up, as it is from the start under spark-submit."""
    return "PYSPARK_GATEWAY_PORT" in os.environ or SparkContext._gateway is not None


def start_jvm(conf: Mapping[str, str]) -> None:
    """Starts the JVM with these settings, or connects to the running one. It starts no Spark context yet."""
    SparkContext._ensure_initialized(conf=SparkConf(loadDefaults=False).setAll(list(conf.items())))


def jvm() -> Any:
    """Returns py4j's view of the running JVM."""
    assert SparkContext._jvm is not None
    return SparkContext._jvm


def java_context(spark: SparkSession) -> Any:
    """Returns the session's JavaSparkContext. Its `sc()` is the Scala one."""
    return spark.sparkContext._jsc


def java_session(spark: SparkSession) -> Any:
    """Returns the JVM's SparkSession. Several Python objects can stand for the same one."""
    return spark._jsparkSession


def analyzed_plan(rows: DataFrame) -> Any:
    """Returns Catalyst's analyzed logical plan of a DataFrame."""
    return rows._jdf.queryExecution().analyzed()


def from_own_rdd(rows: DataFrame) -> DataFrame:
    """Returns a DataFrame over the JVM's RDD of these rows. Unlike after a checkpoint, Spark can compute them again."""
    spark = rows.sparkSession
    return DataFrame(java_session(spark).createDataFrame(rows._jdf.rdd(), rows._jdf.schema()), spark)


def context_setting(spark: SparkSession, name: str) -> str | None:
    """Returns one setting of the Spark context. The public `getConf()` would first copy every setting from the JVM."""
    return spark.sparkContext._conf.get(name)


def parse_ddl(ddl: str) -> DataType:
    """Returns the Spark type that a text such as "label string, score float" describes."""
    return _parse_datatype_string(ddl)


def release_value(broadcast: Broadcast[Any]) -> None:
    """Frees the copy of a broadcast variable's value that a worker would keep for its whole life."""
    vars(broadcast).pop("_value", None)


def take_value(broadcast: Broadcast[Any]) -> Any:
    """Returns the value of a broadcast variable, and frees the worker's copy of it.

    A worker can read the value again from a file. With spark.io.encryption.enabled it has no file, and gets the value
    only once, before its first task that needs it.
    """
    if not {"_path", "_value"} & vars(broadcast).keys():
        raise RuntimeError("The model has left this node's cache. Another try gets it again, in a new Python worker.")
    value = broadcast.value
    release_value(broadcast)
    return value


def temporary_folder(spark: SparkSession) -> Path:
    """Returns a folder on the driver that lasts as long as Spark's JVM, which may outlive this process."""
    return Path(spark.sparkContext._temp_dir)


def param_placeholder() -> Any:
    """Returns the parent that Spark ML wants for a `Param` that is declared on a class."""
    from pyspark.ml.param import Params

    return Params._dummy()


def set_params(stage: Any, **values: Any) -> Any:
    """Sets parameters of a Spark ML stage by name, and returns the stage."""
    return stage._set(**values)


def set_param_defaults(stage: Any, **values: Any) -> None:
    """Sets the defaults of a Spark ML stage's parameters by name."""
    stage._setDefault(**values)
