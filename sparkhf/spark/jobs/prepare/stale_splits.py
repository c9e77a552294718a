"""Names the tables that `prepare` writes for an output, and finds those of splits that a new run no longer has.

An old test table must not stay beside new splits, since its rows may now be among the training rows.
"""

import re
from collections.abc import Collection, Iterator

from pyspark.sql import SparkSession

from sparkhf.errors import UsageError
from sparkhf.spark.io.output import Output
from sparkhf.spark.io.table_names import is_path
from sparkhf.spark.io.tables import Table


def split_table_name(output: str, split: str) -> str:
    """Returns OUTPUT/SPLIT for an output that is a path, and OUTPUT_SPLIT for a catalog name."""
    split = re.sub(r"\W", "_", split)
    if is_path(output):
        return f"{output.rstrip('/')}/{split}"
    if output.endswith("`"):
        return f"{output[:-1]}_{split}`"
    return f"{output}_{split}"


def find_stale_tables(spark: SparkSession, output: str, splits: Collection[str], overwrite: bool) -> list[Output]:
    """Returns the tables that `prepare` wrote for splits of `output` other than `splits`.

    Raises UsageError if someone has edited such a table, unless `overwrite` is set.
    """
    current_names = {split_table_name(output, split).lower() for split in splits}
    stale_tables = []
    for name in _candidate_names(spark, output):
        if name.lower() in current_names:
            continue
        table = Output(spark, name)
        if table.is_half_removed():
            stale_tables.append(table)
        elif _is_split_of(output, table) and not table.read().rows.isEmpty():
            edits = table.ownership.later_writes
            if edits and not overwrite:
                raise UsageError(
                    f"{name} is from an earlier run, and its rows may be in the new splits, so it has to go. But "
                    f"someone's {edits[0].operation} has changed it. Move it away, or remove it with --overwrite (in "
                    "Python, overwrite=True)."
                )
            stale_tables.append(table)
    return stale_tables


def _candidate_names(spark: SparkSession, output: str) -> Iterator[str]:
    """Yields the names in the output's folder or schema that a split's table could have."""
    train_table = Table(spark, split_table_name(output, "train"))
    prefix = train_table.base_name.lower().removesuffix("train")
    for name in train_table.list_siblings():
        split = name[len(prefix) :]
        if name.lower().startswith(prefix) and re.fullmatch(r"\w+", split):
            yield split_table_name(output, split)


def _is_split_of(output: str, table: Output) -> bool:
    """Returns whether `prepare` wrote the table for a split of `output`."""
    if not (table.delta and table.is_written_by("prepare")):
        return False
    # Only the recorded split tells the table mail_v2_train of the output mail_v2 from a split of the output mail.
    return split_table_name(output, table.ownership.record["split"]).lower() == table.name.lower()
