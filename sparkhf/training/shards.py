"""Shards are Arrow files of labelled examples. Spark tasks write them, and the ranks read them in a shuffled order.

A shard has one of two layouts. Tokenized text has the columns "ids", "type_ids" and "label", with an example for each
model input, so a long row may give several. Otherwise it has the table's input columns and then its label, with an
example for each row. That is the layout for images, audio, an embedder's pairs, and text that is validated as whole
rows.
"""

import math
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparkhf.distributed.shared_paths import SharedPath, local_copy, writing_file
from sparkhf.errors import RowError
from sparkhf.tasks.base import Encoded, Prepared, Row, Task
from sparkhf.tasks.objectives.base import Objective

# Examples are stored in a random order. An epoch takes the blocks in a new order, and shuffles a window of them at a
# time. A checkpoint counts steps in that order, so these two sizes belong to its format.
BLOCK_ROWS = 2048
WINDOW_BLOCKS = 8
# This many rows are converted between Arrow and Python at a time.
CONVERSION_ROWS = 256


@dataclass(frozen=True)
class RawInput:
    """The input cells of a row, as Arrow scalars. They stay in the memory-mapped file until a rank prepares them."""

    scalars: list[Any]

    @property
    def size(self) -> int:
        """The number of bytes in the cells."""
        return sum(scalar.as_buffer().size for scalar in self.scalars)


class Example(NamedTuple):
    """A row of a shard: a tokenized sequence and its target, or a raw input and its label."""

    input: Encoded | RawInput
    label: Any

    def prepare(self, task: Task) -> Prepared:
        """Returns the example's model inputs. Raises RowError if the task cannot read a raw input."""
        if isinstance(self.input, Encoded):
            return Prepared([self.input])
        row = tuple(scalar.as_py() for scalar in self.input.scalars)
        prepared = next(task.prepare([row]))
        if isinstance(prepared, RowError):
            raise prepared
        return prepared


@dataclass(frozen=True)
class ShardWriter:
    """Writes labelled rows to a shard, and leaves out those that cannot be used.

    Attributes:
        task: Prepares the rows' model inputs.
        objective: Turns the rows' labels into targets.
        for_validation: Whether the rows are for validation, and not for training.
    """

    task: Task
    objective: Objective
    for_validation: bool

    def write(self, batches: Iterable[pa.RecordBatch], folder: SharedPath) -> tuple[str, Counter[str]]:
        """Writes one shard in `folder`, from batches that have the input columns and, last, the label.

        Returns the file's name, and counts: the "rows" that were kept, the "truncated" ones among them, the "errors"
        that were left out, and the "examples" in the file.
        """
        # The name is random, because Spark may run a task twice at once.
        name = f"{uuid.uuid4().hex}.arrow"
        counts = Counter[str]()
        writer = None
        with writing_file(folder / name) as local_file, local_file.open("wb") as file:
            for batch in batches:
                for start in range(0, len(batch), CONVERSION_ROWS):
                    examples = self._to_examples(batch.slice(start, CONVERSION_ROWS), counts)
                    if writer is None:
                        writer = pa.ipc.new_file(file, examples.schema)
                    writer.write(examples)
                    counts["examples"] += len(examples)
            if writer is not None:
                writer.close()
        return name, counts

    def _to_examples(self, batch: pa.RecordBatch, counts: Counter[str]) -> pa.RecordBatch:
        """Returns the usable rows of a batch in the shard's layout, and adds them to `counts`."""
        *input_columns, labels = (column.to_pylist() for column in batch.columns)
        rows = list(zip(*input_columns, strict=True))
        is_text = self.task.columns.medium == "text"
        objective = self.objective
        needs_whole_rows = objective.trains_on_whole_rows or (self.for_validation and objective.validates_whole_rows)
        if is_text and not needs_whole_rows:
            return self._tokenize(rows, labels, batch.columns[-1].type, counts)
        return batch.take(pa.array(self._readable_indices(rows, counts), pa.int32()))

    def _readable_indices(self, rows: Sequence[Row], counts: Counter[str]) -> list[int]:
        """Returns the indices of the rows that the task can prepare, and adds the rows to `counts`."""
        indices = []
        for index, prepared in enumerate(self.task.prepare(rows)):
            if isinstance(prepared, Prepared):
                indices.append(index)
                counts["truncated"] += prepared.truncated
        counts.update(rows=len(indices), errors=len(rows) - len(indices))
        return indices

    def _tokenize(
        self, rows: Sequence[Row], labels: Sequence[Any], label_type: pa.DataType, counts: Counter[str]
    ) -> pa.RecordBatch:
        """Returns an example for each model input of the usable rows, and adds the rows to `counts`."""
        usable_rows = 0
        sequences: list[Encoded] = []
        targets = []
        for example in self.objective.examples(self.task, rows, labels):
            if example is None:
                continue
            prepared, row_targets = example
            usable_rows += 1
            counts["truncated"] += prepared.truncated
            sequences += prepared.model_inputs
            targets += row_targets
        counts.update(rows=usable_rows, errors=len(rows) - usable_rows)
        target_type = pa.list_(pa.int32()) if self.objective.trains_on_windows else label_type
        return pa.RecordBatch.from_pydict(
            {
                "ids": pa.array([sequence.ids for sequence in sequences], pa.list_(pa.int32())),
                "type_ids": pa.array([sequence.type_ids for sequence in sequences], pa.list_(pa.int8())),
                "label": pa.array(targets, target_type),
            }
        )


