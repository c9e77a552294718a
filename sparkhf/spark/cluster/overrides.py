"""Temporary changes to a session's settings, which are safe when several threads share the session."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from pyspark.sql import SparkSession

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


def one_write_at_a_time(spark: SparkSession) -> AbstractContextManager[Any]:
    """Makes sparkhf's writes on Spark Connect wait for each other.

    There a MERGE takes its transaction id from the session's settings. A write in another thread would take the same
    id, and Delta would skip one of the two in silence.
    """
    return _remote_writes_lock if is_remote(spark) else nullcontext()
