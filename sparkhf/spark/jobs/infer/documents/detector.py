"""Step 1 of a run on documents: finds those that changed, makes their rows, and compares only those with the output.

A document is *settled* if the output surely has its rows as they should be. Any other is *pending*, and so is one that
has left the input. The contents of a pending document come from the output if they are unchanged, or else from the
staging table, or else from reading it.
"""

from collections import Counter
from contextlib import ExitStack
from functools import reduce

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.errors import RunStopped
from sparkhf.spark.cluster.caching import cached_step
from sparkhf.spark.cluster.planning import Planner
from sparkhf.spark.io.columns import check_key, exact_column, filter_input, find_column, with_aliases
from sparkhf.spark.io.output import Output
from sparkhf.spark.io.readers.documents import LOCATION
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.infer import comparison
from sparkhf.spark.jobs.infer.change_detector import ChangeDetector
from sparkhf.spark.jobs.infer.changes import Changes, any_of
from sparkhf.spark.jobs.infer.documents import stamps
from sparkhf.spark.jobs.infer.documents.contents import MIN_FILES_TO_STAGE, ContentsStaging, read_contents
from sparkhf.spark.jobs.infer.documents.plan import ERROR_COLUMN, KEY_COLUMN, TEXT, DocumentRows
from sparkhf.spark.jobs.infer.layout import OutputLayout
from sparkhf.spark.jobs.infer.outcome import Outcome
from sparkhf.spark.jobs.infer.record import LastRun
from sparkhf.spark.udf.documents import CHUNK_COLUMNS
from sparkhf.spark.udf.worker_errors import unwrap_worker_errors

# What a run does about a pending document. CONFLICT stands for a key that is null or repeated.
READ, FROM_OUTPUT, FROM_STAGING, DELETE, CONFLICT = "read", "from output", "from staging", "delete", "conflict"


