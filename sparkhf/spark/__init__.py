"""Everything that touches Spark."""

from importlib.util import find_spec

from sparkhf.errors import UsageError

if find_spec("pyspark") is None:
    raise UsageError(
        'There is no pyspark here. Install it, with Delta, from the sparkhf folder: pip install ".[spark]"'
    )
