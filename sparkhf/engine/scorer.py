"""Scores rows with one model: the task prepares them, a backend runs them, and the task decodes the outputs."""

import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

import numpy as np

from sparkhf.compat import true_fp32
from sparkhf.engine.backends.base import Runner
from sparkhf.engine.loading import load
from sparkhf.engine.model import NO_TENSOR_PARALLELISM, TensorParallelGroup
from sparkhf.engine.runtime.devices import CPU, Device
from sparkhf.engine.spec import ModelSpec
from sparkhf.engine.worker_metrics import WorkerMetrics
from sparkhf.errors import RowError, first_line
from sparkhf.tasks.base import Prepared, Result

# The cells of one row, a cell for each input column.
Cells = tuple[str | bytes | None, ...]
# Waits for a runner, and returns the outputs of each row that it was given.
FetchOutputs = Callable[[], list[np.ndarray]]
T = TypeVar("T")

# Rows are prepared and sorted a slice at a time, which bounds memory whatever the size of an Arrow batch.
SLICE_ROWS = 4096
SLICE_TOKENS = 1 << 18
SLICE_BYTES = 64 << 20
# Each of a stream's first slices is this many times as long as the one before it.
SLICE_GROWTH = 4


@dataclass
class _Slice:
    """Rows that go to the model together. Equal rows share one result, which is filled in once the model has run."""

    results: list[Result] = field(default_factory=list)  # One for each row, in order.
    inputs: list[Prepared] = field(default_factory=list)  # The distinct rows that the model must run.
    pending_results: list[Result] = field(default_factory=list)  # The result of each of the `inputs`.
    tokens: int = 0
    nbytes: int = 0

    def add(self, prepared: Prepared | RowError, result: Result) -> None:
        if isinstance(prepared, RowError):
            result["error"] = str(prepared)
            return
        self.inputs.append(prepared)
        self.pending_results.append(result)
        for model_input in prepared.model_inputs:
            self.tokens += model_input.size
            self.nbytes += model_input.nbytes

    @property
    def is_full(self) -> bool:
        return self.tokens >= SLICE_TOKENS or self.nbytes >= SLICE_BYTES


