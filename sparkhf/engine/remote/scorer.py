"""Scores the rows of one Spark task with a server, and keeps requests in flight from each Arrow batch to the next."""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from sparkhf.engine.remote.connection import Connection, Target
from sparkhf.engine.remote.gate import Gate, NotSent
from sparkhf.engine.remote.limits import Permits
from sparkhf.engine.worker_metrics import WorkerMetrics
from sparkhf.errors import RowError, RunStopped, UsageError
from sparkhf.tasks.base import Result, Row
from sparkhf.tasks.remote.base import Json, Refusal, RemoteTask, Request

# A row that was not sent has this as its "error", if the scorer `keeps_results`. It is never stored.
NOT_SENT = "sparkhf: not sent"
# Results leave in order, so for each thread this many requests may wait behind one that is slow.
WAITING_REQUESTS_PER_THREAD = 256
MAX_WAITING_ROWS = 50_000
MAX_WAITING_BYTES = 128 << 20
# Results that are ready leave this often.
YIELD_SECONDS = 0.5
# A server that refuses this text too will refuse every row.
PROBE_TEXT = "Hello."
# A reply that lacks a field, or has one of another type, raises one of these where the task reads it.
MALFORMED_REPLY_ERRORS = (LookupError, TypeError, ValueError, AttributeError)
ESTIMATED_TOKENS_WARNING = "The server does not report its tokens, so those in the summary are high estimates."
BUSY_WARNING = (
    'The server was busy, so requests waited and were sent again. To keep within its limits, lower "max_concurrency", '
    'or set "requests_per_minute" or "tokens_per_minute".'
)


@dataclass
class _Group:
    """Neighbouring rows whose new inputs the task answers at once.

    Attributes:
        results: The result of each row, in order. Equal rows share one, which an earlier group may fill in.
        inputs: The rows to send.
        input_results: The result of each of those, which is filled in when they are answered.
    """

    results: list[Result] = field(default_factory=list)
    inputs: list[Row] = field(default_factory=list)
    input_results: list[Result] = field(default_factory=list)
    nbytes: int = 0


