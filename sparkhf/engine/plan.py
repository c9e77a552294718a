"""Chooses, once on each node, the backend and precision that run a model, by trying them against the plain model."""

import hashlib
import json
import platform
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from shutil import which
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from sparkhf.compat import variable_length_attention
from sparkhf.engine import calibration
from sparkhf.engine.backends.encoders import SIDES, BackendChoice, make_runner
from sparkhf.engine.forward.arrays import ArrayModel, is_mostly_linear
from sparkhf.engine.forward.injection import why_not_injected
from sparkhf.engine.forward.linear import (
    WORTHWHILE_SPEEDUP,
    ActivationObserver,
    ActivationStatistics,
    LinearFactory,
    linear_factory,
    measure_speedups,
)
from sparkhf.engine.forward.packed import why_not_packed
from sparkhf.engine.forward.padded import PaddedModel
from sparkhf.engine.model import CACHE_VERSION, LocalModel
from sparkhf.engine.runner import BatchRunner, is_out_of_memory
from sparkhf.engine.runtime import node_cache
from sparkhf.errors import UsageError, first_line

# How far a backend may be from the plain model, for each unit of the largest value. In half precision, only a gross
# fault can be told from rounding, unless there is a sound backend to compare with.
TOLERANCE = 5e-5
HALF_TOLERANCE = 0.1
# A quicker backend's rounding may be this many times that of the backend which it replaces.
ROUNDING_FACTOR = 4.0
# A call is close if its margin is under this many times the worst error seen on the probes.
CLOSE_CALL_FACTOR = 3.0
# The most of a worker's GPU memory that a model takes in half precision and in fp32 together.
MOST_FOR_WEIGHTS = 0.6


@dataclass
class Plan:
    choice: BackendChoice
    exact: BackendChoice  # for a second look, where `choice` is not in fp32
    close_margin: float = 0.0
    faster_precision: str | None = None  # a precision that would pay on this node
    warnings: list[str] = field(default_factory=list)

    @property
    def backend(self) -> str:
        return self.choice.backend

    @property
    def precision(self) -> str:
        return self.choice.precision


def plan_for(model: LocalModel, kind: "type[Planner]") -> tuple[Plan, ActivationStatistics]:
    if model.tensor_parallel.size > 1:
        # Every rank has to take part in the trials, so none can wait for another's.
        planner = kind(model)
        return model.tensor_parallel.gather(planner.plan())[0], planner.statistics

    def write(folder: Path) -> None:
        planner = kind(model)
        (folder / "plan.json").write_text(json.dumps(asdict(planner.plan())))
        save_file(planner.statistics, folder / "statistics.safetensors")

    folder = node_cache.get_or_create(f"plan{CACHE_VERSION}-{_key(model)}", write)
    stored = json.loads((folder / "plan.json").read_bytes())
    plan = Plan(BackendChoice(**stored.pop("choice")), BackendChoice(**stored.pop("exact")), **stored)
    return plan, load_file(folder / "statistics.safetensors")


def _key(model: LocalModel) -> str:
    gpu = model.device.gpu
    facts = [model.spec, platform.machine(), torch.backends.cpu.get_cpu_capability(), torch.__version__]
    facts += [version("transformers"), gpu and (gpu.name, gpu.capability, gpu.memory * model.device.share)]
    if model.task.generates:
        facts += [find_spec("ctranslate2") and version("ctranslate2")]
    if model.spec.backend == "deepspeed":
        facts += [find_spec("deepspeed") and version("deepspeed"), which("nvcc")]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


