"""Rows of cells in, results out."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from sparkhf.engine.backends.encoders import BackendChoice
from sparkhf.engine.forward.linear import linear_factory
from sparkhf.engine.forward.padded import copy_to_device, replace_linears
from sparkhf.engine.forward.pipelines import PipelineRunner
from sparkhf.engine.generation.plan import GenerationPlanner
from sparkhf.engine.generation.teacher_forcing import TeacherForced
from sparkhf.engine.model import NO_TENSOR_PARALLELISM, LocalModel, TensorParallelGroup
from sparkhf.engine.plan import Plan, Planner, plan_for
from sparkhf.engine.runner import TOKENS_PER_THREAD, BatchRunner, Fetch, is_out_of_memory
from sparkhf.engine.runtime.devices import CPU, Device
from sparkhf.engine.spec import ModelSpec
from sparkhf.engine.worker_metrics import WorkerMetrics
from sparkhf.errors import RowError, UsageError
from sparkhf.tasks.base import Prepared, Result
from sparkhf.tasks.builtin.any_pipeline import AnyPipeline
from sparkhf.tasks.generation.likelihood import Likelihood

Cells = tuple[str | bytes | None, ...]

# Rows are prepared and sorted a slice at a time, which bounds memory whatever the size of an Arrow batch.
SLICE_ROWS = 4096
SLICE_TOKENS = 1 << 18
SLICE_BYTES = 64 << 20


@dataclass
class _Slice:
    """Equal rows share one result, which is filled in when the model has run."""

    results: list[Result] = field(default_factory=list)
    inputs: list[Prepared] = field(default_factory=list)
    waiting: list[Result] = field(default_factory=list)  # the results of `inputs`
    tokens: int = 0
    nbytes: int = 0

    def add(self, prepared: Prepared | RowError, result: Result) -> None:
        if isinstance(prepared, RowError):
            result["error"] = str(prepared)
            return
        self.inputs.append(prepared)
        self.waiting.append(result)
        for model_input in prepared.model_inputs:
            self.tokens += model_input.size
            self.nbytes += model_input.nbytes


class Starts(Protocol):
    def start(self, model_inputs: Sequence[Any]) -> Fetch: ...


class Scorer:
    runner: Starts
    exact: Starts

    def __init__(
        self,
        folder: Path,
        spec: ModelSpec,
        device: Device = CPU,
        tensor_parallel: TensorParallelGroup = NO_TENSOR_PARALLELISM,
    ) -> None:
        device.activate()
        model = LocalModel(folder, spec, device, tensor_parallel)
        self.task = model.task
        self.device = device
        self.looks_ahead = device.gpu is not None
        if isinstance(self.task, AnyPipeline):
            self.runner = self.exact = PipelineRunner(model)
            self.plan = Plan(choice := BackendChoice("pipeline", "own"), choice)
            return
        if isinstance(self.task, Likelihood):
            plain = copy_to_device(model.plain, device.torch_device, None)
            choice = BackendChoice("padded")
            if spec.precision == "int8" and model.trained_statistics and not device.gpu:
                plain = replace_linears(plain, linear_factory("int8", model.trained_statistics), with_head=True)
                choice = BackendChoice("padded", "int8")
            self.runner = self.exact = BatchRunner(self.task, TeacherForced(plain, self.task.task), TOKENS_PER_THREAD)
            self.plan = Plan(choice, choice)
            return
        kind = GenerationPlanner if self.task.generates else Planner
        try:
            self.plan, statistics = plan_for(model, kind)
            second = None if self.plan.precision == "fp32" else kind(model).make(self.plan.exact, None)
            self.runner = kind(model).make(self.plan.choice, linear_factory(self.plan.precision, statistics))
        except RuntimeError as error:
            if device.gpu and is_out_of_memory(error):
                raise UsageError(
                    f'The model does not fit in the free memory of the {device.gpu.name}. Try the precision "fast", '
                    'fewer tasks on each GPU, or "tensor_parallel".'
                ) from error
            raise
        self.exact = second or self.runner

    def report(self, counts: Counter[str]) -> WorkerMetrics:
        """What really ran."""
        plan = self.plan
        gpu = self.device.gpu
        quicker, warnings = (
            set(filter(None, some)) for some in ([plan.faster_precision], [*plan.warnings, self.device.warning])
        )
        return WorkerMetrics(counts, {plan.backend}, {plan.precision}, {gpu.name if gpu else "cpu"}, quicker, warnings)

    def score(self, rows: Sequence[Cells], counts: Counter[str] | None = None) -> list[Result]:
        return [result for results in self.stream([rows], counts) for result in results]

    def stream(
        self, batches: Iterable[Sequence[Cells]], counts: Counter[str] | None = None, first_rows: int = SLICE_ROWS
    ) -> Iterator[list[Result]]:
        """Yields the results in order, in slices that grow from `first_rows`. A batch's equal rows are scored once,
        unless they are sampled with no seed.

        A result leaves out its null fields. `counts` gains the inputs `scored`, those `rescored` exactly, and
        the `microseconds` taken.
        A GPU works on one slice while this thread passes on the last and prepares the next.
        """
        counts = Counter() if counts is None else counts
        started = time.perf_counter()
        running: tuple[_Slice, Fetch] | None = None
        for part in self._prepare(batches, first_rows):
            landed = running and (running[0], running[1]())
            running = part, self._start(part.inputs, counts)
            if not self.looks_ahead:
                landed = (part, running[1]())
                running = None
            if landed:
                yield self._fill(*landed)
        if running:
            yield self._fill(running[0], running[1]())
        counts["microseconds"] += round(1e6 * (time.perf_counter() - started))

    def _prepare(self, batches: Iterable[Sequence[Cells]], limit: int) -> Iterator[_Slice]:
        for rows in batches:
            known: dict[Cells, Result] = {}
            start = 0
            while start < len(rows):
                yield from self._slices(rows[start : start + limit], known)
                start = start + limit
                limit = min(4 * limit, SLICE_ROWS)

    def _slices(self, rows: Sequence[Cells], known: dict[Cells, Result]) -> Iterator[_Slice]:
        new = [row for row in dict.fromkeys(rows) if row not in known] if self.task.repeats else rows
        prepared = self.task.prepare([row for row in new if None not in row])
        part = _Slice()
        for row in rows:
            if (result := known.get(row)) is None or not self.task.repeats:
                result = known[row] = {}
                if None not in row:
                    part.add(next(prepared), result)
            part.results.append(result)
            if part.tokens >= SLICE_TOKENS or part.nbytes >= SLICE_BYTES:
                yield part
                part = _Slice()
        if part.results:
            yield part

    def _start(self, inputs: list[Prepared], counts: Counter[str]) -> Fetch:
        counts["scored"] += len(inputs)
        fetch = _by_input(self.runner, inputs)
        return lambda: self._settle(inputs, fetch(), counts)

    def _settle(self, inputs: list[Prepared], values: list[np.ndarray], counts: Counter[str]) -> list[np.ndarray]:
        """Scores again exactly what overflowed in a lower precision, or is a close call."""
        if inputs and self.exact is not self.runner:
            doubtful = np.array([not _is_finite(lines) for lines in values])
            if (margins := self.task.margins(inputs, values)) is not None:
                doubtful |= margins < self.plan.close_margin
            again = np.flatnonzero(doubtful).tolist()
            counts["rescored"] += len(again)
            for index, lines in zip(again, _by_input(self.exact, [inputs[index] for index in again])(), strict=True):
                values[index] = lines
        if not all(map(_is_finite, values)):
            raise FloatingPointError("The model gave NaN or infinity in fp32. Some of its weights are broken.")
        return values

    def _fill(self, part: _Slice, values: list[np.ndarray]) -> list[Result]:
        decoded = self.task.decode(part.inputs, values) if part.inputs else []
        for result, prepared, fields in zip(part.waiting, part.inputs, decoded, strict=True):
            result.update(fields if "error" in fields else {**fields, "truncated": prepared.truncated})
        return part.results


def _by_input(runner: Starts, inputs: Sequence[Prepared]) -> Fetch:
    model_inputs = [model_input for one in inputs for model_input in one.model_inputs]
    fetch: Fetch = runner.start(model_inputs) if model_inputs else list

    def joined() -> list[np.ndarray]:
        lines = iter(fetch())
        own = ([next(lines) for _ in one.model_inputs] for one in inputs)
        return [some[0] if len(some) == 1 else np.concatenate(some or [np.empty(0)]) for some in own]

    return joined


def _is_finite(lines: np.ndarray) -> bool:
    return lines.dtype == object or bool(np.isfinite(lines).all())
