"""The functions of a vector search that run on the executors, on Arrow batches.

Vectors travel in *blocks*: a row whose `ids` and `vectors` are the bytes of many. Spark moves a block as one value,
where it would convert an array's floats one at a time.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np
import pyarrow as pa

from sparkhf.engine.nearest import ID_TYPE, TILE_ROWS, NearestRows
from sparkhf.spark.udf.task_overhead import forget_zip_importers
from sparkhf.tasks.objectives.ranking import count_as_similar, to_unit_length

BLOCKS_SCHEMA = "group int, ids binary, vectors binary"
MATCHES_SCHEMA = "query binary, row binary, score float"
COUNTS_SCHEMA = "id binary, count long"
# Vectors are collected up to this size before they are sorted into their groups' blocks.
COLLECTED_BYTES = 16 << 20
MATCHES_PER_BATCH = 100_000


def pack_blocks(batches: Iterable[pa.RecordBatch], dimensions: int, normalizes: bool) -> Iterator[pa.RecordBatch]:
    """Turns rows of `group`, `id` and `vector` into blocks."""
    for table in _collect(batches):
        groups = table["group"].to_numpy()
        ids = np.frombuffer(b"".join(table["id"].to_pylist()), ID_TYPE)
        vectors = table["vector"].combine_chunks().flatten().to_numpy(zero_copy_only=False)
        vectors = vectors.reshape(len(ids), dimensions)
        if normalizes:
            vectors = to_unit_length(vectors)
        order = np.argsort(groups, kind="stable")
        group_names, starts = np.unique(groups[order], return_index=True)
        members = np.split(order, starts[1:])
        columns = {
            "group": pa.array(group_names, pa.int32()),
            "ids": pa.array([ids[rows].tobytes() for rows in members], pa.binary()),
            "vectors": pa.array([vectors[rows].tobytes() for rows in members], pa.binary()),
        }
        yield pa.RecordBatch.from_pydict(columns)
    forget_zip_importers()


def _collect(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    collected = []
    size = 0
    for batch in filter(len, batches):
        collected.append(batch)
        size += batch.nbytes
        if size >= COLLECTED_BYTES:
            yield pa.Table.from_batches(collected)
            collected = []
            size = 0
    if collected:
        yield pa.Table.from_batches(collected)


def search_blocks(batches: Iterable[pa.RecordBatch], dimensions: int, k: int, floor: float) -> Iterator[pa.RecordBatch]:
    """Yields each query's best matches. The blocks have `task` and `is_index`, and are sorted by those two."""
    for query_blocks, index_blocks in _split_into_tasks(batches):
        query_ids, queries = _unpack(query_blocks, dimensions)
        nearest = NearestRows(queries, k, floor)
        for ids, vectors in _join_small_blocks(index_blocks, dimensions):
            nearest.add(vectors, ids)
        yield from _to_batches(nearest, query_ids)
    forget_zip_importers()


def rank_blocks(batches: Iterable[pa.RecordBatch], dimensions: int, is_cosine: bool) -> Iterator[pa.RecordBatch]:
    """Yields for each pair how many of a task's index rows are at least as similar to its query as its positive is."""
    for pair_blocks, index_blocks in _split_into_tasks(batches):
        pair_ids, pairs = _unpack(pair_blocks, 2 * dimensions)
        queries, positives = np.hsplit(pairs, 2)
        counts = np.zeros(len(pairs), np.int64)
        for _, vectors in _join_small_blocks(index_blocks, dimensions):
            counts += count_as_similar(queries, positives, vectors, is_cosine)
        yield pa.RecordBatch.from_pydict({"id": pa.array(pair_ids.tolist(), pa.binary()), "count": counts})
    forget_zip_importers()


def _split_into_tasks(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[list[dict], Iterator[dict]]]:
    """Yields the queries' blocks of each task that has both sides, and a stream of its blocks of the index."""
    blocks = (batch.slice(row, 1).to_pylist()[0] for batch in batches for row in range(len(batch)))
    for _, task_blocks in groupby(blocks, key=lambda block: block["task"]):
        query_blocks: list[dict] = []
        for is_index, side in groupby(task_blocks, key=lambda block: block["is_index"]):
            if not is_index:
                query_blocks = list(side)
            elif query_blocks:
                yield query_blocks, side


def _unpack(blocks: list[dict], dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    ids = np.frombuffer(b"".join(block["ids"] for block in blocks), ID_TYPE)
    vectors = np.frombuffer(b"".join(block["vectors"] for block in blocks), np.float32)
    return ids, vectors.reshape(len(ids), dimensions)


def _join_small_blocks(blocks: Iterable[dict], dimensions: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the blocks' ids and vectors, at least a tile of them at a time until the last."""
    pending = []
    rows = 0
    for block in blocks:
        pending.append(block)
        rows += len(block["ids"]) // ID_TYPE.itemsize
        if rows >= TILE_ROWS:
            yield _unpack(pending, dimensions)
            pending = []
            rows = 0
    if pending:
        yield _unpack(pending, dimensions)


def _to_batches(nearest: NearestRows, query_ids: np.ndarray) -> Iterator[pa.RecordBatch]:
    query_numbers, row_ids, scores = nearest.matches()
    for start in range(0, len(scores), MATCHES_PER_BATCH):
        part = slice(start, start + MATCHES_PER_BATCH)
        yield pa.RecordBatch.from_pydict(
            {
                "query": pa.array(query_ids[query_numbers[part]].tolist(), pa.binary()),
                "row": pa.array(row_ids[part].tolist(), pa.binary()),
                "score": pa.array(scores[part]),
            }
        )
