"""Measures how training scales over workers, with DDP, Horovod and DeepSpeed. Every worker takes 8 rows a step.

On one machine:  python -m benchmarks.scaling [--workers N ...]
On a cluster:    PYTHONPATH=. spark-submit [Spark's flags] benchmarks/scaling.py --work-dir SHARED --data FOLDER
"""

import time
from dataclasses import dataclass
from importlib.util import find_spec

import pandas as pd

from benchmarks.common import make_parser, print_table
from benchmarks.data import add_data_argument, read_sample, require_files
from benchmarks.training_runs import map_concurrently, prepare_runs, to_spark, training_session
from sparkhf.spark.cluster.resources import scheduled_slots, task_cpus

ROWS_PER_WORKER = 8
PROJECTED_GIGABITS = (1, 10, 100)
PROJECTED_WORKERS = (4, 8, 16, 32, 64)
STRATEGIES = {
    "DDP": {"launcher": "torch"},
    "DDP, gcq": {"launcher": "torch", "gcq": True},
    "Horovod": {"launcher": "horovod"},
    "DeepSpeed ZeRO-2": {"launcher": "torch", "deepspeed": "zero2"},
}
TRANSLATIONS = "iwslt15_en_vi/train.parquet"
ARTICLES = "wikitext2/test.parquet"
DATA_FILES = (TRANSLATIONS, ARTICLES)


@dataclass(frozen=True)
class RunSpeed:
    """A run's samples a second over all ranks, the seconds of its whole launch, and a rank's bytes sent in a step."""

    samples_per_second: float
    seconds: float
    step_bytes: float


def is_installed(strategy):
    package = "deepspeed" if "deepspeed" in strategy else strategy["launcher"]
    return find_spec(package) is not None


def read_translation_case(data_folder, rows):
    """Returns pairs of sentences, and the settings that train t5-small to translate them."""
    pairs = pd.DataFrame(read_sample(data_folder / TRANSLATIONS, rows)["translation"].tolist())
    settings = {
        "model": "google-t5/t5-small",
        "task": "translation",
        "column": "en",
        "label": "vi",
        "prefix": "translate English to Vietnamese: ",
    }
    return pairs, settings


def read_language_modelling_case(data_folder, rows):
    """Returns sentences of 60 to 200 characters, and the settings that train distilgpt2 on them."""
    sentences = read_sample(data_folder / ARTICLES)["text"].str.split(" . ", regex=False).explode()
    sentences = sentences[sentences.str.len().between(60, 200)]
    frame = sentences.sample(rows, random_state=0, replace=True).to_frame()
    return frame, {"model": "distilbert/distilgpt2", "task": "text-generation"}


CASES = {"t5-small": read_translation_case, "distilgpt2": read_language_modelling_case}


def prepare_case(spark, case_name, workers, options):
    """Returns a context manager for the case's `TrainingRuns`, with rows for that many workers in every step."""
    frame, settings = CASES[case_name](options.data, ROWS_PER_WORKER * workers * options.steps)
    return prepare_runs(
        **settings,
        input=to_spark(spark, frame),
        validation=to_spark(spark, frame[: 2 * workers]),
        epochs=1,
        work_dir=options.work_dir,
        precision=options.precision,
    )


def measure_strategies(spark, case_name, workers, options):
    """Returns the `RunSpeed` of each installed strategy on that many workers, by the strategy's name."""
    strategies = {name: strategy for name, strategy in STRATEGIES.items() if is_installed(strategy)}
    if workers == 1:
        # One worker has no gradients to compress, and needs no launcher.
        del strategies["DDP, gcq"]
        strategies = {"One process": {"launcher": "single"}, **strategies}
    speeds = {}
    with prepare_case(spark, case_name, workers, options) as runs:
        for name, strategy in strategies.items():
            start = time.perf_counter()
            state = runs.train(
                **strategy, workers=workers, threads=task_cpus(spark), batch_size=ROWS_PER_WORKER * workers
            )
            speeds[name] = RunSpeed(
                samples_per_second=state.rows_per_second,
                seconds=time.perf_counter() - start,
                step_bytes=(state.bytes_sent or 0) / state.step / workers,
            )
    return speeds


