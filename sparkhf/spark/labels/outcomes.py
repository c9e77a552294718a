"""Runs an objective's Python code for single units on the executors, and brings what it gives to the driver."""

import pickle
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame

from sparkhf.spark.labels.findings import SLICE, UNIT
from sparkhf.tasks.objectives.base import Objective

# This outcome counts the units.
UNITS = ("_units",)


def sum_outcomes(units: DataFrame, objective: Objective) -> dict[str, tuple[Counter[Any], int]]:
    """Compares each unit's result with its `true` label. Returns each slice's sum of outcomes, and its units."""

    def sum_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        outcomes_by_slice: dict[str, Counter[Any]] = defaultdict(Counter)
        for batch in batches:
            for row in batch.to_pylist():
                outcomes_by_slice[row[SLICE]].update(objective.row_outcomes(row, row["true"]))
                outcomes_by_slice[row[SLICE]][UNITS] += 1
        yield pa.RecordBatch.from_pydict({"outcomes": [pickle.dumps(outcomes_by_slice)]})

    totals: dict[str, Counter[Any]] = defaultdict(Counter)
    for partition in units.mapInArrow(sum_partition, "outcomes binary").collect():
        for slice_name, outcomes in pickle.loads(partition.outcomes).items():
            totals[slice_name].update(outcomes)
    return {slice_name: (outcomes, outcomes.pop(UNITS)) for slice_name, outcomes in totals.items()}


def collect_records(units: DataFrame, objective: Objective, metric: str) -> list[tuple[int, Any]]:
    """Returns the number and the record of each unit that counts for the metric, in a fixed order."""

    def to_records(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            records = [pickle.dumps(objective.record(metric, row, row["true"])) for row in batch.to_pylist()]
            yield pa.RecordBatch.from_pydict({"unit": batch[UNIT], "record": pa.array(records, pa.binary())})

    rows = sorted(units.mapInArrow(to_records, "unit long, record binary").collect())
    return [(unit, record) for unit, pickled in rows if (record := pickle.loads(pickled)) is not None]
