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

from sparkhf.distributed.messages import read_note, write_note
from sparkhf.engine.spec import Spec
from sparkhf.engine.worker_metrics import Tally, count_results

if TYPE_CHECKING:
    from sparkhf.distributed.process_groups import Gang
    from sparkhf.engine.model import Team

CHECKPOINT_SECONDS, MOST_FILE_ROWS = 60, 100_000


def write_batches(path: Path, batches: Iterable[pa.RecordBatch]) -> int:
    """The file gets its name only once it is whole. Returns its rows; with none, there is no file."""
    partial, rows, writer = path.with_name(f".{uuid4().hex}.partial"), 0, None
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
class Scoring:
    """An input file has a key and then the texts. Its results have that key, and a struct."""

    spec: Spec
    model: Path
    inputs: list[Path]
    results: Path  # a folder
    notes: Path  # a folder
    schema: pa.Schema  # of the results
    team_size: int
    fail_on_error: bool
    checkpoint_rows: int | None  # for each team

    def run(self, gang: Gang) -> None:
        from sparkhf.engine.scorer import Scorer

        scorer = Scorer(self.model, self.spec, gang.chosen, self._team(gang))
        team, place = divmod(gang.rank, self.team_size)
        counts: Counter[str] = Counter()
        keys: deque[str] = deque()
        unsaved: list[pa.RecordBatch] = []
        saved_at = time.monotonic()

        def batches() -> Iterator[list[Any]]:
            for path in self.inputs[team :: gang.size // self.team_size]:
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
            write_note(self.notes / f"team-{team}.tally", scorer.report(counts).as_json())

        for results in scorer.stream(batches(), counts):
            count_results(results, counts, self.fail_on_error)
            columns = {"key": [keys.popleft() for _ in results], "result": results}
            # A team's ranks all have the same results.
            if place == 0:
                unsaved.append(pa.RecordBatch.from_pydict(columns, self.schema))
                save(last=False)
        if place == 0:
            save(last=True)

    def tally(self) -> Tally:
        return sum((Tally.from_json(read_note(path)) for path in self.notes.glob("team-*.tally")), Tally())

    def _team(self, gang: Gang) -> Team:
        import torch.distributed as dist

        from sparkhf.engine.model import ALONE, Team

        if self.team_size == 1:
            return ALONE
        gang.start_process_group()
        group, _ = dist.new_subgroups(self.team_size)
        return Team(self.team_size, group, gang.gather)
