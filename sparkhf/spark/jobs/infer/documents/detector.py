"""Step 1 of a run on documents: makes the rows of those that are pending, and compares only those with the output."""

from collections import Counter
from contextlib import ExitStack
from functools import reduce

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.errors import RunStopped
from sparkhf.spark.cluster.caching import cached_step, without_plan
from sparkhf.spark.cluster.planning import Planner
from sparkhf.spark.io.columns import check_key, find_column
from sparkhf.spark.io.output import Output
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.infer.change_detector import ChangeDetector
from sparkhf.spark.jobs.infer.changes import Changes
from sparkhf.spark.jobs.infer.documents import stamps
from sparkhf.spark.jobs.infer.documents.contents import MIN_FILES_TO_STAGE, ContentsStaging, read_contents
from sparkhf.spark.jobs.infer.documents.pending import CONFLICT, DELETE, FROM_OUTPUT, FROM_STAGING, READ, PendingFinder
from sparkhf.spark.jobs.infer.documents.plan import ERROR_COLUMN, KEY_COLUMN, TEXT, DocumentRows
from sparkhf.spark.jobs.infer.layout import OutputLayout
from sparkhf.spark.jobs.infer.outcome import Outcome
from sparkhf.spark.jobs.infer.record import LastRun
from sparkhf.spark.udf.documents import CHUNK_COLUMNS
from sparkhf.spark.udf.worker_errors import unwrap_worker_errors


