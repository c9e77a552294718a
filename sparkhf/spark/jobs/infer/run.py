"""One run of the scoring job: find what changed, score what has no result yet, and publish in one commit."""

import hashlib
import re
from contextlib import ExitStack
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkhf.errors import RunStopped, UsageError
from sparkhf.log import logger
from sparkhf.settings.scoring import InferSettings
from sparkhf.spark.cluster.overrides import override_conf
from sparkhf.spark.io.columns import exact_column
from sparkhf.spark.io.output import Output
from sparkhf.spark.io.tables import Input, Table
from sparkhf.spark.jobs.infer import guards
from sparkhf.spark.jobs.infer.change_detector import ChangeDetector
from sparkhf.spark.jobs.infer.layout import OutputLayout, with_aliases
from sparkhf.spark.jobs.infer.on_ranks import RankScoring
from sparkhf.spark.jobs.infer.on_udf import UdfScoring, hash_range
from sparkhf.spark.jobs.infer.outcome import DEFAULT_ERROR_RATE, Outcome, count_rows_and_errors, too_many_errors
from sparkhf.spark.jobs.infer.publish import Publisher
from sparkhf.spark.jobs.infer.staging import Staging
from sparkhf.spark.jobs.infer.work import UNANSWERED, Work, find_work, with_results
from sparkhf.spark.udf.predict import CheckedModel

SAMPLE_LANE_ROWS = 64
CONSTRAINTS = "spark.sql.constraintPropagation.enabled"
CONFLICT = re.compile(r"(Concurrent(Append|Delete\w+|Transaction|Write)|ProtocolChanged|MetadataChanged)Exception")
# If any of these differs from the last run's, rows that the change feed does not show may need work.
SHAPING = {"column", "key", "select", "output_column", "flatten", "on_model_change", "where", "limit"}


