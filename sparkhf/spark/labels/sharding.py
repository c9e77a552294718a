"""Shuffles labelled rows and has the executors tokenize them into shards. Also fingerprints those rows."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as sql

from sparkhf.distributed.shared_paths import SharedPath
from sparkhf.spark.cluster.resources import task_slots
from sparkhf.spark.labels.labelled import LabelledRows
from sparkhf.spark.udf.worker_errors import unwrap_worker_errors
from sparkhf.tasks.objectives.base import Objective
from sparkhf.training.shards import Shards, ShardWriter
from sparkhf.training.spec import StartingModel

MIN_SHARD_ROWS = 10_000
MAX_SHARD_ROWS = 250_000


def _with_soft_labels(labelled: LabelledRows) -> LabelledRows:
    """Returns the rows with the probabilities of the classes as their "label", if they have any."""
    if labelled.labels.probabilities is None:
        return labelled
    return replace(labelled, rows=labelled.rows.withColumn("label", sql.col("probabilities")))


def _with_digest(labelled: LabelledRows) -> DataFrame:
    """Returns the input columns, "label", and a "digest" of both. Multi-label arrays are sorted first."""
    label = sql.array_sort("label") if labelled.labels.problem == "multi-label" else sql.col("label")
    content = sql.to_json(sql.struct(*labelled.input_columns, label.alias("label")))
    return labelled.rows.select(*labelled.input_columns, "label", sql.sha2(content, 256).alias("digest"))


def count_and_fingerprint(labelled: LabelledRows) -> tuple[int, str]:
    """Returns the number of rows, and a fingerprint of them that their order and file layout do not change."""
    # A sum is the same in any order. Each term is the digest's first 60 bits, as a decimal so that it cannot overflow.
    digest_as_number = sql.conv(sql.substring("digest", 1, 15), 16, 10).cast("decimal(20,0)")
    digests = _with_digest(_with_soft_labels(labelled))
    row_count, digest_sum = digests.agg(sql.count("*"), sql.sum(digest_as_number)).collect()[0]
    return row_count, f"{row_count}:{digest_sum}"


def write_shards(
    labelled: LabelledRows,
    row_count: int,
    model: StartingModel,
    objective: Objective,
    folder: SharedPath,
    for_validation: bool,
) -> tuple[Shards, Counter[str]]:
    """Writes the rows as shards, in a random order that only their content decides.

    Args:
        labelled: The rows to write.
        row_count: How many there are.
        model: The model whose task prepares them.
        objective: Turns their labels into targets.
        folder: A folder that the driver and all executors share.
        for_validation: Whether they are validation rows. Of those, only the objective's sample is written.

    Returns:
        The shards, and the counts of "rows" that were written, of those that were "truncated", and of "errors".
    """

    def write_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        context = TaskContext.get()
        file_name, counts = ShardWriter(model.open_task(), objective, for_validation).write(batches, folder)
        partition_id = context.partitionId() if context else None
        yield pa.RecordBatch.from_pydict({"report": [json.dumps([partition_id, file_name, counts])]})

    sample_size = min(row_count, objective.epoch_validation_rows) if for_validation else row_count
    with_targets = labelled if for_validation else _with_soft_labels(labelled)
    shuffled = _shuffle(with_targets, row_count, sample_size, samples_queries=objective.measures_queries)
    with unwrap_worker_errors():
        results = shuffled.select(*labelled.input_columns, "label").mapInArrow(write_partition, "report string")
        reports = results.collect()

    files = []
    total_counts = Counter[str]()
    # A report starts with its partition's id, so sorting puts the files in the order of the shuffle.
    for _, file_name, counts in sorted(json.loads(row.report) for row in reports):
        if counts.get("examples"):
            files.append((folder / file_name, counts["examples"]))
        total_counts += Counter(counts)
    return Shards(files), total_counts


def _shuffle(labelled: LabelledRows, row_count: int, sample_size: int, samples_queries: bool) -> DataFrame:
    """Returns about `sample_size` of the rows, sorted by a hash, with a partition for each shard."""
    # Copies of a row are numbered, so that they scatter and do not fill a batch together.
    copy_number = sql.row_number().over(Window.partitionBy("digest").orderBy("digest"))
    keyed = _with_digest(labelled).withColumn("shuffle_key", sql.xxhash64("digest", copy_number))
    if sample_size < row_count:
        key = sql.xxhash64(labelled.input_columns[0], sql.lit(0)) if samples_queries else sql.col("shuffle_key")
        # The hash is spread evenly, so its remainder is below the limit for about that many rows.
        keyed = keyed.where(sql.pmod(key, sql.lit(row_count)) < sample_size)
        row_count = sample_size
    # Each task slot writes a shard, unless that would make the shards too small or too large.
    parallel_shards = min(task_slots(keyed.sparkSession), row_count // MIN_SHARD_ROWS)
    shard_count = max(1, parallel_shards, math.ceil(row_count / MAX_SHARD_ROWS))
    return keyed.repartitionByRange(shard_count, "shuffle_key", "digest").sortWithinPartitions("shuffle_key", "digest")
