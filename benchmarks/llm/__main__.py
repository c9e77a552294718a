"""Measures large language models, and prints a table for each case.

endpoint   requests a second against a server with 200 ms of latency, beside a UDF on the asynchronous openai client
memory     the peak memory and the speed of a random model of Llama 3.2 1B's shape, beside plain transformers
sampling   the time to sample a token for a batch, beside a decode step of that model
zero-shot  zero-shot-classification with a language model, beside "choices" on the same prompt
"""

import os
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks import ROOT
from benchmarks.common import add_cases_argument, make_parser, selected_cases
from benchmarks.data import add_data_argument, require_files

MODULE_BY_CASE = {"endpoint": "endpoint", "memory": "memory", "sampling": "sampling", "zero-shot": "zero_shot"}
DATA_FILES = ("ag_news/test.parquet",)


def main():
    parser = make_parser("benchmarks.llm", __doc__)
    add_cases_argument(parser, MODULE_BY_CASE)
    add_data_argument(parser, DATA_FILES)
    options = parser.parse_args()
    cases = selected_cases(parser, options, MODULE_BY_CASE)
    if "zero-shot" in cases:
        require_files(parser, options.data, DATA_FILES)
    with tempfile.TemporaryDirectory(prefix="sparkhf-benchmark-") as scratch:
        os.environ.update(SPARKHF_CACHE_DIR=f"{scratch}/node", PYTHONPATH=str(ROOT), SPARK_LOCAL_IP="127.0.0.1")
        for case in cases:
            import_module(f"benchmarks.llm.{MODULE_BY_CASE[case]}").run(Path(scratch), options.data)


if __name__ == "__main__":
    main()
