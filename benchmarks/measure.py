"""Takes the measurements, all on one Spark session."""

import os
import sys
import time
import uuid
from collections import defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from benchmarks import DATA
from benchmarks.bare import BareEngine
from benchmarks.contenders import CONTENDERS


def distinct_texts(file, column, rows):
    return pd.read_parquet(DATA / file)[column].drop_duplicates().sample(frac=1, random_state=0)[:rows].tolist()


class Table:
    """Texts in Spark's memory: a partition for each core, equal in work, each in its natural, unsorted order."""

    def __init__(self, spark, texts):
        cores = spark.sparkContext.defaultParallelism
        by_length = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        self.shares = [[texts[index] for index in sorted(by_length[core::cores])] for core in range(cores)]
        rows = spark.sparkContext.parallelize(self.shares, cores).flatMap(lambda share: [(text,) for text in share])
        self.frame = spark.createDataFrame(rows, "text string").cache()
        self.rows = self.frame.count()

    def score(self, udf):
        """The seconds taken, and the results."""
        start = time.perf_counter()
        results = self.frame.select(udf("text").alias("result")).toArrow()["result"]
        return time.perf_counter() - start, results.to_pylist()


@contextmanager
def new_workers(spark, node_cache):
    """UDFs built in the block run in workers of their own. Yields a function that gives their peak memory in MB."""
    # Spark pools workers by the environment that a UDF was built with.
    environment = spark.sparkContext.environment
    before = dict(environment)
    pool = uuid.uuid4().hex
    environment.update(BENCHMARK_POOL=pool, SPARKHF_CACHE_DIR=str(node_cache))

    def peak_megabytes():
        peaks = []
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if process.environ().get("BENCHMARK_POOL") == pool:
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peaks.append(int(status.partition("VmHWM:")[2].split()[0]) / 1024)
        return round(max(peaks))

    try:
        yield peak_megabytes
    finally:
        environment.clear()
        environment.update(before)


def note(*facts):
    print(time.strftime("%H:%M:%S"), *facts, file=sys.stderr, flush=True)


def cold_starts(spark, folder, few, batchful):
    """For each contender: seconds from building its UDF to first results, and a worker's peak memory on long text."""
    measured = {}
    for number, contender in enumerate(CONTENDERS):
        figures = measured[contender.name] = {}
        # sparkhf starts twice: on a node that has never seen the model, and in new workers on that node.
        for start in ("cold", "again") if contender.precision else ("cold",):
            with new_workers(spark, folder / f"node-{number}") as peak_megabytes:
                began = time.perf_counter()
                udf = contender.build(folder, "long")
                few.score(udf)
                figures[start] = round(time.perf_counter() - began, 1)
                if start == "cold":
                    batchful.score(udf)
                    figures["megabytes"] = peak_megabytes()
        note(contender.name, figures)
    return measured


def warm_rates(spark, folder, tables, few, repeats):
    """Rows a second in each repeat, by length and contender; and each contender's agreement with its reference."""
    rates = defaultdict(lambda: defaultdict(list))
    agreement = defaultdict(dict)
    bare = BareEngine(spark.sparkContext.defaultParallelism)
    for length, table in tables.items():
        udfs = {contender.name: contender.build(folder, length) for contender in CONTENDERS}
        references = {}
        for repeat in range(repeats):
            # In turn forwards and backwards, so that a machine that drifts favours nobody.
            for contender in CONTENDERS[:: -1 if repeat % 2 else 1]:
                few.score(udfs[contender.name])
                seconds, results = table.score(udfs[contender.name])
                rates[length][contender.name].append(round(table.rows / seconds, 2))
                agreement[length][contender.name] = _agreement(
                    results, references.setdefault(contender.embeds, results)
                )
                note(length, contender.name, rates[length][contender.name], agreement[length][contender.name])
                if contender.precision and not contender.embeds:
                    bare.seconds(contender.precision, few.shares)
                    seconds = bare.seconds(contender.precision, table.shares)
                    rates[length][f"bare {contender.precision}"].append(round(table.rows / seconds, 2))
                    note(length, "bare", rates[length][f"bare {contender.precision}"])
    bare.close()
    return rates, agreement


def _agreement(results, reference):
    """The share of equal labels, or the mean cosine."""
    ours = np.array(results)
    theirs = np.array(reference)
    if ours.ndim == 1:
        return float((ours == theirs).mean())
    return float(((ours * theirs).sum(axis=1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)).mean())


def growth(spark, folder, few, rows):
    """Seconds and peak worker memory of `fast`, for some rows and for ten times as many."""
    (contender,) = (each for each in CONTENDERS if each.name == "sparkhf fast")
    texts = distinct_texts("sst2/train.parquet", "sentence", 10 * rows)
    measured = []
    for table in (Table(spark, texts[:rows]), Table(spark, texts)):
        with new_workers(spark, folder / f"node-{CONTENDERS.index(contender)}") as peak_megabytes:
            udf = contender.build(folder, "short")
            few.score(udf)
            seconds = round(table.score(udf)[0], 1)
            measured.append({"rows": table.rows, "seconds": seconds, "megabytes": peak_megabytes()})
        note(measured[-1])
    return measured


def machine():
    from importlib.metadata import version

    import torch

    info = Path("/proc/cpuinfo").read_text()
    name = info.partition("model name")[2].partition(":")[2].partition("\n")[0].strip()
    packages = ("pyspark", "torch", "transformers", "onnxruntime", "mlflow", "sentence-transformers")
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    return f"{os.cpu_count()} cores of an {name} ({torch.backends.cpu.get_cpu_capability()}); {versions}"
