"""Runs the student on the calibration rows, and certifies the threshold from which it answers."""

import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
from pyspark.sql import functions as sql

from sparkhf.engine.cascade.certification import NO_CONFIDENCE, OperatingPoint, Promise, Trials, certify
from sparkhf.errors import RunStopped, UsageError, did_you_mean, quote_names
from sparkhf.settings.distilling import DistillSettings
from sparkhf.spark.cluster.resources import present_slots
from sparkhf.spark.jobs.distill.labelling import LabelledSample
from sparkhf.spark.labels.model_run import ModelRun
from sparkhf.spark.udf.models import CheckedModel

# The job warns if more than this share of the calibration rows have an input that the student was trained on.
MAX_USUAL_OVERLAP = 0.1
MAX_NAMED_LABELS = 20


@dataclass(frozen=True)
class StudentRun:
    """How the student did on the calibration rows, and the time that a row takes it with all task slots busy."""

    trials: Trials
    seconds_per_row: float
    warnings: list[str]


def read_promise(settings: DistillSettings, teacher_labels: list[str]) -> Promise:
    """Returns the promise that the settings ask for. Raises UsageError for a label that the teacher lacks."""
    labels = teacher_labels if settings.per_label is True else list(dict.fromkeys(settings.per_label or ()))
    for label in labels:
        if label not in teacher_labels:
            raise UsageError(
                f'"per_label" names "{label}", which is not a label.{did_you_mean(label, teacher_labels)} The '
                f"teacher's labels are {quote_names(teacher_labels)}."
            )
    return Promise(settings.agreement, settings.confidence, labels)


def check_rows_suffice(label_counts: Counter[str], promise: Promise) -> None:
    """Raises RunStopped if no student could prove the promise on calibration rows with these labels."""
    total = label_counts.total()
    kept = "The labels so far are kept, and are not paid for again."
    if total < promise.min_rows:
        raise RunStopped(
            f"Only {total:,} calibration rows have a label, and {promise.describe()} takes {promise.min_rows:,}. "
            f'Raise "rows". {kept}'
        )
    rare_labels = sorted(
        (each for each in promise.labels if label_counts[each] < promise.min_rows), key=label_counts.__getitem__
    )
    if not rare_labels:
        return
    counts = ", ".join(f'"{label}" has {label_counts[label]:,}' for label in rare_labels[:MAX_NAMED_LABELS])
    others = f", and {len(rare_labels) - MAX_NAMED_LABELS:,} more have too few" * (len(rare_labels) > MAX_NAMED_LABELS)
    fewest = label_counts[rare_labels[0]]
    more_rows = (
        f"Calibrate on over {math.ceil(total * promise.min_rows / fewest):,} rows" if fewest else "Draw more rows"
    )
    raise RunStopped(
        f"For each label, {promise.describe()} takes at least {promise.min_rows:,} calibration rows. Of the "
        f'{total:,}, {counts}{others}. {more_rows}, or name only the other labels in "per_label". {kept}'
    )


def run_student(student: CheckedModel, sample: LabelledSample) -> StudentRun:
    """Scores the calibration rows, each of which is as many trials as it was drawn."""
    spark = sample.rows.sparkSession
    cells = [sql.col(name) for name in sample.cell_columns]
    with ExitStack() as cleanup:
        run = ModelRun(student.deploy(spark), cleanup, title="Calibrating")
        scored = run.add_results(sample.rows, lambda accumulator: run.predict(cells, accumulator))
        confidence = sql.coalesce(sql.col("result.score").cast("double"), sql.lit(NO_CONFIDENCE))
        is_wrong = ~sql.col("result.label").eqNullSafe(sql.col("label"))
        draws, *columns = zip(*scored.select("draws", "label", confidence, is_wrong).collect(), strict=True)
    trials = Trials(*(np.repeat(column, draws) for column in columns))
    seconds = run.worker_metrics.counts["microseconds"] / 1e6 / present_slots(spark)
    return StudentRun(trials, seconds / len(draws), sorted(run.worker_metrics.warnings))


def certify_or_stop(trials: Trials, promise: Promise) -> OperatingPoint:
    """Returns the certified threshold. Raises RunStopped if the student may answer no row."""
    point = certify(trials, promise)
    if point is None:
        raise RunStopped(
            f"The student cannot be certified for any row at {promise.describe()}, so nothing is registered. Alone, "
            f"it gives the teacher's label for {1 - trials.is_wrong.mean():.1%} of {len(trials):,} calibration rows. "
            'Raise "rows", lower "agreement", or try another "student". The labels so far are not paid for again.'
        )
    return point


def overlap_warnings(calibration: LabelledSample, training: LabelledSample | None, table: str) -> list[str]:
    """Returns a warning if much of the agreement may come from inputs that the student has learned by heart."""
    trained_on = training.draws.keys() if training else set()
    overlap = sum(calibration.draws[each] for each in trained_on) / calibration.draws.total()
    if overlap <= MAX_USUAL_OVERLAP:
        return []
    return [
        f"The student was trained on the inputs of {overlap:.0%} of the calibration rows, since {table} is small or "
        'repeats itself. The promise is for its rows. For inputs that are all new, give other rows as "calibration".'
    ]
