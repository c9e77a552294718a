"""What a catalog allows for its tables. Unity Catalog gives neither their storage paths nor, for some, a history."""

import re

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from sparkhf.spark.cluster.overrides import run_sql_verbatim
from sparkhf.spark.cluster.session import session_setting
from sparkhf.spark.io.table_names import join_name, split_name

# Databricks calls Spark's own catalog hive_metastore.
SESSION_CATALOGS = ("spark_catalog", "hive_metastore")
# With these errors, Databricks refuses the history and the versions of a table that has a row filter or a column mask.
HISTORY_REFUSAL = re.compile(
    r"(ROW_LEVEL_SECURITY|COLUMN_MASKS)_\w*NOT_SUPPORTED|ROW_COLUMN_ACCESS_POLICIES|UNSUPPORTED_FEATURE\.TIME_TRAVEL"
)


def has_in_memory_catalog(spark: SparkSession) -> bool:
    return session_setting(spark, "spark.sql.catalogImplementation") == "in-memory"


def is_in_session_catalog(spark: SparkSession, name: str) -> bool:
    """Returns whether a table is in Spark's own catalog, which only records where a table's files lie.

    Any other catalog may govern who reads and deletes those files.
    """
    parts = split_name(name)
    catalog = parts[0] if len(parts) > 2 else spark.catalog.currentCatalog()
    implementation = session_setting(spark, "spark.sql.catalog.spark_catalog") or ""
    return catalog.lower() in SESSION_CATALOGS and not implementation.startswith("io.unitycatalog.")


def refuses_history(error: Exception) -> bool:
    """Returns whether the error says that a table can be read only as it is now."""
    return bool(HISTORY_REFUSAL.search(str(error)))


def is_surely_not_delta(spark: SparkSession, name: str) -> bool:
    """Returns whether the catalog describes a view, or a table of another format, under that name."""
    try:
        rows = run_sql_verbatim(spark, f"DESCRIBE TABLE EXTENDED {join_name(split_name(name))}").collect()
    except (PySparkException, Py4JJavaError):
        return False
    # The table's columns come first, so one that is called "Provider" is replaced by the real entry.
    description = {row[0]: row[1] for row in rows}
    return description.get("Provider", "").lower() != "delta" or "VIEW" in description.get("Type", "")
