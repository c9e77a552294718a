"""Tokenizes labelled rows on the executors, into shards in the shared folder."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as sql

from sparkhf.spark.cluster.resources import task_slots
from sparkhf.spark.labels.labelled import LabelledRows
from sparkhf.spark.udf.worker_errors import unwrap_worker_errors
from sparkhf.tasks.objectives.base import Objective
from sparkhf.training.shards import Shards, ShardWriter
from sparkhf.training.spec import StartingModel

LEAST_SHARD_ROWS = 10_000
MOST_SHARD_ROWS = 250_000
# Enough to choose an epoch by. The final metrics are of all validation rows.
EPOCH_VALIDATION_ROWS = 100_000


def _with_digest(labelled: LabelledRows) -> DataFrame:
    label = sql.array_sort("label") if labelled.labels.problem == "multi-label" else sql.col("label")
    cells = sql.to_json(sql.struct(*labelled.input_columns, label.alias("label")))
    return labelled.rows.select(*labelled.input_columns, "label", sql.sha2(cells, 256).alias("digest"))


def count_and_fingerprint(labelled: LabelledRows) -> tuple[int, str]:
    """The number of rows, and a fingerprint of them that their order and file layout do not change."""
    number = sql.conv(sql.substring("digest", 1, 15), 16, 10).cast("decimal(20,0)")
    rows, total = _with_digest(labelled).agg(sql.count("*"), sql.sum(number)).collect()[0]
    return rows, f"{rows}:{total}"


def write_shards(
    labelled: LabelledRows, rows: int, model: StartingModel, objective: Objective, folder: Path, to_validate: bool
) -> tuple[Shards, Counter[str]]:
    """Writes the rows, or a sample of very many to validate on, in a random order that only their content decides."""

    def write(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        context = TaskContext.get()
        name, counts = ShardWriter(model.open_task(), objective, to_validate).write(batches, folder)
        report = json.dumps([context and context.partitionId(), name, counts])
        yield pa.RecordBatch.from_pydict({"report": [report]})

    # Copies of a row are numbered, so that they scatter and do not fill a batch together.
    copy = sql.row_number().over(Window.partitionBy("digest").orderBy("digest"))
    placed = _with_digest(labelled).withColumn("place", sql.xxhash64("digest", copy))
    if to_validate and rows > EPOCH_VALIDATION_ROWS:
        placed = placed.where(sql.pmod("place", sql.lit(rows)) < EPOCH_VALIDATION_ROWS)
        rows = EPOCH_VALIDATION_ROWS
    files = max(1, min(task_slots(placed.sparkSession), rows // LEAST_SHARD_ROWS), -(-rows // MOST_SHARD_ROWS))
    ordered = placed.repartitionByRange(files, "place", "digest").sortWithinPartitions("place", "digest")
    with unwrap_worker_errors():
        written = ordered.select(*labelled.input_columns, "label").mapInArrow(write, "report string").collect()
    reports = sorted(json.loads(row.report) for row in written)
    shards = Shards([(folder / name, counts["lines"]) for _, name, counts in reports if counts.get("lines")])
    return shards, sum((Counter(counts) for *_, counts in reports), Counter())
