"""One prediction's part in a run: it finds its work, scores into its staging table, and counts what it has done."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from pyspark.sql import DataFrame

from sparkhf.spark.cluster.caching import cached_step
from sparkhf.spark.cluster.planning import Planner
from sparkhf.spark.io.output import Output
from sparkhf.spark.jobs.infer import guards
from sparkhf.spark.jobs.infer.audit import audit_cascade
from sparkhf.spark.jobs.infer.changes import Changes
from sparkhf.spark.jobs.infer.label_shares import LabelCounts
from sparkhf.spark.jobs.infer.layout import OutputLayout
from sparkhf.spark.jobs.infer.on_ranks import RankScoring
from sparkhf.spark.jobs.infer.on_server import ServerScoring
from sparkhf.spark.jobs.infer.on_udf import SaveResults, UdfScoring, select_hash_range
from sparkhf.spark.jobs.infer.outcome import PredictionOutcome, has_too_many_errors
from sparkhf.spark.jobs.infer.prediction_layout import PredictionLayout
from sparkhf.spark.jobs.infer.staging import Staging
from sparkhf.spark.jobs.infer.stored_matches import find_matches
from sparkhf.spark.jobs.infer.work import NewResultCounts, Work, find_work

# A dry run times this many inputs for each task slot or tensor-parallel group.
SAMPLE_ROWS_PER_SCORER = 64
# It sends a server only this many in all, since they cost money.
PAID_SAMPLE_ROWS = 32

Scoring = UdfScoring | RankScoring | ServerScoring


class PredictionRun:
    """Takes one prediction through the steps of a `ScoringRun`, which calls the public methods in their order here.

    Args:
        layout: The output's layout.
        prediction: The layout of this prediction.
        scoring: What runs its model.
        output: The output table.
        planner: Plans the run's queries.
        outcome: The counts, which each step adds to.

    Attributes:
        earlier_staged: What earlier runs left in its staging table, as `Staging.open` gives it.
        staged_results: The `key` and `result` of all that is staged for it, if anything is.
        work: Its distinct inputs, once they are found.
        new_results: The counts of the results that the output did not have, once all are staged.
    """

    work: Work

    def __init__(
        self,
        layout: OutputLayout,
        prediction: PredictionLayout,
        scoring: Scoring,
        output: Output,
        planner: Planner,
        outcome: PredictionOutcome,
    ) -> None:
        self.layout = layout
        self.prediction = prediction
        self.settings = prediction.settings
        self.scoring = scoring
        self.spark = output.spark
        self.planner = planner
        self.outcome = outcome
        self.staging = Staging(output, prediction, planner)
        self.earlier_staged: DataFrame | None = None
        self.staged_results: DataFrame | None = None
        self.new_results = NewResultCounts()

    def open_staging(self) -> None:
        """Takes over what earlier runs have scored."""
        staged = self.staging.open(read_only=self.settings.dry_run)
        if not self.settings.dry_run and self.scoring.recover(self.staging.append):
            staged = self.staging.open()
        self.earlier_staged = staged
        self.staged_results = staged if staged is not None and "result" in staged.columns else None

    def find_work(self, changes: Changes, stored: DataFrame | None, cleanup: ExitStack) -> None:
        """Finds the distinct inputs that have no result yet. `stored` has the output's rows, if the job wrote them."""
        prediction = self.prediction
        stored_results = None
        matches = changes.first_matches if prediction in self.layout.roots[:1] else None
        with self._timed(), self.planner.running(self.spark):
            if stored is not None and (columns := prediction.reusable_columns(stored.schema)):
                stored_results = stored.select(columns.key.alias("key"), columns.result.alias("result"))
                if matches is None and changes.counts is not None:
                    matches = find_matches(prediction, stored, changes.rows, changes.row_count, self.planner)
                    matches = cleanup.enter_context(cached_step(matches))
            work = find_work(prediction, changes, stored_results, matches, self.staged_results)
            self.work = cleanup.enter_context(work)
        self.outcome.to_score += self.work.to_score
        if not self.settings.dry_run:
            guards.check_max_rows_to_score(self.work)

    def estimate(self) -> None:
        """Scores a sample without saving it, and works out the time and the tokens that all of the work would take."""
        outcome = self.outcome
        scoring = self.scoring
        is_remote = isinstance(scoring, ServerScoring)
        most_rows = PAID_SAMPLE_ROWS if is_remote else SAMPLE_ROWS_PER_SCORER * scoring.parallel_scorers
        sample_size = min(self.work.to_score, most_rows)
        if sample_size:
            sample = select_hash_range(self.work.unscored(), start=0, end=sample_size / self.work.to_score)
            outcome.worker_metrics = scoring.score(sample, sample_size, _compute_and_discard)
        counts = outcome.worker_metrics.counts
        scale = outcome.to_score / max(counts["rows"], 1)
        outcome.estimated_seconds = round(scale * self._measure_model_seconds(), 1)
        outcome.estimated_input_tokens = round(scale * counts["input_tokens"])
        outcome.estimated_output_tokens = round(scale * counts["output_tokens"])

    def _measure_model_seconds(self) -> float:
        """Returns the time that the scored inputs take with every scorer busy, without start-up and without Spark."""
        scoring = self.scoring
        counts = self.outcome.worker_metrics.counts
        if not counts["microseconds"]:
            return 0.0
        seconds = counts["microseconds"] / 1e6 / scoring.parallel_scorers
        return max(seconds, scoring.seconds_at_rate_limits(counts)) if isinstance(scoring, ServerScoring) else seconds

    def score(self, changes: DataFrame, stop_if_overtaken: Callable[[], None]) -> None:
        """Scores into the staging table. Raises RunStopped if too many inputs fail, or `stop_if_overtaken` does."""
        work = self.work
        outcome = self.outcome

        def save_checkpoint(results: DataFrame) -> None:
            if self.staging.has_appended:
                stop_if_overtaken()
            self.staging.append(results)

        with self._timed():
            for inputs, input_count in self._inputs_in_turn():
                if input_count:
                    self._score_inputs(inputs, input_count, save_checkpoint)
                    self.staged_results = self.staging.read()
                with self.planner.running(self.spark):
                    self.new_results = new = work.count_new_results(self.staged_results)
                if not has_too_many_errors(new.new_failures, work.new_count, self.settings.max_error_rate):
                    break
        outcome.failed = new.failed_rows
        outcome.reused = max(0, work.rows_with_input - new.failed_rows - outcome.worker_metrics.counts["scored"])
        outcome.labels = LabelCounts(new.rows - new.failed_rows, new.label_rows)
        outcome.model_seconds = self._measure_model_seconds()
        guards.check_error_rate(self.layout, work, changes, self.staged_results, new.new_failures)
        self._audit(changes)

    def _audit(self, changes: DataFrame) -> None:
        """For a cascade, counts the student's share of the new results, and has the teacher check some of them."""
        cascade = self.prediction.model.cascade
        if cascade is None or self.staged_results is None or isinstance(self.scoring, RankScoring):
            return
        outcome = self.outcome
        with self._timed():
            outcome.cascade, cost = audit_cascade(self.work, changes, self.staged_results, self.scoring)
        outcome.worker_metrics += cost
        outcome.warnings += outcome.cascade.drift_warnings(self.prediction.name, cascade.agreement)

    def _inputs_in_turn(self) -> list[tuple[DataFrame, int]]:
        """Returns one or two sets of inputs to score, each with its size.

        The second has the inputs that failed at a server in a run that was stopped, and is scored only if there are too
        many errors to publish. They are paid for, and runs that each began with them again might never get further.
        """
        work = self.work
        inputs = work.unscored()
        if not (work.to_score and isinstance(self.scoring, ServerScoring) and self.staged_results is not None):
            return [(inputs, work.to_score)]
        failed_keys = self.staged_results.where("result.error IS NOT NULL").select("key")
        failed = inputs.join(failed_keys, "key", "semi")
        failed_count = failed.count()
        if not failed_count:
            return [(inputs, work.to_score)]
        return [(inputs.join(failed_keys, "key", "anti"), work.to_score - failed_count), (failed, failed_count)]

    def _score_inputs(self, inputs: DataFrame, input_count: int, save: SaveResults) -> None:
        scoring = self.scoring
        if not isinstance(scoring, ServerScoring):
            self.outcome.worker_metrics += scoring.score(inputs, input_count, save)
            return
        try:
            scoring.score(inputs, input_count, save, self._read_newly_staged)
        finally:
            # The run log is to show what a stopped run has paid for.
            self.outcome.worker_metrics += scoring.last_metrics

    def _read_newly_staged(self) -> DataFrame:
        """Returns the `key` of what this run has staged. An earlier run may have left an error under the same key."""
        keys = self.staging.read().select("key")
        return keys if self.earlier_staged is None else keys.exceptAll(self.earlier_staged.select("key"))

    def results(self) -> DataFrame:
        """Returns `hash`, `key` and `result` for each of its inputs that has a result."""
        return self.work.best_results(self.staged_results)

    def clean_up_staging(self, published_all_rows: bool, read_published: Callable[[], DataFrame]) -> None:
        """Removes the staging table, unless it holds another run's results that the output may still need."""
        if self.earlier_staged is None and not self.staging.has_appended:
            return
        if self.earlier_staged is not None and not published_all_rows:
            output_rows = read_published()
            prediction_keys = output_rows.select(self.prediction.stored_columns(output_rows.schema).key.alias("key"))
            if not self.earlier_staged.join(prediction_keys, "key", "anti").isEmpty():
                return
        self.staging.remove()

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self.outcome.seconds += time.monotonic() - started


def _compute_and_discard(results: DataFrame) -> None:
    results.write.save(format="noop", mode="append")
