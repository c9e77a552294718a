"""Distils a teacher at several agreements, and measures each cascade beside the teacher on rows that neither has seen.

A dataset's distinct texts are shuffled, and cut into three tables: one to train from, one to calibrate from, and the
unseen rows. The teacher's labels for the first two are kept in --keep, so that another run does not wait for them.
Each student gets a table of its own.
"""

import os
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import sparkhf
from benchmarks import ROOT
from benchmarks.common import (
    QUIET_SPARK,
    add_cases_argument,
    describe_machine,
    log_progress,
    make_parser,
    print_table,
    selected_cases,
)
from benchmarks.data import add_data_argument, require_files
from sparkhf.settings.distilling import DEFAULT_STUDENT


class Case(NamedTuple):
    """A teacher and a dataset. The `options` have the labels in the order of the dataset's numbers."""

    teacher: str
    options: dict
    file: str
    column: str


class Baseline(NamedTuple):
    """The unseen rows, and what the teacher alone makes of them."""

    texts: list[str]
    true_labels: np.ndarray
    teacher_labels: np.ndarray
    rows_per_second: float


CASES = {
    "topics": Case(
        "google/flan-t5-base",
        {"task": "zero-shot-classification", "labels": ["World", "Sports", "Business", "Science and technology"]},
        "ag_news/test.parquet",
        "text",
    ),
    "sentiment": Case(
        "facebook/bart-large-mnli",
        {"task": "zero-shot-classification", "labels": ["negative", "positive"]},
        "sst2/train.parquet",
        "sentence",
    ),
}
AGREEMENTS = (0.9, 0.95, 0.98, 0.99)
# The student is trained for this one, and certified for the others.
TRAINED_AGREEMENT = 0.95
CALIBRATION_TABLE_SHARE = 0.4
# Workers count as warm once the teacher has answered this many rows for each, since a cascade loads it only then.
WARM_UP_ROWS_PER_CORE = 8


def split_texts(case, data, unseen_rows):
    """Returns the rows to train from, those to calibrate from and the unseen ones, each with "text" and "label"."""
    rows = pd.read_parquet(data / case.file).rename(columns={case.column: "text"})[["text", "label"]]
    rows = rows.drop_duplicates("text").sample(frac=1, random_state=0)
    first_to_train = unseen_rows + round(CALIBRATION_TABLE_SHARE * (len(rows) - unseen_rows))
    return rows[first_to_train:], rows[unseen_rows:first_to_train], rows[:unseen_rows]


def distil_all(shared_settings, training_settings):
    """Trains one student, and returns the summary of its cascade for each agreement."""
    trained = sparkhf.distill(agreement=TRAINED_AGREEMENT, **training_settings, **shared_settings)
    certifying = {"student": trained.model_uri, "epochs": 0, "rows": trained.calibration_rows, **shared_settings}
    return {
        agreement: trained if agreement == TRAINED_AGREEMENT else sparkhf.distill(agreement=agreement, **certifying)
        for agreement in AGREEMENTS
    }


def count_teachers_answers(results):
    return (results["answered_by"] == "teacher").sum() if "answered_by" in results else len(results)


def score_timed(spark, udf, texts):
    """Returns the results in the texts' order, and the rows per second, once each worker has loaded the models."""
    cores = spark.sparkContext.defaultParallelism

    def score(some_texts):
        rows = spark.createDataFrame(list(enumerate(some_texts)), "id long, text string").repartition(cores)
        return rows.select("id", udf("text").alias("result")).select("id", "result.*").toPandas().sort_values("id")

    wanted_from_teacher = WARM_UP_ROWS_PER_CORE * cores
    warm_up_rows = wanted_from_teacher
    while count_teachers_answers(score(texts[:warm_up_rows])) < wanted_from_teacher and warm_up_rows < len(texts):
        warm_up_rows *= 4
    started = time.perf_counter()
    results = score(texts)
    return results, len(texts) / (time.perf_counter() - started)


def measure_teacher(spark, case, unseen):
    texts = unseen["text"].tolist()
    true_labels = np.array(case.options["labels"])[unseen["label"].to_numpy()]
    results, rate = score_timed(spark, sparkhf.predict_udf(case.teacher, **case.options), texts)
    return Baseline(texts, true_labels, results["label"].to_numpy(), rate)


