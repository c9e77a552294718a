"""Tokenized rows in Arrow files, which Spark's tasks write and ranks read a window at a time."""

import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparkhf.errors import RowError
from sparkhf.tasks.base import Encoded, Row, Task
from sparkhf.tasks.text import as_text

# Rows are stored in a random order. An epoch takes the blocks in a new order, and mixes a window of them at a time.
# A checkpoint counts steps in that order, so these belong to its format.
BLOCK_ROWS, WINDOW_BLOCKS = 2048, 8
ROWS_AT_ONCE = 256


class Example(NamedTuple):
    encoded: Encoded
    label: Any


def write_shard(task: Task, batches: Iterable[pa.RecordBatch], folder: Path) -> tuple[str, Counter[str]]:
    """Writes batches of texts and, last, a label. Returns the file's name, and counts of rows."""
    # A name of its own, as Spark may run a task twice at once.
    name, counts, writer = f"{uuid.uuid4().hex}.arrow", Counter[str](), None
    with (folder / name).open("wb") as file:
        for batch in batches:
            for start in range(0, len(batch), ROWS_AT_ONCE):
                encoded = _encode(task, batch.slice(start, ROWS_AT_ONCE), counts)
                writer = writer or pa.ipc.new_file(file, encoded.schema)
                writer.write(encoded)
        if writer:
            writer.close()
    return name, counts


def _encode(task: Task, batch: pa.RecordBatch, counts: Counter[str]) -> pa.RecordBatch:
    *columns, labels = batch.columns
    texts: dict[int, Row] = {}
    for place, cells in enumerate(zip(*(column.to_pylist() for column in columns), strict=True)):
        try:
            texts[place] = tuple(map(as_text, cells))
        except RowError:
            continue
    encoded = zip(texts, task.encode(list(texts.values())) if texts else [], strict=True)
    kept = {place: row for place, row in encoded if isinstance(row, Encoded)}
    counts.update(rows=len(kept), errors=len(batch) - len(kept), truncated=sum(row.truncated for row in kept.values()))
    return pa.RecordBatch.from_pydict(
        {
            "ids": pa.array([row.ids for row in kept.values()], pa.list_(pa.int32())),
            "type_ids": pa.array([row.type_ids for row in kept.values()], pa.list_(pa.int8())),
            "label": labels.take(pa.array(list(kept), pa.int32())),
        }
    )


@dataclass(frozen=True)
class Shards:
    """One sequence of rows. Where it is cut into files has no bearing on the order that they are read in."""

    files: Sequence[tuple[Path, int]]  # each with its number of rows

    def __len__(self) -> int:
        return sum(rows for _, rows in self.files)

    def batches(self, size: int, seed: int, epoch: int, skip: int = 0) -> Iterator[list[Example]]:
        """Every row once, in an order that only `seed` and `epoch` decide, less the first `skip` batches."""
        rows = self._shuffled(seed, epoch, skip * size)
        return iter(lambda: list(islice(rows, size)), [])

    def _shuffled(self, seed: int, epoch: int, skip: int) -> Iterator[Example]:
        # The one generator whose numbers NumPy promises never to change.
        random, total = np.random.RandomState([seed, epoch]), len(self)
        starts = (random.permutation(-(-total // BLOCK_ROWS)) * BLOCK_ROWS).tolist()
        for first in range(0, len(starts), WINDOW_BLOCKS):
            spans = [(start, min(start + BLOCK_ROWS, total)) for start in starts[first : first + WINDOW_BLOCKS]]
            order = random.permutation(sum(stop - start for start, stop in spans))
            order, skip = order[skip:], max(0, skip - len(order))
            if len(order):
                window = pa.concat_tables([part for span in spans for part in self._read(*span)]).combine_chunks()
                for start in range(0, len(order), ROWS_AT_ONCE):
                    for row in window.take(order[start : start + ROWS_AT_ONCE]).to_pylist():
                        yield Example(Encoded(row["ids"], row["type_ids"], False), row["label"])

    def _read(self, start: int, stop: int) -> Iterator[pa.Table]:
        for path, rows in self.files:
            if max(start, 0) < min(stop, rows):
                table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
                yield table.slice(max(start, 0), stop - max(start, 0))
            start, stop = start - rows, stop - rows
