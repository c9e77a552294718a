"""Spark's Python daemon, with the slow imports done before it forks. Tests that start their own Spark go without."""

import gc

import pandas  # noqa: F401
import transformers.generation.utils
import transformers.modeling_utils
import transformers.models.auto.modeling_auto
import transformers.models.auto.tokenization_auto  # noqa: F401
from pyspark import daemon

if __name__ == "__main__":
    gc.freeze()
    daemon.manager()
