"""Labelled rows in Arrow files, which Spark's tasks write and ranks read a window at a time."""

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
from sparkhf.tasks.base import Encoded, Prepared, Task
from sparkhf.tasks.objectives.base import Objective

# Rows are stored in a random order. An epoch takes the blocks in a new order, and mixes a window of them at a time.
# A checkpoint counts steps in that order, so these belong to its format.
BLOCK_ROWS = 2048
WINDOW_BLOCKS = 8
ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Cells:
    """An input that is prepared only by the rank that takes it. Until then it stays in the mapped file."""

    scalars: list[Any]

    @property
    def size(self) -> int:
        return sum(scalar.as_buffer().size for scalar in self.scalars)


class Example(NamedTuple):
    input: Encoded | Cells
    label: Any

    def prepared(self, task: Task) -> Prepared:
        if isinstance(self.input, Encoded):
            return Prepared([self.input])
        if isinstance(one := next(task.prepare([tuple(cell.as_py() for cell in self.input.scalars)])), RowError):
            raise one
        return one


@dataclass(frozen=True)
class ShardWriter:
    """Text is stored as tokens, with a line for each window. Pictures, and texts to be judged whole, stay as cells."""

    task: Task
    objective: Objective
    to_validate: bool

    def write(self, batches: Iterable[pa.RecordBatch], folder: Path) -> tuple[str, Counter[str]]:
        """From batches of cells and, last, a label. Returns the file's name, and counts of rows and `lines`."""
        # A name of its own, as Spark may run a task twice at once.
        name = f"{uuid.uuid4().hex}.arrow"
        counts = Counter[str]()
        writer = None
        with (folder / name).open("wb") as file:
            for batch in batches:
                for start in range(0, len(batch), ROWS_AT_ONCE):
                    lines = self._lines(batch.slice(start, ROWS_AT_ONCE), counts)
                    writer = writer or pa.ipc.new_file(file, lines.schema)
                    writer.write(lines)
                    counts["lines"] += len(lines)
            if writer:
                writer.close()
        return name, counts

    def _lines(self, batch: pa.RecordBatch, counts: Counter[str]) -> pa.RecordBatch:
        *columns, labels = (column.to_pylist() for column in batch.columns)
        rows = list(zip(*columns, strict=True))
        task = self.task
        as_cells = task.columns.medium != "text" or (self.to_validate and self.objective.validates_whole_rows)
        kept = []
        targets = []
        model_inputs: list[Encoded] = []
        readable = ((one, []) if isinstance(one, Prepared) else None for one in task.prepare(rows))  # type: ignore[var-annotated]
        for place, example in enumerate(readable if as_cells else self.objective.examples(task, rows, labels)):
            if example:
                kept.append(place)
                counts["truncated"] += example[0].truncated
                targets += example[1]
                model_inputs += [] if as_cells else example[0].model_inputs
        counts.update(rows=len(kept), errors=len(batch) - len(kept))
        if as_cells:
            return batch.take(pa.array(kept, pa.int32()))
        label_type = pa.list_(pa.int32()) if self.objective.trains_on_windows else batch.columns[-1].type
        return pa.RecordBatch.from_pydict(
            {
                "ids": pa.array([model_input.ids for model_input in model_inputs], pa.list_(pa.int32())),
                "type_ids": pa.array([model_input.type_ids for model_input in model_inputs], pa.list_(pa.int8())),
                "label": pa.array(targets, label_type),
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
        random = np.random.RandomState([seed, epoch])
        total = len(self)
        starts = (random.permutation(-(-total // BLOCK_ROWS)) * BLOCK_ROWS).tolist()
        for first in range(0, len(starts), WINDOW_BLOCKS):
            spans = [(start, min(start + BLOCK_ROWS, total)) for start in starts[first : first + WINDOW_BLOCKS]]
            order = random.permutation(sum(stop - start for start, stop in spans))
            order, skip = order[skip:], max(0, skip - len(order))
            if len(order):
                yield from _examples(pa.concat_tables([part for span in spans for part in self._read(*span)]), order)

    def _read(self, start: int, stop: int) -> Iterator[pa.Table]:
        for path, rows in self.files:
            if max(start, 0) < min(stop, rows):
                table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
                yield table.slice(max(start, 0), stop - max(start, 0))
            start = start - rows
            stop = stop - rows


def _examples(window: pa.Table, order: np.ndarray) -> Iterator[Example]:
    if "ids" not in window.column_names:
        *columns, labels = window.columns
        yield from (Example(Cells([column[at] for column in columns]), labels[at].as_py()) for at in order.tolist())
        return
    window = window.combine_chunks()
    for start in range(0, len(order), ROWS_AT_ONCE):
        for row in window.take(order[start : start + ROWS_AT_ONCE]).to_pylist():
            yield Example(Encoded(row["ids"], row["type_ids"]), row["label"])
