"""How training scales over workers, under each launcher. Every worker takes 8 rows a step.

python -m benchmarks.scaling [--workers N ...]
PYTHONPATH=. spark-submit [Spark's flags] benchmarks/scaling.py --work-dir SHARED --data FOLDER
"""

import argparse
import time
from importlib.util import find_spec
from pathlib import Path

import pandas as pd

from benchmarks import DATA
from benchmarks.runs import sample, session, sharded, show, side_by_side, table
from sparkhf.spark.cluster.resources import scheduled_slots, task_cpus

WORKER_ROWS = 8
GIGABITS = (1, 10, 100)
PROJECTED = (4, 8, 16, 32, 64)
WAYS = {
    "DDP": {"launcher": "torch"},
    "DDP, gcq": {"launcher": "torch", "gcq": True},
    "Horovod": {"launcher": "horovod"},
    "DeepSpeed ZeRO-2": {"launcher": "torch", "deepspeed": "zero2"},
}


def is_installed(how):
    return find_spec("deepspeed" if "deepspeed" in how else how["launcher"]) is not None


def translation(data, rows):
    pairs = pd.DataFrame(sample("iwslt15_en_vi/train.parquet", rows, data)["translation"].tolist())
    settings = {"task": "translation", "column": "en", "label": "vi", "prefix": "translate English to Vietnamese: "}
    return pairs, {"model": "google-t5/t5-small", **settings}


def language(data, rows):
    lines = sample("wikitext2/test.parquet", data=data)["text"].str.split(" . ", regex=False).explode()
    frame = lines[lines.str.len().between(60, 200)].sample(rows, random_state=0, replace=True).to_frame()
    return frame, {"model": "distilbert/distilgpt2", "task": "text-generation"}


def measure(spark, case, workers, options):
    """For each way: samples a second, seconds of the whole launch, and the bytes that a rank sends in a step."""
    frame, settings = case(options.data, WORKER_ROWS * workers * options.steps)
    tables = {"input": table(spark, frame), "validation": table(spark, frame[: 2 * workers])}
    with sharded(**settings, **tables, epochs=1, work_dir=options.work_dir, precision=options.precision) as runs:

        def run(how):
            start = time.perf_counter()
            state = runs.state(**how, threads=task_cpus(spark), batch_size=WORKER_ROWS * how.get("workers", 1))
            return state.rows_per_second, time.perf_counter() - start, (state.bytes_sent or 0) / state.step / workers

        ways = {name: {**how, "workers": workers} for name, how in WAYS.items() if is_installed(how)}
        if workers == 1:
            return {"One process": run({})} | {name: run(how) for name, how in ways.items() if "gcq" not in how}
        return {name: run(how) for name, how in ways.items()}


def unconnected(spark, case, workers, options):
    """Samples a second of as many separate runs at once: what the machines allow, with nothing to exchange."""
    frame, settings = case(options.data, WORKER_ROWS * options.steps)
    tables = {"input": table(spark, frame), "validation": table(spark, frame[:2])}
    with sharded(**settings, **tables, epochs=1, work_dir=options.work_dir, precision=options.precision) as runs:
        how = {"threads": task_cpus(spark), "batch_size": WORKER_ROWS}
        return sum(side_by_side(lambda _: runs.state(**how).rows_per_second, range(workers), workers))


def projections(name, alone, workers, measured):
    """With no overlap. A rank sends 2(n - 1)/n of its gradient, and gcq adds what it took longer than plain DDP."""
    compute = WORKER_ROWS / alone
    seconds = {way: WORKER_ROWS * workers / speed for way, (speed, *_) in measured.items()}
    for way in ("DDP", "DDP, gcq"):
        whole = measured[way][2] * workers / (workers - 1)
        coding = max(0, seconds[way] - seconds["DDP"])
        for gigabits in GIGABITS:
            steps = (compute + coding + whole * (n - 1) / n / (gigabits * 1e9 / 8) for n in PROJECTED)
            yield name, way, gigabits, *(f"{compute / step:.0%}" for step in steps)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, nargs="+", default=[], help="by default the powers of two that fit")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--data", type=Path, default=DATA, help="has iwslt15_en_vi/train and wikitext2/test.parquet")
    parser.add_argument("--work-dir")
    options = parser.parse_args()
    lines = []
    projected = []
    with session() as spark:
        counts = sorted({1, *(options.workers or (2**n for n in range(scheduled_slots(spark).bit_length())))})
        for name, case in (("t5-small", translation), ("distilgpt2", language)):
            results = {workers: measure(spark, case, workers, options) for workers in counts}
            # The quickest on one worker, so that a slow spell of the machine cannot flatter the others.
            alone = max(speed for speed, *_ in results[1].values())
            for workers, measured in results.items():
                for way, (speed, seconds, sent) in measured.items():
                    figures = f"{seconds:.0f}", f"{speed:.2f}", f"{speed / alone / workers:.0%}", f"{sent / 1e6:.1f}"
                    lines.append((name, way, workers, *figures))
            if (most := counts[-1]) > 1:
                speed = unconnected(spark, case, most, options)
                lines.append(
                    (name, "Separate runs at once", most, "", f"{speed:.2f}", f"{speed / alone / most:.0%}", "")
                )
                projected += projections(name, alone, most, results[most])
    show(("Model", "Way", "Workers", "Seconds", "Samples/s", "Efficiency", "MB a rank and step"), *lines)
    show(("Projection", "Way", "Gbit/s", *(f"{workers} workers" for workers in PROJECTED)), *projected)


if __name__ == "__main__":
    main()
