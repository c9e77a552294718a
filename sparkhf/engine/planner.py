"""Chooses, once on each node, the backend and precision that run a model, by trying them against the plain model."""

import gc
import hashlib
import json
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from sparkhf.engine import calibration
from sparkhf.engine.backends import BACKENDS
from sparkhf.engine.backends.base import PlannedBackend
from sparkhf.engine.backends.opening import suits_kernels
from sparkhf.engine.backends.padded import open_reference
from sparkhf.engine.fingerprints import EXACT_PRECISIONS
from sparkhf.engine.forward.arrays import is_mostly_linear
from sparkhf.engine.forward.kernel_support import kernel_support
from sparkhf.engine.forward.linear import (
    HALF_DTYPES,
    WORTHWHILE_SPEEDUP,
    ActivationObserver,
    ActivationStatistics,
    TorchLinears,
    measure_speedups,
)
from sparkhf.engine.model import CACHE_VERSION, LocalModel
from sparkhf.engine.plan import BackendChoice, Plan
from sparkhf.engine.runner import is_out_of_memory
from sparkhf.engine.runtime import node_cache
from sparkhf.engine.runtime.resident_memory import release_free_memory
from sparkhf.errors import UsageError, first_line

# How far a backend's values may be from the plain model's, relative to the largest of those.
FP32_TOLERANCE = 5e-5
# At a lower precision, only a gross fault can be told from rounding.
LOW_PRECISION_TOLERANCE = 0.1
# A backend that only swaps a kernel may have this many times the rounding error of the backend that it replaces.
ROUNDING_FACTOR = 4.0
# A row is a close call if its margin is under this many times the worst error on the calibration rows.
CLOSE_CALL_FACTOR = 3.0
# The share of a worker's GPU memory that the model's two copies, in half precision and in fp32, may take.
MAX_WEIGHT_SHARE = 0.6
NO_BACKEND = "No backend can run the model"
# Code that does not fit a model fails with one of these errors, and does so every time. Any other may be the machine's.
LASTING_ERRORS = (ValueError, TypeError, LookupError, AttributeError, AssertionError, NotImplementedError)


class _ProvisionalPlan(Exception):
    """A plan that does without a backend whose failure may pass. This worker follows it, and the next plans anew."""

    def __init__(self, plan: Plan, statistics: ActivationStatistics) -> None:
        # The message leaves out the plan's warnings, or the node's cache would take this for the failure they quote.
        super().__init__("This plan is not kept.")
        self.plan = plan
        self.statistics = statistics


def plan_for(model: LocalModel) -> tuple[Plan, ActivationStatistics]:
    """Returns the node's plan for the model, and the activation statistics for int8. The first worker makes both."""
    if model.tensor_parallel.size > 1:
        # Every rank has to take part in the trials, so none can wait for another's plan. All then follow rank 0's.
        planner = Planner(model)
        return model.tensor_parallel.gather(planner.plan())[0], planner.statistics

    name = f"plan{CACHE_VERSION}-{_cache_key(model)}"
    plan, statistics = _get_or_make_plan(model, name)
    # A node that was busy may have timed int8 as no faster than fp32, so that verdict is never taken on trust.
    if plan.timed_int8_as_slow and measure_speedups().get("int8", 0) >= WORTHWHILE_SPEEDUP:
        return _get_or_make_plan(model, f"{name}-int8")
    return plan, statistics


def _get_or_make_plan(model: LocalModel, name: str) -> tuple[Plan, ActivationStatistics]:
    """Returns the plan that the node's cache has under that name. If it has none, the plan is made now."""

    def write(folder: Path) -> None:
        planner = Planner(model)
        plan = planner.plan()
        if planner.met_passing_failure:
            raise _ProvisionalPlan(plan, planner.statistics)
        (folder / "plan.json").write_text(json.dumps(asdict(plan)))
        save_file(planner.statistics, folder / "statistics.safetensors")

    try:
        folder = node_cache.get_or_create(name, write)
    except _ProvisionalPlan as provisional:
        return provisional.plan, provisional.statistics
    stored = json.loads((folder / "plan.json").read_bytes())
    plan = Plan(BackendChoice(**stored.pop("choice")), BackendChoice(**stored.pop("exact")), **stored)
    return plan, load_file(folder / "statistics.safetensors")


def quick_cpu_precisions() -> list[str]:
    """Returns the lower precisions that pay on this node's CPU, the fastest first. The first worker times them."""

    def write(folder: Path) -> None:
        (folder / "speedups.json").write_text(json.dumps(measure_speedups()))

    facts = [platform.machine(), torch.backends.cpu.get_cpu_capability(), torch.__version__]
    key = hashlib.sha256(repr(facts).encode()).hexdigest()
    folder = node_cache.get_or_create(f"speedups{CACHE_VERSION}-{key}", write)
    return _select_quick(json.loads((folder / "speedups.json").read_bytes()))


