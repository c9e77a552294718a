"""Measures the costs of the incremental scoring job, `score_table`.

rerun:        a run after 1% of the rows have changed, beside a full run
checkpoints:  the time that one checkpoint adds
scale:        the time and the driver's memory for up to a million rows

benchmarks.job_costs counts the same job's Spark jobs, shuffled bytes and rows read.
"""

import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import psutil

import sparkhf
from benchmarks import CLASSIFIER, common
from benchmarks.data import add_data_argument, require_files
from sparkhf.spark.jobs.infer import on_udf
from tests.helpers.tiny import TinyModels

CHANGE_DATA_FEED = {"delta.enableChangeDataFeed": "true"}
NEWS = "ag_news/test.parquet"
PHRASES = "sst2/train.parquet"
REVIEWS = "imdb/test.parquet"
# The other cases make their rows up.
RERUN_FILES = (NEWS, PHRASES, REVIEWS)


def time_job(title, **settings):
    """Runs the scoring job, prints its summary, and returns its seconds."""
    summary = sparkhf.score_table(key="id", **settings)
    print(f"{title}: {summary.seconds} s; {summary.scored:,} of {summary.rows:,} rows scored, from the {summary.read}")
    return summary.seconds


@contextmanager
def new_session():
    """Yields Spark as a scheduled job finds it: a new context, new workers and no broadcast, on a used node."""
    spark = sparkhf.spark_session(common.QUIET_SPARK)
    try:
        yield spark
    finally:
        spark.stop()


def write_real_table(spark, path, data_folder, rows):
    """Writes a Delta table of distinct news, phrases and sentences of reviews, with its change data feed on."""
    news = pd.read_parquet(data_folder / NEWS)["text"]
    phrases = pd.read_parquet(data_folder / PHRASES)["sentence"]
    sentences = pd.read_parquet(data_folder / REVIEWS)["text"].str.split(". ", regex=False).explode()
    texts = pd.concat([news, phrases, sentences]).drop_duplicates()[:rows]
    frame = spark.createDataFrame(list(enumerate(texts)), "id long, text string")
    frame.write.format("delta").options(**CHANGE_DATA_FEED).save(str(path))


def write_made_up_table(spark, path, rows):
    frame = spark.range(rows).selectExpr("id", "concat('the film was good ', id) AS text")
    frame.write.format("delta").save(str(path))


def measure_rerun(folder, options):
    """Prints the time of a full run, of three reruns after 1% of the rows changed, and of one after no change."""
    source = folder / "in"
    settings = {"model": CLASSIFIER, "input": source, "output": folder / "out"}
    with new_session() as spark:
        write_real_table(spark, source, options.data, options.rows)
        time_job("Warming the node", model=CLASSIFIER, input=source, output=folder / "warm", limit=10)
    with new_session():
        full_seconds = time_job("Full run", **settings)
    for remainder in range(3):
        with new_session() as spark:
            spark.sql(f"UPDATE delta.`{source}` SET text = concat(text, ' Again.') WHERE id % 100 = {remainder}")
            seconds = time_job("After 1% changed", **settings)
            print(f"  {seconds / full_seconds:.1%} of the full run")
    with new_session():
        seconds = time_job("Nothing changed", **settings)
        print(f"  {seconds / full_seconds:.1%} of the full run")


def measure_checkpoints(folder, options):
    """Prints the time of one checkpoint.

    The model is tiny, since on shared cores two long runs differ by more than all their checkpoints cost.
    """
    with new_session() as spark:
        settings = {"model": TinyModels(folder / "model").make(), "input": folder / "in"}
        write_made_up_table(spark, settings["input"], rows=64_000)
        time_job("Warming up", **settings, output=folder / "warm", checkpoint_rows=8_000)
        seconds_with_one = time_job("One checkpoint", **settings, output=folder / "one", checkpoint_rows=64_000)
        seconds_with_16 = time_job("16 checkpoints", **settings, output=folder / "many", checkpoint_rows=4_000)
    checkpoint_seconds = (seconds_with_16 - seconds_with_one) / 15
    share = checkpoint_seconds / on_udf.CHECKPOINT_SECONDS
    print(f"  {checkpoint_seconds:.1f} s a checkpoint: {share:.1%} of the default time between checkpoints")


def measure_scale(folder, options):
    """Prints the job's time and the driver's memory for tables of three sizes, with a tiny model."""
    model = TinyModels(folder / "model").make()
    seconds = {}
    for rows in (1_000, 100_000, 1_000_000):
        with new_session() as spark:
            source = folder / f"in{rows}"
            write_made_up_table(spark, source, rows)
            seconds[rows] = time_job(f"{rows:,} rows", model=model, input=source, output=folder / f"out{rows}")
            runtime = spark._jvm.Runtime.getRuntime()
            runtime.gc()
            time.sleep(1)
            heap_bytes = runtime.totalMemory() - runtime.freeMemory()
            python_bytes = psutil.Process().memory_info().rss
            print(f"  The driver holds {python_bytes >> 20} MB in Python, and {heap_bytes >> 20} MB of live JVM heap")
    print(f"  {seconds[1_000_000] / seconds[100_000]:.1f} times as long for ten times the rows")


CASES = {"rerun": measure_rerun, "checkpoints": measure_checkpoints, "scale": measure_scale}


def main():
    parser = common.make_parser("benchmarks.incremental", __doc__)
    common.add_cases_argument(parser, CASES)
    parser.add_argument(
        "--rows", type=int, default=120_000, help="the rows of the rerun's table; give enough to score for ten minutes"
    )
    add_data_argument(parser, RERUN_FILES)
    options = parser.parse_args()
    case_names = common.selected_cases(parser, options, CASES)
    if "rerun" in case_names:
        require_files(parser, options.data, RERUN_FILES)
    for name in case_names:
        with tempfile.TemporaryDirectory(prefix="sparkhf-benchmark-") as folder:
            CASES[name](Path(folder), options)


if __name__ == "__main__":
    main()
