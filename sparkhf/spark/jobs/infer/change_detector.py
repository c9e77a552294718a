"""Finds a run's changes in the cheapest way that can be trusted."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkhf.log import logger
from sparkhf.spark.cluster.caching import cached
from sparkhf.spark.io.columns import check_key
from sparkhf.spark.io.output import CHANGE_FEED
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.infer import changes
from sparkhf.spark.jobs.infer.layout import OutputLayout


@dataclass(frozen=True)
class Changes:
    changes: DataFrame
    read: str = "table"
    # Counted only for a table to merge into. A stored error that is tried again counts as a retry.
    actions: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class ChangeDetector:
    source: Input
    layout: OutputLayout
    held: ExitStack  # lets go of what is cached

    def rows(self) -> DataFrame:
        """The run's input rows, shaped."""
        job = self.layout.job
        rows = self.layout.shape(changes.filter_input(self.source, job.where))
        return rows.orderBy(*self.layout.ids).limit(job.limit) if job.limit else rows

    def find(self, stored: DataFrame | None, since: int | None) -> Changes:
        """`since` is the input's version that the `stored` rows stand for, if that is known."""
        source = self.source
        layout = self.layout
        job = self.layout.job
        if stored is not None and since is not None and (found := self._from_feed(stored, since)):
            return found
        rows = self.rows()
        if source.version is None or layout.reads_files:
            rows = self.held.enter_context(cached(rows))  # which is as near as it gets to pinning a version
        if layout.keys:
            check_key(changes.filter_input(source, job.where).select(*layout.keys), job.key, source.name)
        if stored is None:
            return Changes(changes.all_as_inserts(rows))
        return self._counted(changes.changes_by_comparison(layout, rows, stored, source), "table")

    def _from_feed(self, stored: DataFrame, since: int) -> Changes | None:
        source = self.source
        layout = self.layout
        has_feed = source.table and source.table.detail.properties.get(CHANGE_FEED, "").lower() == "true"
        if not (has_feed and layout.keys) or layout.job.narrows or layout.reads_files:
            return None
        if not source.feed_has_all_changes(since):
            logger.info(
                f"The change feed of {source.name} may not show all that has changed: comparing the whole table."
            )
            return None
        try:
            net = self.held.enter_context(cached(changes.net_feed_changes(layout, source.feed(since))))
            net.count()
        except (PySparkException, Py4JJavaError):
            logger.info(
                f"The change feed of {source.name} does not reach back to the last run: comparing the whole table."
            )
            return None
        found = self._counted(changes.changes_from_feed(layout, net, stored, source), "change feed")
        return None if found.actions[changes.CONFLICT] else found

    def _counted(self, rows: DataFrame, read: str) -> Changes:
        rows = self.held.enter_context(cached(rows))
        action = sql.when(rows["old_error"].isNotNull() & (rows["action"] == "update"), "retry").otherwise(
            rows["action"]
        )
        return Changes(rows, read, Counter(dict(rows.groupBy(action).count().collect())))
