"""Finds the documents that a run must look at, by comparing their stamps with those in the output.

A document is *settled* if the output surely has its rows as they should be. Any other is *pending*, and so is one that
has left the input. The contents of a pending document come from the output if they are unchanged, or else from the
staging table, or else from reading it.
"""

from dataclasses import dataclass

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.spark.cluster.planning import Planner
from sparkhf.spark.cluster.resources import task_slots
from sparkhf.spark.io.columns import filter_input, find_column, with_aliases
from sparkhf.spark.io.readers.documents import LOCATION
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.infer import comparison
from sparkhf.spark.jobs.infer.changes import any_of
from sparkhf.spark.jobs.infer.documents import stamps
from sparkhf.spark.jobs.infer.documents.plan import ERROR_COLUMN, KEY_COLUMN, DocumentRows
from sparkhf.spark.jobs.infer.layout import OutputLayout

# What a run does about a pending document. CONFLICT stands for a key that is null or repeated.
READ, FROM_OUTPUT, FROM_STAGING, DELETE, CONFLICT = "read", "from output", "from staging", "delete", "conflict"


@dataclass(frozen=True)
class PendingFinder:
    """Builds the query for the pending documents.

    Attributes:
        stored: The output's rows, if the job wrote them.
        trusts_output: Whether a run with these settings has made all of those rows, and nobody has touched them since.
    """

    rows: DocumentRows
    layout: OutputLayout
    stored: DataFrame | None
    trusts_output: bool

    def picked_documents(self) -> DataFrame:
        """Returns the input's documents that "where" and "limit" pick."""
        plan = self.rows.plan
        source = self.rows.documents
        documents = source.rows
        if source.files:
            # Spark plans its tasks for reading the files, and so makes far more than this query needs.
            documents = source.files.list_files().coalesce(task_slots(documents.sparkSession))
        if not plan.narrows_documents:
            return documents
        documents = filter_input(Input(documents, source.name), plan.settings.where)
        keys = [find_column(source, name) for name in plan.key]
        return documents.orderBy(*keys).limit(plan.settings.limit) if plan.settings.limit else documents

    def find(self, staged: DataFrame | None, planner: Planner) -> DataFrame:
        """Returns the `id` and `action` of each pending document, and its `source` and `row` stamps if it has any.

        A file also has its `location`, and its columns as the struct `kept`. `staged` has the staging table's rows.
        """
        plan = self.rows.plan
        source = self.rows.documents
        document_id = stamps.document_id(source, plan).alias("id")
        facts = self.picked_documents().select(
            document_id,
            stamps.source_stamp(source, plan).alias("source"),
            stamps.row_stamp(source, plan).alias("row"),
            # Listing files again would take long. A table's columns may be wide, and are fetched later.
            *([sql.col(LOCATION).alias("location"), plan.kept_columns.alias("kept")] if source.files else []),
        )
        own_facts = [sql.max(name).alias(name) for name in facts.columns[1:]]
        # A union needs one shuffle, where a join of each kind of facts would need its own.
        more_facts = [self._describe_stored()]
        if plan.narrows_documents and plan.settings.where:
            # A document that is in the input but does not meet the condition is not the run's, and stays.
            more_facts.append(source.rows.select(document_id, sql.lit(True).alias("must_stay")))
        if staged is not None:
            more_facts.append(staged.select("id", sql.col("source").alias("staged_source")))
        for each in more_facts:
            facts = facts.unionByName(each, allowMissingColumns=True)
        action = self._choose_action(has_staged=staged is not None).alias("action")
        return planner.gather(facts).groupBy("id").agg(action, *own_facts).where("action IS NOT NULL")

    def _choose_action(self, has_staged: bool) -> Column:
        """Returns the action for the facts about one id, or null if there is nothing to do."""

        def is_always(name: str, value: Column) -> Column:
            return (sql.min(name) == value) & (sql.max(name) == value)

        source = sql.max("source")
        is_trusted = sql.lit(self.trusts_output)
        has_same_source = is_always("old_source", source)
        is_settled = is_trusted & has_same_source & is_always("old_row", sql.max("row")) & ~sql.max("needs_retry")
        is_intact = is_trusted | is_always("old_checksum", sql.sum("row_checksum").cast("string"))
        # "select" may have left out the text.
        has_all_columns = self.stored is not None and set(self.rows.plan.own_types) <= set(self.stored.columns)
        is_staged = sql.array_contains(sql.collect_set("staged_source"), source) if has_staged else sql.lit(False)
        return (
            sql.when(source.isNull(), sql.when(~sql.max("must_stay"), DELETE))
            .when((sql.count("source") > 1) | sql.col("id").isNull(), CONFLICT)
            .when(is_settled, None)
            .when(has_same_source & is_intact & sql.lit(has_all_columns), FROM_OUTPUT)
            .when(is_staged, FROM_STAGING)
            .otherwise(READ)
        )

    def _describe_stored(self) -> DataFrame:
        """Returns a row for each of the output's, with what it tells of its document."""
        plan = self.rows.plan
        stored = self.rows.rows.limit(0) if self.stored is None else self.stored
        must_stay = sql.lit(False)
        if plan.narrows_documents:
            may_delete = comparison.may_delete(stored, plan.settings.where, plan.settings.limit, has_key=True)
            must_stay = ~may_delete.eqNullSafe(True)
        absent = {name: sql_type for name, sql_type in plan.own_types.items() if name not in stored.columns}
        stored = stored.select("*", *(sql.lit(None).cast(sql_type).alias(name) for name, sql_type in absent.items()))
        errors = [each.stored_columns(stored.schema).result["error"].isNotNull() for each in self.layout.own]
        # An output that is trusted has its texts as they were written, so they need not be read.
        checked_names = [] if self.trusts_output else [name for name in plan.own_types if name != KEY_COLUMN]
        return stored.select(
            stamps.stored_document_id(stored, plan).alias("id"),
            *with_aliases(stamps.split_stored_key(), ["old_source", "old_row", "old_checksum"]),
            stamps.row_checksum(list(map(sql.col, checked_names))).alias("row_checksum"),
            # A file that cannot be read would only fail alike.
            (any_of(errors) & sql.col(ERROR_COLUMN).isNull()).alias("needs_retry"),
            must_stay.alias("must_stay"),
        )
