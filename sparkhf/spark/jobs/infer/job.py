"""The scoring job: brings an output table up to date with its input, and scores no input twice."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from typing import Any

from pyspark.sql import SparkSession

from sparkhf.engine.specify import requested_backend
from sparkhf.errors import UsageError
from sparkhf.log import log_warnings, logger
from sparkhf.settings.scoring import InferSettings
from sparkhf.spark.cluster.connect import require_classic
from sparkhf.spark.cluster.start_up import import_transformers_in_background
from sparkhf.spark.cluster.work_dir import scratch_folder, shared_folder
from sparkhf.spark.io.cells import default_columns, holds_messages
from sparkhf.spark.io.readers.for_scoring import open_input, resolve_bare_file_name
from sparkhf.spark.io.tables import Input, Table, job_session
from sparkhf.spark.jobs.infer.on_ranks import RankScoring
from sparkhf.spark.jobs.infer.on_udf import UdfScoring
from sparkhf.spark.jobs.infer.outcome import Outcome
from sparkhf.spark.jobs.infer.run import ScoringRun
from sparkhf.spark.jobs.infer.stream import follow_table
from sparkhf.spark.jobs.infer.summary import ScoreSummary
from sparkhf.spark.udf.predict import CheckedModel, open_model
from sparkhf.tasks.options import split_settings

# A shorter run is mostly start-up, which a lower precision does not shorten.
MIN_SECONDS_TO_SUGGEST_FAST = 60


def run_infer(**given: Any) -> ScoreSummary:
    """Runs the job with the settings that the user gave. `sparkhf.score_table` describes them."""
    started = time.monotonic()
    settings, task_options = split_settings(InferSettings, given)
    requested_backend(settings)  # This refuses settings that do not suit the backend before Spark starts.
    wait_for_imports = import_transformers_in_background()
    total = Outcome()
    with ExitStack() as cleanup:
        cleanup.callback(wait_for_imports)
        spark = job_session(resolve_bare_file_name(settings.input), settings.output)
        if settings.on_ranks:
            require_classic(spark, 'A "launcher"')

        @cache
        def get_model() -> CheckedModel:
            wait_for_imports()
            return cleanup.enter_context(open_model(settings, task_options))

        # The input is opened first, so that a mistake in it shows before a model is downloaded.
        source = _open_source(spark, settings, cleanup, find_medium=lambda: get_model().task.columns.medium)
        model = get_model()
        settings = _with_default_columns(settings, source, model)
        _check_settings_fit_model(settings, model)
        source = _with_warning_of_unused_tools(source, settings, model)
        scoring = _choose_scoring(spark, settings, model, cleanup)

        def run_once(snapshot: Input) -> None:
            nonlocal total
            outcome = ScoringRun(snapshot, settings, model, scoring).execute()
            for remark in messages_after_run(outcome, settings):
                logger.info(remark)
            log_warnings(outcome.warnings)
            total = outcome.add_earlier_work(total)

        if settings.stream:
            follow_table(source, run_once, continuous=settings.stream != "available-now")
        else:
            run_once(source)
    return _summarize(total, settings, source, model, scoring, seconds=round(time.monotonic() - started, 1))


def _open_source(
    spark: SparkSession, settings: InferSettings, cleanup: ExitStack, find_medium: Callable[[], str]
) -> Input:
    """Opens the input. If reading it takes a scratch folder, `cleanup` removes that."""
    source = open_input(
        spark, settings, lambda: cleanup.enter_context(scratch_folder(spark, settings.work_dir, "input-")), find_medium
    )
    if settings.stream and not source.table:
        raise UsageError(f'"stream" follows a Delta table, and {source.name} is none. Schedule the job instead.')
    return source


def _with_default_columns(settings: InferSettings, source: Input, model: CheckedModel) -> InferSettings:
    """Returns the settings with the task's or the model's default for "column", unless the user gave it."""
    if "column" in settings.model_fields_set:
        return settings.model_copy(update={"column": model.task.columns.completed(settings.column)})
    candidates = [*model.task.columns.usual, model.resolved.defaults.get("column")]
    return settings.model_copy(update={"column": default_columns(source, candidates)})


def _check_settings_fit_model(settings: InferSettings, model: CheckedModel) -> None:
    task = model.task
    task.columns.check(task.name, len(settings.column), task.trained_columns)
    if settings.tensor_parallel > 1 and not task.repeats:
        raise UsageError('Sampling with "tensor_parallel" needs a "seed", so that all ranks draw alike.')
    if settings.on_model_change == "keep" and "embedding" in model.fields:
        raise UsageError('"on_model_change" cannot be "keep" for embeddings: two models\' vectors do not compare.')


def _with_warning_of_unused_tools(source: Input, settings: InferSettings, model: CheckedModel) -> Input:
    """Warns if the conversations have a column "tools" beside them, as OpenAI's logs do, and the template gets none."""
    task = model.task
    has_tools_column = "tools" in map(str.lower, source.rows.columns)
    reads_conversations = task.columns.takes_messages and holds_messages(source, settings.column[0])
    if task.uses_tools or not (has_tools_column and reads_conversations):
        return source
    warning = f'The column "tools" of {source.name} does not reach the chat template. Only the option "tools" does.'
    return replace(source, warnings=[*source.warnings, *log_warnings([warning])])


