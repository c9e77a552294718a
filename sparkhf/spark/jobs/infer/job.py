"""The scoring job: brings an output table up to date with its input, and scores no input twice."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from sparkhf.errors import UsageError, prefixed_errors
from sparkhf.log import log_warnings, logger
from sparkhf.settings.scoring import InferSettings
from sparkhf.spark.cluster.connect import require_classic
from sparkhf.spark.cluster.start_up import import_transformers_in_background
from sparkhf.spark.cluster.work_dir import scratch_folder, shared_folder
from sparkhf.spark.io.cells import holds_messages
from sparkhf.spark.io.columns import column_or_none
from sparkhf.spark.io.readers.for_scoring import open_input, resolve_bare_file_name
from sparkhf.spark.io.tables import Input, Table, job_session
from sparkhf.spark.jobs.infer.cascade_counts import describe_cascade
from sparkhf.spark.jobs.infer.documents.plan import DocumentPlan, has_documents
from sparkhf.spark.jobs.infer.on_ranks import RankScoring
from sparkhf.spark.jobs.infer.on_server import ServerScoring, TokenBudget
from sparkhf.spark.jobs.infer.on_udf import UdfScoring
from sparkhf.spark.jobs.infer.outcome import Outcome, PredictionOutcome
from sparkhf.spark.jobs.infer.prediction_run import Scoring
from sparkhf.spark.jobs.infer.predictions import (
    Prediction,
    PredictionRequest,
    check_settings_are_used,
    parse_requests,
    with_columns,
)
from sparkhf.spark.jobs.infer.races import Overtaken
from sparkhf.spark.jobs.infer.run import ScoringRun
from sparkhf.spark.jobs.infer.run_log import RunLog
from sparkhf.spark.jobs.infer.stream import follow_table
from sparkhf.spark.jobs.infer.summary import ScoreSummary, join_names, summarize
from sparkhf.spark.udf.models import CheckedModel
from sparkhf.spark.udf.predict import open_model
from sparkhf.tasks.inputs.template import template_columns

# A shorter run is mostly start-up, which a lower precision does not shorten.
MIN_SECONDS_TO_SUGGEST_FAST = 60
# A run that another job or a user of the same table has overtaken starts again, up to this many times in all.
MAX_ATTEMPTS = 5


def run_infer(**given: Any) -> ScoreSummary:
    """Runs the job with the settings that the user gave. `sparkhf.score_table` describes them."""
    settings, requests = parse_requests(given)
    with ExitStack() as cleanup:
        return ScoringJob(settings, requests, cleanup).execute()


class ScoringJob:
    """Opens the input and the models, and makes a run or, for a stream, one whenever the input changes.

    Attributes:
        cleanup: Removes the models' files and any scratch folders when the job ends.
        outcome: What the present run has done. Opening the input and the models counts as part of the first.
        total: What all finished runs have done.
        models: The open model of each prediction, by its name. A caller may put one here before `execute`.
        document_plan: How rows are made of the input, if it has files to parse or texts to cut into chunks.
    """

    def __init__(self, settings: InferSettings, requests: list[PredictionRequest], cleanup: ExitStack) -> None:
        self.settings = settings
        self.requests = requests
        self.cleanup = cleanup
        self.outcome = self._new_outcome()
        self.total = self._new_outcome()
        needs_transformers = not all(request.settings.endpoint for request in requests)
        self.wait_for_imports = import_transformers_in_background() if needs_transformers else lambda: None
        cleanup.callback(self.wait_for_imports)
        log_tables = [settings.run_log] if settings.run_log else []
        self.spark = job_session(resolve_bare_file_name(settings.input), settings.output, *log_tables)
        self.run_log = RunLog(self.spark, settings) if settings.run_log else None
        self.models: dict[str, CheckedModel] = {}
        self.predictions: list[Prediction] = []
        self.scorings: dict[str, Scoring] = {}
        self.document_plan: DocumentPlan | None = None
        self.token_budget = TokenBudget(settings.max_tokens_to_spend)

    def execute(self) -> ScoreSummary:
        started = self.outcome.started
        with self._logging_failure():
            if any(request.settings.on_ranks for request in self.requests):
                require_classic(self.spark, 'A "launcher"')
            # The input is opened first, so that a mistake in it shows before a model is downloaded.
            source = self._open_source()
            for request in self.requests:
                with prefixed_errors(request.message_prefix):
                    prediction = self._open_prediction(request, source)
                    self.scorings[request.name] = self._choose_scoring(prediction)
                self.predictions.append(prediction)
            check_settings_are_used(self.settings, self.predictions)
            if has_documents(source, self.settings):
                self.document_plan = DocumentPlan(source, self.settings, self.predictions)
        if self.settings.stream:
            follow_table(source, self._run_once, continuous=self.settings.stream != "available-now")
        else:
            self._run_once(source)
        launches = {name: scoring.launch for name, scoring in self.scorings.items()}
        return summarize(self.total, self.settings, source, self.predictions, launches, started)

    def _run_once(self, source: Input) -> None:
        self.outcome.input_warning_count = len(source.warnings)
        for prediction in self.predictions:
            self.outcome.predictions[prediction.name].model_warnings = list(prediction.model.warnings)
        with self._logging_failure():
            self._run_until_not_overtaken(source)
        outcome = self.outcome
        for remark in messages_after_run(outcome, self.settings, self.requests):
            logger.info(remark)
        log_warnings([*outcome.warnings, *(each for part in outcome.predictions.values() for each in part.warnings)])
        self._log_run(error=None)
        self.total = outcome.add_earlier_work(self.total)
        self.outcome = self._new_outcome()

    def _run_until_not_overtaken(self, source: Input) -> None:
        for attempt in range(1, MAX_ATTEMPTS + 1):
            try:
                self._new_run(source).execute()
                return
            except Overtaken as overtaken:
                if not overtaken.by_neighbour or attempt == MAX_ATTEMPTS:
                    raise
            logger.info(f"{self.settings.output} was written meanwhile. The run starts again, and keeps its results.")
            self.outcome = self.outcome.for_next_attempt()
            # The other job may have published a newer version of the input.
            if source.table:
                source = Table(self.spark, source.reference or source.name).read()

    def _new_run(self, source: Input) -> ScoringRun:
        if plan := self.document_plan:
            rows = plan.describe_rows(source)
            return ScoringRun(rows, plan.row_settings, plan.predictions, self.scorings, self.outcome)
        return ScoringRun(source, self.settings, self.predictions, self.scorings, self.outcome)

    def _new_outcome(self) -> Outcome:
        return Outcome(predictions={request.name: PredictionOutcome() for request in self.requests})

    # The run log

    @contextmanager
    def _logging_failure(self) -> Iterator[None]:
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            self._log_run(error)
            raise

    def _log_run(self, error: BaseException | None) -> None:
        if self.run_log and not self.settings.dry_run:
            models = {
                name: {"model": model.resolved.name, "task": model.spec.task, "fingerprint": model.spec.fingerprint}
                for name, model in self.models.items()
            }
            self.run_log.append(self.outcome, models, error)

    # Opening

    def _open_source(self) -> Input:
        """Opens the input. What the first prediction reads tells the header of a CSV file, or the files of a folder."""
        first = self.requests[0] if self.requests else None
        settings = self.settings.model_copy(update={"column": self.settings.key or self.settings.column})
        source = open_input(
            self.spark,
            _with_template_columns(first) if first else settings,
            lambda: self.cleanup.enter_context(scratch_folder(self.spark, self.settings.work_dir, "input-")),
            (lambda: self._open_model(first).task.columns.medium) if first else None,
        )
        if self.settings.stream and not source.table:
            raise UsageError(f'"stream" follows a Delta table, and {source.name} is none. Schedule the job instead.')
        if self.run_log:
            self.run_log.check_is_not_input(source)
        return source

    def _open_model(self, request: PredictionRequest) -> CheckedModel:
        if request.name not in self.models:
            self.wait_for_imports()
            self.models[request.name] = self.cleanup.enter_context(open_model(request.settings, request.task_options))
        return self.models[request.name]

    def _open_prediction(self, request: PredictionRequest, source: Input) -> Prediction:
        model = self._open_model(request)
        settings = with_columns(request.settings, source, model)
        _check_settings_fit_model(settings, model)
        warnings = [*model.task.column_warnings(len(settings.column)), *_unused_tools_warnings(source, settings, model)]
        logged = log_warnings(request.message_prefix + warning for warning in warnings)
        return Prediction(replace(request, settings=settings), replace(model, warnings=[*model.warnings, *logged]))

    def _choose_scoring(self, prediction: Prediction) -> Scoring:
        """Returns what runs the model: a server, the pandas UDF, or the ranks of a launcher."""
        settings = prediction.settings
        if prediction.model.is_remote:
            return ServerScoring(self.spark, prediction, self.token_budget)
        if not settings.on_ranks:
            return UdfScoring(self.spark, prediction, is_exclusive=len(self.requests) > 1)
        work_dir = self.cleanup.enter_context(shared_folder(self.spark, settings.work_dir))
        output = Table(self.spark, settings.output)
        return RankScoring(self.spark, prediction.model, settings, work_dir, output.path or output.name.lower())


def _with_template_columns(request: PredictionRequest) -> InferSettings:
    """Returns the request's settings, with the columns of its template if it has one and names no others."""
    template = request.task_options.get("template")
    if template is None or "column" in request.settings.model_fields_set:
        return request.settings
    with prefixed_errors(request.message_prefix):
        return request.settings.model_copy(update={"column": list(template_columns(template))})


