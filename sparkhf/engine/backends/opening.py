"""What the backends that run in torch share when they open a model. Unlike them, this module imports torch at once."""

from typing import Any

import torch

from sparkhf.engine.forward.kernel_support import kernel_support
from sparkhf.engine.forward.linear import HALF_DTYPES, LinearFactory, TorchLinears, measure_speedups, onednn_is_faster
from sparkhf.engine.forward.padded import copy_to_device, replace_linears
from sparkhf.engine.forward.widened import SharedLinears
from sparkhf.engine.model import LocalModel
from sparkhf.engine.plan import BackendChoice
from sparkhf.engine.runner import BatchRunner, ForwardPass, token_budget

# The kernels cut a batch into blocks that fit the cache, so a larger one only spreads the cost of each call.
KERNEL_TOKENS_PER_THREAD = 1920


def dtype_of(choice: BackendChoice) -> torch.dtype:
    """Returns the dtype of the activations, for a backend that keeps the whole model in one."""
    return HALF_DTYPES.get(choice.precision, torch.float32)


def gpu_half_type(model: LocalModel, choice: BackendChoice) -> torch.dtype | None:
    """Returns the half-precision dtype that a GPU runs in. On a CPU it is None, as only linear layers change there."""
    return HALF_DTYPES.get(choice.precision) if choice.device(model.device).gpu else None


def suits_kernels(model: LocalModel) -> bool:
    """Returns whether sparkhf's kernels may run the model's task.

    Generation stays with torch's operators, which share even a decode step of a few tokens among threads.
    """
    return not model.task.generates


def kernel_target(model: LocalModel, choice: BackendChoice) -> Any:
    """Returns the CPU that sparkhf's kernels are compiled for, or None if torch's operators run this choice."""
    return kernel_support().target if choice.precision == "int8" and suits_kernels(model) else None


def linears_for(model: LocalModel, choice: BackendChoice, make_linear: LinearFactory | None) -> LinearFactory | None:
    """Returns what makes the model's linear layers, or None to keep torch's own."""
    if model.half_type:
        # On a CPU without instructions for the half type, fp32 is both quicker and more precise.
        is_half = choice.precision in HALF_DTYPES
        return SharedLinears(is_half and (bool(model.device.gpu) or measure_speedups().get(choice.precision, 0) > 1))
    if isinstance(make_linear, TorchLinears) and (target := kernel_target(model, choice)):
        from sparkhf.engine.forward.compiled import CompiledLinears

        return CompiledLinears(target, make_linear, keeps_7_bits=bool(model.trained_statistics))
    if choice.precision != "fp32" and make_linear:
        return make_linear
    if model.task.generates:
        # A decode step has few tokens, so it gains by weights that are laid out in advance.
        return TorchLinears("fp32", {}, prepacks=True)
    on_cpu = choice.device(model.device).gpu is None
    return TorchLinears("fp32", {}) if on_cpu and onednn_is_faster() else None


def transformers_model(model: LocalModel, choice: BackendChoice, make_linear: LinearFactory | None) -> Any:
    """Returns the transformers model on the chosen device, at the chosen precision. `model.plain` stays as it is."""
    device = choice.device(model.device)
    if model.half_type and choice.precision == "fp32":
        return model.plain
    if device.gpu and not model.half_type:
        return copy_to_device(model.plain, device.torch_device, gpu_half_type(model, choice))
    make_linear = linears_for(model, choice, make_linear)
    return replace_linears(model.plain, make_linear, with_head=bool(model.half_type)) if make_linear else model.plain


def batch_runner(model: LocalModel, choice: BackendChoice, forward_pass: ForwardPass) -> BatchRunner:
    """Returns a runner whose batches suit the memory that is free, now that the model is on its device."""
    budget = token_budget(choice.device(model.device), model.parts.config, choice.precision)
    if kernel_target(model, choice):
        budget = KERNEL_TOKENS_PER_THREAD * torch.get_num_threads()
    return BatchRunner(model.task, forward_pass, budget)
