"""The commits in a Delta table's history, and what each kind of operation does to the table's rows."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pyspark.sql import DataFrame

# These operations leave the rows as they are.
UPKEEP = "OPTIMIZE|VACUUM|(UN)?SET TBLPROPERTIES|CLUSTER BY|UPGRADE PROTOCOL|REORG|COMPUTE STATS"
# These put values into the table.
WRITES = "WRITE|MERGE|UPDATE|STREAMING UPDATE|COPY INTO"
# The change data feed shows all that these do. It has no row for a column that is dropped, renamed or given another
# type, nor for a RESTORE that undoes such a change.
SHOWN_IN_FEED = f"{UPKEEP}|{WRITES}|DELETE|TRUNCATE|ADD COLUMNS|(ADD|DROP) CONSTRAINT"
REPLACEMENTS = "(CREATE OR )?REPLACE TABLE|CLONE|TRUNCATE"


@dataclass(frozen=True)
class Commit:
    """A row of a table's history.

    It takes the version and the timestamp to identify a commit: a table that is put back from a backup uses its
    later version numbers a second time.
    """

    version: int
    timestamp: int  # in milliseconds
    operation: str
    parameters: dict[str, str]
    metadata: str | None
    metrics: dict[str, str] | None
    restored_timestamp: int | None  # of a RESTORE to a time

    @property
    def changes_rows(self) -> bool:
        return not re.match(f"{UPKEEP}|CHANGE COLUMN", self.operation)

    @property
    def writes_values(self) -> bool:
        return bool(re.match(WRITES, self.operation))

    @property
    def is_shown_in_feed(self) -> bool:
        return bool(re.match(SHOWN_IN_FEED, self.operation))

    @property
    def discards_old_rows(self) -> bool:
        """Whether the commit overwrote, replaced or emptied the table."""
        overwrites = self.parameters.get("mode") == "Overwrite" or self.parameters.get("outputMode") == "Complete"
        deletes_all = self.operation == "DELETE" and self.parameters.get("predicate") in ("[]", '["true"]')
        return overwrites or deletes_all or bool(re.match(REPLACEMENTS, self.operation))

    @property
    def record(self) -> dict[str, Any] | None:
        """What sparkhf wrote about the commit, if it made it."""
        ours = self.changes_rows and self.metadata and self.metadata.startswith('{"sparkhf":')
        return json.loads(self.metadata or "")["sparkhf"] if ours else None

    def undoes(self, earlier: "Commit") -> bool:
        """Whether this commit, a RESTORE, went back to before the `earlier` one."""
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