@dataclass(frozen=True)
class Shards:
    """Reads several shards as one list of examples. How that is cut into files does not affect the order of reading.

    Attributes:
        files: The path of each shard, and its number of examples.
    """

    files: Sequence[tuple[SharedPath, int]]

    def __len__(self) -> int:
        return sum(count for _, count in self.files)

    def batches(self, size: int, seed: int, epoch: int, skip: int = 0) -> Iterator[list[Example]]:
        """Yields the batches of an epoch, except for the first `skip`.

        An epoch has every example once, in an order that only `seed` and `epoch` decide.
        """
        examples = self._shuffled_examples(seed, epoch, examples_to_skip=skip * size)
        while batch := list(islice(examples, size)):
            yield batch

    def _shuffled_examples(self, seed: int, epoch: int, examples_to_skip: int) -> Iterator[Example]:
        """Yields the examples of an epoch, and holds only one window of blocks in memory at a time."""
        # RandomState is the one generator whose numbers NumPy promises never to change.
        random = np.random.RandomState([seed, epoch])
        total = len(self)
        block_starts = (random.permutation(math.ceil(total / BLOCK_ROWS)) * BLOCK_ROWS).tolist()
        for first_block in range(0, len(block_starts), WINDOW_BLOCKS):
            window_starts = block_starts[first_block : first_block + WINDOW_BLOCKS]
            blocks = [(start, min(start + BLOCK_ROWS, total)) for start in window_starts]
            window_size = sum(stop - start for start, stop in blocks)
            # A window that is skipped whole still draws its order, so that the later windows' orders stay the same.
            order = random.permutation(window_size)[examples_to_skip:]
            examples_to_skip = max(0, examples_to_skip - window_size)
            if len(order):
                yield from _take_examples(self._read_window(blocks), order)

    def _read_window(self, blocks: Sequence[tuple[int, int]]) -> pa.Table:
        """Returns the examples of these blocks, each given by its start and stop, as one table."""
        return pa.concat_tables([table for start, stop in blocks for table in self._read_range(start, stop)])

    def _read_range(self, start: int, stop: int) -> Iterator[pa.Table]:
        """Yields the examples from `start` up to `stop`, as a memory-mapped table from each file that has some."""
        file_offset = 0
        for path, count in self.files:
            start_in_file = max(start - file_offset, 0)
            stop_in_file = stop - file_offset
            if start_in_file < min(stop_in_file, count):
                table = pa.ipc.open_file(pa.memory_map(str(local_copy(path)))).read_all()
                yield table.slice(start_in_file, stop_in_file - start_in_file)
            file_offset += count


def _take_examples(window: pa.Table, order: np.ndarray) -> Iterator[Example]:
    """Yields the examples of a table in either layout, at the indices in `order`."""
    is_tokenized = "ids" in window.column_names
    if not is_tokenized:
        *input_columns, labels = window.columns
        for index in order.tolist():
            yield Example(RawInput([column[index] for column in input_columns]), labels[index].as_py())
        return
    window = window.combine_chunks()
    for start in range(0, len(order), CONVERSION_ROWS):
        for row in window.take(order[start : start + CONVERSION_ROWS]).to_pylist():
            yield Example(Encoded(row["ids"], row["type_ids"]), row["label"])
