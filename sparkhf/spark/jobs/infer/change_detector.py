"""Step 1 of a run: finds its changes from the input's change data feed if that can be trusted, else by comparison."""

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
from sparkhf.spark.jobs.infer.changes import (
    CONFLICT,
    changes_by_comparison,
    changes_from_feed,
    filter_input,
    insert_all,
    net_feed_changes,
)
from sparkhf.spark.jobs.infer.layout import OutputLayout


@dataclass(frozen=True)
class Changes:
    """The rows to insert, update and delete, so that the output matches the input.

    Attributes:
        rows: A row for each change, with the columns that changes.py describes.
        read_from: "change feed", or "table" if all of the input's rows were read.
        action_counts: The number of changes for each action. An update that only tries a stored error again counts as
            "retry". They are counted only if there is a table to merge into.
    """

    rows: DataFrame
    read_from: str = "table"
    action_counts: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class ChangeDetector:
    """Finds how the output must change to match the input.

    Attributes:
        cleanup: Unpersists the DataFrames that are cached here, when the run ends.
    """

    source: Input
    layout: OutputLayout
    cleanup: ExitStack

    def input_rows(self) -> DataFrame:
        """Returns the input's rows that "where" and "limit" pick, as `OutputLayout.to_comparable_rows` gives them."""
        settings = self.layout.settings
        rows = self.layout.to_comparable_rows(filter_input(self.source, settings.where))
        return rows.orderBy(*self.layout.id_names).limit(settings.limit) if settings.limit else rows

    def find_changes(self, stored: DataFrame | None, last_input_version: int | None) -> Changes:
        """Returns the changes to the output's `stored` rows. With none to merge into, every input row is an insert.

        `last_input_version` is the version of the input that the `stored` rows reflect, if that is known.
        """
        source = self.source
        layout = self.layout
        if stored is not None and last_input_version is not None:
            changes = self._find_in_feed(stored, last_input_version)
            if changes is not None:
                return changes
        rows = self.input_rows()
        if source.version is None or layout.reads_files:
            # These rows could change during the run, and caching them is as near as it gets to pinning a version.
            rows = self.cleanup.enter_context(cached(rows))
        if layout.keys:
            keys = filter_input(source, layout.settings.where).select(*layout.keys)
            check_key(keys, layout.settings.key, source.name)
        if stored is None:
            return Changes(insert_all(rows))
        return self._cache_and_count(changes_by_comparison(layout, rows, stored, source), read_from="table")

    def _find_in_feed(self, stored: DataFrame, last_input_version: int) -> Changes | None:
        """Returns the changes that the feed shows after that version, or None if the tables must be compared."""
        source = self.source
        layout = self.layout
        has_feed = source.table and source.table.detail.properties.get(CHANGE_FEED, "").lower() == "true"
        run_can_use_feed = layout.keys and not layout.settings.narrows and not layout.reads_files
        if not (has_feed and run_can_use_feed):
            return None
        if not source.feed_has_all_changes(last_input_version):
            logger.info(
                f"The change feed of {source.name} may not show all that has changed: comparing the whole table."
            )
            return None
        try:
            net_changes = self.cleanup.enter_context(
                cached(net_feed_changes(layout, source.read_change_feed(last_input_version)))
            )
            # A feed whose files are gone fails only when it is read.
            net_changes.count()
        except (PySparkException, Py4JJavaError):
            logger.info(
                f"The change feed of {source.name} does not reach back to the last run: comparing the whole table."
            )
            return None
        changes = self._cache_and_count(changes_from_feed(layout, net_changes, stored, source), read_from="change feed")
        return None if changes.action_counts[CONFLICT] else changes

    def _cache_and_count(self, rows: DataFrame, read_from: str) -> Changes:
        rows = self.cleanup.enter_context(cached(rows))
        is_retry = rows["old_error"].isNotNull() & (rows["action"] == "update")
        action = sql.when(is_retry, "retry").otherwise(rows["action"])
        return Changes(rows, read_from, action_counts=Counter(dict(rows.groupBy(action).count().collect())))
