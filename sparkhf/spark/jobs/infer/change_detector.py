"""Step 1 of a run: finds its changes in the cheapest way that is sure to give what a comparison of the tables would."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame

from sparkhf.errors import RunStopped
from sparkhf.log import logger
from sparkhf.spark.cluster.caching import cached_step
from sparkhf.spark.cluster.planning import Planner
from sparkhf.spark.io.appended_rows import read_appended_rows
from sparkhf.spark.io.columns import check_key, filter_input
from sparkhf.spark.io.output import CHANGE_FEED
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.infer import comparison, logged_changes
from sparkhf.spark.jobs.infer.changes import (
    CONFLICT,
    ChangeCounts,
    Changes,
    count_changes,
    insert_all,
    old_truncated_names,
)
from sparkhf.spark.jobs.infer.layout import OutputLayout
from sparkhf.spark.jobs.infer.record import LastRun
from sparkhf.spark.jobs.infer.stored_matches import find_matches, find_matches_and_old_rows


class _NetChanges(NamedTuple):
    """Net changes as logged_changes.py describes them, their number, and where they were read."""

    rows: DataFrame | None
    row_count: int
    read_from: str


@dataclass(frozen=True)
class ChangeDetector:
    """Finds how the output must change to match the input.

    Attributes:
        cleanup: Unpersists the DataFrames that are cached here, when the run ends.
    """

    source: Input
    layout: OutputLayout
    planner: Planner
    cleanup: ExitStack

    def input_rows(self) -> DataFrame:
        """Returns the input's rows that "where" and "limit" pick, as `OutputLayout.to_comparable_rows` gives them."""
        layout = self.layout
        rows = layout.to_comparable_rows(self.planner.gather(filter_input(self.source, layout.where)))
        return rows.orderBy(*layout.id_names).limit(layout.limit) if layout.limit else rows

    def find_changes(self, stored: DataFrame | None, last_run: LastRun | None) -> Changes:
        """Returns the changes to the output's `stored` rows. With none to merge into, every input row is an insert."""
        if stored is not None and last_run is not None:
            changes = self._find_in_log(stored, last_run)
            if changes is not None:
                return changes
        rows = self.input_rows()
        # Later queries read these rows again. Unless they are all of one Delta version, they might not get the same.
        may_vary = self.source.version is None or not self.layout.is_steady
        # Where there is no table to compare with, each prediction would read the whole input for itself.
        is_read_by_several = stored is None and len(self.layout.own) > 1
        if may_vary or is_read_by_several or self.planner.is_small:
            rows = self._cache(rows)
        # A comparison checks the keys on its way, but with "limit" it sees only some of them.
        if stored is None or self.layout.limit:
            self._check_keys(rows)
        return Changes(insert_all(rows), self.planner) if stored is None else self._compare(rows, stored)

    def _compare(self, rows: DataFrame, stored: DataFrame) -> Changes:
        layout = self.layout
        planner = self.planner
        differences = self._cache(comparison.find_differences(layout, rows, stored, self.source, planner))
        counts = count_changes(layout, differences, planner)
        if counts.actions[CONFLICT]:
            self._check_keys(rows)
            raise RunStopped(
                f"Nothing was published, since {self.source.name} changed while the job ran. Run it again."
            )
        change_count = counts.actions.total()
        if not change_count:
            return self.no_changes("table")
        changes, row_count = self._cache_and_count(
            comparison.fetch_changes(layout, rows, differences, change_count, planner)
        )
        return Changes(changes, planner, counts=counts, row_count=row_count)

    def _check_keys(self, rows: DataFrame) -> None:
        """Raises UsageError unless the key is unique and not null among `rows`, and those that "limit" left out."""
        layout = self.layout
        if not layout.keys:
            return
        if layout.limit:
            keys = filter_input(self.source, layout.where).select(*layout.keys)
        else:
            keys = rows.select(*layout.id_names)
        check_key(self.planner.gather(keys), layout.settings.key, self.source.name)

    def _find_in_log(self, stored: DataFrame, last_run: LastRun) -> Changes | None:
        """Returns the changes that the input's commits since that run call for, or None to compare the tables."""
        layout = self.layout
        planner = self.planner
        net_changes = self._read_net_changes(last_run)
        if net_changes is not None and last_run.totals.with_errors:
            net_changes = self._add_retries(net_changes, stored)
        if net_changes is None:
            return None
        rows, row_count, read_from = net_changes
        if rows is None:
            return self.no_changes(read_from)
        if layout.keys:
            matches = self._cache(find_matches_and_old_rows(layout, stored, rows, row_count, planner))
        else:
            matches = self._cache(find_matches(layout.roots[0], stored, rows, row_count, planner))
        changes = logged_changes.choose_actions(layout, rows, row_count, matches, planner)
        if layout.keys:
            changes = self._cache(changes)
        counts = count_changes(layout, changes, planner)
        if counts.actions[CONFLICT]:
            return None
        return Changes(
            changes.drop("old_rows", *old_truncated_names(layout)), planner, read_from, counts, row_count, matches
        )

    def _read_net_changes(self, last_run: LastRun) -> _NetChanges | None:
        """Returns the net changes since that run, or None if the input's log does not tell them."""
        source = self.source
        layout = self.layout
        assert source.table
        since = last_run.input_version
        uses_feed = bool(layout.keys) and source.table.detail.properties.get(CHANGE_FEED, "").lower() == "true"
        read_from = "change feed" if uses_feed else "log"
        if not last_run.input_has_changed:
            return _NetChanges(None, 0, read_from)
        if uses_feed and not all(commit.is_shown_in_feed for commit in source.commits_since(since)):
            logger.info(
                f"The change feed of {source.name} may not show all that has changed: comparing the whole table."
            )
            return None
        if layout.numbers_rows:
            return None
        try:
            if uses_feed:
                rows = logged_changes.net_changes_of_feed(layout, source.read_change_feed(since), self.planner)
            elif (appended := read_appended_rows(source, since)) is not None:
                rows = logged_changes.net_changes_of_appends(layout, appended, self.planner)
            else:
                return None
            # Files that are gone may fail only when they are read.
            rows, row_count = self._cache_and_count(rows)
        except (PySparkException, Py4JJavaError):
            logger.info(
                f"The {read_from} of {source.name} cannot be read back to the last run: comparing the whole table."
            )
            return None
        return _NetChanges(rows if row_count else None, row_count, read_from)

    def _add_retries(self, net_changes: _NetChanges, stored: DataFrame) -> _NetChanges | None:
        """Returns the net changes with one more for each stored error, or None if only a comparison can find those."""
        layout = self.layout
        if layout.numbers_rows:
            return None
        failed_ids = logged_changes.find_failed_ids(layout, stored, net_changes.rows, self.planner)
        failed_ids, failed_count = self._cache_and_count(failed_ids)
        if not failed_count:
            return net_changes
        rows, retry_count = self._cache_and_count(
            logged_changes.fetch_retries(layout, failed_ids, failed_count, stored, self.source, self.planner)
        )
        if retry_count != failed_count:
            return None
        if net_changes.rows is not None:
            rows = rows.unionByName(net_changes.rows, allowMissingColumns=True)
        return net_changes._replace(rows=rows, row_count=net_changes.row_count + failed_count)

    def no_changes(self, read_from: str) -> Changes:
        no_rows = self.layout.to_comparable_rows(self.source.rows.limit(0))
        return Changes(insert_all(no_rows), self.planner, read_from, ChangeCounts())

    def _cache(self, rows: DataFrame) -> DataFrame:
        return self.cleanup.enter_context(cached_step(rows))

    def _cache_and_count(self, rows: DataFrame) -> tuple[DataFrame, int]:
        rows = self._cache(rows)
        return rows, self.planner.gather(rows).count()
