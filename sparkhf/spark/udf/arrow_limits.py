"""Limits the Arrow batches that Spark hands a Python worker, for columns that hold whole files."""

from contextlib import suppress

from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from sparkhf.log import logger

MAX_RECORDS_SETTING = "spark.sql.execution.arrow.maxRecordsPerBatch"
MAX_BYTES_SETTING = "spark.sql.execution.arrow.maxBytesPerBatch"
SPARK_DEFAULT_MAX_RECORDS = "10000"
# Spark's default may be shown with or without its unit.
SPARK_DEFAULT_MAX_BYTES = ("2147483647", "2147483647b")
MAX_FILES_PER_BATCH = 32
MAX_BYTES_PER_BATCH = 64 << 20


def limit_arrow_batches(spark: SparkSession) -> None:
    """Lowers the session's limit on an Arrow batch, unless the user has changed it from Spark's default.

    At the default, Spark would hand a worker 10,000 image or audio files at once.
    """
    # Serverless Databricks sets its own limits, and refuses others.
    with suppress(PySparkException):
        _lower_limit(spark)


def _lower_limit(spark: SparkSession) -> None:
    major_version = int(spark.version.split(".")[0])
    if major_version >= 4:
        max_bytes = spark.sql(f"SET {MAX_BYTES_SETTING}").collect()[0].value
        if max_bytes in SPARK_DEFAULT_MAX_BYTES:
            spark.conf.set(MAX_BYTES_SETTING, str(MAX_BYTES_PER_BATCH))
    elif spark.conf.get(MAX_RECORDS_SETTING) == SPARK_DEFAULT_MAX_RECORDS:
        spark.conf.set(MAX_RECORDS_SETTING, str(MAX_FILES_PER_BATCH))
        logger.info(
            f"{MAX_RECORDS_SETTING} is now {MAX_FILES_PER_BATCH} in this session, since Spark 3 does not bound a batch "
            "by bytes."
        )
