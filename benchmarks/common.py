"""What the benchmarks share: their command lines, timing and output.

The GPU benchmark imports this module, so it must need no package but torch.
"""

import argparse
import os
import sys
import time
from importlib.metadata import version
from pathlib import Path

QUIET_SPARK = {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"}


def make_parser(module, description):
    """Returns the parser of the command `python -m <module>`. Its help keeps the description's line breaks."""
    return argparse.ArgumentParser(
        prog=f"python -m {module}", description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def add_cases_argument(parser, cases):
    """Lets the user name some of the benchmark's `cases` to run. `selected_cases` returns the choice."""
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)} (default: all)")


def selected_cases(parser, options, cases):
    """Returns the names of the cases to run. Exits with a usage error if the user named one that does not exist."""
    for name in options.cases:
        if name not in cases:
            parser.error(f'There is no case "{name}". Use any of: {", ".join(cases)}.')
    return options.cases or list(cases)


def time_call(function, *arguments):
    """Calls the function, and returns the seconds that it took."""
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def order_for_repeat(contenders, repeat):
    """Returns the contenders forwards or, in every other repeat, backwards, so that drifting speed favours none."""
    ordered = list(contenders)
    return ordered[::-1] if repeat % 2 else ordered


def log_progress(*values):
    """Prints the values to stderr, since stdout is for the results."""
    print(time.strftime("%H:%M:%S"), *values, file=sys.stderr, flush=True)


def markdown_row(cells):
    return f"| {' | '.join(map(str, cells))} |"


def markdown_table(header, rows=()):
    separator = ["---"] * len(header)
    return "\n".join(markdown_row(cells) for cells in (header, separator, *rows))


def print_table(header, rows):
    print(f"\n{markdown_table(header, rows)}", flush=True)


def describe_machine():
    """Returns the CPU and the versions of the packages that are compared, in one line. It needs Linux."""
    import torch

    after_key = Path("/proc/cpuinfo").read_text().partition("model name")[2]
    cpu_name = after_key.partition(":")[2].partition("\n")[0].strip()
    packages = ("pyspark", "torch", "transformers", "onnxruntime", "openvino", "mlflow", "sentence-transformers")
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    return f"{os.cpu_count()} cores of an {cpu_name} ({torch.backends.cpu.get_cpu_capability()}); {versions}"
