"""One run of the scoring job: find the changes, find the work, score, and publish in one commit."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkhf.errors import RunStopped, UsageError, first_line
from sparkhf.log import logger
from sparkhf.settings.scoring import InferSettings
from sparkhf.spark.cluster.overrides import override_if_allowed
from sparkhf.spark.cluster.planning import Planner
from sparkhf.spark.cluster.scratch_tables import scratch_tables_in
from sparkhf.spark.io.output import FORMAT_VERSION, Output
from sparkhf.spark.io.record_property import write_record_property, writes_record_property
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.infer import guards, storage
from sparkhf.spark.jobs.infer.change_detector import ChangeDetector
from sparkhf.spark.jobs.infer.changes import ChangeCounts, Changes
from sparkhf.spark.jobs.infer.layout import OutputLayout, with_aliases
from sparkhf.spark.jobs.infer.on_ranks import RankScoring
from sparkhf.spark.jobs.infer.on_udf import UdfScoring, select_hash_range
from sparkhf.spark.jobs.infer.outcome import Outcome, Totals, count_rows_and_errors, count_totals
from sparkhf.spark.jobs.infer.publish import Published, Publisher
from sparkhf.spark.jobs.infer.record import build_commit_record, find_last_run
from sparkhf.spark.jobs.infer.staging import Staging
from sparkhf.spark.jobs.infer.work import MISSING_RESULT_ERROR, Work, attach_results, find_work
from sparkhf.spark.udf.predict import CheckedModel

# A dry run times this many inputs for each task slot or tensor-parallel group.
SAMPLE_ROWS_PER_SCORER = 64
# Up to these sizes, a run's queries have a single task. Only the model runs in all task slots.
MAX_SMALL_INPUT_BYTES = 1 << 20
MAX_SMALL_OUTPUT_BYTES = 16 << 20
CONSTRAINT_PROPAGATION = "spark.sql.constraintPropagation.enabled"
DELTA_WRITE_CONFLICT = re.compile(
    r"(Concurrent(Append|Delete\w+|Transaction|Write)|ProtocolChanged|MetadataChanged)Exception"
)


class ScoringRun:
    """Brings the output table up to date with one version of the input. `_run_steps` is the outline.

    Creating a run refuses an output that the job may not write, and changes nothing.

    Attributes:
        stored: The output's rows as the run found them, or None if there is no output table yet.
        can_merge: Whether the changes can be merged into those rows. If not, the table is written anew.
        planner: Plans the run's queries, in a single task each if both tables are small.
        earlier_staged: What earlier runs left in the staging table, as `Staging.open` gives it. Step 2 sets it.
        last_run: The run that this one builds on, if its commit can be trusted.
        cleanup: Unpersists the cached DataFrames and restores the session's settings when the run ends.
        outcome: The counts and warnings, which each step adds to.
    """

    def __init__(
        self, source: Input, settings: InferSettings, model: CheckedModel, scoring: UdfScoring | RankScoring
    ) -> None:
        self.source = source
        self.settings = settings
        self.scoring = scoring
        self.output = Output(source.rows.sparkSession, settings.output)
        self.output.check(source, settings.overwrite)
        self.layout = OutputLayout(source, settings, model)
        storage.check_clustering(self.output, self.layout)
        self.stored = self.output.read().rows if self.output.delta else None
        versions = (commit.version for commit in self.output.commits() if not writes_record_property(commit))
        self.outcome = Outcome(input_version=source.version, version=next(versions, self.output.version))
        self.can_merge = False
        if self.stored is not None and self.output.is_written_by("infer"):
            dropped_column_warnings = guards.check_columns(self.output, self.stored, self.layout, source.rows.columns)
            self.outcome.warnings += dropped_column_warnings
            self.can_merge = not dropped_column_warnings and self.layout.can_merge_into(self.stored.schema)
        record = build_commit_record(source, self.layout, model)
        last_run = find_last_run(source, self.output, self.layout, record)
        self.last_run = last_run if self.can_merge else None
        self.planner = Planner(is_small=self._has_small_queries())
        self.publisher = Publisher(self.output, self.layout, self.planner, record)
        self.staging = Staging(self.output, model.result_type, self.planner)
        self.earlier_staged: DataFrame | None = None
        self.cleanup = ExitStack()
        self.change_detector = ChangeDetector(source, self.layout, self.planner, self.cleanup)

    def execute(self) -> Outcome:
        """Takes the run's steps, and returns what they did."""
        try:
            with scratch_tables_in(self.output.schema_name), self.cleanup:
                if self.source.table:
                    # This optimization finds nothing to prune here, and takes a seventh of a small run's time.
                    self.cleanup.enter_context(override_if_allowed(self.output.spark, CONSTRAINT_PROPAGATION, "false"))
                self._run_steps()
        except Exception as error:
            self._stop_if_caused_by_a_race(error)
            raise
        return self.outcome

    def _run_steps(self) -> None:
        changes = self._find_changes()  # Step 1
        work = self._find_work(changes)  # Step 2
        if self.settings.dry_run:
            self._report_dry_run(work)
            return
        published = None
        totals = self._stored_totals()
        if work is not None:
            staged_results = self._score(work)  # Step 3
            totals = self._totals_after(totals, changes, work, staged_results)
            published = self._publish(changes, work, staged_results, totals)  # Step 4
        self._report(published, totals)

    def _find_changes(self) -> Changes:
        """Step 1: returns the rows to insert, update and delete, so that the output matches the input."""
        self._check_stored_rows()
        with self.planner.running(self.output.spark):
            changes = self.change_detector.find_changes(self.stored if self.can_merge else None, self.last_run)
        self.outcome.read = changes.read_from
        self._check_embeddings_stay_comparable(changes)
        return changes

    def _find_work(self, changes: Changes) -> Work | None:
        """Step 2: finds the distinct inputs that have no result yet. Returns None if the output is up to date.

        Work with nothing to score is not None: its changes must still be published, with the results that exist.
        """
        staged_results = self._open_staging()
        if changes.is_empty and not self._adds_columns():
            return None
        with self.planner.running(self.output.spark):
            work = self.cleanup.enter_context(find_work(self.layout, changes, self._stored_results(), staged_results))
        self.outcome.to_score = work.to_score
        return work

    def _score(self, work: Work) -> DataFrame | None:
        """Step 3: scores into the staging table, and returns the `key` and `result` of all that is there, if any."""
        guards.check_max_rows_to_score(self.settings, work)
        if not work.to_score:
            return work.staged_results
        self.outcome.worker_metrics = self.scoring.score(work.unscored(), work.to_score, self._save_checkpoint)
        return self.staging.read()

    def _publish(
        self, changes: Changes, work: Work, staged_results: DataFrame | None, totals: Totals | None
    ) -> Published | None:
        """Step 4: writes the changes and their results in one commit. Returns None if there is nothing to write."""
        results = work.best_results(staged_results)
        guards.check_error_rate(work, changes.rows, results, self.outcome.worker_metrics)
        scored_changes = attach_results(self.layout, changes, results)
        if self.stored is None or changes.counts is None:
            return self.publisher.replace(scored_changes, totals)
        actions = set(changes.counts.actions)
        # A retry that fails as before is no change.
        if actions - {"insert"} == {"retry"} and scored_changes.where("action = 'update'").isEmpty():
            actions.remove("retry")
        if self._adds_columns() or actions - {"insert"}:
            return self.publisher.merge(scored_changes, actions, self.stored, totals)
        return self.publisher.append(scored_changes.where("action = 'insert'"), totals) if actions else None

    # Helpers of the steps

    def _has_small_queries(self) -> bool:
        """Returns whether the tables are so small that a single task is the quickest way to query them."""
        # A run without queries need not have Delta work the output's size out.
        if self.last_run and self.last_run.leaves_nothing_to_do:
            return False
        table = self.source.table
        if table is None or self.layout.reads_files or table.detail.sizeInBytes > MAX_SMALL_INPUT_BYTES:
            return False
        return not self.output.delta or self.output.detail.sizeInBytes <= MAX_SMALL_OUTPUT_BYTES

    def _adds_columns(self) -> bool:
        """Returns whether the run writes columns that the output lacks, which takes a commit even if no row changes."""
        return self.stored is None or len(self.stored.columns) < len(self.layout.schema)

    def _stored_results(self) -> DataFrame | None:
        """Returns `key` and `result` of the output's rows, if the job wrote them and the result has this run's type."""
        if self.stored is None or not self.output.is_written_by("infer"):
            return None
        columns = self.layout.find_result_columns(self.stored.schema)
        if columns is None:
            return None
        return self.stored.select(columns.key.alias("key"), columns.result.alias("result"))

    def _stored_totals(self) -> Totals | None:
        """Returns the counts of the rows that the run's changes apply to, or None if it covers only some of those."""
        if self.settings.narrows:
            return None
        if self.stored is None or not self.can_merge:
            return Totals()
        if self.last_run and self.last_run.totals:
            return self.last_run.totals
        rows = self.planner.gather(self.stored)
        return count_totals(rows, self.layout.result_columns(rows.schema).result)

    def _totals_after(
        self, stored_totals: Totals | None, changes: Changes, work: Work, staged_results: DataFrame | None
    ) -> Totals | None:
        """Returns the counts that the output has once the changes are published."""
        if stored_totals is None:
            return None
        worker_counts = self.outcome.worker_metrics.counts
        # A worker may count a row twice, but no result is staged that no worker has counted.
        has_all_counts = worker_counts["rows"] >= work.to_score
        new_truncated = work.reused_truncated_rows
        if staged_results is not None and (worker_counts["truncated"] or not has_all_counts):
            with self.planner.running(self.output.spark):
                new_truncated += work.count_scored_truncated_rows(staged_results)
        counts = changes.counts or ChangeCounts()
        return Totals(
            rows=stored_totals.rows - counts.old_rows + work.new_rows,
            truncated=stored_totals.truncated - counts.old_truncated + new_truncated,
            # Every stored error was tried again or replaced.
            has_errors=bool(worker_counts["errors"]) or not has_all_counts,
        )

    def _open_staging(self) -> DataFrame | None:
        """Takes over what earlier runs have scored, and returns its `key` and `result` if any has this run's type."""
        staged = self.staging.open(read_only=self.settings.dry_run)
        if not self.settings.dry_run and self.scoring.recover(self.staging.append):
            staged = self.staging.open()
        self.earlier_staged = staged
        return staged if staged is not None and "result" in staged.columns else None

    def _save_checkpoint(self, results: DataFrame) -> None:
        """Appends results to the staging table. After the first time, it stops if someone has written the output."""
        if self.staging.has_appended:
            self.publisher.stop_if_overtaken()
        self.staging.append(results)

    # Checks

    def _check_stored_rows(self) -> None:
        """Raises UsageError if the settings forbid this model, or these columns, in a table that the job wrote."""
        if self.stored is not None and self.output.is_written_by("infer"):
            if self.last_run is None:
                guards.check_model_change(self.output.name, self.stored, self.layout)
            guards.check_rewrite_covers_all_rows(self.output.name, self.settings, self.can_merge)

    def _check_embeddings_stay_comparable(self, changes: Changes) -> None:
        updates_part_of_the_table = self.can_merge and self.settings.narrows
        if self.stored is not None and updates_part_of_the_table and "embedding" in self.layout.fields:
            guards.check_one_embedding_model(self.output.name, self.stored, changes.rows, self.layout)

    def _stop_if_caused_by_a_race(self, error: Exception) -> None:
        """Raises RunStopped in place of an error that comes from someone else's write.

        The run that wins a race removes the staging table under the one that loses, which may then fail with any error.
        """
        had_yet_to_publish = not self.settings.dry_run and not self.publisher.has_published
        if had_yet_to_publish and (competing_write := self.publisher.find_competing_write()):
            if competing_write.record and self.staging.has_appended and self.staging.is_broken():
                self.staging.remove()
            self.publisher.stop_if_overtaken()
        if DELTA_WRITE_CONFLICT.search(f"{type(error)} {error}"):
            raise RunStopped(f"Another run is writing {self.output.name}, so this one published nothing.") from error
        if MISSING_RESULT_ERROR in str(error):
            raise RunStopped(
                f"Nothing was published, since a row has no result: {self.source.name} or {self.staging.name} changed "
                "while the job ran. Run it again."
            ) from None

    # Reporting

    def _report_dry_run(self, work: Work | None) -> None:
        if work is not None:
            seconds = self._estimate_seconds(work)
            self.outcome.estimated_seconds = seconds
            logger.info(f"A run would score {work.to_score:,} input(s), in about {seconds:,.0f} s after start-up.")
        self.outcome.rows = self.change_detector.input_rows().count()

    def _estimate_seconds(self, work: Work) -> float:
        """Scores a sample without saving it, and returns how long all of the work would take at that throughput."""
        parallel_scorers = self.scoring.parallel_scorers
        sample_size = min(work.to_score, SAMPLE_ROWS_PER_SCORER * parallel_scorers)
        if not sample_size:
            return 0
        sample = select_hash_range(work.unscored(), start=0, end=sample_size / work.to_score)
        self.outcome.worker_metrics = self.scoring.score(sample, sample_size, _compute_and_discard)
        counts = self.outcome.worker_metrics.counts
        seconds_per_row = counts["microseconds"] / 1e6 / max(counts["rows"], 1)
        return round(work.to_score * seconds_per_row / parallel_scorers, 1)

    def _report(self, published: Published | None, totals: Totals | None) -> None:
        """Records the commit, clears the staging table away, counts the rows, and updates the output's properties."""
        outcome = self.outcome
        if published:
            outcome.version = published.version
            outcome.written = published.written
            outcome.deleted = published.deleted
            outcome.warnings += self.output.ownership.edit_warnings()
        with self._warning_on_failure(f"The staging table {self.staging.name} could not be removed"):
            self._clean_up_staging(published_all_rows=bool(published) and not self.settings.narrows)
        # Delta opens a version of over a week's age only while it is the newest, so the commits below come after this.
        self._count_rows(totals)
        record = {"format": FORMAT_VERSION, **self.publisher.record} if published else self.output.ownership.record
        with self._warning_on_failure(f"The run's record could not be copied to the properties of {self.output.name}"):
            write_record_property(self.output, record)
        if self.settings.deletion_vectors or self.settings.cluster_by_key:
            outcome.warnings += storage.apply_storage_settings(Output(self.output.spark, self.output.name), self.layout)

    def _count_rows(self, totals: Totals | None) -> None:
        """Counts the run's rows and errors in the output, as far as `totals` leaves that to do."""
        outcome = self.outcome
        if totals is not None:
            outcome.rows = totals.rows
            outcome.truncated = totals.truncated
            if not totals.has_errors:
                return
        rows = self._read_published()
        key, result = self.layout.result_columns(rows.schema)
        example_columns = self.layout.keys or [key]
        if totals is not None:
            failed = self.planner.gather(rows.where(result["error"].isNotNull()))
            _, _, outcome.causes = count_rows_and_errors(failed, result, example_columns)
            return
        outcome.warnings += guards.mixed_model_warnings(self.output, rows, self.layout, self.publisher.record["model"])
        own_rows = self._select_rows_of_this_run(rows)
        outcome.rows, outcome.truncated, outcome.causes = count_rows_and_errors(own_rows, result, example_columns)

    @contextmanager
    def _warning_on_failure(self, what_failed: str) -> Iterator[None]:
        """Guards a step that comes after the output is up to date, and so must not fail the run."""
        try:
            yield
        except (PySparkException, Py4JJavaError, UsageError) as error:
            cause = first_line(getattr(error, "java_exception", error))
            self.outcome.warnings.append(f"{what_failed}, and the next run will try again: {cause}")

    def _read_published(self) -> DataFrame:
        # If the run has published nothing, `outcome.version` may be older than the newest version, and too old to open.
        return self.output.load(versionAsOf=max(self.outcome.version or 0, self.output.version or 0))

    def _clean_up_staging(self, published_all_rows: bool) -> None:
        """Removes the staging table, unless it holds another run's results that the output may still need."""
        if self.earlier_staged is None and not self.staging.has_appended:
            return
        if self.earlier_staged is not None and not published_all_rows:
            output_rows = self._read_published()
            prediction_keys = output_rows.select(self.layout.result_columns(output_rows.schema).key.alias("key"))
            if not self.earlier_staged.join(prediction_keys, "key", "anti").isEmpty():
                return
        self.staging.remove()

    def _select_rows_of_this_run(self, output_rows: DataFrame) -> DataFrame:
        """Returns those of the output's rows that "where" and "limit" pick in the input."""
        layout = self.layout
        # This has one column, a struct of the ids, under a name that no column of the user's can have.
        ids_name = f"ids_{self.publisher.record['run']}"
        input_ids = self.change_detector.input_rows().select(sql.struct(*layout.id_names).alias(ids_name))
        stored_ids = sql.struct(*with_aliases(layout.stored_ids(output_rows.schema), layout.id_names))
        return output_rows.join(input_ids, stored_ids == input_ids[0], "semi")


def _compute_and_discard(results: DataFrame) -> None:
    results.write.save(format="noop", mode="append")
