"""The ways to run a model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from sparkhf.engine.forward.arrays import ArrayModel, use_channels_last
from sparkhf.engine.forward.attention import AttentionLayout, EqualRuns, PaddedGroups, VariableLengths
from sparkhf.engine.forward.deepspeed_engine import DeepSpeedModel
from sparkhf.engine.forward.injection import InjectedModel
from sparkhf.engine.forward.linear import HALF_TYPES, LinearFactory, linear_factory, onednn_is_faster
from sparkhf.engine.forward.packed import PackedEncoder
from sparkhf.engine.forward.packed_vit import PackedVit
from sparkhf.engine.forward.padded import PaddedModel, PaddingSide, copy_to_device, replace_linears
from sparkhf.engine.model import LocalModel
from sparkhf.engine.runner import BatchRunner, ForwardPass, token_budget
from sparkhf.engine.runtime.devices import CPU, Device

SIDES: dict[str, PaddingSide] = {"padded": "right", "padded-left": "left", "equal-lengths": None}


@dataclass(frozen=True)
class BackendChoice:
    backend: str
    precision: str = "fp32"
    side: PaddingSide = "right"
    on_cpu: bool = False  # although the process has a GPU

    def device(self, model: LocalModel) -> Device:
        return CPU if self.on_cpu else model.device

    @property
    def dtype(self) -> torch.dtype:
        return HALF_TYPES.get(self.precision, torch.float32)


# On a CPU, a lower precision is a matter of the linear layers alone, which the MakeLinear makes.
def _packed(
    model: LocalModel, choice: BackendChoice, make: LinearFactory | None, layout: type[AttentionLayout] = PaddedGroups
) -> ForwardPass:
    device = choice.device(model)
    config = model.parts.config
    reads = model.task.reads
    encoder = PackedVit if config.model_type == "vit" else PackedEncoder
    if device.gpu is None:
        return encoder(config, model.packed, reads, EqualRuns, device.torch_device, make_linear=make)
    return encoder(config, model.packed, reads, layout, device.torch_device, choice.dtype)


def _padded(model: LocalModel, choice: BackendChoice, make: LinearFactory | None) -> ForwardPass:
    device = choice.device(model)
    half = HALF_TYPES.get(choice.precision)
    if device.gpu is None:
        return PaddedModel(replace_linears(model.plain, make) if make else model.plain, model.task.reads, choice.side)
    return PaddedModel(copy_to_device(model.plain, device.torch_device, half), model.task.reads, choice.side, half)


def _arrays(model: LocalModel, choice: BackendChoice, make: LinearFactory | None) -> ForwardPass:
    device = choice.device(model)
    half = HALF_TYPES.get(choice.precision)
    plain = use_channels_last(model.plain)
    if device.gpu is None:
        return ArrayModel(replace_linears(plain, make) if make else plain, model.task)
    return ArrayModel(copy_to_device(plain, device.torch_device, half), model.task, half)


BACKENDS: dict[str, Callable[[LocalModel, BackendChoice, LinearFactory | None], ForwardPass]] = {
    "packed": _packed,
    "packed-varlen": partial(_packed, layout=VariableLengths),
    **dict.fromkeys(SIDES, _padded),
    "equal-shapes": _arrays,
    "deepspeed": lambda model, choice, make: DeepSpeedModel(model, choice.side, choice.dtype),
    "deepspeed-injected": lambda model, choice, make: InjectedModel(model, choice.side, choice.dtype),
}


def make_runner(model: LocalModel, choice: BackendChoice, make_linear: LinearFactory | None = None) -> BatchRunner:
    if choice.precision == "fp32":
        make_linear = linear_factory("fp32", {}) if choice.device(model).gpu is None and onednn_is_faster() else None
    backend = BACKENDS[choice.backend](model, choice, make_linear)
    budget = token_budget(choice.device(model), model.parts.config, choice.precision)
    if model.tensor_parallel.size > 1 and choice.backend == "deepspeed":
        return BatchRunner(model.task, backend, min(model.tensor_parallel.gather(budget)), may_shrink=False)
    return BatchRunner(model.task, backend, budget)
