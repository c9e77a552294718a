"""What a rerun, checkpoints and ten times the rows cost the scoring job.

python -m benchmarks.incremental [rerun] [checkpoints] [scale]
"""

import argparse
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import psutil

import sparkhf
from benchmarks import CLASSIFIER, DATA
from sparkhf.spark.jobs.infer import on_udf
from tests.helpers.tiny import TinyModels

FEED = {"delta.enableChangeDataFeed": "true"}


def timed(label, **job):
    summary = sparkhf.score_table(key="id", **job)
    print(f"{label}: {summary.seconds} s; {summary.scored:,} of {summary.rows:,} rows scored, from the {summary.read}")
    return summary.seconds


@contextmanager
def cold_session():
    """As a scheduled job has it: a new Spark context with new workers and no broadcast, on a node that ran before."""
    spark = sparkhf.spark_session({"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"})
    try:
        yield spark
    finally:
        spark.stop()


def real_table(spark, folder, rows):
    news, phrases = (pd.read_parquet(DATA / file) for file in ("ag_news/test.parquet", "sst2/train.parquet"))
    reviews = pd.read_parquet(DATA / "imdb/test.parquet")["text"].str.split(". ", regex=False).explode()
    texts = pd.concat([news["text"], phrases["sentence"], reviews]).drop_duplicates()[:rows]
    frame = spark.createDataFrame(list(enumerate(texts)), "id long, text string")
    frame.write.format("delta").options(**FEED).save(str(folder))
    return {"model": CLASSIFIER, "input": folder}


def rerun(folder, options):
    with cold_session() as spark:
        job = {**real_table(spark, folder / "in", options.rows), "output": folder / "out"}
        timed("Warming the node", **{**job, "output": folder / "warm"}, limit=10)
    with cold_session():
        full = timed("Full run", **job)
    for remainder in range(3):
        with cold_session() as spark:
            spark.sql(f"UPDATE delta.`{job['input']}` SET text = concat(text, ' Again.') WHERE id % 100 = {remainder}")
            print(f"  {timed('After 1% changed', **job) / full:.1%} of the full run (target: under 5%)")
    with cold_session():
        print(f"  {timed('Nothing changed', **job) / full:.1%} of the full run")


def checkpoints(folder, options):
    """On shared cores two long runs differ by more than their checkpoints cost, so that cost is measured alone."""
    with cold_session() as spark:
        job = {"model": TinyModels(folder / "model").make(), "input": made_up_table(spark, folder / "in", 64_000)}
        timed("Warming up", **job, output=folder / "warm", checkpoint_rows=8_000)
        one = timed("One chunk", **job, output=folder / "one", checkpoint_rows=64_000)
        each = (timed("16 chunks", **job, output=folder / "many", checkpoint_rows=4_000) - one) / 15
    print(f"  {each:.1f} s a checkpoint: {each / on_udf.CHECKPOINT_SECONDS:.1%} of a default chunk (target: under 5%)")


def made_up_table(spark, folder, rows):
    spark.range(rows).selectExpr("id", "concat('the film was good ', id) AS text").write.format("delta").save(
        str(folder)
    )
    return folder


def scale(folder, options):
    model = TinyModels(folder / "model").make()
    seconds = []
    for rows in (1_000, 100_000, 1_000_000):
        with cold_session() as spark:
            source = made_up_table(spark, folder / f"in{rows}", rows)
            seconds.append(timed(f"{rows:,} rows", model=model, input=source, output=folder / f"out{rows}"))
            runtime = spark._jvm.Runtime.getRuntime()
            runtime.gc()
            time.sleep(1)
            heap = runtime.totalMemory() - runtime.freeMemory()
            python = psutil.Process().memory_info().rss
            print(f"  The driver holds {python >> 20} MB in Python, and {heap >> 20} MB of live JVM heap")
    print(f"  {seconds[2] / seconds[1]:.1f} times as long for ten times the rows (target: at most 11)")


def main():
    parts = {part.__name__: part for part in (rerun, checkpoints, scale)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.incremental", description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts), help="by default all")
    parser.add_argument("--rows", type=int, default=120_000, help="for the rerun: enough for ten minutes of scoring")
    options = parser.parse_args()
    for name in options.parts:
        with tempfile.TemporaryDirectory(prefix="sparkhf-benchmark-") as folder:
            parts[name](Path(folder), options)


if __name__ == "__main__":
    main()