class Planner:
    def __init__(self, model: LocalModel) -> None:
        self.model = model
        self.spec = model.spec
        self.task = model.task
        self.warnings: list[str] = []
        self.statistics: ActivationStatistics = {}
        self.reads_text = self.task.columns.medium == "text"

    @cached_property
    def rows(self) -> list[Any]:
        return calibration.check_inputs(self.task)

    def make(self, choice: BackendChoice, make_linear: LinearFactory | None) -> Any:
        """A Runner, or what stands for one."""
        return make_runner(self.model, choice, make_linear)

    def plain_lines(self) -> np.ndarray:
        plain = self.model.plain
        task = self.task
        singly = PaddedModel(plain, task.reads, None) if self.reads_text else ArrayModel(plain, task)
        return BatchRunner(task, singly, 1)(self.rows)

    def trial_rows(self) -> list[Any]:
        return calibration.typical_inputs(self.task) + calibration.ambiguous_inputs(self.task)

    def tolerates(self, exact: np.ndarray, rough: np.ndarray) -> bool:
        return self.task.tolerates(exact, rough)

    @cached_property
    def expected(self) -> np.ndarray:
        if not np.isfinite(expected := self.plain_lines()).all():
            raise UsageError("The model gives NaN or infinity for ordinary input: its weights are broken.")
        return expected

    @property
    def scale(self) -> float:
        return max(1.0, np.abs(self.expected).max())

    def plan(self) -> Plan:
        asked = self.spec.precision
        (possible, worthwhile) = self.precisions()
        if asked not in ("exact", "fp32", "fast", *possible):
            what = self.model.device.gpu.name if self.model.device.gpu else "This CPU"
            raise UsageError(f'{what} cannot run {asked} with this torch and backend. Try the precision "fast".')
        exact = self.exact_way()
        if asked in ("exact", "fp32"):
            return Plan(self.best(exact, "fp32"), exact, 0.0, next(iter(worthwhile), None), self.warnings)
        if "int8" in (worthwhile if asked == "fast" else [asked]):
            self._observe(exact)
        if asked != "fast":
            return Plan(self.best(exact, asked), exact, warnings=self.warnings)

        if not self.task.has_fast:
            self.warnings.append(f'"fast" is fp32 for {self.task.name}. A lower precision can be named outright.')
        rows = self.trial_rows() if worthwhile else []
        expected = self._runner(exact)(rows) if rows else np.empty(0)
        for precision in worthwhile:
            before = list(self.warnings)
            choice = self.best(exact, precision)
            rough = self._runner(choice)(rows)
            if self.tolerates(expected, rough):
                margin = CLOSE_CALL_FACTOR * float(self.task.margin_errors(expected, rough).max())
                return Plan(choice, exact, margin, warnings=self.warnings)
            self.warnings = [*before, f'"fast" does not use {precision}: it moves this model\'s answers too far.']
        return Plan(self.best(exact, "fp32"), exact, warnings=self.warnings)

    def precisions(self) -> tuple[list[str], list[str]]:
        """The lower precisions that can run here, and those that pay, the best first."""
        if self.model.device.gpu:
            return (halves := self.model.device.half_precisions), halves if self.task.has_fast else []
        gains = self.model.tensor_parallel.gather(measure_speedups())[0]
        possible = [name for name in gains if self.spec.backend != "deepspeed" or name != "int8"]
        may_pay = self.task.has_fast and (self.reads_text or is_mostly_linear(self.model.plain))
        trusted = [
            name for name in possible if name != "int8" or self.task.has_fast_int8 or self.model.trained_statistics
        ]
        return possible, [name for name in trusted if may_pay and gains[name] >= WORTHWHILE_SPEEDUP]

    def _observe(self, exact: BackendChoice) -> None:
        observer = ActivationObserver()
        self.make(replace(exact, precision="int8"), observer)(calibration.typical_inputs(self.task))
        trained = self.model.trained_statistics
        self.statistics = {name: trained.get(name, seen) for name, seen in observer.statistics().items()}

    def exact_way(self) -> BackendChoice:
        """The first of sparkhf's own backends that gives the plain model's answers."""
        on_cpu = self.second_look_on_cpu
        if self.spec.backend in ("auto", "packed") and not why_not_packed(self.model.parts.config):
            choice = BackendChoice("packed", on_cpu=on_cpu)
            if not (problem := self.problem(choice, TOLERANCE * self.scale)):
                return choice
            if self.spec.backend == "packed":
                raise UsageError(f'The backend "packed" cannot be used: {problem}. Leave "backend" at "auto".')
            self.warnings.append(f"The packed encoder is not used: {problem}.")
        if not self.reads_text:
            return BackendChoice("equal-shapes", on_cpu=on_cpu)
        for name, side in SIDES.items():
            choice = BackendChoice(name, side=side, on_cpu=on_cpu)
            if not (problem := self.problem(choice, TOLERANCE * self.scale)):
                return choice
        raise UsageError(f"The model cannot be run in batches, even of equally long rows: {problem}.")

    @property
    def second_look_on_cpu(self) -> bool:
        return self.model.tensor_parallel.size > 1 or (
            self.spec.precision not in ("exact", "fp32") and not self._fits_twice()
        )

    def _fits_twice(self) -> bool:
        device = self.model.device
        weights = sum(weight.numel() for weight in self.model.plain.parameters())
        return device.gpu is None or weights * (4 + 2) <= MOST_FOR_WEIGHTS * device.gpu.memory * device.share

    def best(self, exact: BackendChoice, precision: str) -> BackendChoice:
        choice = replace(exact, precision=precision, on_cpu=False)
        if self.spec.backend == "deepspeed":
            return self.through_deepspeed(replace(choice, backend="deepspeed"))
        gpu = self.model.device.gpu
        varlen = replace(choice, backend="packed-varlen")
        has_flash = gpu and gpu.capability >= 8 and precision != "fp32" and variable_length_attention()
        if choice.backend == "packed" and has_flash:
            if not (problem := self.problem(varlen, self._limit(choice))):
                return varlen
            self.warnings.append(f"Variable-length attention is not used: {problem}.")
        return choice

    def through_deepspeed(self, choice: BackendChoice, may_inject: bool = True) -> BackendChoice:
        if problem := self.problem(choice, (TOLERANCE if choice.precision == "fp32" else HALF_TOLERANCE) * self.scale):
            if (ranks := self.model.tensor_parallel.size) > 1:
                raise UsageError(
                    f'DeepSpeed cannot slice this model over {ranks} ranks, so leave out "tensor_parallel". In '
                    f"{choice.precision}, {problem}."
                )
            raise UsageError(f"DeepSpeed cannot run this model in {choice.precision}: {problem}.")
        if self.spec.kernel_inject is False or self.model.tensor_parallel.size > 1:
            return choice
        injected = replace(choice, backend="deepspeed-injected")
        problem = why_not_injected(self.model) if may_inject else "sparkhf does not generate with its kernels"
        if not (problem := problem or self.problem(injected, self._limit(choice))):
            return injected
        if self.spec.kernel_inject:
            raise UsageError(f'"kernel_inject" is true, but kernel injection cannot be used: {problem}.')
        self.warnings.append(f"DeepSpeed runs the model without kernel injection: {problem}.")
        return choice

    def _limit(self, sound: BackendChoice) -> float:
        return max(TOLERANCE * self.scale, ROUNDING_FACTOR * self._difference(sound))

    def problem(self, choice: BackendChoice, limit: float) -> str | None:
        try:
            difference = self._difference(choice)
        except UsageError:
            raise
        except Exception as error:
            # A lack of memory may pass, and must not be stored as the node's plan.
            if is_out_of_memory(error):
                raise
            return f"it fails on this model ({first_line(error)})"
        return None if difference <= limit else f"it differs from the plain model by {difference:.2g}"

    def _difference(self, choice: BackendChoice) -> float:
        differences = np.abs(self._runner(choice)(self.rows) - self.expected).max(axis=1)
        if choice.precision == "fp16" and (finite := np.isfinite(differences)).any():
            differences = differences[finite]  # rows that overflow get a second look
        return float(differences.max())

    def _runner(self, choice: BackendChoice) -> BatchRunner:
        return self.make(choice, linear_factory(choice.precision, self.statistics))