class RemoteScorer:
    """Turns rows into results, as `Scorer` does in the worker. It serves a single call of `stream`.

    Args:
        backend: What the summary calls the backend.
        threads: How many requests it may have in flight, if the permits allow that.
        timeout: The setting "request_timeout".
        seconds: For how long it starts new rows. Later ones get the error NOT_SENT.
        keeps_results: Whether a failure of the whole run gives NOT_SENT to the remaining rows, and goes into the
            report. If not, it is raised, and Spark drops all results of the task.
        fail_on_error: Whether a row's error is such a failure.
        warnings: What the report is to warn of besides.
    """

    def __init__(
        self,
        task: RemoteTask,
        target: Target,
        permits: Permits,
        backend: str,
        threads: int,
        timeout: float,
        seconds: float = math.inf,
        keeps_results: bool = False,
        fail_on_error: bool = False,
        warnings: Sequence[str] = (),
    ) -> None:
        self.task = task
        self.target = target
        self.gate = Gate(permits)
        self.backend = backend
        self.threads = threads
        self.timeout = timeout
        self.seconds = seconds
        self.keeps_results = keeps_results
        self.fail_on_error = fail_on_error
        self.warnings = list(warnings)
        self._failure: UsageError | RunStopped | None = None
        self._probe_lock = threading.Lock()
        # This is when the server was last seen to take a row with these options.
        self._proven_at = -math.inf
        self._connection: Connection

    def report(self, counts: Counter[str], with_tip: bool = True) -> WorkerMetrics:
        """Returns the `counts`, with the warnings and any failure, for the driver."""
        warnings = {*self.warnings, *self.task.warnings, *self.target.warnings}
        if counts["estimated_requests"]:
            warnings.add(ESTIMATED_TOKENS_WARNING)
        if counts["busy_replies"]:
            warnings.add(BUSY_WARNING)
        failures = {f"{type(self._failure).__name__}: {self._failure}"} if self._failure else set()
        return WorkerMetrics(counts, {self.backend}, warnings=warnings, failures=failures)

    def stream(
        self, batches: Iterable[Sequence[Row]], counts: Counter[str], first_rows: int = 0
    ) -> Iterator[list[Result]]:
        """Yields the rows' results in order, as they become ready. Equal rows of a batch are sent once.

        `counts` gains those of the `Connection`, the inputs that were "scored", and 1 for "out_of_tokens" if the
        budget has stopped it.
        """
        pool = ThreadPoolExecutor(self.threads, thread_name_prefix="sparkhf-request")
        try:
            self._connect()
            yield from self._run(pool, self._groups(batches), counts)
        finally:
            # A query that needs no more rows, as under `.show()`, must pay for none.
            self.gate.stopped.set()
            pool.shutdown(wait=False, cancel_futures=True)
            self.gate.permits.close()
            self.target.close()
            if hasattr(self, "_connection"):
                self._connection.close()
                counts.update(self._connection.counts)
        counts["out_of_tokens"] += self.gate.is_out_of_tokens

    def _connect(self) -> None:
        try:
            self._connection = Connection(self.target, self.gate, self.timeout)
        except UsageError as error:
            self._stop(error)
        # The time that a server takes to start does not count.
        self.gate.deadline = time.monotonic() + self.seconds

    def _groups(self, batches: Iterable[Sequence[Row]]) -> Iterator[_Group]:
        task = self.task
        group = _Group()
        for rows in batches:
            result_by_row: dict[Row, Result] = {}
            for row in rows:
                result = result_by_row.get(row) if task.repeats else None
                if result is None:
                    result = result_by_row[row] = {}
                    if None not in row:
                        group.inputs.append(row)
                        group.input_results.append(result)
                        group.nbytes += sum(map(len, row))
                group.results.append(result)
                has_enough_inputs = len(group.inputs) >= task.max_rows or group.nbytes > task.max_bytes
                if has_enough_inputs or len(group.results) >= MAX_WAITING_ROWS:
                    yield group
                    group = _Group()
        if group.results:
            yield group

    def _run(self, pool: ThreadPoolExecutor, groups: Iterator[_Group], counts: Counter[str]) -> Iterator[list[Result]]:
        waiting: deque[tuple[_Group, Future[None]]] = deque()
        waiting_rows = waiting_bytes = 0
        while True:
            next_yield = time.monotonic() + YIELD_SECONDS
            while self._has_room(len(waiting), waiting_rows, waiting_bytes) and (group := next(groups, None)):
                waiting.append((group, pool.submit(self._answer_group, group)))
                waiting_rows += len(group.results)
                waiting_bytes += group.nbytes
                if time.monotonic() > next_yield:
                    break
            if not waiting:
                return
            # Waking when half of them are done leaves the threads work, and spares Arrow tiny batches.
            _, middle_future = waiting[len(waiting) // 2]
            wait([waiting[0][1], middle_future], timeout=YIELD_SECONDS)
            ready: list[Result] = []
            while waiting and waiting[0][1].done():
                group, future = waiting.popleft()
                future.result()
                waiting_rows -= len(group.results)
                waiting_bytes -= group.nbytes
                counts["scored"] += sum(result.get("error") != NOT_SENT for result in group.input_results)
                ready += group.results
            if self._failure and not self.keeps_results:
                raise self._failure
            if ready:
                yield ready

    def _has_room(self, groups: int, rows: int, nbytes: int) -> bool:
        """Returns whether another group may be read, with this much waiting already."""
        if groups < 2 * self.threads:
            return nbytes < MAX_WAITING_BYTES
        is_within_memory = rows < MAX_WAITING_ROWS and nbytes < MAX_WAITING_BYTES
        return is_within_memory and groups < WAITING_REQUESTS_PER_THREAD * self.threads

    # These methods run in the pool's threads.

    def _answer_group(self, group: _Group) -> None:
        if group.inputs:
            for result, fields in zip(group.input_results, self._answer(group.inputs), strict=True):
                result.update(fields)

    def _answer(self, rows: Sequence[Row]) -> list[Result]:
        """Returns the result or the error of each row. Rows that fail together are tried singly, to find the cause."""
        try:
            if not self.gate.takes_new_rows:
                raise NotSent
            try:
                results = self._ask(rows, is_new=True)
                self._proven_at = time.monotonic()
                return results
            except RowError as error:
                if isinstance(error, Refusal):
                    self._check_is_fault_of_rows(error)
                if len(rows) > 1:
                    return [result for row in rows for result in self._answer([row])]
                if self.fail_on_error:
                    raise UsageError(f'A row cannot be scored, and "on_error" is "fail". {error}') from None
                return [{"error": str(error)}]
        except (UsageError, RunStopped) as failure:
            self._stop(failure)
        except NotSent:
            pass
        return [{"error": NOT_SENT} for _ in rows]

    def _ask(self, rows: Sequence[Row], is_new: bool, is_patient: bool = True) -> list[Result]:
        last_reply: Json | None = None

        def send(request: Request) -> Json:
            nonlocal is_new, last_reply
            is_first_request = is_new
            is_new = False
            last_reply = self._connection.send(request, is_first_request, is_patient)
            return last_reply

        try:
            return self.task.answer(rows, send)
        except (RowError, UsageError):
            raise
        except MALFORMED_REPLY_ERRORS:
            if last_reply is None:
                raise
            raise Refusal("The server's reply does not follow the OpenAI API.", detail=repr(last_reply)) from None

    def _check_is_fault_of_rows(self, refusal: Refusal) -> None:
        """Raises UsageError or RunStopped if the server treats a harmless row in the same way.

        A status does not tell: servers use 400 for an unknown model, and 500 for a row that they cannot take.
        """
        refused_at = time.monotonic()
        with self._probe_lock:
            if self.gate.stopped.is_set():
                raise NotSent
            # A server that has answered these options before has nothing against them, but it may have gone down.
            is_proven = self._proven_at > (-math.inf if refusal.is_about_body else refused_at)
            if is_proven:
                return
            try:
                self._ask([self.task.probe(0, PROBE_TEXT, "")], is_new=False, is_patient=False)
            except Refusal as general_refusal:
                failure = self._explain(general_refusal)
                self._stop(failure)
                raise failure from None
            except RowError:
                pass  # The server has answered, if not as the options demand.
            self._proven_at = time.monotonic()

    def _explain(self, refusal: Refusal) -> UsageError | RunStopped:
        is_down = refusal.status is None or refusal.status >= 500
        verdict = "does not work" if is_down else "refuses these settings, even for a short text"
        words = self._connection.quote(refusal.detail)
        message = f"{self.target.title} {verdict}. {refusal} Details: {words}"
        return RunStopped(message) if is_down else UsageError(message)

    def _stop(self, failure: UsageError | RunStopped) -> None:
        self._failure = self._failure or failure
        self.gate.stopped.set()