def _choose_scoring(
    spark: SparkSession, settings: InferSettings, model: CheckedModel, cleanup: ExitStack
) -> UdfScoring | RankScoring:
    """Returns what runs the model: the pandas UDF, or the ranks of a launcher."""
    if not settings.on_ranks:
        return UdfScoring(spark, model, settings.checkpoint_rows)
    work_dir = cleanup.enter_context(shared_folder(spark, settings.work_dir))
    output = Table(spark, settings.output)
    return RankScoring(spark, model, settings, work_dir, output_id=output.path or output.name.lower())


def messages_after_run(outcome: Outcome, settings: InferSettings) -> Iterator[str]:
    """Yields the messages to log after a run: its errors, and a stream's progress or a tip on precision."""
    for cause in outcome.causes:
        yield f"Not scored: {cause}"
    faster_precision = outcome.worker_metrics.faster_precision
    took_long = outcome.worker_metrics.counts["microseconds"] > MIN_SECONDS_TO_SUGGEST_FAST * 1e6
    if settings.stream:
        yield f"At input version {outcome.input_version}: {outcome.written:,} written, {outcome.deleted:,} deleted."
    elif settings.precision == "exact" and faster_precision and took_long:
        yield f"Tip: --precision fast would be faster here, with {_join_names(faster_precision)}."


def _summarize(
    outcome: Outcome,
    settings: InferSettings,
    source: Input,
    model: CheckedModel,
    scoring: UdfScoring | RankScoring,
    seconds: float,
) -> ScoreSummary:
    worker_metrics = outcome.worker_metrics
    return ScoreSummary(
        rows=outcome.rows,
        to_score=outcome.to_score,
        scored=worker_metrics.counts["scored"],
        rescored=worker_metrics.counts["rescored"],
        errors=sum(cause.rows for cause in outcome.causes),
        error_causes=outcome.causes,
        truncated=outcome.truncated,
        written=outcome.written,
        deleted=outcome.deleted,
        read=outcome.read,
        version=outcome.version,
        seconds=seconds,
        estimated_seconds=outcome.estimated_seconds,
        model=model.resolved.name,
        task=model.spec.task,
        backend=_join_names(worker_metrics.backends),
        precision=_join_names(worker_metrics.precisions),
        device=_join_names(worker_metrics.devices),
        launcher=scoring.launch.launcher if scoring.launch else None,
        workers=scoring.launch.workers if scoring.launch else None,
        output=settings.output,
        warnings=sorted({*worker_metrics.warnings, *outcome.warnings, *source.warnings, *model.warnings}),
        skipped_files=list(source.skipped_files),
    )


def _join_names(names: set[str]) -> str | None:
    """Returns text such as "fp32+int8" for what different nodes chose, or None if there are no names."""
    return "+".join(sorted(names)) or None
