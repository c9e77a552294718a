"""Keeps rows in a table of the catalog for the length of a `with` block, on a platform that refuses to cache them."""

import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from pyspark.errors import AnalysisException, PySparkException
from pyspark.sql import DataFrame, SparkSession

from sparkhf.errors import UsageError, first_line
from sparkhf.log import logger
from sparkhf.spark.cluster.overrides import one_write_at_a_time, run_sql_verbatim

# A scratch table's name has the time at which it was made, in seconds since the epoch.
SCRATCH_NAME = re.compile(r"sparkhf_scratch_(\d+)_[0-9a-f]{12}")
# An older table is one that a killed run has left. No serverless job runs for as long.
MAX_AGE_SECONDS = 8 * 24 * 3600

# This is the schema as SQL spells it, or "" for the session's current one.
_schema: ContextVar[str] = ContextVar("scratch_schema", default="")


@contextmanager
def scratch_tables_in(schema: str) -> Iterator[None]:
    """Has this thread make its scratch tables in that schema. A job names its output's, which has the same readers."""
    token = _schema.set(schema)
    try:
        yield
    finally:
        _schema.reset(token)


@contextmanager
def scratch_table(rows: DataFrame) -> Iterator[DataFrame]:
    """Computes the rows at once, and yields a DataFrame that reads them from a new table."""
    spark = rows.sparkSession
    schema = _schema.get()
    name = _in_schema(schema, f"sparkhf_scratch_{int(time.time())}_{uuid.uuid4().hex[:12]}")
    _drop_old_tables(spark, schema)
    # With column mapping, Delta takes any name for a column.
    writer = rows.write.format("delta").option("delta.columnMapping.mode", "name")
    try:
        try:
            with one_write_at_a_time(spark):
                writer.saveAsTable(name)
        except AnalysisException as error:
            raise UsageError(
                f"This Spark refuses to cache rows, and they cannot be kept in the table {name} either: "
                f"{first_line(error)} Choose a schema in which you may create tables, as with USE SCHEMA."
            ) from None
        yield spark.table(name)
    finally:
        try:
            run_sql_verbatim(spark, f"DROP TABLE IF EXISTS {name}")
        except PySparkException as error:
            logger.warning(f"The scratch table {name} is no longer needed, and cannot be dropped: {first_line(error)}")


def _in_schema(schema: str, table: str) -> str:
    return f"{schema}.{table}" if schema else table


def _drop_old_tables(spark: SparkSession, schema: str) -> None:
    in_schema = f"IN {schema}" if schema else ""
    # The tables may be another user's.
    with suppress(PySparkException):
        for entry in run_sql_verbatim(spark, f"SHOW TABLES {in_schema} LIKE 'sparkhf_scratch_*'").collect():
            match = SCRATCH_NAME.fullmatch(entry.tableName)
            if match and time.time() - int(match[1]) > MAX_AGE_SECONDS:
                run_sql_verbatim(spark, f"DROP TABLE IF EXISTS {_in_schema(schema, entry.tableName)}")
