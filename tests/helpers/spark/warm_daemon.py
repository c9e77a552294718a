"""Spark's Python daemon, with the slow imports done before it forks. Tests that start their own Spark go without."""

import gc
import sys
from importlib import import_module

MODULES = [
    "pyarrow.parquet",
    "sparkhf.engine.backends.opening",
    "sparkhf.engine.planner",
    "sparkhf.engine.scorer",
    "sparkhf.spark.udf.worker",
    "transformers.generation.utils",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.bert.modeling_bert",
]


def forget_archives():
    """Spark puts archives of pyspark on the path, and Python reads their listings again for every task."""
    archives = tuple(entry for entry in sys.path if entry.endswith((".zip", ".jar")))
    sys.path[:] = [entry for entry in sys.path if entry not in archives]
    for entry in [entry for entry in sys.path_importer_cache if entry.startswith(archives)]:
        del sys.path_importer_cache[entry]


if __name__ == "__main__":
    gc.disable()
    forget_archives()
    for name in MODULES:
        import_module(name)
    daemon = import_module("pyspark.daemon")
    gc.freeze()
    gc.enable()
    daemon.manager()
