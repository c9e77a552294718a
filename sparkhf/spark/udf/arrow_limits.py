"""Limits the Arrow batches that Spark hands a Python worker, for columns that hold whole files."""

from pyspark.sql import SparkSession

from sparkhf.log import logger

ARROW_ROWS, ARROW_BYTES = (f"spark.sql.execution.arrow.max{what}PerBatch" for what in ("Records", "Bytes"))
FILES_A_BATCH = 32
BYTES_A_BATCH = 64 << 20


def limit_arrow_batches(spark: SparkSession) -> None:
    """Spark would hand a worker 10,000 files at once. What the user has set stays."""
    if int(spark.version.split(".")[0]) >= 4:
        if spark.sql(f"SET {ARROW_BYTES}").collect()[0].value in ("2147483647", "2147483647b"):
            spark.conf.set(ARROW_BYTES, str(BYTES_A_BATCH))
    elif spark.conf.get(ARROW_ROWS) == "10000":
        spark.conf.set(ARROW_ROWS, str(FILES_A_BATCH))
        logger.info(
            f"{ARROW_ROWS} is now {FILES_A_BATCH} in this session, since Spark 3 does not bound a batch by bytes."
        )
