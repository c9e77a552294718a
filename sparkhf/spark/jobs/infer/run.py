"""One run of the scoring job: find the changes, find the work, score, and publish in one commit."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from pyspark.sql import DataFrame

from sparkhf.errors import RunStopped
from sparkhf.log import logger
from sparkhf.settings.scoring import InferSettings
from sparkhf.spark.cluster.caching import cached_step, shallow_plan, without_plan
from sparkhf.spark.cluster.overrides import override_if_allowed
from sparkhf.spark.cluster.planning import Planner
from sparkhf.spark.cluster.scratch_tables import scratch_tables_in
from sparkhf.spark.io.output import Output
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.infer import filling, guards, storage
from sparkhf.spark.jobs.infer.change_detector import ChangeDetector
from sparkhf.spark.jobs.infer.changes import ChangeCounts, Changes
from sparkhf.spark.jobs.infer.describing import only_describes
from sparkhf.spark.jobs.infer.description import read_description
from sparkhf.spark.jobs.infer.documents.detector import DocumentChangeDetector
from sparkhf.spark.jobs.infer.documents.plan import DocumentRows
from sparkhf.spark.jobs.infer.finishing import Finisher
from sparkhf.spark.jobs.infer.label_shares import shift_warnings
from sparkhf.spark.jobs.infer.layout import OutputLayout
from sparkhf.spark.jobs.infer.other_predictions import OtherPrediction
from sparkhf.spark.jobs.infer.outcome import Outcome, Totals, count_totals
from sparkhf.spark.jobs.infer.prediction_run import PredictionRun, Scoring
from sparkhf.spark.jobs.infer.predictions import Prediction
from sparkhf.spark.jobs.infer.publish import Published, Publisher
from sparkhf.spark.jobs.infer.races import DELTA_WRITE_CONFLICT, Overtaken, is_shared
from sparkhf.spark.jobs.infer.record import build_commit_record, find_last_run, is_as_this_job_left_it
from sparkhf.spark.jobs.infer.run_counts import count_earlier_labels, counts_as_record
from sparkhf.spark.jobs.infer.sharing import ColumnPlan, check_same_rows, plan_columns

# Up to these sizes, a run's queries have a single task. Only the model runs in all task slots.
MAX_SMALL_INPUT_BYTES = 1 << 20
MAX_SMALL_OUTPUT_BYTES = 16 << 20
CONSTRAINT_PROPAGATION = "spark.sql.constraintPropagation.enabled"


class ScoringRun:
    """Brings the output table up to date with one version of the input. `_run_steps` is the outline.

    Creating a run refuses an output that the job may not write, and changes nothing.

    Args:
        scorings: What runs the model of each prediction, by its name.
        outcome: The counts and warnings, which each step adds to.

    Attributes:
        stored: The output's rows as the run found them, or None unless it is a table that the job wrote.
        can_merge: Whether the changes can be merged into those rows. If not, the table is written anew.
        planner: Plans the run's queries, in a single task each if both tables are small.
        last_run: The run that this one builds on, if its commit can be trusted.
        parts: The part of each of the run's predictions, by its name.
        cleanup: Unpersists the cached DataFrames and restores the session's settings when the run ends.
    """

    def __init__(
        self,
        source: Input,
        settings: InferSettings,
        predictions: Sequence[Prediction],
        scorings: Mapping[str, Scoring],
        outcome: Outcome,
    ) -> None:
        self.source = source
        self.settings = settings
        self.outcome = outcome
        self.output = output = Output(source.rows.sparkSession, settings.output)
        output.check(source, settings.overwrite)
        # Reading refuses a table whose catalog hides rows, even one that the run is about to overwrite.
        found_rows = output.read().rows if output.delta else None
        self.stored = found_rows if output.delta and output.is_written_by("infer") else None
        self.layout = layout = OutputLayout(source, settings, predictions, self._plan_columns(predictions))
        check_same_rows(layout.plan, layout.description, settings)
        storage.check_clustering(output, layout)
        versions = (commit.version for commit in output.commits() if not only_describes(commit))
        outcome.version = next(versions, output.version)
        outcome.input_version = source.version
        outcome.warnings += layout.plan.warnings
        self.can_merge = False
        if self.stored is not None:
            outcome.warnings += guards.check_users_columns(output, self.stored, layout)
            self.can_merge = layout.can_merge_into(self.stored.schema)
        record = build_commit_record(source, layout, outcome.run_id)
        last_run = find_last_run(source, output, layout, record)
        # The input's log tells of documents, and the output has their rows. So it can show only that nothing changed.
        is_of_use = last_run and (last_run.leaves_nothing_to_do or not isinstance(source, DocumentRows))
        self.last_run = last_run if self.can_merge and is_of_use else None
        self.planner = Planner(is_small=self._has_small_queries())
        self.publisher = Publisher(output, layout, self.planner, record)
        self.parts = {
            each.name: PredictionRun(
                layout, each, scorings[each.name], output, self.planner, outcome.predictions[each.name]
            )
            for each in layout.own
        }
        self.cleanup = ExitStack()
        self.change_detector = self._choose_change_detector(record)

    def execute(self) -> None:
        """Takes the run's steps, and leaves what they did in `outcome`."""
        try:
            with scratch_tables_in(self.output.schema_name), self.cleanup:
                if self.source.table or self.source.files:
                    # This optimization finds nothing to prune here, and takes a seventh of a small run's time.
                    self.cleanup.enter_context(override_if_allowed(self.output.spark, CONSTRAINT_PROPAGATION, "false"))
                self._run_steps()
        except Exception as error:
            self._stop_if_caused_by_a_race(error)
            raise

    def _run_steps(self) -> None:
        changes = self._find_changes()  # Step 1
        for part in self.parts.values():
            part.open_staging()
        has_work = not changes.is_empty or self._adds_columns()
        filled_changes = self._score(changes) if has_work else None  # Steps 2 and 3
        if self.settings.dry_run:
            self._report_dry_run()
            return
        published = None
        totals = self._stored_totals()
        if filled_changes is not None:
            totals = self._totals_after(totals, changes)
            published = self._publish(changes, filled_changes, totals)  # Step 4
        finisher = Finisher(self.publisher, self.change_detector, list(self.parts.values()), self.outcome)
        finisher.finish(published, totals)  # Step 5

    def _find_changes(self) -> Changes:
        """Step 1: returns the rows to insert, update and delete, so that the output matches the input."""
        self._check_stored_rows()
        with self.planner.running(self.output.spark):
            changes = self.change_detector.find_changes(self.stored if self.can_merge else None, self.last_run)
        self.outcome.read = changes.read_from
        if self.stored is not None and self.settings.narrows:
            guards.check_one_embedding_model(self.output.name, self.stored, changes.rows, self.layout)
        return changes

    def _score(self, changes: Changes) -> DataFrame:
        """Steps 2 and 3: finds each prediction's work and scores it. Returns the changes, filled with the results.

        Work with nothing to score is work too: its changes must be published, with the results that exist.
        """
        layout = self.layout
        # All work that can be known is found first, so that a limit stops the run before it pays for anything.
        for root in layout.roots:
            self.parts[root.name].find_work(changes, self.stored, self.cleanup)
        rows = filling.with_old_values(layout, changes, self.stored)
        for prediction in layout.in_order:
            if isinstance(prediction, OtherPrediction):
                rows = filling.with_staleness_check(layout, rows, prediction)
            else:
                rows = self._score_prediction(self.parts[prediction.name], changes, rows)
            if prediction is not layout.in_order[-1]:
                rows = self.cleanup.enter_context(shallow_plan(rows))
        return filling.without_futile_retries(layout, rows)

    def _score_prediction(self, part: PredictionRun, changes: Changes, rows: DataFrame) -> DataFrame:
        """Scores one prediction, and returns `rows`, the changes as they are filled so far, with its results."""
        prediction = part.prediction
        if prediction.depends_on:
            rows = filling.with_dependent_input(self.layout, rows, prediction)
            # Its queries read these rows several times, so their plan would grow manyfold with each link of a chain.
            rows = without_plan(self.cleanup.enter_context(cached_step(rows)))
            part.find_work(replace(changes, rows=rows), self.stored, self.cleanup)
        if self.settings.dry_run:
            # What it would read of results that do not exist yet is unknown, so each of those counts as a new input.
            sources = [self.parts[name] for name in prediction.depends_on if name in self.parts]
            part.outcome.to_score += max((source.outcome.to_score for source in sources), default=0)
            part.estimate()
        else:
            part.score(rows, self.publisher.stop_if_overtaken_by_rival)
        return filling.with_results(self.layout, rows, prediction, part.results(), self.planner, self.settings.dry_run)

    def _publish(self, changes: Changes, filled_changes: DataFrame, totals: Totals | None) -> Published | None:
        """Step 4: writes the changes and their results in one commit. Returns None if there is nothing to write."""
        actions = set(changes.counts.actions) if changes.counts else {"insert"}
        # A retry that fails as before is no change.
        if actions - {"insert"} == {"retry"} and filled_changes.where("action = 'update'").isEmpty():
            actions.remove("retry")
        if not actions and not self._adds_columns():
            return None
        self._add_warnings_to_publish()
        self.publisher.add_to_record(totals, counts_as_record(self.outcome))
        if self.stored is None or changes.counts is None:
            return self.publisher.replace(filled_changes)
        if self._adds_columns() or actions - {"insert"}:
            return self.publisher.merge(filled_changes, actions, self.stored)
        return self.publisher.append(filled_changes.where("action = 'insert'"))

    # Helpers of the steps

    def _plan_columns(self, predictions: Sequence[Prediction]) -> ColumnPlan:
        if self.stored is None:
            guards.check_has_something_to_do(self.settings, predictions)
            return ColumnPlan()
        description = read_description(self.output, self.stored.columns, self.source)
        return plan_columns(description, self.stored.schema, self.settings, predictions)

    def _choose_change_detector(self, record: dict[str, Any]) -> ChangeDetector | DocumentChangeDetector:
        if not isinstance(self.source, DocumentRows):
            return ChangeDetector(self.source, self.layout, self.planner, self.cleanup)
        trusts_output = self.can_merge and is_as_this_job_left_it(self.output, self.layout, record)
        return DocumentChangeDetector(
            self.source, self.layout, self.output, self.stored, trusts_output, self.planner, self.outcome, self.cleanup
        )

    def _has_small_queries(self) -> bool:
        """Returns whether the tables are so small that a single task is the quickest way to query them."""
        # A run without queries need not have Delta work the output's size out.
        if self.last_run and self.last_run.leaves_nothing_to_do:
            return False
        table = self.source.table
        reads_files = any(prediction.model_cells.are_paths for prediction in self.layout.own)
        input_bytes = table.detail.sizeInBytes if table else getattr(self.source.files, "size", None)
        if input_bytes is None or reads_files or input_bytes > MAX_SMALL_INPUT_BYTES:
            return False
        return not self.output.delta or self.output.detail.sizeInBytes <= MAX_SMALL_OUTPUT_BYTES

    def _adds_columns(self) -> bool:
        """Returns whether the run writes columns that the output lacks, which takes a commit even if no row changes."""
        return self.stored is None or bool(self.layout.new_fields(self.stored.schema))

    def _stored_totals(self) -> Totals | None:
        """Returns the counts of the rows that the run's changes apply to, or None if the run cannot keep count."""
        if self.settings.narrows or not self.parts:
            return None
        if self.stored is None or not self.can_merge:
            return Totals()
        if self.last_run:
            return self.last_run.totals
        schema = self.stored.schema
        results = {each.name: each.stored_columns(schema).result for each in self.layout.own}
        return count_totals(self.planner.gather(self.stored), results)

    def _totals_after(self, stored: Totals | None, changes: Changes) -> Totals | None:
        """Returns the counts that the output has once the changes are published."""
        if stored is None:
            return None
        counts = changes.counts or ChangeCounts()
        truncated = {}
        for name, part in self.parts.items():
            new_truncated = part.work.stored_truncated_rows + part.new_results.truncated_rows
            truncated[name] = stored.truncated.get(name, 0) - counts.old_truncated[name] + new_truncated
        new_rows = next(iter(self.parts.values())).work.new_rows
        # Every stored error was tried again or replaced.
        with_errors = [name for name, part in self.parts.items() if part.new_results.failed_rows]
        if isinstance(self.source, DocumentRows):
            # The errors of unreadable files are not tried again, and stay.
            with_errors = sorted({*with_errors, *stored.with_errors})
        return Totals(stored.rows - counts.old_rows + new_rows, truncated, with_errors)

    def _add_warnings_to_publish(self) -> None:
        """Warns of edits that the commit will write over, and of labels that are unlike those of earlier runs."""
        self.outcome.warnings += self.output.ownership.edit_warnings(if_values_differ=bool(self.layout.users_fields))
        for name, part in self.parts.items():
            labels = part.outcome.labels
            if labels.by_label and self.stored is not None and part.prediction.prediction.request.warns_of_shifts:
                earlier = count_earlier_labels(self.output, {name, part.prediction.former_name})
                part.outcome.warnings += shift_warnings(name, labels, earlier)

    def _report_dry_run(self) -> None:
        for part in self.parts.values():
            outcome = part.outcome
            if outcome.estimated_seconds is not None:
                tokens = f"{outcome.estimated_input_tokens:,} tokens in and {outcome.estimated_output_tokens:,} out"
                cost = f" It would cost about {tokens}." if part.prediction.model.is_remote else ""
                logger.info(
                    f"{part.prediction.message_prefix}A run would score {outcome.to_score:,} "
                    f"input(s), in about {outcome.estimated_seconds:,.0f} s after start-up.{cost}"
                )
        self.outcome.rows = self.change_detector.input_rows().count()

    # Checks

    def _check_stored_rows(self) -> None:
        """Raises UsageError if the settings forbid these models, or these columns, in a table that the job wrote."""
        if self.stored is None:
            return
        if self.last_run is None:
            for prediction in self.layout.own:
                guards.check_model_change(self.output.name, self.stored, prediction)
        guards.check_is_only_job_on_chunks(self.output.name, self.layout)
        guards.check_keeps_chunks(self.output.name, self.stored, self.layout)
        guards.check_can_still_parse(self.output.name, self.stored, self.source)
        guards.check_rewrite_covers_all_rows(self.output.name, self.settings, self.can_merge)
        guards.check_key_finds_stored_rows(self.output.name, self.stored, self.layout)

    def _stop_if_caused_by_a_race(self, error: Exception) -> None:
        """Raises RunStopped in place of an error that comes from someone else's write.

        The run that wins a race removes the staging table under the one that loses, which may then fail with any error.
        """
        is_conflict = bool(DELTA_WRITE_CONFLICT.search(f"{type(error)} {error}"))
        had_yet_to_publish = not self.settings.dry_run and not self.publisher.has_published
        if had_yet_to_publish and (overtaken := self.publisher.find_overtaking()):
            # A neighbour touches none of this run's staging tables, so it explains no other error.
            if not overtaken.by_neighbour:
                self._remove_broken_staging_tables()
            if not overtaken.by_neighbour or is_conflict:
                raise overtaken from None
        if is_conflict:
            message = f"Another run is writing {self.output.name}, so this one published nothing."
            raise Overtaken(message, by_neighbour=is_shared(self.layout)) from error
        if filling.MISSING_RESULT_ERROR in str(error):
            raise RunStopped(
                f"Nothing was published, since a row has no result: {self.source.name} or a staging table of "
                f"{self.output.name} changed while the job ran. Run it again."
            ) from None

    def _remove_broken_staging_tables(self) -> None:
        for part in self.parts.values():
            if part.staging.has_appended and part.staging.is_broken():
                part.staging.remove()
