"""Fetches the Delta JARs that suit the installed Spark: `python -m sparkhf.spark.delta_jars FOLDER`."""

import sys
from importlib.metadata import version
from pathlib import Path

from sparkhf.errors import UsageError
from sparkhf.spark.cluster.delta_jars import fetch

if __name__ == "__main__":
    try:
        fetch(Path(sys.argv[1]), version("pyspark"))
    except UsageError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
