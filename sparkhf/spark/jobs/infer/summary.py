"""What the scoring job returns."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from sparkhf.engine.worker_metrics import WorkerMetrics
from sparkhf.settings.scoring import InferSettings
from sparkhf.spark.io.readers.listing import SkippedFiles
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.infer.cascade_counts import CascadeCounts
from sparkhf.spark.jobs.infer.outcome import ErrorCause, Outcome, PredictionOutcome
from sparkhf.spark.jobs.infer.predictions import Prediction
from sparkhf.spark.launchers import Launch


@dataclass(frozen=True)
class PredictionSummary:
    """What a job did for one of its predictions. `ScoreSummary` says more of the fields that the two share.

    Attributes:
        to_score: The distinct inputs that had no error-free result.
        scored: The inputs that ran through the model.
        rescored: The close calls among those, which were run again in fp32.
        reused: The rows that the run wrote with a result that it did not pay for: a stored or a staged one, or that of
            an equal row.
        errors: The run's rows in the output whose result is an error.
        error_causes: Those rows by their error, the most frequent first.
        truncated: The run's rows in the output whose input was cut to fit the model.
        label_shares: For each label, its share of the rows that got a new result. A task without labels has none.
        seconds: The time that finding its work and scoring took.
        estimated_seconds: A dry run's estimate of the time for scoring.
        model: The hub id and commit, the registered version, or the folder.
        task: The task that the model ran.
        backend: The backend that ran, or None if nothing was scored.
        precision: The precision that ran, or None if nothing was scored.
        device: The device that ran, or None if nothing was scored.
        warnings: The warnings about this model and its results.
        input_tokens: The tokens of text that the model read.
        output_tokens: The tokens that it generated.
        estimated_input_tokens: A dry run's estimate of the tokens that a run would read.
        estimated_output_tokens: The same for those that it would generate.
        student_share: For a cascade, the student's share of the rows that got a new result.
        audited: Those of the student's rows that the teacher has labelled too.
        audit_agreement: The cascade's agreement with its teacher, as the audit estimates it.
    """

    to_score: int
    scored: int
    rescored: int
    reused: int
    errors: int
    error_causes: list[ErrorCause]
    truncated: int
    label_shares: dict[str, float]
    seconds: float
    estimated_seconds: float | None
    model: str
    task: str
    backend: str | None
    precision: str | None
    device: str | None
    warnings: list[str]
    input_tokens: int = 0
    output_tokens: int = 0
    estimated_input_tokens: int | None = None
    estimated_output_tokens: int | None = None
    student_share: float | None = None
    audited: int = 0
    audit_agreement: float | None = None


@dataclass(frozen=True)
class ScoreSummary:
    """The result of `sparkhf.score_table`.

    Rows with equal values in the columns that the model reads are one *input*, which is scored once. For a stream,
    `to_score`, `scored`, `rescored`, `written` and `deleted` add up all runs, and the other counts are the last run's.

    With several predictions, the counts of inputs, errors and truncated rows are the sums of theirs, and the names of
    models, tasks and the like are joined by "+".

    Attributes:
        rows: The run's rows in the output, whenever they were scored. In a dry run, the run's rows in the input.
        to_score: The distinct inputs that had no error-free result.
        scored: The inputs that ran through the model. In a dry run, those of the sample.
        rescored: The inputs, among `scored`, that a lower precision left as close calls and that were run again in
            fp32. This has nothing to do with on_model_change="rescore".
        errors: Those of `rows` whose result is an error.
        error_causes: Those rows by their error, the most frequent first.
        truncated: Those of `rows` whose input was cut to fit the model.
        written: The rows that the commit inserted or updated.
        deleted: The rows that the commit deleted. It is 0 if the table was written anew.
        read: How the changes were found: "change feed"; "log" if the input's Delta log showed that rows were only
            appended, or that none changed; or "table" if all of the input's rows were read.
        version: The output's Delta version that has this run's rows. It is None after a dry run with no output table.
        seconds: The time of the whole job.
        estimated_seconds: A dry run's estimate of the time for scoring, without start-up and publishing. It is None
            for other runs, and if the output is up to date.
        model: The hub id and commit, the registered version, or the folder.
        task: The task that the model ran.
        backend: The backend that ran, such as "packed". Where nodes differed, the names are joined by "+". It is None
            if nothing was scored.
        precision: The precision that ran, such as "fp32", in the same form as `backend`.
        device: The device that ran, such as "cpu", in the same form as `backend`.
        launcher: The launcher that started the ranks, or None for the UDF.
        workers: The number of ranks, or None for the UDF.
        output: The output table's name or path.
        warnings: The warnings that were logged.
        skipped_files: The files in the input's folder or pattern that were not read, by kind.
        predictions: What was done for each prediction, by its name.
        parsed: The files that were parsed, which are the new and the changed ones.
        input_tokens: The tokens of text that the models read for `scored`. With a server, they are those that it
            reported, also for replies that became errors.
        output_tokens: The same for the tokens that they generated.
        estimated_input_tokens: A dry run's estimate of `input_tokens` for all of `to_score`. It is None whenever
            `estimated_seconds` is.
        estimated_output_tokens: The same for `output_tokens`.
        student_share: For a cascade, the student's share of the rows that got a new result. It is None for other
            models, and if no result is new. A cascade's tokens are only its teacher's, with those of the audit.
        audited: Those of the student's rows that the teacher has labelled too, because of "audit".
        audit_agreement: The share of all those new rows that have the teacher's label, as the audited ones estimate
            it. It is None if no row was audited.
    """

    rows: int
    to_score: int
    scored: int
    rescored: int
    errors: int
    error_causes: list[ErrorCause]
    truncated: int
    written: int
    deleted: int
    read: str
    version: int | None
    seconds: float
    estimated_seconds: float | None
    model: str
    task: str
    backend: str | None
    precision: str | None
    device: str | None
    launcher: str | None
    workers: int | None
    output: str
    warnings: list[str]
    skipped_files: list[SkippedFiles] = field(default_factory=list)
    predictions: dict[str, PredictionSummary] = field(default_factory=dict)
    parsed: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    estimated_input_tokens: int | None = None
    estimated_output_tokens: int | None = None
    student_share: float | None = None
    audited: int = 0
    audit_agreement: float | None = None


def summarize(
    outcome: Outcome,
    settings: InferSettings,
    source: Input,
    predictions: Sequence[Prediction],
    launches: Mapping[str, Launch | None],
    started: float,
) -> ScoreSummary:
    """Returns the summary of a job that began at `started`. `launches` has the ranks of each prediction, if any."""
    by_name = {each.name: _summarize_prediction(each, outcome.predictions[each.name]) for each in predictions}
    parts = by_name.values()
    worker_metrics = sum((each.worker_metrics for each in outcome.predictions.values()), WorkerMetrics())
    estimates = [part.estimated_seconds for part in parts if part.estimated_seconds is not None]
    on_ranks = [launch for launch in launches.values() if launch]
    return ScoreSummary(
        rows=outcome.rows,
        to_score=sum(part.to_score for part in parts),
        scored=sum(part.scored for part in parts),
        rescored=sum(part.rescored for part in parts),
        errors=sum(part.errors for part in parts),
        error_causes=[cause for part in parts for cause in part.error_causes],
        truncated=sum(part.truncated for part in parts),
        written=outcome.written,
        deleted=outcome.deleted,
        read=outcome.read,
        version=outcome.version,
        seconds=round(time.monotonic() - started, 1),
        estimated_seconds=round(sum(estimates), 1) if estimates else None,
        model=join_names(part.model for part in parts) or "",
        task=join_names(part.task for part in parts) or "",
        backend=join_names(worker_metrics.backends),
        precision=join_names(worker_metrics.precisions),
        device=join_names(worker_metrics.devices),
        launcher=join_names(launch.launcher for launch in on_ranks),
        workers=max((launch.workers for launch in on_ranks), default=None),
        output=settings.output,
        warnings=sorted({*outcome.warnings, *source.warnings, *(each for part in parts for each in part.warnings)}),
        skipped_files=list(source.skipped_files),
        predictions=by_name,
        parsed=outcome.parsed,
        input_tokens=sum(part.input_tokens for part in parts),
        output_tokens=sum(part.output_tokens for part in parts),
        estimated_input_tokens=sum(part.estimated_input_tokens or 0 for part in parts) if estimates else None,
        estimated_output_tokens=sum(part.estimated_output_tokens or 0 for part in parts) if estimates else None,
        **sum((each.cascade for each in outcome.predictions.values()), CascadeCounts()).as_fields(),
    )


def _summarize_prediction(prediction: Prediction, outcome: PredictionOutcome) -> PredictionSummary:
    worker_metrics = outcome.worker_metrics
    return PredictionSummary(
        to_score=outcome.to_score,
        scored=worker_metrics.counts["scored"],
        rescored=worker_metrics.counts["rescored"],
        reused=outcome.reused,
        errors=sum(cause.rows for cause in outcome.causes),
        error_causes=outcome.causes,
        truncated=outcome.truncated,
        label_shares=outcome.labels.shares(),
        seconds=round(outcome.seconds, 1),
        estimated_seconds=outcome.estimated_seconds,
        model=prediction.model.resolved.name,
        task=prediction.model.spec.task,
        backend=join_names(worker_metrics.backends),
        precision=join_names(worker_metrics.precisions),
        device=join_names(worker_metrics.devices),
        warnings=outcome.all_warnings,
        input_tokens=worker_metrics.counts["input_tokens"],
        output_tokens=worker_metrics.counts["output_tokens"],
        estimated_input_tokens=outcome.estimated_input_tokens,
        estimated_output_tokens=outcome.estimated_output_tokens,
        **outcome.cascade.as_fields(),
    )


def join_names(names: Iterable[str]) -> str | None:
    """Returns text such as "fp32+int8" for what different nodes or predictions have, or None if there are no names."""
    return "+".join(sorted(set(names))) or None
