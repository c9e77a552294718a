"""Names the tables that `prepare` writes for an output, and finds those of splits that a new run no longer has.

An old test table must not stay beside new splits, since its rows may now be among the training rows.
"""

import re
from collections.abc import Collection, Iterator

from pyspark.sql import SparkSession

from sparkhf.errors import UsageError
from sparkhf.spark.io.output import Output
from sparkhf.spark.io.tables import Table, is_path


def split_table_name(output: str, split: str) -> str:
    split = re.sub(r"\W", "_", split)
    if is_path(output):
        return f"{output.rstrip('/')}/{split}"
    return f"{output[:-1]}_{split}`" if output.endswith("`") else f"{output}_{split}"


def stale_tables(spark: SparkSession, output: str, splits: Collection[str], overwrite: bool) -> list[Output]:
    """Returns the tables that `prepare` wrote for other splits of `output`. Refuses one that someone has edited."""
    current = {split_table_name(output, split).lower() for split in splits}
    stale = []
    for name in _candidates(spark, output):
        if name.lower() in current:
            continue
        table = Output(spark, name)
        if table.is_half_removed():
            stale.append(table)
        elif _is_split_of(output, table) and not table.read().rows.isEmpty():
            if (edits := table.ownership.later_writes) and not overwrite:
                raise UsageError(
                    f"{name} is from an earlier run, and its rows may be in the new splits, so it has to go. But "
                    f"someone's {edits[0].operation} has changed it. Move it away, or remove it with --overwrite (in "
                    "Python, overwrite=True)."
                )
            stale.append(table)
    return stale


def _candidates(spark: SparkSession, output: str) -> Iterator[str]:
    """Yields the names in the output's folder or schema that a split could have."""
    train = Table(spark, split_table_name(output, "train"))
    prefix = train.own_name.lower().removesuffix("train")
    for name in train.neighbours():
        if name.lower().startswith(prefix) and re.fullmatch(r"\w+", split := name[len(prefix) :]):
            yield split_table_name(output, split)


def _is_split_of(output: str, table: Output) -> bool:
    """The recorded split tells the table mail_v2_train of the output mail_v2 from a split of the output mail."""
    if not (table.delta and table.is_ours("prepare")):
        return False
    return split_table_name(output, table.ownership.record["split"]).lower() == table.name.lower()
