"""A weak reference to a broadcast variable. It rests on the private attributes of PySpark's `Broadcast`.

Only the JVM knows whether a broadcast variable is still needed, since a DataFrame or a registered SQL function holds
the JVM's object and not Python's. Spark's context cleaner frees the variable on all nodes once the JVM has collected
that object. It leaves behind the file into which PySpark pickled the value on the driver.
"""

from pathlib import Path
from typing import Any

from pyspark import Broadcast

from sparkhf.spark.cluster import compat


class WeakBroadcast:
    """Refers to a broadcast variable without keeping Spark's context cleaner from freeing it."""

    def __init__(self, variable: Broadcast[Any]) -> None:
        self._attributes = dict(vars(variable))
        java_variable = self._attributes.pop("_jbroadcast")
        self._java_reference = compat.jvm().java.lang.ref.WeakReference(java_variable)

    def get(self) -> Broadcast[Any] | None:
        """Returns the variable, or None if the JVM has collected it."""
        java_variable = self._java_reference.get()
        if java_variable is None:
            return None
        variable = Broadcast.__new__(Broadcast)
        vars(variable).update(self._attributes, _jbroadcast=java_variable)
        return variable

    def delete_file(self) -> None:
        """Deletes the driver's file with the value. Workers may read it until the variable is collected."""
        Path(self._attributes["_path"]).unlink(missing_ok=True)
