"""Measures each UDF's cold start, memory, throughput and agreement, all in one Spark session."""

import time
import uuid
from collections import defaultdict
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks.common import log_progress, order_for_repeat
from benchmarks.udf.bare_engine import BareEngine, extract_release
from benchmarks.udf.contenders import CONTENDERS


class TextTable:
    """Texts that are cached in Spark, in one partition for each core.

    The partitions are equal in work. Each keeps the texts' own order, so a UDF that gains by sorting must sort.

    Attributes:
        partitions: The texts of each partition.
        rows: How many texts there are.
    """

    def __init__(self, spark, texts):
        cores = spark.sparkContext.defaultParallelism
        by_length = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        self.partitions = [[texts[index] for index in sorted(by_length[core::cores])] for core in range(cores)]
        partitions = spark.sparkContext.parallelize(self.partitions, cores)
        rows = partitions.flatMap(lambda partition: [(text,) for text in partition])
        self.frame = spark.createDataFrame(rows, "text string").cache()
        self.rows = self.frame.count()

    def score(self, udf):
        """Applies the UDF to all texts, and returns the seconds that it took and its results."""
        start = time.perf_counter()
        results = self.frame.select(udf("text").alias("result")).toArrow()["result"]
        seconds = time.perf_counter() - start
        return seconds, results.to_pylist()


@contextmanager
def new_workers(spark, node_cache):
    """Makes the UDFs that are built in the block run in new Python workers, which use that node cache.

    It yields a function that returns the largest peak memory among those workers, in MB.
    """
    # Spark pools workers by the environment that a UDF was built with.
    environment = spark.sparkContext.environment
    original = dict(environment)
    pool_id = uuid.uuid4().hex
    environment.update(BENCHMARK_POOL=pool_id, SPARKHF_CACHE_DIR=str(node_cache))
    try:
        yield partial(_read_peak_megabytes, pool_id)
    finally:
        environment.clear()
        environment.update(original)


def _read_peak_megabytes(pool_id):
    peaks = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.environ().get("BENCHMARK_POOL") == pool_id:
                status = Path(f"/proc/{process.pid}/status").read_text()
                kilobytes = int(status.partition("VmHWM:")[2].split()[0])
                peaks.append(kilobytes / 1024)
    return round(max(peaks))


def _node_cache_for(contender, folder):
    """Returns the contender's own node cache, so that it finds nothing that another contender has prepared."""
    return folder / f"node-{CONTENDERS.index(contender)}"


def measure_cold_starts(spark, folder, warm_up_table, memory_table):
    """Returns these figures for each contender, by its name.

    "cold" is the seconds from building the UDF to its first results, on a node that has never seen the model.
    "again", for sparkhf only, is the same in new workers on that node. "megabytes" is a worker's peak memory.
    """
    figures_by_name = {}
    for contender in CONTENDERS:
        figures = {}
        for start in ("cold", "again") if contender.is_sparkhf else ("cold",):
            with new_workers(spark, _node_cache_for(contender, folder)) as read_peak_megabytes:
                began = time.perf_counter()
                udf = contender.build(folder, "long")
                warm_up_table.score(udf)
                figures[start] = round(time.perf_counter() - began, 1)
                if start == "cold":
                    memory_table.score(udf)
                    figures["megabytes"] = read_peak_megabytes()
        log_progress(contender.name, figures)
        figures_by_name[contender.name] = figures
    return figures_by_name


def measure_throughput(spark, folder, tables, warm_up_table, repeats):
    """Returns each repeat's rows a second in warm workers, and the agreement with the reference's results.

    Both are keyed by the length of the texts, and then by the contender's name. The rates also have "bare exact" and
    "bare fast", which are sparkhf's engine without Spark, and "released fast", which is the first release's.
    """
    rates_by_length = {}
    agreement_by_length = {}
    cores = spark.sparkContext.defaultParallelism
    bare_engine = BareEngine(cores)
    released_engine = BareEngine(cores, extract_release(folder / "release"))
    engines_by_contender = {
        "sparkhf exact": {"bare exact": bare_engine},
        "sparkhf fast": {"bare fast": bare_engine, "released fast": released_engine},
    }
    for length, table in tables.items():
        udfs = {contender.name: contender.build(folder, length) for contender in CONTENDERS}
        rates = defaultdict(list)
        agreement = {}
        references = {}
        for repeat in range(repeats):
            for contender in order_for_repeat(CONTENDERS, repeat):
                name = contender.name
                warm_up_table.score(udfs[name])
                seconds, results = table.score(udfs[name])
                rates[name].append(round(table.rows / seconds, 2))
                reference = references.setdefault(contender.embeds, results)
                agreement[name] = _compute_agreement(results, reference)
                log_progress(length, name, rates[name], agreement[name])
                for bare_name, engine in engines_by_contender.get(name, {}).items():
                    engine.time_scoring(contender.precision, warm_up_table.partitions)
                    seconds = engine.time_scoring(contender.precision, table.partitions)
                    rates[bare_name].append(round(table.rows / seconds, 2))
                    log_progress(length, bare_name, rates[bare_name])
        rates_by_length[length] = rates
        agreement_by_length[length] = agreement
    bare_engine.close()
    released_engine.close()
    return rates_by_length, agreement_by_length


def _compute_agreement(results, reference):
    """Returns the share of equal labels or, for embeddings, the mean cosine similarity."""
    actual = np.array(results)
    expected = np.array(reference)
    if actual.ndim == 1:
        return float((actual == expected).mean())
    cosines = (actual * expected).sum(axis=1) / np.linalg.norm(actual, axis=1) / np.linalg.norm(expected, axis=1)
    return float(cosines.mean())


def measure_growth(spark, folder, warm_up_table, texts, small_rows):
    """Returns the seconds and a worker's peak memory with "fast": for the first `small_rows` texts, and for all."""
    contender = next(contender for contender in CONTENDERS if contender.name == "sparkhf fast")
    measurements = []
    for table in (TextTable(spark, texts[:small_rows]), TextTable(spark, texts)):
        with new_workers(spark, _node_cache_for(contender, folder)) as read_peak_megabytes:
            udf = contender.build(folder, "short")
            warm_up_table.score(udf)
            seconds, _ = table.score(udf)
            measurements.append({"rows": table.rows, "seconds": round(seconds, 1), "megabytes": read_peak_megabytes()})
        log_progress(measurements[-1])
    return measurements
