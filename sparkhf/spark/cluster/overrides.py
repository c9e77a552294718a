"""Temporary changes to a session's settings, which are safe when several threads share the session."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession

from sparkhf.errors import UsageError
from sparkhf.spark.cluster import compat
from sparkhf.spark.cluster.connect import is_remote


@dataclass
class _Override:
    """A setting's value before any thread changed it, and the values that running blocks have asked for."""

    original: str | None
    values: list[str] = field(default_factory=list)


# The overrides that are in force, by session and setting name.
_overrides: dict[tuple[Any, str], _Override] = {}
_overrides_lock = threading.Lock()
_remote_writes_lock = threading.RLock()


@contextmanager
def override_conf(spark: SparkSession, name: str, value: str) -> Iterator[None]:
    """Changes a setting of the session while the block runs. The last such block to end puts the original back."""
    # Many Python objects can stand for one session.
    session: Any = spark.client if is_remote(spark) else compat.java_session(spark)  # type: ignore[operator]
    key = (session, name)
    with _overrides_lock:
        override = _overrides.get(key) or _Override(spark.conf.get(name, None))
        spark.conf.set(name, value)
        override.values.append(value)
        _overrides[key] = override
    try:
        yield
    finally:
        with _overrides_lock:
            override.values.remove(value)
            if not override.values:
                del _overrides[key]
            restored = override.values[-1] if override.values else override.original
            if restored is None:
                spark.conf.unset(name)
            else:
                spark.conf.set(name, restored)


@contextmanager
def override_if_allowed(spark: SparkSession, name: str, value: str) -> Iterator[bool]:
    """Is `override_conf` for a setting that one can do without. It yields whether the session has taken it.

    Serverless Databricks lets few settings be read or changed.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(override_conf(spark, name, value))
        except PySparkException:
            is_set = False
        else:
            is_set = True
        yield is_set


def run_sql_verbatim(spark: SparkSession, statement: str) -> DataFrame:
    """Runs a statement that holds a user's names. Spark would replace ${...} in it, even inside a quoted path."""
    if "${" not in statement:
        return spark.sql(statement)
    with override_if_allowed(spark, "spark.sql.variable.substitute", "false") as is_verbatim:
        if not is_verbatim:
            raise UsageError('This Spark takes "${" in the name or path of a table for a variable. Rename the table.')
        return spark.sql(statement)


def one_write_at_a_time(spark: SparkSession) -> AbstractContextManager[Any]:
    """Makes sparkhf's writes on Spark Connect wait for each other.

    There a MERGE takes its transaction id from the session's settings. A write in another thread would take the same
    id, and Delta would skip one of the two in silence.
    """
    return _remote_writes_lock if is_remote(spark) else nullcontext()
