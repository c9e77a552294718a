"""Opens a model on a worker, through the backend that its spec names or through the one that the node's plan has."""

from dataclasses import dataclass
from pathlib import Path

from sparkhf.engine.backends import BACKENDS
from sparkhf.engine.backends.base import PlannedBackend, Runner
from sparkhf.engine.model import LocalModel, TensorParallelGroup
from sparkhf.engine.plan import BackendChoice, Plan
from sparkhf.engine.runtime.devices import Device
from sparkhf.engine.spec import ModelSpec
from sparkhf.errors import UsageError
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
    task_class = task_named(spec.task)
    options = task_class.Options(**spec.options)
    if backend is None:
        task = task_class(parts, options, spec.max_length)
    else:
        task = backend.open_task(task_class, parts, options, spec.max_length)
    model = LocalModel(parts, task, spec, device, tensor_parallel)
    if backend is None or isinstance(backend, PlannedBackend):
        return _load_as_planned(model)
    choice = BackendChoice(backend.name, backend.precision)
    runner = backend.open(model, choice)
    return LoadedModel(task, Plan(choice, exact=choice), runner, exact_runner=runner)


def _load_as_planned(model: LocalModel) -> LoadedModel:
    from sparkhf.engine.forward.linear import TorchLinears
    from sparkhf.engine.planner import plan_for
    from sparkhf.engine.runner import is_out_of_memory

    try:
        plan, statistics = plan_for(model)
        # The fp32 copy is opened first, so that the other's batches are sized by the memory that is left.
        exact_runner = None if plan.precision == "fp32" else BACKENDS[plan.exact.backend].open(model, plan.exact)
        runner = BACKENDS[plan.backend].open(model, plan.choice, TorchLinears(plan.precision, statistics))
    except RuntimeError as error:
        if model.device.gpu and is_out_of_memory(error):
            raise UsageError(
                f'The model does not fit in the free memory of the {model.device.gpu.name}. Try the precision "fast", '
                'fewer tasks on each GPU, or "tensor_parallel".'
            ) from error
        raise
    return LoadedModel(model.task, plan, runner, exact_runner or runner)