def _check_settings_fit_model(settings: InferSettings, model: CheckedModel) -> None:
    task = model.task
    task.columns.check(task.name, len(settings.column), task.trained_columns)
    if settings.tensor_parallel > 1 and not task.repeats:
        raise UsageError('Sampling with "tensor_parallel" needs a "seed", so that all ranks draw alike.')
    if model.cascade and settings.on_ranks:
        raise UsageError('A cascade scores in Spark\'s own tasks. Leave "launcher" and "tensor_parallel" out.')
    if settings.on_model_change == "keep" and "embedding" in model.fields:
        raise UsageError('"on_model_change" cannot be "keep" for embeddings: two models\' vectors do not compare.')


def _unused_tools_warnings(source: Input, settings: InferSettings, model: CheckedModel) -> list[str]:
    """Warns if the conversations have a column "tools" beside them, as OpenAI's logs do, and the template gets none."""
    task = model.task
    name = settings.column[0]
    may_lose_tools = (
        task.columns.takes_messages and not task.uses_tools and "tools" in map(str.lower, source.rows.columns)
    )
    if not (may_lose_tools and column_or_none(source, name) is not None and holds_messages(source, name)):
        return []
    return [f'The column "tools" of {source.name} does not reach the chat template. Only the option "tools" does.']


def messages_after_run(outcome: Outcome, settings: InferSettings, requests: list[PredictionRequest]) -> Iterator[str]:
    """Yields the messages to log after a run: errors, a cascade's share, a stream's progress, a tip on precision."""
    for request in requests:
        part = outcome.predictions[request.name]
        for cause in part.causes:
            yield f"{request.message_prefix}Not scored: {cause}"
        if part.cascade.rows:
            yield request.message_prefix + describe_cascade(**part.cascade.as_fields())
        faster_precision = part.worker_metrics.faster_precision
        took_long = part.worker_metrics.counts["microseconds"] > MIN_SECONDS_TO_SUGGEST_FAST * 1e6
        if request.settings.precision == "exact" and faster_precision and took_long and not settings.stream:
            tip = f"Tip: --precision fast would be faster here, with {join_names(faster_precision)}."
            yield request.message_prefix + tip
    if settings.stream:
        yield f"At input version {outcome.input_version}: {outcome.written:,} written, {outcome.deleted:,} deleted."
