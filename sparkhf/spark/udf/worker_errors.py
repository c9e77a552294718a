"""Turns a user's mistake that only a Python worker could see back into a plain error on the driver."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException

from sparkhf.errors import UsageError


@contextmanager
def unwrap_worker_errors() -> Iterator[None]:
    """Raises a worker's UsageError on the driver, without the stack traces that Spark wraps it in.

    A module that is missing on an executor becomes a UsageError too. Every other error passes through unchanged.
    """
    try:
        yield
    except (PySparkException, Py4JJavaError) as error:
        if usage_error := re.search(r"^sparkhf\.errors\.UsageError: (.*)$", str(error), re.MULTILINE):
            raise UsageError(usage_error[1]) from None
        if missing_module := re.search(r"^ModuleNotFoundError: No module named '(\w+)", str(error), re.MULTILINE):
            raise UsageError(
                f"An executor's Python lacks {missing_module[1]}. Install sparkhf there, with the extras that the "
                "driver has, or name another Python in PYSPARK_PYTHON. `sparkhf doctor` lists what each node has."
            ) from error
        raise
