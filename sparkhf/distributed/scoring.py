"""A rank's share of a scoring job: Arrow files of inputs in the shared folder, and files of their results."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import pyarrow as pa

from sparkhf.distributed.messages import read_message, write_message
from sparkhf.engine.spec import ModelSpec
from sparkhf.engine.worker_metrics import WorkerMetrics, count_results

if TYPE_CHECKING:
    from sparkhf.distributed.process_groups import ProcessGroup
    from sparkhf.engine.model import TensorParallelGroup

CHECKPOINT_SECONDS = 60
MOST_FILE_ROWS = 100_000


def write_batches(path: Path, batches: Iterable[pa.RecordBatch]) -> int:
    """The file gets its name only once it is whole. Returns its rows; with none, there is no file."""
    partial = path.with_name(f".{uuid4().hex}.partial")
    rows = 0
    writer = None
    for batch in batches:
        writer = writer or pa.ipc.new_stream(str(partial), batch.schema)
        writer.write_batch(batch)
        rows += batch.num_rows
    if writer:
        writer.close()
        partial.replace(path)
    return rows


def read_batches(path: Path) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(str(path)) as file:
        yield from pa.ipc.open_stream(file)


@dataclass(frozen=True)
class RankScoringSpec:
    """An input file has a key and then the texts. Its results have that key, and a struct."""

    spec: ModelSpec
    model: Path
    inputs: list[Path]
    results: Path  # a folder
    notes: Path  # a folder
    schema: pa.Schema  # of the results
    tensor_parallel_size: int
    fail_on_error: bool
    checkpoint_rows: int | None  # for each team

    def run(self, group: ProcessGroup) -> None:
        from sparkhf.engine.scorer import Scorer

        scorer = Scorer(self.model, self.spec, group.model_device, self._team(group))
        team, place = divmod(group.rank, self.tensor_parallel_size)
        counts: Counter[str] = Counter()
        keys: deque[str] = deque()
        unsaved: list[pa.RecordBatch] = []
        saved_at = time.monotonic()

        def batches() -> Iterator[list[Any]]:
            for path in self.inputs[team :: group.size // self.tensor_parallel_size]:
                wholes = (pa.Table.from_batches([whole]) for whole in read_batches(path))
                for batch in (part for whole in wholes for part in whole.to_batches(self.checkpoint_rows)):
                    own, *texts = (column.to_pylist() for column in batch.columns)
                    keys.extend(own)
                    yield list(zip(*texts, strict=True))

        def save(last: bool) -> None:
            nonlocal saved_at
            full = sum(map(len, unsaved)) >= (self.checkpoint_rows or MOST_FILE_ROWS)
            if last or full or (not self.checkpoint_rows and time.monotonic() - saved_at > CHECKPOINT_SECONDS):
                write_batches(self.results / f"{uuid4().hex}.arrow", unsaved)
                unsaved.clear()
                saved_at = time.monotonic()
            write_message(self.notes / f"team-{team}.tally", scorer.report(counts).as_json())

        for results in scorer.stream(batches(), counts):
            count_results(results, counts, self.fail_on_error)
            columns = {"key": [keys.popleft() for _ in results], "result": results}
            # A team's ranks all have the same results.
            if place == 0:
                unsaved.append(pa.RecordBatch.from_pydict(columns, self.schema))
                save(last=False)
        if place == 0:
            save(last=True)

    def worker_metrics(self) -> WorkerMetrics:
        return sum(
            (WorkerMetrics.from_json(read_message(path)) for path in self.notes.glob("team-*.tally")), WorkerMetrics()
        )

    def _team(self, group: ProcessGroup) -> TensorParallelGroup:
        import torch.distributed as dist

        from sparkhf.engine.model import NO_TENSOR_PARALLELISM, TensorParallelGroup

        if self.tensor_parallel_size == 1:
            return NO_TENSOR_PARALLELISM
        group.start_process_group()
        subgroup, _ = dist.new_subgroups(self.tensor_parallel_size)
        return TensorParallelGroup(self.tensor_parallel_size, subgroup, group.gather)
