"""The *changes*: what must be inserted, updated and deleted, so that the output matches the input.

A DataFrame of changes has a row for each row to write, and one for each id to delete. Its columns are:

- `action`: "insert", "update" or "delete".
- `id0`, `id1`, ...: the row's id, which is its key or, without one, a digest of all that it holds.
- `row`: a struct of the carried columns. It is null for a delete, as are all hashes and texts.
- `new_rows`: the number of the output's rows that get these values.
- `old_errors`: the stored errors of a row that failed with these models and is otherwise the same, else null. Its
  update is a retry, which is dropped if the row fails alike.
- For each of the run's predictions, numbered: `hash0`, its input hash, and `texts0`, a struct of its cells.
- For each prediction of another job, numbered on: `hashes1`, the input hashes that its result may have.

A dependent prediction gets those columns only in its turn. filling.py adds them, and these:

- For each of the run's predictions: `key0` and `result0`.
- For each of another job: `holds1`, whether its stored result still belongs to the row.
- `old`: a struct of those columns of the stored row that the run must look at or write again.

Without a key, equal rows have the same id. They are called its *copies*. One update or delete reaches all copies.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import and_, or_

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.types import StructType

from sparkhf.spark.cluster.planning import Planner
from sparkhf.spark.jobs.infer.layout import OutputLayout

# This stands in for an action where a key is null or repeated, or where the input's log does not fit the output.
CONFLICT = "conflict"


@dataclass(frozen=True)
class ChangeCounts:
    """How many changes there are, and what they take out of the output.

    Attributes:
        actions: The number of changes for each action. An update that only tries an error again counts as "retry".
        old_rows: The number of stored rows that are updated or deleted.
        old_truncated: For each prediction by name, the number of those rows whose input was truncated.
    """

    actions: Counter[str] = field(default_factory=Counter)
    old_rows: int = 0
    old_truncated: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Changes:
    """A run's changes, and what was learnt while they were found.

    Attributes:
        rows: The DataFrame of changes.
        planner: Plans the queries on them.
        read_from: Where they were found, as `ScoreSummary.read` names it.
        counts: Their counts, or None if the table is written anew. Then `rows` inserts every row.
        row_count: The number of `rows`, unless the table is written anew.
        first_matches: What `find_matches` gives for the first of the layout's `roots`, if that has been looked up.
    """

    rows: DataFrame
    planner: Planner
    read_from: str = "table"
    counts: ChangeCounts | None = None
    row_count: int = 0
    first_matches: DataFrame | None = None

    @property
    def is_empty(self) -> bool:
        return self.counts is not None and not self.counts.actions.total()


def insert_all(rows: DataFrame) -> DataFrame:
    """Returns changes that insert all of `rows`, which come from `OutputLayout.to_comparable_rows`."""
    no_errors = sql.lit(None).cast("string")
    return rows.drop("digest").withColumns(
        {"action": sql.lit("insert"), "new_rows": sql.lit(1), "old_errors": no_errors}
    )


def count_changes(layout: OutputLayout, actions: DataFrame, planner: Planner) -> ChangeCounts:
    """Counts rows that have `action` and `old_errors`, and the `old_rows` and `old_truncated0`, ... of each."""
    is_retry = (sql.col("action") == "update") & sql.col("old_errors").isNotNull()
    by_action = planner.gather(actions).groupBy(sql.when(is_retry, "retry").otherwise(sql.col("action")).alias("kind"))
    sums = [sql.sum(name).alias(name) for name in ("old_rows", *old_truncated_names(layout))]
    groups = by_action.agg(sql.count("*").alias("changes"), *sums).collect()

    def total(name: str) -> int:
        return sum(group[name] or 0 for group in groups)

    return ChangeCounts(
        actions=Counter({group.kind: group.changes for group in groups}),
        old_rows=total("old_rows"),
        old_truncated=Counter({each.name: total(each.old_truncated_name) for each in layout.own}),
    )


def old_truncated_names(layout: OutputLayout) -> list[str]:
    return [prediction.old_truncated_name for prediction in layout.own]


def old_truncated_columns(layout: OutputLayout, schema: StructType) -> list[Column]:
    """Returns `old_truncated0`, ... for a stored row: 1 where a prediction's input was truncated."""
    return [
        each.stored_columns(schema).result["truncated"].cast("int").alias(each.old_truncated_name)
        for each in layout.own
    ]


def any_of(conditions: Sequence[Column]) -> Column:
    """Returns whether any of the conditions is true. It is never null."""
    return reduce(or_, conditions, sql.lit(False)).eqNullSafe(True)


def errors_as_text(errors: Sequence[Column]) -> Column:
    """Returns one value for the errors of all the run's predictions in a row, or null if it has none."""
    return sql.when(any_of([error.isNotNull() for error in errors]), sql.to_json(sql.array(*errors, sql.lit(""))))


def old_id_names(layout: OutputLayout) -> list[str]:
    """Returns the names that a stored row's id has where it is joined with the input's."""
    return [f"old_{name}" for name in layout.id_names]


def has_same_id(layout: OutputLayout) -> Column:
    return reduce(and_, (sql.col(name).eqNullSafe(sql.col(f"old_{name}")) for name in layout.id_names))


def has_null_id(layout: OutputLayout) -> Column:
    return reduce(or_, (sql.col(name).isNull() for name in layout.id_names))
