"""The scoring job: read a table at one version, score it on every core, publish it in one commit."""

import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sparkhf.settings import InferSettings
from sparkhf.spark.columns import check_is_free, check_key, text_column
from sparkhf.spark.output import Output
from sparkhf.spark.progress import progress
from sparkhf.spark.session import task_slots
from sparkhf.spark.tables import job_session, read_input
from sparkhf.spark.tally import Tally, TallyParam
from sparkhf.spark.udf import ship_model, workers_usage_errors
from sparkhf.tasks import split_settings

# Several tasks a slot give progress to report and even out slow nodes; too many give tiny files.
TASKS_PER_SLOT, LEAST_TASK_ROWS, MOST_TASK_ROWS = 32, 200, 100_000
# A shorter run is mostly start-up, which a lower precision does not shorten.
SECONDS_BEFORE_FAST_PAYS = 60


@dataclass(frozen=True)
class Summary:
    rows: int
    scored: int
    rescored: int
    errors: int
    truncated: int
    seconds: float
    model: str
    task: str
    backend: str | None
    precision: str | None
    output: str
    warnings: list[str]


def score_table(model: Any = None, **settings: Any) -> Summary:
    """Scores `input`, a table name, path or DataFrame, and writes its rows with their predictions to `output`.

    The settings are those of `sparkhf infer --help`, with underscores.
    """
    started = time.monotonic()
    job, task_options = split_settings(InferSettings, settings if model is None else {"model": model, **settings})
    spark = job_session(job.input, job.output)
    source = read_input(spark, job.input)
    # As bytes, so that a cell that is not valid UTF-8 fails its own row and not Arrow's whole batch.
    texts = [text_column(source, name).cast("binary") for name in job.column]
    check_is_free(source, job.output_column)
    output = Output(spark, job.output)
    output.check(source, job.overwrite)
    shipped = ship_model(spark, job, task_options)
    spec = shipped.predictor.spec

    counter = spark.sparkContext.accumulator(Tally(), TallyParam())
    prediction = shipped.udf(deterministic=False, tally=counter)(*texts)
    if job.key:
        check_key(source, job.key)
    total = source.rows.count()
    scored = source.rows.repartition(task_count(total, task_slots(spark))).withColumn(job.output_column, prediction)
    record = {
        "model": shipped.name,
        "fingerprint": spec.fingerprint,
        "task": spec.task,
        "input": source.location,
        "input_version": source.version,
        "column": job.column,
        "key": job.key,
        "output_column": job.output_column,
    }
    scoring_started = time.monotonic()
    with progress("Scoring", total, lambda: counter.value.counts["rows"]), workers_usage_errors():
        output.replace(scored, record)

    tally: Tally = counter.value
    for remark in remarks(tally, job.precision, time.monotonic() - scoring_started):
        print(remark, file=sys.stderr)
    return Summary(
        **{name: tally.counts[name] for name in ("rows", "scored", "rescored", "errors", "truncated")},
        seconds=round(time.monotonic() - started, 1),
        model=shipped.name,
        task=spec.task,
        backend=_joined(tally.backends),
        precision=_joined(tally.precisions),
        output=job.output,
        warnings=sorted(tally.warnings),
    )


def remarks(tally: Tally, precision: str, seconds: float) -> Iterator[str]:
    for warning in sorted(tally.warnings):
        yield f"Warning: {warning}"
    if precision == "exact" and tally.quicker and seconds > SECONDS_BEFORE_FAST_PAYS:
        yield f"Tip: --precision fast would be quicker here, with {_joined(tally.quicker)}."


def task_count(rows: int, slots: int) -> int:
    """A whole number of waves over the cluster's slots, whatever the input's file layout."""
    waves = max(min(rows // (slots * LEAST_TASK_ROWS), TASKS_PER_SLOT), -(-rows // (slots * MOST_TASK_ROWS)))
    return max(1, min(rows, slots * max(1, waves)))


def _joined(names: set[str]) -> str | None:
    return "+".join(sorted(names)) or None