class DocumentChangeDetector:
    """Stands in for `ChangeDetector`, and has one compare the rows of the pending documents.

    Args:
        stored: The output's rows, if the job wrote them.
        trusts_output: Whether a run with these settings has made all of those rows, and nobody has touched them since.
        outcome: Gets the number of parsed files, and the warnings about them.
        cleanup: Unpersists the DataFrames that are cached here, when the run ends.

    Attributes:
        pending: The pending documents, as `PendingFinder.find` gives them.
        counts: The number of pending documents for each action.
    """

    pending: DataFrame

    def __init__(
        self,
        rows: DocumentRows,
        layout: OutputLayout,
        output: Output,
        stored: DataFrame | None,
        trusts_output: bool,
        planner: Planner,
        outcome: Outcome,
        cleanup: ExitStack,
    ) -> None:
        self.rows = rows
        self.source = rows.documents
        self.plan = rows.plan
        self.layout = layout
        self.stored = stored
        self.trusts_output = trusts_output
        self.planner = planner
        self.outcome = outcome
        self.cleanup = cleanup
        self.finder = PendingFinder(rows, layout, stored, trusts_output)
        self.staging = ContentsStaging(output, read_only=layout.settings.dry_run) if self.plan.parses else None
        self.counts = Counter[str]()
        self.row_detector = ChangeDetector(Input(rows.rows.limit(0), rows.name), layout, planner, cleanup)

    def find_changes(self, stored: DataFrame | None, last_run: LastRun | None) -> Changes:
        """Returns the changes to the output's `stored` rows. A `last_run` must be one that leaves nothing to do."""
        if last_run is not None:
            return self.row_detector.no_changes("log")
        self.pending = self._cache(self.finder.find(self.staging.rows if self.staging else None, self.planner))
        self.counts.update(dict(self.planner.gather(self.pending).groupBy("action").count().collect()))
        if self.counts[CONFLICT]:
            keys = self.finder.picked_documents().select(*(find_column(self.source, name) for name in self.plan.key))
            check_key(keys, self.plan.key, self.source.name)
            raise RunStopped(
                f"Nothing was published, since {self.source.name} changed while the job ran. Run it again."
            )
        if self.counts.total() > self.counts[DELETE]:
            rows = Input(self._make_rows(), self.rows.name)
            self.row_detector = ChangeDetector(rows, self.layout, self.planner, self.cleanup)
        if stored is None:
            return self.row_detector.find_changes(None, None)
        covers_all_rows = not self.trusts_output and not self.plan.narrows_documents
        if not covers_all_rows and not self.counts.total():
            return self.row_detector.no_changes("table")
        return self.row_detector.find_changes(stored if covers_all_rows else self._join_pending(stored, "semi"), None)

    def input_rows(self) -> DataFrame:
        """Returns the ids of all of the run's rows, those of settled documents too."""
        ids = self.row_detector.input_rows().select(*self.layout.id_names)
        if self.stored is None or not self.trusts_output:
            return ids
        settled = self._join_pending(self.stored, "anti") if self.counts.total() else self.stored
        return ids.union(settled.select(*self.layout.stored_ids(settled.schema)))

    def _join_pending(self, stored: DataFrame, how: str, action: str | None = None) -> DataFrame:
        """Returns the stored rows that belong to pending documents, or with "anti" the others."""
        pending = self.pending.where(sql.col("action") == action) if action else self.pending
        ids = pending.select(sql.col("id").alias(f"id_{self.outcome.run_id}"))
        is_pending = stamps.stored_document_id(stored, self.plan) == sql.col(ids.columns[0])
        return self.planner.look_up(stored, ids, self.counts.total(), is_pending, how)

    def _make_rows(self) -> DataFrame:
        """Returns the rows of the pending documents that are in the input."""
        plan = self.plan
        contents = self._gather_contents()
        kept = self.pending.drop("action", "location")
        if not self.source.files:
            columns = self.source.rows.select(
                stamps.document_id(self.source, plan).alias("id"), plan.kept_columns.alias("kept")
            )
            kept = self.planner.look_up(columns, kept, self.counts.total(), "id", "inner")

        def own_values(chunk: Column) -> dict[str, Column]:
            text = {TEXT: sql.col("text")} if plan.keeps_text else {}
            return {**text, **{name: chunk[name] for name in plan.chunk_names}, ERROR_COLUMN: sql.col("error")}

        def add_checksum(total: Column, chunk: Column) -> Column:
            return total + stamps.row_checksum(list(own_values(chunk).values()))

        checksum = sql.aggregate("chunks", sql.lit(0).cast("long"), add_checksum)
        key = stamps.join_key(sql.col("source"), sql.col("row"), checksum)
        documents = self._cache(self.planner.join(contents, kept, "id", "inner").withColumn("key", key))
        with unwrap_worker_errors():
            self._report_warnings(documents)
        values = {**own_values(sql.col("chunk")), KEY_COLUMN: sql.col("key")}
        chunks = documents.withColumn("chunk", sql.explode("chunks"))
        return chunks.select("kept.*", *(value.alias(name) for name, value in values.items()))

    def _gather_contents(self) -> DataFrame:
        """Returns the contents of the pending documents, from wherever each has them."""
        counts = self.counts
        parts = [self._stored_contents()] if counts[FROM_OUTPUT] else []
        staged_actions = [FROM_STAGING] if counts[FROM_STAGING] else []
        if counts[READ]:
            wanted = self.pending.where(sql.col("action") == READ)
            contents = read_contents(self.rows, wanted, counts[READ], self.planner)
            if self.staging and counts[READ] >= MIN_FILES_TO_STAGE and not self.layout.settings.dry_run:
                with unwrap_worker_errors():
                    self.staging.append(contents)
                staged_actions.append(READ)
            else:
                parts.append(contents.drop("source"))
            self.outcome.parsed += counts[READ] if self.plan.parses else 0
        if staged_actions:
            assert self.staging and self.staging.rows is not None
            wanted = self.pending.where(sql.col("action").isin(staged_actions)).select("id", "source")
            staged = self.planner.look_up(self.staging.rows, wanted, counts.total(), ["id", "source"], "semi")
            # Two runs at once may have staged the same file.
            parts.append(self.planner.gather(staged).dropDuplicates(["id"]).drop("source"))
        return reduce(lambda first, second: first.unionByName(second), parts)

    def _stored_contents(self) -> DataFrame:
        assert self.stored is not None
        plan = self.plan
        stored = self._join_pending(self.stored, "semi", FROM_OUTPUT)
        chunk = [
            (sql.col(name) if name in plan.chunk_names else sql.lit(None).cast(sql_type)).alias(name)
            for name, sql_type in CHUNK_COLUMNS.items()
        ]
        no_text = sql.lit(None).cast("string")
        by_id = self.planner.gather(stored).groupBy(stamps.stored_document_id(stored, plan).alias("id"))
        return by_id.agg(
            (sql.first(TEXT) if plan.keeps_text else no_text).alias("text"),
            sql.collect_list(sql.struct(*chunk)).alias("chunks"),
            sql.first(ERROR_COLUMN).alias("error"),
            no_text.alias("warning"),
        )

    def _report_warnings(self, documents: DataFrame) -> None:
        """Reads the documents, and adds a warning for each kind of thing that their texts lack."""
        warning_name = f"warning_{self.outcome.run_id}"
        warned = documents.where("warning IS NOT NULL").select(sql.col("warning").alias(warning_name), "kept.*")
        key = sql.concat_ws(", ", *(find_column(self.source, name).cast("string") for name in self.plan.key))
        by_warning = self.planner.gather(warned).groupBy(warning_name).agg(sql.count("*"), sql.min(key))
        for warning, count, example in by_warning.collect():
            self.outcome.warnings.append(f"{count:,} file(s), such as {example}: {warning}")

    def _cache(self, rows: DataFrame) -> DataFrame:
        # Every later query of the run builds on these rows, and would spend seconds on analyzing their plan again.
        return without_plan(self.cleanup.enter_context(cached_step(rows)))
