"""Opens a model on a worker, through the backend that its spec names or through the one that the node's plan has."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from sparkhf.compat import true_fp32
from sparkhf.engine.backends import BACKENDS
from sparkhf.engine.backends.base import PlannedBackend, Runner
from sparkhf.engine.model import LocalModel, TensorParallelGroup
from sparkhf.engine.plan import BackendChoice, Plan
from sparkhf.engine.runtime.devices import Device
from sparkhf.engine.single_copy import choose_half_type
from sparkhf.engine.spec import ModelSpec
from sparkhf.errors import UsageError, first_line
from sparkhf.tasks import task_named
from sparkhf.tasks.base import Task
from sparkhf.tasks.parts import ModelParts


@dataclass(frozen=True)
class LoadedModel:
    """A model that is ready to run. `exact_runner` is the `runner` itself, unless that has a lower precision."""

    task: Task
    plan: Plan
    runner: Runner
    exact_runner: Runner


def load(folder: Path, spec: ModelSpec, device: Device, tensor_parallel: TensorParallelGroup) -> LoadedModel:
    """Opens the model whose files are in `folder`. The folder is empty if the backend needs no files."""
    backend = BACKENDS.get(spec.backend)
    parts = ModelParts(folder, spec.trust_remote_code)
    task_class = task_named(spec.task).class_for(parts)
    options = task_class.Options(**spec.options)
    if backend is None:
        task = task_class(parts, options, spec.max_length)
    else:
        task = backend.open_task(task_class, parts, options, spec.max_length)
    model = LocalModel(parts, task, spec, device, tensor_parallel)
    if backend is None or isinstance(backend, PlannedBackend):
        return _load_in_least_memory(model)
    choice = BackendChoice(backend.name, backend.precision)
    runner = backend.open(model, choice)
    return LoadedModel(task, Plan(choice, exact=choice), runner, exact_runner=runner)


class _LazyRunner:
    """A runner that is opened when it is first given a row."""

    def __init__(self, open_runner: Callable[[], Runner]) -> None:
        self._open_runner = cache(open_runner)

    def start(self, model_inputs: Sequence[Any]) -> Callable[[], list[np.ndarray]]:
        return self._open_runner().start(model_inputs)


def _load_in_least_memory(model: LocalModel) -> LoadedModel:
    """Loads a large model once, in a 16-bit type. A small one, and one whose code fails that way, is loaded in fp32."""
    from sparkhf.engine.planner import NO_BACKEND
    from sparkhf.engine.runner import is_out_of_memory

    half_type = choose_half_type(model)
    if half_type is None:
        return _load_as_planned(model)
    try:
        return _load_as_planned(replace(model, half_type=half_type))
    except (RuntimeError, TypeError, AttributeError, UsageError) as error:
        is_another_mistake = isinstance(error, UsageError) and not str(error).startswith(NO_BACKEND)
        if is_another_mistake or is_out_of_memory(error):
            raise
        warning = f"The model is loaded in fp32, since it fails with its weights in {half_type}: {first_line(error)}"
    gc.collect()
    loaded = _load_as_planned(model)
    loaded.plan.warnings.append(warning)
    return loaded


def _load_as_planned(model: LocalModel) -> LoadedModel:
    from sparkhf.engine.forward.linear import TorchLinears
    from sparkhf.engine.planner import plan_for
    from sparkhf.engine.runner import is_out_of_memory

    try:
        with true_fp32():
            plan, statistics = plan_for(model)
        # The fp32 copy is opened first, so that the other's batches are sized by the memory that is left.
        exact_runner = None if plan.precision == "fp32" else _open_exact(model, plan)
        runner = BACKENDS[plan.backend].open(model, plan.choice, TorchLinears(plan.precision, statistics))
    except RuntimeError as error:
        if model.device.gpu and is_out_of_memory(error):
            raise UsageError(
                f'The model does not fit in the free memory of the {model.device.gpu.name}. Try the precision "fast", '
                'fewer tasks on each GPU, or "tensor_parallel".'
            ) from error
        raise
    return LoadedModel(model.task, plan, runner, exact_runner or runner)


def _open_exact(model: LocalModel, plan: Plan) -> Runner:
    """Returns what runs rows again in fp32. Generated text has no close calls, so most jobs never need it for that."""
    open_runner = partial(BACKENDS[plan.exact.backend].open, model, plan.exact)
    writes_text = model.task.generates and not model.task.labels
    return _LazyRunner(open_runner) if writes_text else open_runner()