class ScoringRun:
    def __init__(
        self, source: Input, job: InferSettings, model: CheckedModel, scoring: UdfScoring | RankScoring
    ) -> None:
        self.source = source
        self.job = job
        self.scoring = scoring
        self.output = Output(source.rows.sparkSession, job.output)
        self.output.check(source, job.overwrite)
        self.layout = OutputLayout(source, job, model)
        self.publisher = Publisher(self.output, self.layout, self._record(model))
        self.staging = Staging(self.output, model.result_type)
        self.stored = self.output.read().rows if self.output.delta else None
        self.held = ExitStack()
        self.finder = ChangeDetector(source, self.layout, self.held)
        self.outcome = Outcome(input_version=source.version, version=self.output.version)
        self.merges = False
        if self.stored is not None and self.output.is_ours():
            losses = guards.check_columns(self.output, self.stored, self.layout, source.rows.columns)
            self.outcome.warnings += losses
            self.merges = not losses and self.layout.fits(self.stored.schema)

    def _record(self, model: CheckedModel) -> dict[str, Any]:
        source = self.source
        job = self.job
        shape = [model.spec.fingerprint, self.layout.schema.simpleString(), job.model_dump_json(include=SHAPING)]
        return {
            "model": model.resolved.name,
            "fingerprint": model.spec.fingerprint,
            "task": model.spec.task,
            "input": source.location,
            "input_id": source.table and source.table.detail.id,
            "input_version": source.version,
            "input_timestamp": source.commit and source.commit.timestamp,
            **job.model_dump(include={"column", "key", "output_column"}),
            "settings": hashlib.sha256(repr(shape).encode()).hexdigest()[:16],
        }

    def finish(self) -> Outcome:
        try:
            with self.held:
                if self.source.table:
                    # It finds nothing to prune in these queries, and takes a seventh of a small run's time.
                    self.held.enter_context(override_conf(self.output.spark, CONSTRAINTS, "false"))
                self._work()
        except Exception as error:
            self._explain(error)
            raise
        return self.outcome

    def _work(self) -> None:
        job = self.job
        layout = self.layout
        outcome = self.outcome
        stored = self._stored_results()
        found = self.finder.find(self.stored if self.merges else None, self._last_input_version())
        changes = found.changes
        actions = found.actions
        outcome.read = found.read
        if self.stored is not None and self.merges and job.narrows and "embedding" in layout.fields:
            guards.check_one_embedding_model(self.output.name, self.stored, changes, layout)
        left = self.staging.open(changes_nothing=job.dry_run)
        if not job.dry_run and self.scoring.recover(self.staging.append):
            left = self.staging.open()
        staged = left if left is not None and "result" in left.columns else None
        grows = self.stored is None or len(self.stored.columns) < len(layout.schema)
        published = None
        if not self.merges or grows or actions.total():
            work = self.held.enter_context(find_work(layout, changes, stored, staged))
            outcome.to_score = work.to_score
            if job.dry_run:
                self._estimate(work)
            else:
                staged = self._score(work, staged)
                results = work.results(stored, staged)
                self._check_errors(work, changes, results)
                final = with_results(layout, changes, results)
                if self.stored is None or not self.merges:
                    published = self.publisher.replace(final)
                elif grows or actions.total() > actions["retry"] or not final.isEmpty():
                    published = self.publisher.merge(final, self.stored)
        if job.dry_run:
            outcome.rows = self.finder.rows().count()
            return
        if published:
            outcome.version = published.version
            outcome.written = published.written
            outcome.deleted = published.deleted
            outcome.warnings += self.output.ownership.edit_warnings()
        self._report(left, whole=bool(published) and not job.narrows)

    def _stored_results(self) -> DataFrame | None:
        """The output's keys and results, once it is settled that this model may write there."""
        job = self.job
        layout = self.layout
        stored = self.stored
        name = self.output.name
        if stored is None or not self.output.is_ours():
            return None
        found = layout.stored_result(stored.schema)
        if job.on_model_change == "fail" or (job.on_model_change == "keep" and not found):
            key = (
                found[0] if found else exact_column(layout.key_column) if layout.key_column in stored.columns else None
            )
            if key is not None and not stored.where(~layout.is_own(key)).isEmpty():
                why = "" if found else ", in other fields,"
                raise UsageError(
                    f'{name} holds results of another model or of other options{why} and "on_model_change" is '
                    f'"{job.on_model_change}". To score its rows again, set it to "rescore".'
                )
        if job.narrows and not self.merges:
            raise UsageError(f'The columns of {name} must change, which takes a run without "where" and "limit".')
        return stored.select(found[0].alias("key"), found[1].alias("result")) if found else None

    def _last_input_version(self) -> int | None:
        """Returns the input's version that the output stands for, if a run like this one last wrote the output."""
        last = (self.publisher.before and self.publisher.before.record) or {}
        own = self.publisher.record
        table = self.source.table
        if table is None or last.get("input_id") != own["input_id"]:
            return None
        if last["input_version"] > own["input_version"]:
            if Table(table.spark, table.name).version < last["input_version"]:
                return None  # The input has been put back from a backup.
            raise RunStopped(f"Another run published newer input to {self.output.name}, so this one published nothing.")
        if last["settings"] != own["settings"]:
            return None
        # After a backup was put back, the version's number belongs to another commit. sparkhf 0.1.0 recorded no time.
        commit = table.commit(last["input_version"])
        return commit.version if commit and commit.timestamp == last.get("input_timestamp") else None

    def _estimate(self, work: Work) -> None:
        parallel_scorers = self.scoring.parallel_scorers
        outcome = self.outcome
        outcome.estimated_seconds = 0
        if size := min(work.to_score, SAMPLE_LANE_ROWS * parallel_scorers):
            sample = hash_range(work.todo(), 0, size / work.to_score)
            outcome.worker_metrics = self.scoring.score(
                sample, size, lambda rows: rows.write.save(format="noop", mode="append")
            )
            counts = outcome.worker_metrics.counts
            seconds_a_row = counts["microseconds"] / 1e6 / max(counts["rows"], 1)
            outcome.estimated_seconds = round(work.to_score * seconds_a_row / parallel_scorers, 1)
        logger.info(
            f"A run would score {work.to_score:,} input(s), in about {outcome.estimated_seconds:,.0f} s after start-up."
        )

    def _score(self, work: Work, staged: DataFrame | None) -> DataFrame | None:
        """Returns all that is staged then."""
        most = self.job.max_rows_to_score
        if most is not None and work.to_score > most:
            raise RunStopped(
                f'The run would score {work.to_score:,} inputs, and "max_rows_to_score" is {most:,}. Nothing was '
                "scored. Raise it, or narrow the run."
            )
        if not work.to_score:
            return staged

        def keep(results: DataFrame) -> None:
            if self.staging.appended:
                self.publisher.stop_if_overtaken()
            self.staging.append(results)

        self.outcome.worker_metrics = self.scoring.score(work.todo(), work.to_score, keep)
        return self.staging.read()

    def _check_errors(self, work: Work, changes: DataFrame, results: DataFrame) -> None:
        rate = self.job.max_error_rate
        if not too_many_errors(self.outcome.worker_metrics.counts["errors"], work.new, rate):
            return
        failed = work.newly_failed(results)
        if too_many_errors(count := failed.count(), work.new, rate):
            examples = [sql.col(name) for name in (self.layout.ids if self.layout.keys else ["key"])]
            *_, causes = count_rows_and_errors(changes.join(failed, "hash"), sql.col("result"), examples)
            raise RunStopped(
                f'{count:,} of {work.new:,} new inputs failed, and "max_error_rate" is '
                f"{DEFAULT_ERROR_RATE if rate is None else rate}. Nothing was published; the results so far are kept "
                f"for the next run. {' '.join(map(str, causes))}"
            )

    def _report(self, left: DataFrame | None, whole: bool) -> None:
        """Surveys the run's rows in the output, and removes the staging table unless it holds another run's work."""
        layout = self.layout
        outcome = self.outcome
        rows = self.output.load(versionAsOf=outcome.version)
        key, result = layout.own_result(rows.schema)
        if left is not None or self.staging.appended:
            theirs = None if whole or left is None else left.join(rows.select(key.alias("key")), "key", "anti")
            if theirs is None or theirs.isEmpty():
                self.staging.remove()
        if self.job.narrows:
            outcome.warnings += guards.mixed_model_warnings(self.output, rows, layout, self.publisher.record["model"])
            ids = self.finder.rows().select(sql.struct(*layout.ids).alias(f"ids_{self.publisher.record['run']}"))
            rows = rows.join(
                ids, sql.struct(*with_aliases(layout.stored_ids(rows.schema), layout.ids)) == ids[0], "semi"
            )
        outcome.rows, outcome.truncated, outcome.causes = count_rows_and_errors(rows, result, layout.keys or [key])

    def _explain(self, error: Exception) -> None:
        """A run that wins removes the staging table under the one that loses, which may fail in any way."""
        if not (self.job.dry_run or self.publisher.done) and (rival := self.publisher.rival()):
            if rival.record and self.staging.appended and self.staging.is_broken():
                self.staging.remove()
            self.publisher.stop_if_overtaken()
        if CONFLICT.search(f"{type(error)} {error}"):
            raise RunStopped(f"Another run is writing {self.output.name}, so this one published nothing.") from error
        if UNANSWERED in str(error):
            raise RunStopped(
                f"Nothing was published, since a row has no result: {self.source.name} or {self.staging.name} changed "
                "while the job ran. Run it again."
            ) from None
