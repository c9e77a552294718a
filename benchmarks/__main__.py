"""Compares sparkhf with other ways to run a model on Spark, and writes the results into docs/benchmark.md."""

import argparse
import os
import tempfile
from pathlib import Path

import sparkhf
from benchmarks import DATA, ROOT, contenders, measure, report


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--short-rows", type=int, default=872, help="of SST-2 validation, which has 872")
    parser.add_argument("--long-rows", type=int, default=64 * os.cpu_count(), help="of IMDB test")
    parser.add_argument("--growth-rows", type=int, default=500 * os.cpu_count(), help="the smaller of the two sizes")
    parser.add_argument("--print-only", action="store_true", help="leave docs/ as it is")
    arguments = parser.parse_args()
    if not (DATA / "sst2").is_dir() or not (DATA / "imdb").is_dir():
        parser.error(f"needs SST-2 and IMDB in {DATA}; docs/benchmark.md gives the layout")

    with tempfile.TemporaryDirectory(prefix="sparkhf-benchmark-") as scratch:
        folder = Path(scratch)
        os.environ.update(SPARKHF_CACHE_DIR=str(folder / "node"), PYTHONPATH=str(ROOT))
        contenders.prepare(folder)
        spark = sparkhf.spark_session(
            {"spark.master": "local[*]", "spark.driver.memory": "3g", "spark.ui.showConsoleProgress": "false"}
        )
        cores = spark.sparkContext.defaultParallelism
        short = measure.distinct_texts("sst2/validation.parquet", "sentence", arguments.short_rows)
        long = measure.distinct_texts("imdb/test.parquet", "text", arguments.long_rows)
        tables = {"short": measure.Table(spark, short), "long": measure.Table(spark, long)}
        few = measure.Table(spark, short[: 4 * cores])
        batchful = measure.Table(spark, long[: 32 * cores])
        # The JVM's own warming up is charged to nobody.
        few.score(contenders.CONTENDERS[0].build(folder, "short"))

        results = {"machine": measure.machine(), "repeats": arguments.repeats}
        results["rows"] = {length: table.rows for length, table in tables.items()}
        results["starts"] = measure.cold_starts(spark, folder, few, batchful)
        results["growth"] = measure.growth(spark, folder, few, arguments.growth_rows)
        results["rates"], results["agreement"] = measure.warm_rates(spark, folder, tables, few, arguments.repeats)
        spark.stop()
    print(report.markdown(results))
    if not arguments.print_only:
        report.publish(results, ROOT / "docs")


if __name__ == "__main__":
    main()
