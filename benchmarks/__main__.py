"""Compares sparkhf's UDF with other UDFs around the same model, and writes the results into docs/benchmark.md."""

import os
import tempfile
from pathlib import Path

import sparkhf
from benchmarks import ROOT
from benchmarks.common import describe_machine, make_parser
from benchmarks.data import add_data_argument, read_distinct_texts, require_files
from benchmarks.udf import contenders, measure, report

SHORT_TEXTS = "sst2/validation.parquet"
LONG_TEXTS = "imdb/test.parquet"
GROWTH_TEXTS = "sst2/train.parquet"
DATA_FILES = (SHORT_TEXTS, LONG_TEXTS, GROWTH_TEXTS)


def parse_options():
    parser = make_parser("benchmarks", __doc__)
    parser.add_argument("--repeats", type=int, default=3, help="how often each contender is timed")
    parser.add_argument("--short-rows", type=int, default=872, help="how many of SST-2's 872 validation rows to score")
    parser.add_argument("--long-rows", type=int, default=64 * os.cpu_count(), help="how many IMDB reviews to score")
    parser.add_argument(
        "--growth-rows",
        type=int,
        default=500 * os.cpu_count(),
        help="time and memory are compared between this many rows and ten times as many",
    )
    parser.add_argument("--print-only", action="store_true", help="print the results, and leave docs/ as it is")
    add_data_argument(parser, DATA_FILES)
    options = parser.parse_args()
    require_files(parser, options.data, DATA_FILES)
    return options


def read_calibration_texts(options):
    """Returns short and long texts for a peer's static quantization. They are not among those that are timed."""
    short_texts = read_distinct_texts(options.data / GROWTH_TEXTS, "sentence", 96)
    long_texts = read_distinct_texts(options.data / LONG_TEXTS, "text", options.long_rows + 32)
    return short_texts + long_texts[options.long_rows :]


def measure_all(spark, folder, options):
    """Returns all measurements, as `report` takes them. `folder` has the models that were exported for the peers."""
    cores = spark.sparkContext.defaultParallelism
    short_texts = read_distinct_texts(options.data / SHORT_TEXTS, "sentence", options.short_rows)
    long_texts = read_distinct_texts(options.data / LONG_TEXTS, "text", options.long_rows)
    growth_texts = read_distinct_texts(options.data / GROWTH_TEXTS, "sentence", 10 * options.growth_rows)
    tables = {"short": measure.TextTable(spark, short_texts), "long": measure.TextTable(spark, long_texts)}
    warm_up_table = measure.TextTable(spark, short_texts[: 4 * cores])
    # Each worker gets a full batch of long texts, which is when its memory peaks.
    memory_table = measure.TextTable(spark, long_texts[: 32 * cores])
    # This warms the JVM up, so that no contender pays for that.
    warm_up_table.score(contenders.CONTENDERS[0].build(folder, "short"))

    results = {"machine": describe_machine(), "repeats": options.repeats}
    results["rows"] = {length: table.rows for length, table in tables.items()}
    results["starts"] = measure.measure_cold_starts(spark, folder, warm_up_table, memory_table)
    results["growth"] = measure.measure_growth(spark, folder, warm_up_table, growth_texts, options.growth_rows)
    results["rates"], results["agreement"] = measure.measure_throughput(
        spark, folder, tables, warm_up_table, options.repeats
    )
    return results


def main():
    options = parse_options()
    with tempfile.TemporaryDirectory(prefix="sparkhf-benchmark-") as scratch:
        folder = Path(scratch)
        os.environ.update(SPARKHF_CACHE_DIR=str(folder / "node"), PYTHONPATH=str(ROOT))
        contenders.export_peer_models(folder, read_calibration_texts(options))
        spark = sparkhf.spark_session(
            {"spark.master": "local[*]", "spark.driver.memory": "3g", "spark.ui.showConsoleProgress": "false"}
        )
        results = measure_all(spark, folder, options)
        spark.stop()
    print(report.format_results(results))
    if not options.print_only:
        report.update_docs(results, ROOT / "docs")


if __name__ == "__main__":
    main()