def _select_quick(speedups: dict[str, float]) -> list[str]:
    return [precision for precision, speedup in speedups.items() if speedup >= WORTHWHILE_SPEEDUP]


def _planned_backends() -> list[PlannedBackend]:
    return [backend for backend in BACKENDS.values() if isinstance(backend, PlannedBackend)]


def _may_use_kernels(model: LocalModel) -> bool:
    return model.spec.precision in ("fast", "int8") and model.device.gpu is None and suits_kernels(model)


def _cache_key(model: LocalModel) -> str:
    """Returns a hash of all that a plan depends on: the model's settings, the hardware, and the libraries."""
    gpu = model.device.gpu
    facts = [
        model.spec,
        model.half_type,
        platform.machine(),
        torch.backends.cpu.get_cpu_capability(),
        gpu and (gpu.name, gpu.capability, gpu.memory * model.device.share),
        torch.__version__,
        version("transformers"),
        _may_use_kernels(model) and kernel_support(),
        *(fact for backend in _planned_backends() for fact in backend.environment(model)),
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


class Planner:
    """Makes one model's plan. It runs the backends on the calibration rows, and never on users' rows.

    After `plan`, `statistics` has what int8 needs, if int8 was tried. `met_passing_failure` says whether a backend
    failed in a way that may not last, such as for a lack of memory, disk space or threads.
    """

    def __init__(self, model: LocalModel) -> None:
        self.model = model
        self.task = model.task
        self.warnings: list[str] = []
        self.statistics: ActivationStatistics = {}
        self.met_passing_failure = False

    def plan(self) -> Plan:
        asked = self.model.spec.precision
        if asked in EXACT_PRECISIONS:
            exact = self._first_correct_choice()
            self._warn_of_unused_weights()
            fastest = self._fastest_choice(exact, "fp32")
            return Plan(fastest, exact, tip_precisions=self._tip_precisions(), warnings=self.warnings)
        possible, worthwhile = self._lower_precisions()
        if asked not in ("fast", *possible):
            hardware = self.model.device.gpu.name if self.model.device.gpu else "This CPU"
            raise UsageError(f'{hardware} cannot run {asked} with this torch and backend. Try the precision "fast".')
        exact = self._first_correct_choice()
        self._warn_of_unused_weights()
        if "int8" in (worthwhile if asked == "fast" else [asked]):
            self._observe_activations(exact)
            if _may_use_kernels(self.model) and (problem := kernel_support().problem):
                self.warnings.append(f"int8 is slower here, since sparkhf's own kernels cannot be used: {problem}.")
        if asked == "fast":
            plan = self._plan_fast(exact, worthwhile)
            may_use_int8 = self.task.has_fast and self.task.has_fast_int8 and "int8" in possible
            return replace(plan, timed_int8_as_slow=may_use_int8 and not worthwhile)
        if asked == "int8" and self.task.columns.medium == "audio":
            self.warnings.append(
                "int8 is calibrated on tones and not on speech, and can garble every transcript, as it does "
                'whisper-tiny\'s. Use the precision "exact", or compare the two on a sample.'
            )
        choice = self._fastest_choice(exact, asked)
        if asked in HALF_DTYPES and self._try_precision(choice, self._check_inputs) is None:
            choice = self._fastest_choice(exact, "fp32")
        return Plan(choice, exact, warnings=self.warnings)

    def _try_precision(self, choice: BackendChoice, model_inputs: list[Any]) -> np.ndarray | None:
        """Returns the values of a choice at a lower precision. If the model fails, it warns and returns None."""
        values = None

        def run() -> None:
            nonlocal values
            values = self._open(choice)(model_inputs)

        if problem := self._run_check(run):
            self.warnings.append(f"{choice.precision} is not used: {problem}.")
        return values

    def _warn_of_unused_weights(self) -> None:
        if unused_weights := self.model.unused_weights:
            self.warnings.append(
                f"transformers {version('transformers')} has no place for {len(unused_weights)} of the weights in the "
                f"model's layers, such as {unused_weights[0]}. The model may need another version, or its own code."
            )

    def _plan_fast(self, exact: BackendChoice, precisions: list[str]) -> Plan:
        """Returns a plan with the first of the `precisions` that keeps the task's answers, or else with fp32."""
        if not self.task.has_fast:
            self.warnings.append(f'"fast" is fp32 for {self.task.name}. A lower precision can be named outright.')
        model_inputs = self._precision_inputs() if precisions else []
        exact_values = self._open(exact)(model_inputs) if model_inputs else np.empty(0)
        for precision in precisions:
            release_free_memory()
            earlier_warnings = list(self.warnings)
            choice = self._fastest_choice(exact, precision)
            values = self._try_precision(choice, model_inputs)
            if values is None:
                continue
            if self.task.tolerates(exact_values, values):
                worst_error = float(self.task.margin_errors(exact_values, values).max())
                return Plan(choice, exact, close_margin=CLOSE_CALL_FACTOR * worst_error, warnings=self.warnings)
            self.warnings = [
                *earlier_warnings,
                f'"fast" does not use {precision}: it moves this model\'s answers too far.',
            ]
        return Plan(self._fastest_choice(exact, "fp32"), exact, warnings=self.warnings)

    def _precision_inputs(self) -> list[Any]:
        """Returns the inputs on which a lower precision must keep the answers."""
        typical = calibration.typical_inputs(self.task)
        return typical if self.task.generates else typical + calibration.ambiguous_inputs(self.task)

    def _lower_precisions(self) -> tuple[list[str], list[str]]:
        """Returns the lower precisions that can run here, and those of them that "fast" may try, the fastest first."""
        if self.model.device.gpu:
            possible = quick = self.model.device.half_precisions
        else:
            speedups = self.model.tensor_parallel.gather(measure_speedups())[0]
            possible = list(speedups)
            quick = _select_quick(speedups)
        possible = self._filter_by_backend(possible)
        return possible, self._filter_by_model([precision for precision in quick if precision in possible])

    def _tip_precisions(self) -> list[str]:
        """Returns the lower precisions that "fast" would try if they are quick here. It times none of them."""
        precisions = self.model.device.half_precisions if self.model.device.gpu else ["int8", *HALF_DTYPES]
        return self._filter_by_model(self._filter_by_backend(precisions))

    def _filter_by_backend(self, precisions: list[str]) -> list[str]:
        """Returns those of the precisions that the requested backend, if any, can run with the weights that it gets."""
        if self.model.half_type:
            return [precision for precision in precisions if precision == self.model.half_type]
        requested = BACKENDS.get(self.model.spec.backend)
        if isinstance(requested, PlannedBackend):
            return requested.filter_precisions(self.model, precisions)
        return precisions

    def _filter_by_model(self, precisions: list[str]) -> list[str]:
        """Returns those of the precisions that "fast" may try for this task and model."""
        if not self.task.has_fast:
            return []
        if self.model.device.gpu:
            return precisions
        # A CPU lowers only the precision of linear layers, which are a small part of a convolutional network.
        if self.task.columns.medium != "text" and not is_mostly_linear(self.model.plain):
            return []
        trusts_int8 = self.task.has_fast_int8 or bool(self.model.trained_statistics)
        return [precision for precision in precisions if precision != "int8" or trusts_int8]

    def _observe_activations(self, exact: BackendChoice) -> None:
        """Records the inputs of each linear layer, for int8. What quantization-aware training saved comes first."""
        observer = ActivationObserver()
        runner: Any = BACKENDS[exact.backend].open(self.model, replace(exact, precision="int8"), observer)
        runner(calibration.typical_inputs(self.task))
        release_free_memory()
        trained = self.model.trained_statistics
        self.statistics = {name: trained.get(name, observed) for name, observed in observer.statistics().items()}

    def _first_correct_choice(self) -> BackendChoice:
        """Returns the first candidate that gives the plain model's values in fp32."""
        on_cpu = self._rescores_on_cpu()
        problem = None
        for backend in _planned_backends():
            if not backend.is_candidate(self.model):
                continue
            choice = BackendChoice(backend.name, side=backend.side, on_cpu=on_cpu)
            if not backend.is_checked:
                return choice
            self._prepare_check(backend)
            problem = self._why_incorrect(choice, self._tolerance("fp32"))
            if problem is None:
                return choice
            self._report_failure(backend, choice, problem)
        raise UsageError(f"{NO_BACKEND}, even in batches of equally long rows: {problem}.")

    def _prepare_check(self, backend: PlannedBackend) -> None:
        """Has the backend convert its weights while the plain model runs, and then frees what neither needs."""
        # The plain model is loaded before the thread starts, so that both threads find the one copy.
        self.model.plain  # noqa: B018
        # The conversion stays in this thread, since glibc would keep the memory that it frees in any other.
        with ThreadPoolExecutor(max_workers=1) as pool:
            reference_run = pool.submit(lambda: self._expected)
            # If the conversion fails, it fails again when the backend is opened, and is reported then.
            with suppress(Exception):
                backend.convert_weights(self.model)
            reference_run.result()
        if self.model.unload_plain():
            vars(self).pop("_reference", None)
            # The model has cycles, and a worker loads it with the collector paused. Its weights would stay mapped.
            gc.collect()
            release_free_memory()

    def _rescores_on_cpu(self) -> bool:
        """Returns whether the fp32 copy of the model, which scores close calls again, must stay off the GPU."""
        if self.model.tensor_parallel.size > 1:
            return True
        device = self.model.device
        if self.model.spec.precision in EXACT_PRECISIONS or device.gpu is None or self.model.half_type:
            return False
        weights = sum(weight.numel() for weight in self.model.plain.parameters())
        bytes_of_both_copies = weights * (4 + 2)
        return bytes_of_both_copies > MAX_WEIGHT_SHARE * device.gpu.memory * device.share

    def _fastest_choice(self, exact: BackendChoice, precision: str) -> BackendChoice:
        """Returns the `exact` choice at that precision, or what accelerates it and passes the checks."""
        choice = replace(exact, precision=precision, on_cpu=False)
        current = BACKENDS[choice.backend]
        assert isinstance(current, PlannedBackend)
        for backend in _planned_backends():
            if not backend.accelerates(self.model, current, precision):
                continue
            candidate = replace(choice, backend=backend.name)
            if problem := self._why_no_replacement(backend, candidate, replaced=choice):
                self._report_failure(backend, candidate, problem)
            else:
                choice = candidate
                current = backend
        return choice

    def _why_no_replacement(
        self, backend: PlannedBackend, candidate: BackendChoice, replaced: BackendChoice
    ) -> str | None:
        if reason := backend.why_unavailable(self.model):
            return reason
        if backend.is_checked:
            if backend.rounds_like_replaced:
                tolerance = max(self._tolerance("fp32"), ROUNDING_FACTOR * self._difference(replaced))
            else:
                tolerance = self._tolerance(candidate.precision)
            if problem := self._why_incorrect(candidate, tolerance):
                return problem
        return self._run_check(lambda: backend.why_results_differ(self.model, self._check_inputs, self._reference))

    def _report_failure(self, backend: PlannedBackend, choice: BackendChoice, problem: str) -> None:
        if warning := backend.report_failure(self.model, choice, problem):
            self.warnings.append(warning)

    def _why_incorrect(self, choice: BackendChoice, tolerance: float) -> str | None:
        """Runs the choice, and returns how it failed or how far it is from the plain model. None means it passed."""

        def compare() -> str | None:
            difference = self._difference(choice)
            return None if difference <= tolerance else f"it differs from the plain model by {difference:.2g}"

        return self._run_check(compare)

    def _run_check(self, check: Callable[[], str | None]) -> str | None:
        """Returns the problem that the check finds in a backend. An error that it raises is such a problem too."""
        try:
            return check()
        except UsageError:
            raise
        except Exception as error:
            # No other backend needs less memory, so the Spark task fails and is tried again.
            if is_out_of_memory(error):
                raise
            self.met_passing_failure |= not isinstance(error, LASTING_ERRORS)
            return f"it fails on this model ({first_line(error)})"

    def _difference(self, choice: BackendChoice) -> float:
        """Returns the greatest difference between the choice's values and the plain model's."""
        differences = np.abs(self._open(choice)(self._check_inputs) - self._expected).max(axis=1)
        is_finite = np.isfinite(differences)
        if choice.precision == "fp16" and is_finite.any():
            differences = differences[is_finite]  # The scorer runs a row that overflows again in fp32.
        return float(differences.max())

    def _tolerance(self, precision: str) -> float:
        relative = FP32_TOLERANCE if precision == "fp32" else LOW_PRECISION_TOLERANCE
        return relative * max(1.0, np.abs(self._expected).max())

    def _open(self, choice: BackendChoice) -> Any:
        return BACKENDS[choice.backend].open(self.model, choice, TorchLinears(choice.precision, self.statistics))

    @cached_property
    def _check_inputs(self) -> list[Any]:
        return calibration.correctness_inputs(self.task)

    @cached_property
    def _reference(self) -> Any:
        return open_reference(self.model)

    @cached_property
    def _expected(self) -> np.ndarray:
        """The plain model's values for the inputs that backends are checked on."""
        values = self._reference(self._check_inputs)
        if not np.isfinite(values).all():
            raise UsageError("The model gives NaN or infinity for ordinary input: its weights are broken.")
        return values
