"""The *changes*: what must be inserted, updated and deleted, so that the output matches the input.

A DataFrame of changes has a row for each row to write, and one for each id to delete. Its columns are:

- `action`: "insert", "update" or "delete".
- `id0`, `id1`, ...: the row's id, which is its key or, without one, a digest of all that it holds.
- `row`, `hash` and `text0`, `text1`, ...: as `OutputLayout.to_comparable_rows` gives them, and null for a delete.
- `new_rows`: the number of the output's rows that get these values.
- `old_error`: the stored error of a row that failed with this model and is otherwise the same, else null. Its update
  is a retry, which is dropped if the row fails alike.

Without a key, equal rows have the same id. They are called its *copies*. One update or delete reaches all copies.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import reduce
from operator import and_, or_

from pyspark.errors import AnalysisException, ParseException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError, first_line
from sparkhf.spark.cluster.planning import Planner
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.infer.layout import OutputLayout

# This stands in for an action where a key is null or repeated, or where the input's log does not fit the output.
CONFLICT = "conflict"


@dataclass(frozen=True)
class ChangeCounts:
    """How many changes there are, and what they take out of the output.

    Attributes:
        actions: The number of changes for each action. An update that only tries an error again counts as "retry".
        old_rows: The number of stored rows that are updated or deleted.
        old_truncated: The number of those whose input was truncated.
    """

    actions: Counter[str] = field(default_factory=Counter)
    old_rows: int = 0
    old_truncated: int = 0


@dataclass(frozen=True)
class Changes:
    """A run's changes, and what was learnt while they were found.

    Attributes:
        rows: The DataFrame of changes.
        planner: Plans the queries on them.
        read_from: Where they were found, as `ScoreSummary.read` names it.
        counts: Their counts, or None if the table is written anew. Then `rows` inserts every row, and is not cached.
        stored_matches: What `find_matches` gives for them, unless the table is written anew or nothing changes.
    """

    rows: DataFrame
    planner: Planner
    read_from: str = "table"
    counts: ChangeCounts | None = None
    stored_matches: DataFrame | None = None

    @property
    def is_empty(self) -> bool:
        return self.counts is not None and not self.counts.actions.total()


def filter_input(source: Input, where: str | None) -> DataFrame:
    """Returns the input's rows that meet the SQL condition. Raises UsageError if Spark cannot apply it."""
    try:
        return source.rows if where is None else source.rows.where(where)
    except (AnalysisException, ParseException) as error:
        raise UsageError(f'"where" is no condition on {source.name}: {first_line(error)}') from None


def insert_all(rows: DataFrame) -> DataFrame:
    """Returns changes that insert all of `rows`, which come from `OutputLayout.to_comparable_rows`."""
    no_error = sql.lit(None).cast("string")
    return rows.drop("digest").withColumns({"action": sql.lit("insert"), "new_rows": sql.lit(1), "old_error": no_error})


def count_changes(actions: DataFrame, planner: Planner) -> ChangeCounts:
    """Counts rows that have `action` and `old_error`, and the `old_rows` and `old_truncated` that each takes out."""
    is_retry = (sql.col("action") == "update") & sql.col("old_error").isNotNull()
    by_action = planner.gather(actions).groupBy(sql.when(is_retry, "retry").otherwise(sql.col("action")).alias("kind"))
    sums = [sql.sum(name).alias(name) for name in ("old_rows", "old_truncated")]
    groups = by_action.agg(sql.count("*").alias("changes"), *sums).collect()
    return ChangeCounts(
        actions=Counter({group.kind: group.changes for group in groups}),
        old_rows=sum(group.old_rows or 0 for group in groups),
        old_truncated=sum(group.old_truncated or 0 for group in groups),
    )


def old_id_names(layout: OutputLayout) -> list[str]:
    """Returns the names that a stored row's id has where it is joined with the input's."""
    return [f"old_{name}" for name in layout.id_names]


def has_same_id(layout: OutputLayout) -> Column:
    return reduce(and_, (sql.col(name).eqNullSafe(sql.col(f"old_{name}")) for name in layout.id_names))


def has_null_id(layout: OutputLayout) -> Column:
    return reduce(or_, (sql.col(name).isNull() for name in layout.id_names))