class DocumentChangeDetector:
    """Stands in for `ChangeDetector`, and has one compare the rows of the pending documents.

    Args:
        stored: The output's rows, if the job wrote them.
        trusts_output: Whether a run with these settings has made all of those rows, and nobody has touched them since.
        outcome: Gets the number of parsed files, and the warnings about them.
        cleanup: Unpersists the DataFrames that are cached here, when the run ends.

    Attributes:
        pending: A row for each pending document, with its `id`, its `action`, and unless it is to be deleted its
            `source` and `row` stamps and its file's `location`.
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
        self.staging = ContentsStaging(output, read_only=layout.settings.dry_run) if self.plan.parses else None
        self.counts = Counter[str]()
        self.row_detector = ChangeDetector(Input(rows.rows.limit(0), rows.name), layout, planner, cleanup)

    def find_changes(self, stored: DataFrame | None, last_run: LastRun | None) -> Changes:
        """Returns the changes to the output's `stored` rows. A `last_run` must be one that leaves nothing to do."""
        if last_run is not None:
            return self.row_detector.no_changes("log")
        self.pending = self._cache(self._find_pending())
        self.counts.update(dict(self.planner.gather(self.pending).groupBy("action").count().collect()))
        if self.counts[CONFLICT]:
            keys = self._picked_documents().select(*(find_column(self.source, name) for name in self.plan.key))
            check_key(keys, self.plan.key, self.source.name)
            raise RunStopped(
                f"Nothing was published, since {self.source.name} changed while the job ran. Run it again."
            )
        if self.counts.total() > self.counts[DELETE]:
            rows = Input(self._make_rows(), self.rows.name)
            self.row_detector = ChangeDetector(rows, self.layout, self.planner, self.cleanup)
        if stored is None:
            return self.row_detector.find_changes(None, None)
        covers_all_rows = not self.trusts_output and not self._narrows_documents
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

    # Finding the pending documents

    @property
    def _narrows_documents(self) -> bool:
        return self.plan.settings.narrows and self.plan.picks_documents

    def _picked_documents(self) -> DataFrame:
        settings = self.plan.settings
        documents = self.source.files.list_files() if self.source.files else self.source.rows
        if not self._narrows_documents:
            return documents
        documents = filter_input(Input(documents, self.source.name), settings.where)
        keys = [find_column(self.source, name) for name in self.plan.key]
        return documents.orderBy(*keys).limit(settings.limit) if settings.limit else documents

    def _find_pending(self) -> DataFrame:
        source = self.source
        document_id = stamps.document_id(source, self.plan).alias("id")
        facts = self._picked_documents().select(
            document_id,
            stamps.source_stamp(source, self.plan).alias("source"),
            stamps.row_stamp(source, self.plan).alias("row"),
            (sql.col(LOCATION) if source.files else sql.lit(0)).alias("location"),
        )
        # A union needs one shuffle, where a join of each kind of facts would need its own.
        more_facts = [self._describe_stored()]
        if self._narrows_documents and self.plan.settings.where:
            # A document that is in the input but does not meet the condition is not the run's, and stays.
            more_facts.append(source.rows.select(document_id, sql.lit(True).alias("must_stay")))
        if self.staging and self.staging.rows is not None:
            more_facts.append(self.staging.rows.select("id", sql.col("source").alias("staged_source")))
        for each in more_facts:
            facts = facts.unionByName(each, allowMissingColumns=True)

        def is_only(name: str, value: Column) -> Column:
            return (sql.min(name) == value) & (sql.max(name) == value)

        source_stamp = sql.max("source")
        has_same_source = is_only("old_source", source_stamp)
        is_settled = has_same_source & is_only("old_row", sql.max("row")) & ~sql.max("needs_retry")
        is_intact = is_only("old_checksum", sql.sum("row_checksum").cast("string")) | sql.lit(self.trusts_output)
        is_staged = sql.lit(False)
        if "staged_source" in facts.columns:
            is_staged = sql.array_contains(sql.collect_set("staged_source"), source_stamp)
        action = (
            sql.when(source_stamp.isNull(), sql.when(~sql.max("must_stay"), DELETE))
            .when((sql.count("source") > 1) | sql.col("id").isNull(), CONFLICT)
            .when(is_settled & sql.lit(self.trusts_output), None)
            .when(has_same_source & is_intact & sql.lit(self._output_has_contents()), FROM_OUTPUT)
            .when(is_staged, FROM_STAGING)
            .otherwise(READ)
        )
        own_facts = [sql.max(name).alias(name) for name in ("source", "row", "location")]
        by_id = self.planner.gather(facts).groupBy("id").agg(action.alias("action"), *own_facts)
        return by_id.where("action IS NOT NULL")

    def _output_has_contents(self) -> bool:
        """Returns whether the output has all columns that are made of a document. "select" may leave out the text."""
        return self.stored is not None and set(self.plan.own_types) <= set(self.stored.columns)

    def _describe_stored(self) -> DataFrame:
        """Returns a row for each of the output's, with what it tells of its document."""
        plan = self.plan
        stored = self.rows.rows.limit(0) if self.stored is None else self.stored
        must_stay = sql.lit(False)
        if self._narrows_documents:
            must_stay = ~comparison.may_delete(stored, plan.settings.where, plan.settings.limit, has_key=True)
        absent = {name: sql_type for name, sql_type in plan.own_types.items() if name not in stored.columns}
        stored = stored.withColumns({name: sql.lit(None).cast(sql_type) for name, sql_type in absent.items()})
        errors = [each.stored_columns(stored.schema).result["error"].isNotNull() for each in self.layout.own]
        # An output that is trusted has its texts as they were written, so they need not be read.
        checked_names = [] if self.trusts_output else [name for name in plan.own_types if name != KEY_COLUMN]
        return stored.select(
            stamps.document_id(Input(stored, "the output"), plan).alias("id"),
            *with_aliases(stamps.split_stored_key(), ["old_source", "old_row", "old_checksum"]),
            stamps.row_checksum(list(map(sql.col, checked_names))).alias("row_checksum"),
            # A file that cannot be read would only fail alike.
            (any_of(errors) & sql.col(ERROR_COLUMN).isNull()).alias("needs_retry"),
            sql.coalesce(must_stay, sql.lit(True)).alias("must_stay"),
        )

    def _join_pending(self, stored: DataFrame, how: str, action: str | None = None) -> DataFrame:
        """Returns the stored rows that belong to pending documents, or with "anti" the others."""
        pending = self.pending.where(sql.col("action") == action) if action else self.pending
        ids = pending.select(sql.col("id").alias(f"id_{self.outcome.run_id}"))
        is_pending = stamps.document_id(Input(stored, "the output"), self.plan) == sql.col(ids.columns[0])
        return self.planner.look_up(stored, ids, self.counts.total(), is_pending, how)

    # Making their rows

    def _make_rows(self) -> DataFrame:
        """Returns the rows of the pending documents that are in the input."""
        plan = self.plan
        contents = self._gather_contents()
        kept = self.source.rows.select(
            stamps.document_id(self.source, plan).alias("id"),
            sql.struct(*map(exact_column, plan.kept_names)).alias("kept"),
        )
        kept = self.planner.look_up(
            kept, self.pending.select("id", "source", "row"), self.counts.total(), "id", "inner"
        )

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
        by_id = self.planner.gather(stored).groupBy(stamps.document_id(Input(stored, "the output"), plan).alias("id"))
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
        return self.cleanup.enter_context(cached_step(rows))
