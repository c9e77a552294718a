"""Scores rows with a cascade. The student reads every row, and *defers* those that it is unsure of to the teacher."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from sparkhf.engine.scorer import SLICE_BYTES, SLICE_GROWTH, SLICE_ROWS, Cells, Scorer
from sparkhf.engine.worker_metrics import WorkerMetrics
from sparkhf.errors import RowError
from sparkhf.tasks.base import Result
from sparkhf.tasks.classifier import Classifier
from sparkhf.tasks.generation.messages import is_conversation, list_texts, read_messages

if TYPE_CHECKING:
    from sparkhf.engine.remote.scorer import RemoteScorer

# Results leave in order, so the student's wait for the teacher's. At most this many wait for a batch to fill.
MAX_WAITING_ROWS = 50_000
# A scorer gives this row an empty result, at no cost.
NO_INPUT: Cells = (None,)


def join_cells(row: Cells) -> bytes | None:
    """Returns the one text that a student reads if its teacher takes a conversation or the values for a prompt."""
    texts: list[bytes] = []
    for cell in row:
        if cell is None:
            return None
        texts += _list_texts(cell.encode() if isinstance(cell, str) else bytes(cell))
    return b"\n".join(texts)


def _list_texts(cell: bytes) -> list[bytes]:
    if not is_conversation(cell):
        return [cell]
    try:
        return [text.encode() for text in list_texts(read_messages(cell))]
    except (RowError, UnicodeEncodeError):
        return [cell]  # It is no UTF-8, so the student defers it, and the teacher says what is wrong with it.


@dataclass
class _Chunk:
    """Neighbouring rows whose deferred ones go to the teacher as one batch.

    Attributes:
        results: The result of each row, in order. It is None for a deferred row.
        deferred: The cells of those rows.
    """

    results: list[Result | None] = field(default_factory=list)
    deferred: list[Cells] = field(default_factory=list)
    deferred_bytes: int = 0

    def add(self, row: Cells, result: Result | None) -> None:
        self.results.append(result)
        if result is None:
            self.deferred.append(row)
            self.deferred_bytes += sum(len(cell or "") for cell in row)

    def is_full(self, batch_rows: int) -> bool:
        has_full_batch = len(self.deferred) >= batch_rows or self.deferred_bytes >= SLICE_BYTES
        return has_full_batch or len(self.results) >= MAX_WAITING_ROWS

    def complete(self, teacher_results: Iterable[Result]) -> list[Result]:
        """Returns the result of each row, given those of the deferred rows."""
        answers = ({**result, "answered_by": "teacher"} for result in teacher_results)
        return [next(answers) if result is None else result for result in self.results]


class CascadeScorer:
    """Offers the `stream` and `report` of a `Scorer`, for a student and its teacher.

    Args:
        student: The loaded student, whose config has the threshold.
        load_teacher: Gives the teacher's scorer. It is called when the first row is deferred.
        options: The teacher's task options, which say what fields a result has.
        is_remote: Whether the teacher is in a server, which batches requests for itself.
    """

    def __init__(
        self,
        student: Scorer,
        load_teacher: Callable[[], Scorer | RemoteScorer],
        options: Mapping[str, Any],
        is_remote: bool,
    ) -> None:
        assert isinstance(student.task, Classifier) and student.task.confidence_threshold is not None
        self.student = student
        self.threshold = student.task.confidence_threshold
        self.load_teacher = load_teacher
        self.teacher: Scorer | RemoteScorer | None = None
        self.has_choices = "choices" in options
        self.top_k = options.get("top_k")
        self.is_remote = is_remote

    def report(self, counts: Counter[str], with_tip: bool = True) -> WorkerMetrics:
        """Returns the `counts`, with how each of the two models ran."""
        # The tip is for the precision "fast", which does not keep a model's choices.
        with_tip = with_tip and not self.has_choices
        metrics = self.student.report(counts, with_tip)
        return metrics + self.teacher.report(Counter(), with_tip) if self.teacher else metrics

    def stream(
        self, batches: Iterable[Sequence[Cells]], counts: Counter[str], first_rows: int = SLICE_ROWS
    ) -> Iterator[list[Result]]:
        """Yields the rows' results in order. The teacher's batches grow from `first_rows`, as if it were alone.

        `counts` gains the inputs that either model has "scored", and the tokens of the teacher only.
        """
        started = time.perf_counter()
        student_counts = Counter[str]()
        teacher_counts = Counter[str]()
        chunks = self._route(batches, student_counts, first_rows)
        for chunk in chunks:
            if chunk.deferred:
                yield from self._complete(chain([chunk], chunks), teacher_counts)
            else:
                yield chunk.complete([])
        # The caller has counted the rows that a server was not sent. They will come again.
        teacher_counts["scored"] = student_counts["scored"] - counts["not_sent"]
        teacher_counts["rescored"] += student_counts["rescored"]
        # A server's time is the sum over requests that ran side by side, and so may be the longer.
        elapsed = round(1e6 * (time.perf_counter() - started))
        teacher_counts["microseconds"] = max(teacher_counts["microseconds"], elapsed)
        counts.update(teacher_counts)

    def _route(self, batches: Iterable[Sequence[Cells]], counts: Counter[str], first_rows: int) -> Iterator[_Chunk]:
        """Runs the student, and yields a chunk whenever the teacher has a full batch or nothing waits for it."""
        unanswered: deque[Cells] = deque()

        def feed_student() -> Iterator[Sequence[Cells]]:
            for rows in batches:
                unanswered.extend(rows)
                yield [(join_cells(row),) for row in rows] if self.has_choices else rows

        batch_rows = first_rows
        chunk = _Chunk()
        for results in self.student.stream(feed_student(), counts, first_rows):
            for result in results:
                chunk.add(unanswered.popleft(), self._accept(result))
                if chunk.is_full(batch_rows):
                    yield chunk
                    chunk = _Chunk()
                    batch_rows = first_rows if self.is_remote else min(SLICE_GROWTH * batch_rows, SLICE_ROWS)
            if chunk.results and not chunk.deferred:
                yield chunk
                chunk = _Chunk()
        if chunk.results:
            yield chunk

    def _accept(self, result: Result) -> Result | None:
        """Returns the student's result with the teacher's fields, or None if the row is to be deferred."""
        if not result:  # The row's input is null.
            return result
        if "error" in result or result["score"] < self.threshold:
            return None
        label = result["label"]
        if self.has_choices:
            fields = {"text": label, "texts": [label], "finish_reason": "stop", "input_tokens": 0, "output_tokens": 0}
        else:
            top_scores = dict(islice(result["scores"].items(), self.top_k))
            fields = {"label": label, "score": result["score"], "scores": top_scores}
        return {**fields, "truncated": result["truncated"], "answered_by": "student"}

    def _complete(self, chunks: Iterable[_Chunk], counts: Counter[str]) -> Iterator[list[Result]]:
        """Runs the teacher on the deferred rows of all remaining chunks, and yields each chunk's results."""
        self.teacher = self.load_teacher()
        waiting: deque[_Chunk] = deque()

        def feed_teacher() -> Iterator[list[Cells]]:
            for chunk in chunks:
                waiting.append(chunk)
                # A scorer bounds how many rows it reads ahead. The empty rows make the student's count towards that.
                yield chunk.deferred + [NO_INPUT] * (len(chunk.results) - len(chunk.deferred))

        answers: list[Result] = []
        for results in self.teacher.stream(feed_teacher(), counts):
            answers += results
            while waiting and len(answers) >= len(waiting[0].results):
                chunk = waiting.popleft()
                yield chunk.complete(answers)
                del answers[: len(chunk.results)]