class Scorer:
    """A loaded model that turns rows of cells into results. A result is a dict that leaves out its null fields.

    Args:
        folder: The model's files on this node.
        spec: The model's settings, as the driver checked them.
        device: Where the model runs.
        tensor_parallel: The ranks that share the model, if it is sharded.
    """

    def __init__(
        self,
        folder: Path,
        spec: ModelSpec,
        device: Device = CPU,
        tensor_parallel: TensorParallelGroup = NO_TENSOR_PARALLELISM,
    ) -> None:
        device.activate()
        loaded = load(folder, spec, device, tensor_parallel)
        self.device = device
        self.task = loaded.task
        self.plan = loaded.plan
        self.runner = loaded.runner
        self.exact_runner = loaded.exact_runner
        # A GPU works on one slice while this thread decodes the last one and prepares the next.
        self.looks_ahead = device.gpu is not None
        # Ranks that share a model must all run it in the same precision.
        self.may_fall_back = tensor_parallel.size == 1
        self.has_fallen_back = False

    def report(self, counts: Counter[str], with_tip: bool = True) -> WorkerMetrics:
        """Returns the `counts` together with the backend, precision and device that really ran, for the driver.

        If `with_tip` is true, it also names a lower precision that would be faster. A node times those once.
        """
        faster_precisions = set(self._faster_precisions[:1]) if with_tip else set()
        warnings = {warning for warning in (*self.plan.warnings, self.device.warning) if warning}
        device_name = self.device.gpu.name if self.device.gpu else "cpu"
        return WorkerMetrics(
            counts, {self.plan.backend}, {self.plan.precision}, {device_name}, faster_precisions, warnings
        )

    @cached_property
    def _faster_precisions(self) -> list[str]:
        """Those of the plan's `tip_precisions` that would pay on this node, the fastest first."""
        if self.device.gpu or not self.plan.tip_precisions:
            return self.plan.tip_precisions
        from sparkhf.engine.planner import quick_cpu_precisions

        return [precision for precision in quick_cpu_precisions() if precision in self.plan.tip_precisions]

    def score(self, rows: Sequence[Cells], counts: Counter[str] | None = None) -> list[Result]:
        """Returns the result of each row. See `stream` for the `counts`."""
        return [result for results in self.stream([rows], counts) for result in results]

    def stream(
        self, batches: Iterable[Sequence[Cells]], counts: Counter[str] | None = None, first_rows: int = SLICE_ROWS
    ) -> Iterator[list[Result]]:
        """Yields the rows' results in order, in slices that grow from `first_rows`.

        Equal rows of a batch are scored once, unless they are sampled with no seed. `counts` gains the inputs that were
        "scored", their "input_tokens" if they are text, those "rescored" in fp32, and the "microseconds" taken.
        """
        counts = Counter() if counts is None else counts
        started = time.perf_counter()
        slices = self._slices(batches, first_rows)
        if open_stream := getattr(self.runner, "open_stream", None):
            yield from self._run_queued(open_stream(), slices, counts)
        elif self.looks_ahead:
            yield from self._run_overlapped(slices, counts)
        else:
            for part in slices:
                fetch = self._start(self.runner, part, counts)
                yield self._decode(part, fetch())
        counts["microseconds"] += round(1e6 * (time.perf_counter() - started))

    def _run_queued(self, runner: Runner, slices: Iterable[_Slice], counts: Counter[str]) -> Iterator[list[Result]]:
        """Queues each slice before it fetches the one before, so that a generator can keep its batch full."""
        queued: deque[tuple[_Slice, FetchOutputs]] = deque()
        for part in chain(slices, [None]):
            if part is not None:
                queued.append((part, self._start(runner, part, counts)))
            if len(queued) > 1 or (part is None and queued):
                earlier_part, fetch = queued.popleft()
                yield self._decode(earlier_part, fetch())

    def _run_overlapped(self, slices: Iterable[_Slice], counts: Counter[str]) -> Iterator[list[Result]]:
        """Starts each slice before it decodes the one before, so that the device does not wait for Python."""
        running: _Slice | None = None
        fetch: FetchOutputs = list
        for part in slices:
            outputs = fetch()
            fetch = self._start(self.runner, part, counts)
            if running is not None:
                yield self._decode(running, outputs)
            running = part
        if running is not None:
            yield self._decode(running, fetch())

    def _slices(self, batches: Iterable[Sequence[Cells]], max_rows: int) -> Iterator[_Slice]:
        for rows in batches:
            result_by_row: dict[Cells, Result] = {}
            start = 0
            while start < len(rows):
                yield from self._prepare(rows[start : start + max_rows], result_by_row)
                start += max_rows
                max_rows = min(SLICE_GROWTH * max_rows, SLICE_ROWS)

    def _prepare(self, rows: Sequence[Cells], result_by_row: dict[Cells, Result]) -> Iterator[_Slice]:
        """Yields the rows in as many slices as their tokens and bytes need. A row with a null cell gets no fields."""
        shares_results = self.task.repeats
        new_rows = [row for row in dict.fromkeys(rows) if row not in result_by_row] if shares_results else rows
        prepared = self.task.prepare([row for row in new_rows if None not in row])
        part = _Slice()
        for row in rows:
            result = result_by_row.get(row) if shares_results else None
            if result is None:
                result = result_by_row[row] = {}
                if None not in row:
                    part.add(next(prepared), result)
            part.results.append(result)
            if part.is_full:
                yield part
                part = _Slice()
        if part.results:
            yield part

    def _start(self, runner: Runner, part: _Slice, counts: Counter[str]) -> FetchOutputs:
        inputs = part.inputs
        counts["scored"] += len(inputs)
        if self.task.columns.medium == "text":
            counts["input_tokens"] += part.tokens
        fetch = self._unless_fallen_back(runner, lambda: _start_rows(runner, inputs))

        def fetch_or_fall_back() -> list[np.ndarray]:
            outputs = self._unless_fallen_back(runner, fetch) if fetch else None
            if outputs is None:
                outputs = _start_rows(self.exact_runner, inputs)()
            return self._rescore_close_calls(inputs, outputs, counts)

        return fetch_or_fall_back

    def _unless_fallen_back(self, runner: Runner, step: Callable[[], T]) -> T | None:
        """Returns what a step of the runner gives, or None if a lower precision has failed, now or earlier.

        Some operators lack a 16-bit kernel for shapes that the calibration rows do not have. fp32 then takes over.
        """
        if self.has_fallen_back and runner is not self.exact_runner:
            return None
        try:
            return step()
        except RuntimeError as error:
            from sparkhf.engine.runner import is_out_of_memory

            if self.runner is self.exact_runner or not self.may_fall_back or is_out_of_memory(error):
                raise
            warning = f"The model has failed in {self.plan.precision}, and goes on in fp32: {first_line(error)}"
        self.plan = replace(self.plan, choice=self.plan.exact, warnings=[*self.plan.warnings, warning])
        self.runner = self.exact_runner
        self.has_fallen_back = True
        return None

    def _rescore_close_calls(
        self, inputs: list[Prepared], outputs: list[np.ndarray], counts: Counter[str]
    ) -> list[np.ndarray]:
        """Returns the outputs, with those that a lower precision left in doubt or overflowed run again in fp32."""
        if inputs and self.exact_runner is not self.runner:
            indices_by_row = self._find_doubtful_inputs(inputs, outputs)
            counts["rescored"] += len(indices_by_row)
            parts = [_select_inputs(inputs[row], indices) for row, indices in indices_by_row.items()]
            fetch = _start_rows(self.exact_runner, parts)
            for (row, indices), exact_outputs in zip(indices_by_row.items(), fetch(), strict=True):
                if indices is None:
                    outputs[row] = exact_outputs
                else:
                    outputs[row][indices] = exact_outputs
        if not all(map(_is_finite, outputs)):
            raise FloatingPointError("The model gave NaN or infinity in fp32. Some of its weights are broken.")
        return outputs

    def _find_doubtful_inputs(self, inputs: list[Prepared], outputs: list[np.ndarray]) -> dict[int, list[int] | None]:
        """Returns, for each row that must run again, which of its model inputs must. None means all of them."""
        indices_by_row: dict[int, list[int] | None] = {}
        margins = self.task.margins(inputs, outputs)
        for row, (prepared, row_outputs) in enumerate(zip(inputs, outputs, strict=True)):
            if not _is_finite(row_outputs):
                indices_by_row[row] = None
            elif margins is not None and margins[row] < self.plan.close_margin:
                indices_by_row[row] = self.task.deciding_inputs(prepared, row_outputs, self.plan.close_margin) or None
        return indices_by_row

    def _decode(self, part: _Slice, outputs: list[np.ndarray]) -> list[Result]:
        decoded = self.task.decode(part.inputs, outputs) if part.inputs else []
        for result, prepared, fields in zip(part.pending_results, part.inputs, decoded, strict=True):
            result.update(fields)
            if "error" not in fields:
                result["truncated"] = prepared.truncated
        return part.results