def measure_cascade(spark, run, baseline, setup_seconds):
    """Scores the unseen rows with the cascade of that run, and returns its cells of the table."""
    results, rate = score_timed(spark, sparkhf.predict_udf(run.model_uri), baseline.texts)
    labels = results["label"].to_numpy()
    saved_seconds = 1 / baseline.rows_per_second - 1 / rate
    return [
        f"{np.mean(labels == baseline.teacher_labels):.1%}",
        f"{run.student_share:.1%}",
        f"{np.mean(results['answered_by'] == 'student'):.1%}",
        f"{np.mean(labels == baseline.true_labels):.1%}",
        f"{rate:.1f}",
        f"{rate / baseline.rows_per_second:.1f}x",
        f"{run.expected_speedup:.1f}x",
        f"{round(setup_seconds / saved_seconds, -2):,.0f}" if saved_seconds > 0 else "never",
    ]


def report_student(spark, title, runs, baseline, rows):
    trained = runs[TRAINED_AGREEMENT]
    # Every drawn row counts as if the teacher had labelled it now, even one that was at hand or was drawn twice.
    setup_seconds = trained.seconds + (rows - trained.paid_rows) / baseline.rows_per_second
    table = []
    for agreement, run in runs.items():
        table.append([f"{agreement:.0%}", *measure_cascade(spark, run, baseline, setup_seconds)])
        log_progress(title, *table[-1])
    print(
        f"\n{title}. The student alone agrees on {trained.student_agreement:.1%} of the calibration rows. Making the "
        f"cascade takes {setup_seconds:,.0f} s."
    )
    header = ["Promised", "Agreement", "Certified share", "Share", "Accuracy", "Rows/s", "Speed-up", "Expected"]
    print_table([*header, "Pays from, rows"], table)


def run_case(spark, name, options):
    case = CASES[name]
    training, calibration, unseen = split_texts(case, options.data, options.unseen_rows)
    baseline = measure_teacher(spark, case, unseen)
    print(
        f"\n{name}: {case.teacher} alone scores {len(unseen):,} unseen rows at {baseline.rows_per_second:.1f} rows/s, "
        f"with an accuracy of {np.mean(baseline.teacher_labels == baseline.true_labels):.1%}."
    )
    shared_settings = {
        "model": case.teacher,
        "input": spark.createDataFrame(training[["text"]]),
        "calibration": spark.createDataFrame(calibration[["text"]]),
        "teacher_labels": options.keep / name,
        **case.options,
    }
    for student in options.student or [DEFAULT_STUDENT]:
        for active_learning in (True, False) if options.random_rows else (True,):
            training_settings = {"student": student, "rows": options.rows, "active_learning": active_learning}
            runs = distil_all(shared_settings, training_settings)
            title = f"{name}: {student}, {'with active learning' if active_learning else 'on random rows'}"
            report_student(spark, title, runs, baseline, options.rows)


def main():
    parser = make_parser("benchmarks.cascade", __doc__)
    add_cases_argument(parser, CASES)
    parser.add_argument("--rows", type=int, default=3000, help="how many rows the teacher labels for a cascade")
    parser.add_argument("--unseen-rows", type=int, default=1500, help="how many rows are measured on")
    parser.add_argument("--student", action="append", help="a model to train in place of the default one; repeatable")
    parser.add_argument("--random-rows", action="store_true", help="also train each student without active learning")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where to keep the teachers' labels")
    add_data_argument(parser, [case.file for case in CASES.values()])
    options = parser.parse_args()
    names = selected_cases(parser, options, CASES)
    require_files(parser, options.data, [CASES[name].file for name in names])
    options.data = options.data.absolute()
    with tempfile.TemporaryDirectory(prefix="sparkhf-benchmark-") as scratch:
        options.keep = (options.keep or Path(scratch, "labels")).absolute()
        os.environ.update(MLFLOW_TRACKING_URI=f"sqlite:///{scratch}/mlflow.db", PYTHONPATH=str(ROOT))
        os.chdir(scratch)  # MLflow keeps its artifacts below the working directory.
        spark = sparkhf.spark_session({"spark.master": "local[*]", "spark.driver.memory": "3g", **QUIET_SPARK})
        print(describe_machine())
        for name in names:
            run_case(spark, name, options)
        spark.stop()


if __name__ == "__main__":
    main()
