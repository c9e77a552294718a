"""Reads the commits in a Delta table's history, and tells what each operation does to the table's rows."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pyspark.sql import DataFrame

# Each of these patterns is matched against the start of a commit's operation.
# These operations leave the rows as they are.
MAINTENANCE_OPERATIONS = "OPTIMIZE|VACUUM|(UN)?SET TBLPROPERTIES|CLUSTER BY|UPGRADE PROTOCOL|REORG|COMPUTE STATS"
# These put values into the table.
WRITE_OPERATIONS = "WRITE|MERGE|UPDATE|STREAMING UPDATE|COPY INTO"
# The change data feed shows all that these do. It has no row for a column that is dropped, renamed or given another
# type, nor for a RESTORE that undoes such a change.
OPERATIONS_IN_FEED = f"{MAINTENANCE_OPERATIONS}|{WRITE_OPERATIONS}|DELETE|TRUNCATE|ADD COLUMNS|(ADD|DROP) CONSTRAINT"
# These discard all the rows that the table had.
REPLACE_OPERATIONS = "(CREATE OR )?REPLACE TABLE|CLONE|TRUNCATE"


@dataclass(frozen=True)
class Commit:
    """A row of a Delta table's history.

    It takes the version and the timestamp to identify a commit: a table that is put back from a backup uses its
    later version numbers a second time.

    Attributes:
        version: The version of the table that the commit made.
        timestamp: The time of the commit, in milliseconds since the epoch.
        operation: Delta's name for what was done, such as "MERGE".
        parameters: The history's operationParameters.
        metadata: The history's userMetadata.
        metrics: The history's operationMetrics.
        restored_timestamp: The time that the table went back to, in milliseconds, if this is a RESTORE to a time.
    """

    version: int
    timestamp: int
    operation: str
    parameters: dict[str, str]
    metadata: str | None
    metrics: dict[str, str] | None
    restored_timestamp: int | None

    @property
    def changes_rows(self) -> bool:
        return not re.match(f"{MAINTENANCE_OPERATIONS}|CHANGE COLUMN", self.operation)

    @property
    def writes_values(self) -> bool:
        """Whether the operation can insert or update rows, as a DELETE or a change of schema cannot."""
        return bool(re.match(WRITE_OPERATIONS, self.operation))

    @property
    def is_shown_in_feed(self) -> bool:
        """Whether the change data feed shows all that the commit did to the rows."""
        return bool(re.match(OPERATIONS_IN_FEED, self.operation))

    @property
    def is_maintenance(self) -> bool:
        """Whether the commit left both the rows and the columns as they were."""
        return bool(re.match(MAINTENANCE_OPERATIONS, self.operation))

    @property
    def may_only_append(self) -> bool:
        """Whether the commit may have left all earlier rows as they were. Only the log's actions can confirm it."""
        edits_rows = self.operation in ("UPDATE", "DELETE") or self.discards_old_rows
        return self.is_shown_in_feed and not edits_rows

    @property
    def discards_old_rows(self) -> bool:
        """Whether the commit overwrote, replaced or emptied the table."""
        overwrites = self.parameters.get("mode") == "Overwrite" or self.parameters.get("outputMode") == "Complete"
        deletes_all = self.operation == "DELETE" and self.parameters.get("predicate") in ("[]", '["true"]')
        return overwrites or deletes_all or bool(re.match(REPLACE_OPERATIONS, self.operation))

    @property
    def record(self) -> dict[str, Any] | None:
        """What sparkhf stored in the commit's userMetadata, or None if the commit is not one of sparkhf's writes."""
        if self.changes_rows and self.metadata and self.metadata.startswith('{"sparkhf":'):
            return json.loads(self.metadata)["sparkhf"]
        return None

    def undoes(self, earlier: "Commit") -> bool:
        """Returns whether this commit, a RESTORE, went back to before the `earlier` commit."""
        if self.restored_timestamp is not None:
            return earlier.timestamp > self.restored_timestamp
        return earlier.version > int(self.parameters["version"])


def read_commits(history: DataFrame) -> list[Commit]:
    """Collects the result of DESCRIBE HISTORY."""
    rows = history.selectExpr(
        "version",
        "unix_millis(timestamp)",
        "coalesce(operation, '')",
        "coalesce(operationParameters, map())",
        "userMetadata",
        "operationMetrics",
        "unix_millis(try_to_timestamp(try_element_at(operationParameters, 'timestamp')))",
    )
    return [Commit(*row) for row in rows.collect()]


def lineage(newest_first: Iterable[Commit]) -> Iterator[Commit]:
    """Yields the commits that led to the table as it is now, without RESTOREs and the commits that those undid."""
    restore = None
    for commit in newest_first:
        if restore and restore.undoes(commit):
            continue
        restore = commit if commit.operation == "RESTORE" else None
        if restore is None:
            yield commit