def measure_separate_runs(spark, case_name, run_count, options):
    """Returns the total samples a second of that many one-worker runs at once.

    They exchange no gradients, so this is the most that the machines allow.
    """
    with prepare_case(spark, case_name, workers=1, options=options) as runs:
        threads = task_cpus(spark)
        states = map_concurrently(lambda _: runs.train(threads=threads, batch_size=ROWS_PER_WORKER), range(run_count))
    return sum(state.rows_per_second for state in states)


def project_efficiency(case_name, one_worker_rate, workers, speeds):
    """Yields table rows with DDP's efficiency on larger clusters, from its `speeds` on that many `workers`.

    Computing and sending are taken not to overlap. Each of n ranks sends 2(n - 1)/n of its gradient. Compression is
    taken to cost whatever a step with gcq took longer than one without.
    """
    compute_seconds = ROWS_PER_WORKER / one_worker_rate
    step_seconds = {name: ROWS_PER_WORKER * workers / speed.samples_per_second for name, speed in speeds.items()}
    for name in ("DDP", "DDP, gcq"):
        twice_gradient_bytes = speeds[name].step_bytes * workers / (workers - 1)
        compression_seconds = max(0, step_seconds[name] - step_seconds["DDP"])
        for gigabits in PROJECTED_GIGABITS:
            cells = [case_name, name, gigabits]
            for ranks in PROJECTED_WORKERS:
                network_seconds = twice_gradient_bytes * (ranks - 1) / ranks / (gigabits * 1e9 / 8)
                efficiency = compute_seconds / (compute_seconds + compression_seconds + network_seconds)
                cells.append(f"{efficiency:.0%}")
            yield cells


def measure_case(spark, case_name, worker_counts, options):
    """Returns the case's rows for the table of measurements, and those for the table of projections."""
    speeds_by_workers = {workers: measure_strategies(spark, case_name, workers, options) for workers in worker_counts}
    # The baseline is the fastest run on one worker, so that a slow spell of the machine cannot flatter the others.
    one_worker_rate = max(speed.samples_per_second for speed in speeds_by_workers[1].values())

    def format_rate(rate, workers):
        return f"{rate:.2f}", f"{rate / one_worker_rate / workers:.0%}"

    table_rows = []
    for workers, speeds in speeds_by_workers.items():
        for name, speed in speeds.items():
            rate_cells = format_rate(speed.samples_per_second, workers)
            megabytes = f"{speed.step_bytes / 1e6:.1f}"
            table_rows.append((case_name, name, workers, f"{speed.seconds:.0f}", *rate_cells, megabytes))
    max_workers = worker_counts[-1]
    if max_workers == 1:
        return table_rows, []
    rate = measure_separate_runs(spark, case_name, max_workers, options)
    table_rows.append((case_name, "Separate runs at once", max_workers, "", *format_rate(rate, max_workers), ""))
    return table_rows, list(project_efficiency(case_name, one_worker_rate, max_workers, speeds_by_workers[max_workers]))


def main():
    parser = make_parser("benchmarks.scaling", __doc__)
    parser.add_argument(
        "--workers", type=int, nargs="+", help="the numbers of workers (default: the powers of two that fit)"
    )
    parser.add_argument("--steps", type=int, default=8, help="the training steps of each run")
    parser.add_argument("--precision", default="auto", help="the precision to train in")
    parser.add_argument("--work-dir", help="on a cluster, a folder that all nodes share")
    add_data_argument(parser, DATA_FILES)
    options = parser.parse_args()
    require_files(parser, options.data, DATA_FILES)

    measured_rows = []
    projected_rows = []
    with training_session() as spark:
        requested_counts = options.workers or [2**power for power in range(scheduled_slots(spark).bit_length())]
        worker_counts = sorted({1, *requested_counts})
        for case_name in CASES:
            measured, projected = measure_case(spark, case_name, worker_counts, options)
            measured_rows += measured
            projected_rows += projected
    header = ("Model", "Strategy", "Workers", "Seconds", "Samples/s", "Efficiency", "MB a rank and step")
    print_table(header, measured_rows)
    worker_headings = [f"{workers} workers" for workers in PROJECTED_WORKERS]
    print_table(("Projection", "Strategy", "Gbit/s", *worker_headings), projected_rows)


if __name__ == "__main__":
    main()
