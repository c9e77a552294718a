"""The scoring job: brings an output table up to date with its input, and scores no input twice."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from sparkhf.engine.worker_metrics import WorkerMetrics
from sparkhf.errors import UsageError
from sparkhf.log import log_warnings, logger
from sparkhf.settings.scoring import InferSettings
from sparkhf.spark.cluster.connect import require_classic
from sparkhf.spark.cluster.work_dir import scratch_folder, shared_folder
from sparkhf.spark.io.cells import default_columns
from sparkhf.spark.io.readers.for_scoring import as_reference, open_input
from sparkhf.spark.io.tables import Input, Table, job_session
from sparkhf.spark.jobs.infer.on_ranks import RankScoring
from sparkhf.spark.jobs.infer.on_udf import UdfScoring
from sparkhf.spark.jobs.infer.outcome import Outcome
from sparkhf.spark.jobs.infer.run import ScoringRun
from sparkhf.spark.jobs.infer.stream import follow_table
from sparkhf.spark.jobs.infer.summary import ScoreSummary
from sparkhf.spark.udf.predict import open_model
from sparkhf.tasks.options import split_settings

# A shorter run is mostly start-up, which a lower precision does not shorten.
SECONDS_BEFORE_FAST_PAYS = 60


def run_infer(**given: Any) -> ScoreSummary:
    """Runs the job with the settings that the user gave. `sparkhf.score_table` describes them."""
    started = time.monotonic()
    job, task_options = split_settings(InferSettings, given)
    spark = job_session(as_reference(job.input), job.output)
    if job.on_ranks:
        require_classic(spark, 'A "launcher"')
    last = Outcome()
    with ExitStack() as stack:
        source = open_input(spark, job, lambda: stack.enter_context(scratch_folder(spark, job.work_dir, "input-")))
        if job.stream and not source.table:
            raise UsageError(f'"stream" follows a Delta table, and {source.name} is none. Schedule the job instead.')
        ready = stack.enter_context(open_model(job, task_options))
        task = ready.task
        if "column" not in job.model_fields_set:
            usual = default_columns(source, [*task.columns.usual, ready.resolved.defaults.get("column")])
            job = job.model_copy(update={"column": usual})
        task.columns.check(task.name, len(job.column), task.trained_columns)
        if job.tensor_parallel > 1 and not task.repeats:
            raise UsageError('Sampling with "tensor_parallel" needs a "seed", so that all ranks draw alike.')
        if job.on_model_change == "keep" and "embedding" in ready.fields:
            raise UsageError('"on_model_change" cannot be "keep" for embeddings: two models\' vectors do not compare.')
        scoring: UdfScoring | RankScoring = UdfScoring(spark, ready, job.checkpoint_rows)
        if job.on_ranks:
            shared = stack.enter_context(shared_folder(spark, job.work_dir))
            output = Table(spark, job.output)
            scoring = RankScoring(spark, ready, job, shared, output.path or output.name.lower())

        def run(rows: Input) -> None:
            nonlocal last
            outcome = ScoringRun(rows, job, ready, scoring).finish()
            for remark in remarks(outcome, job):
                logger.info(remark)
            log_warnings(outcome.warnings)
            last = outcome.after(last)

        (partial(follow_table, run=run, for_ever=job.stream != "available-now") if job.stream else run)(source)

    worker_metrics: WorkerMetrics = last.worker_metrics
    return ScoreSummary(
        **{name: getattr(last, name) for name in ("rows", "to_score", "truncated", "written", "deleted", "read")},
        scored=worker_metrics.counts["scored"],
        rescored=worker_metrics.counts["rescored"],
        errors=sum(cause.rows for cause in last.causes),
        error_causes=last.causes,
        version=last.version,
        seconds=round(time.monotonic() - started, 1),
        estimated_seconds=last.estimated_seconds,
        model=ready.resolved.name,
        task=ready.spec.task,
        backend=_joined(worker_metrics.backends),
        precision=_joined(worker_metrics.precisions),
        device=_joined(worker_metrics.devices),
        launcher=scoring.launch.launcher if scoring.launch else None,
        workers=scoring.launch.workers if scoring.launch else None,
        output=job.output,
        warnings=sorted({*worker_metrics.warnings, *last.warnings}),
    )


def remarks(outcome: Outcome, job: InferSettings) -> Iterator[str]:
    worker_metrics = outcome.worker_metrics
    for cause in outcome.causes:
        yield f"Not scored: {cause}"
    if job.stream:
        yield f"At input version {outcome.input_version}: {outcome.written:,} written, {outcome.deleted:,} deleted."
    elif (
        job.precision == "exact"
        and worker_metrics.faster_precision
        and worker_metrics.counts["microseconds"] > SECONDS_BEFORE_FAST_PAYS * 1e6
    ):
        yield f"Tip: --precision fast would be quicker here, with {_joined(worker_metrics.faster_precision)}."


def _joined(names: set[str]) -> str | None:
    return "+".join(sorted(names)) or None
