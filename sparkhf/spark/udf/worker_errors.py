"""Turns a user's mistake that only a Python worker could see back into one plain error on the driver."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException

from sparkhf.errors import UsageError


@contextmanager
def unwrap_worker_errors() -> Iterator[None]:
    """Raises a mistake that only a worker could see as itself, without the traces that Spark wraps it in."""
    try:
        yield
    except (PySparkException, Py4JJavaError) as error:
        if found := re.search(r"^sparkhf\.errors\.UsageError: (.*)$", str(error), re.MULTILINE):
            raise UsageError(found[1]) from None
        if found := re.search(r"^ModuleNotFoundError: No module named '(\w+)", str(error), re.MULTILINE):
            raise UsageError(
                f"An executor's Python lacks {found[1]}. Install sparkhf there, with the extras that the driver has, "
                "or name another Python in PYSPARK_PYTHON. `sparkhf doctor` lists what each node has."
            ) from error
        raise