def _select_inputs(prepared: Prepared, indices: list[int] | None) -> Prepared:
    if indices is None:
        return prepared
    return Prepared([prepared.model_inputs[index] for index in indices], prepared.truncated)


def _start_rows(runner: Runner, inputs: Sequence[Prepared]) -> FetchOutputs:
    """Starts the runner on the model inputs of all rows. What it returns joins the outputs of each row again."""
    model_inputs = [model_input for prepared in inputs for model_input in prepared.model_inputs]
    with _without_tf32():
        fetch: FetchOutputs = runner.start(model_inputs) if model_inputs else list

    def fetch_by_row() -> list[np.ndarray]:
        with _without_tf32():
            outputs = iter(fetch())
        return [_join(list(islice(outputs, len(prepared.model_inputs)))) for prepared in inputs]

    return fetch_by_row


def _without_tf32() -> AbstractContextManager[None]:
    # A backend that has not imported torch does not use it.
    return true_fp32() if "torch" in sys.modules else nullcontext()


def _join(outputs: list[np.ndarray]) -> np.ndarray:
    if len(outputs) == 1:
        return outputs[0]
    return np.concatenate(outputs) if outputs else np.empty(0)


def _is_finite(outputs: np.ndarray) -> bool:
    """Returns whether the outputs hold no NaN or infinity. Outputs that are Python objects, such as text, never do."""
    return outputs.dtype == object or bool(np.isfinite(outputs).all())
