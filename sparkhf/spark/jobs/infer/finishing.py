"""Step 5 of a run: what is left to do once the output is up to date. None of it may fail the run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkhf.errors import RunStopped, UsageError, first_line
from sparkhf.spark.io.columns import with_aliases
from sparkhf.spark.io.output import FORMAT_VERSIONS, Output
from sparkhf.spark.jobs.infer import guards, storage
from sparkhf.spark.jobs.infer.change_detector import ChangeDetector
from sparkhf.spark.jobs.infer.describing import describe_for_sql
from sparkhf.spark.jobs.infer.documents.detector import DocumentChangeDetector
from sparkhf.spark.jobs.infer.outcome import Outcome, Totals, count_rows_and_errors
from sparkhf.spark.jobs.infer.prediction_run import PredictionRun
from sparkhf.spark.jobs.infer.publish import Published, Publisher
from sparkhf.spark.jobs.infer.run_counts import counts_as_record


class Finisher:
    """Clears the staging tables away, counts the output's rows and errors, and has the table describe itself."""

    def __init__(
        self,
        publisher: Publisher,
        change_detector: ChangeDetector | DocumentChangeDetector,
        parts: Sequence[PredictionRun],
        outcome: Outcome,
    ) -> None:
        self.publisher = publisher
        self.output = publisher.output
        self.layout = publisher.layout
        self.change_detector = change_detector
        self.parts = parts
        self.outcome = outcome

    def finish(self, published: Published | None, totals: Totals | None) -> None:
        """Finishes a run that has made this commit, or none. `totals` are the output's counts, if they are known."""
        outcome = self.outcome
        settings = self.layout.settings
        if published:
            outcome.has_published = True
            outcome.version = published.version
            outcome.written = published.written
            outcome.deleted = published.deleted
        for part in self.parts:
            with self._warning_on_failure(f"The staging table {part.staging.name} could not be removed"):
                part.clean_up_staging(bool(published) and not settings.narrows, self._read_published)
        detector = self.change_detector
        if isinstance(detector, DocumentChangeDetector) and detector.staging and not settings.narrows:
            with self._warning_on_failure(f"The staging table {detector.staging.name} could not be removed"):
                detector.staging.remove()
        # Delta opens a version of over a week's age only while it is the newest, so the commits below come after this.
        if totals is None:
            self._count_rows_of_this_run()
        else:
            self._count_errors(totals)
        with self._warning_on_failure(f"The description of {self.output.name} could not be brought up to date"):
            self._describe(published, totals)
        if settings.deletion_vectors or settings.cluster_by_key:
            outcome.warnings += storage.apply_storage_settings(Output(self.output.spark, self.output.name), self.layout)

    def _describe(self, published: Published | None, totals: Totals | None) -> None:
        """Commits a description that has changed although no row has, and shows the description in SQL."""
        record = self.output.ownership.record
        stored = self.layout.plan.stored
        is_current = (
            record.get("format") == FORMAT_VERSIONS["infer"]
            and stored
            and stored.means_the_same_as(self.layout.description)
        )
        if not published and not is_current:
            self.publisher.add_to_record(totals, counts_as_record(self.outcome))
            self.publisher.commit_description()
        if self.publisher.has_published:
            record = {"format": FORMAT_VERSIONS["infer"], **self.publisher.record}
        describe_for_sql(self.output, record)

    def _count_errors(self, totals: Totals) -> None:
        self.outcome.rows = totals.rows
        for part in self.parts:
            prediction = part.prediction
            part.outcome.truncated = totals.truncated[prediction.name]
            if prediction.name in totals.with_errors:
                rows = self._read_published()
                key, result = prediction.stored_columns(rows.schema)
                failed = part.planner.gather(rows.where(result["error"].isNotNull()))
                _, _, part.outcome.causes = count_rows_and_errors(failed, result, self.layout.naming_keys or [key])

    def _count_rows_of_this_run(self) -> None:
        rows = self._read_published()
        own_rows = self._select_rows_of_this_run(rows)
        if not self.parts:
            self.outcome.rows = own_rows.count()
        for part in self.parts:
            outcome = part.outcome
            key, result = part.prediction.stored_columns(rows.schema)
            outcome.warnings += guards.mixed_model_warnings(self.output, rows, part.prediction)
            counts = count_rows_and_errors(own_rows, result, self.layout.naming_keys or [key])
            self.outcome.rows, outcome.truncated, outcome.causes = counts

    def _select_rows_of_this_run(self, output_rows: DataFrame) -> DataFrame:
        """Returns those of the output's rows that "where" and "limit" pick in the input."""
        layout = self.layout
        # This has one column, a struct of the ids, under a name that no column of the user's can have.
        ids_name = f"ids_{self.outcome.run_id}"
        input_ids = self.change_detector.input_rows().select(sql.struct(*layout.id_names).alias(ids_name))
        stored_ids = sql.struct(*with_aliases(layout.stored_ids(output_rows.schema), layout.id_names))
        return output_rows.join(input_ids, stored_ids == input_ids[0], "semi")

    def _read_published(self) -> DataFrame:
        # If the run has published nothing, `outcome.version` may be older than the newest version, and too old to open.
        return self.output.load(versionAsOf=max(self.outcome.version or 0, self.output.version or 0))

    @contextmanager
    def _warning_on_failure(self, what_failed: str) -> Iterator[None]:
        try:
            yield
        except (PySparkException, Py4JJavaError, UsageError, RunStopped) as error:
            cause = first_line(getattr(error, "java_exception", error))
            self.outcome.warnings.append(f"{what_failed}, and the next run will try again: {cause}")
