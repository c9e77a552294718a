"""Scores a rank's share of a job. It reads Arrow files of inputs from a shared folder, and writes files of results.

The ranks form tensor-parallel groups, each of which holds one copy of the model and scores its own input files.
Without tensor parallelism, each rank is such a group.
"""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import pyarrow as pa

from sparkhf.distributed.messages import read_message, write_message
from sparkhf.distributed.shared_paths import SharedPath, local_copy, open_shared, poll_seconds, writing_file
from sparkhf.engine.spec import ModelSpec
from sparkhf.engine.worker_metrics import WorkerMetrics, count_results

if TYPE_CHECKING:
    from sparkhf.distributed.process_groups import ProcessGroup
    from sparkhf.engine.model import TensorParallelGroup

# Unless the user sets "checkpoint_rows", results are saved after this time or this many rows, whichever comes first.
DEFAULT_CHECKPOINT_SECONDS = 60
DEFAULT_CHECKPOINT_ROWS = 100_000


def write_batches(path: SharedPath, batches: Iterable[pa.RecordBatch]) -> int:
    """Writes the batches as an Arrow stream, and returns the number of rows.

    The file gets its name only once it is complete. Without any batch, no file is written.
    """
    rows = 0
    writer = None
    with writing_file(path) as local_file:
        for batch in batches:
            if writer is None:
                writer = pa.ipc.new_stream(str(local_file), batch.schema)
            writer.write_batch(batch)
            rows += batch.num_rows
        if writer is not None:
            writer.close()
    return rows


def read_batches(path: SharedPath) -> Iterator[pa.RecordBatch]:
    """Yields the batches of a file that `write_batches` wrote."""
    with open_shared(path) as file:
        yield from pa.ipc.open_stream(file)


class _ResultWriter:
    """Collects batches of results, and saves them as a new file in `folder` whenever a checkpoint is due."""

    def __init__(self, folder: SharedPath, checkpoint_rows: int | None) -> None:
        self.folder = folder
        self.checkpoint_rows = checkpoint_rows
        self.unsaved: list[pa.RecordBatch] = []
        self.last_save_time = time.monotonic()

    def add(self, batch: pa.RecordBatch) -> None:
        self.unsaved.append(batch)
        if self._is_checkpoint_due():
            self.save()

    def save(self) -> None:
        write_batches(self.folder / f"{uuid4().hex}.arrow", self.unsaved)
        self.unsaved.clear()
        self.last_save_time = time.monotonic()

    def _is_checkpoint_due(self) -> bool:
        unsaved_rows = sum(map(len, self.unsaved))
        if self.checkpoint_rows:
            return unsaved_rows >= self.checkpoint_rows
        unsaved_seconds = time.monotonic() - self.last_save_time
        return unsaved_rows >= DEFAULT_CHECKPOINT_ROWS or unsaved_seconds > DEFAULT_CHECKPOINT_SECONDS


@dataclass(frozen=True)
class RankScoringSpec:
    """What the ranks of a scoring job need to know. The driver builds it, and each rank calls `run`.

    Attributes:
        spec: How to load and run the model.
        model: The folder with the model's files.
        inputs: The input files. Their first column is a row's key, and the others are the task's input columns.
        results: The folder for the result files. Their columns are "key" and "result", which is a struct.
        message_folder: The folder for the messages that hold the worker metrics.
        schema: The schema of the result files.
        tensor_parallel_size: The number of ranks in a tensor-parallel group.
        fail_on_error: Whether a row that cannot be scored fails the job.
        checkpoint_rows: The rows that each tensor-parallel group scores between checkpoints, or None for the default.
    """

    spec: ModelSpec
    model: SharedPath
    inputs: list[SharedPath]
    results: SharedPath
    message_folder: SharedPath
    schema: pa.Schema
    tensor_parallel_size: int
    fail_on_error: bool
    checkpoint_rows: int | None

    def run(self, group: ProcessGroup) -> None:
        """Scores the input files that fall to this rank's tensor-parallel group."""
        from sparkhf.engine.scorer import Scorer

        scorer = Scorer(local_copy(self.model), self.spec, group.model_device, self._join_tensor_parallel_group(group))
        group_index, rank_in_group = divmod(group.rank, self.tensor_parallel_size)
        group_count = group.size // self.tensor_parallel_size
        # The ranks of a tensor-parallel group all have the same results, so only the first writes them.
        writes_results = rank_in_group == 0
        writer = _ResultWriter(self.results, self.checkpoint_rows)
        counts: Counter[str] = Counter()
        pending_keys: deque[str] = deque()
        next_report_time = 0.0

        def report_metrics() -> None:
            write_message(self.message_folder / f"group-{group_index}.metrics", scorer.report(counts).as_json())

        input_batches = self._read_inputs(self.inputs[group_index::group_count], pending_keys)
        for results in scorer.stream(input_batches, counts):
            count_results(results, counts, self.fail_on_error)
            keys = [pending_keys.popleft() for _ in results]
            if writes_results:
                writer.add(pa.RecordBatch.from_pydict({"key": keys, "result": results}, self.schema))
                if time.monotonic() >= next_report_time:
                    report_metrics()
                    next_report_time = time.monotonic() + poll_seconds(self.message_folder)
        if writes_results:
            writer.save()
            report_metrics()

    def worker_metrics(self) -> WorkerMetrics:
        """Returns the sum of the worker metrics that the tensor-parallel groups have reported so far."""
        reports = (WorkerMetrics.from_json(read_message(path)) for path in self.message_folder.glob("group-*.metrics"))
        return sum(reports, WorkerMetrics())

    def _read_inputs(self, paths: list[SharedPath], pending_keys: deque[str]) -> Iterator[list[Any]]:
        """Yields batches of at most `checkpoint_rows` rows without their keys, which it appends to `pending_keys`."""
        for path in paths:
            for stored_batch in read_batches(path):
                for batch in pa.Table.from_batches([stored_batch]).to_batches(self.checkpoint_rows):
                    keys, *input_columns = (column.to_pylist() for column in batch.columns)
                    pending_keys.extend(keys)
                    yield list(zip(*input_columns, strict=True))

    def _join_tensor_parallel_group(self, group: ProcessGroup) -> TensorParallelGroup:
        """Divides the ranks into tensor-parallel groups of consecutive ranks, and returns this rank's."""
        import torch.distributed as dist

        from sparkhf.engine.model import NO_TENSOR_PARALLELISM, TensorParallelGroup

        if self.tensor_parallel_size == 1:
            return NO_TENSOR_PARALLELISM
        group.init_torch_distributed()
        subgroup, _ = dist.new_subgroups(self.tensor_parallel_size)
        return TensorParallelGroup(self.tensor_parallel_size, subgroup, group.gather)
