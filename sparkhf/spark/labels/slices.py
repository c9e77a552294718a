"""Measures each slice of a table by itself. A slice is the rows that have one value in the column that "by" names."""

import json
from typing import Any

from pyspark.sql import Column
from pyspark.sql import functions as sql
from pyspark.sql.types import ArrayType, BinaryType, MapType, StructType

from sparkhf.errors import UsageError
from sparkhf.spark.io.cells import type_of
from sparkhf.spark.io.columns import find_column
from sparkhf.spark.io.tables import Input
from sparkhf.spark.labels.findings import SLICE
from sparkhf.spark.labels.labelled import LabelledRows
from sparkhf.spark.labels.measure import ScoredRows
from sparkhf.tasks.objectives.metrics import Metrics

MAX_SLICES = 2000


def slice_column(source: Input, name: str) -> Column:
    """Returns each row's value as JSON, which is never null and tells the number 1 from the text "1"."""
    column = find_column(source, name)
    data_type = type_of(source, column)
    if isinstance(data_type, ArrayType | MapType | StructType | BinaryType):
        raise UsageError(f'"by" takes a column of plain values, and "{name}" is {data_type.simpleString()}.')
    return sql.to_json(sql.array(column)).alias(SLICE)


def check_slice_count(labelled: LabelledRows, name: str) -> None:
    if labelled.rows.select(SLICE).distinct().limit(MAX_SLICES + 1).count() > MAX_SLICES:
        raise UsageError(
            f'Column "{name}" has over {MAX_SLICES:,} values, which is too many for "by". Make a coarser column, or '
            'group the table of "rows_output".'
        )


def measure_slices(scored: ScoredRows) -> dict[Any, Metrics]:
    """Returns the "rows" and the metrics of each slice that has a scored row, the largest slice first."""
    findings = scored.reader.compute_metrics(scored.units(by_slice=True), scored.objective)
    sizes = scored.rows.where(sql.col("result.error").isNull()).groupBy(SLICE).count().collect()
    return {
        json.loads(name)[0]: {"rows": rows, **findings[name].metrics}
        for name, rows in sorted(sizes, key=lambda size: (-size["count"], size[SLICE]))
    }
