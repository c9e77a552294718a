"""The ways to run a model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from sparkhf.engine.forward.arrays import ArrayModel, for_convolutions
from sparkhf.engine.forward.attention import EqualRuns, Layout, PaddedGroups, VariableLengths
from sparkhf.engine.forward.deepspeed_engine import DeepSpeedModel
from sparkhf.engine.forward.injection import InjectedModel
from sparkhf.engine.forward.linear import HALF_TYPES, MakeLinear, linear_maker, onednn_is_quicker
from sparkhf.engine.forward.packed import PackedEncoder
from sparkhf.engine.forward.packed_vit import PackedVit
from sparkhf.engine.forward.padded import PaddedModel, Side, on_device, with_linears
from sparkhf.engine.model import Model
from sparkhf.engine.runner import Backend, Runner, token_budget
from sparkhf.engine.runtime.devices import CPU, Device

SIDES: dict[str, Side] = {"padded": "right", "padded-left": "left", "equal-lengths": None}


@dataclass(frozen=True)
class Way:
    backend: str
    precision: str = "fp32"
    side: Side = "right"
    on_cpu: bool = False  # although the process has a GPU

    def device(self, model: Model) -> Device:
        return CPU if self.on_cpu else model.device

    @property
    def dtype(self) -> torch.dtype:
        return HALF_TYPES.get(self.precision, torch.float32)


# On a CPU, a lower precision is a matter of the linear layers alone, which the MakeLinear makes.
def _packed(model: Model, way: Way, make: MakeLinear | None, layout: type[Layout] = PaddedGroups) -> Backend:
    device, config, reads = way.device(model), model.parts.config, model.task.reads
    encoder = PackedVit if config.model_type == "vit" else PackedEncoder
    if device.card is None:
        return encoder(config, model.packed, reads, EqualRuns, device.place, make_linear=make)
    return encoder(config, model.packed, reads, layout, device.place, way.dtype)


def _padded(model: Model, way: Way, make: MakeLinear | None) -> Backend:
    device, half = way.device(model), HALF_TYPES.get(way.precision)
    if device.card is None:
        return PaddedModel(with_linears(model.plain, make) if make else model.plain, model.task.reads, way.side)
    return PaddedModel(on_device(model.plain, device.place, half), model.task.reads, way.side, half)


def _arrays(model: Model, way: Way, make: MakeLinear | None) -> Backend:
    device, half, plain = way.device(model), HALF_TYPES.get(way.precision), for_convolutions(model.plain)
    if device.card is None:
        return ArrayModel(with_linears(plain, make) if make else plain, model.task)
    return ArrayModel(on_device(plain, device.place, half), model.task, half)


BACKENDS: dict[str, Callable[[Model, Way, MakeLinear | None], Backend]] = {
    "packed": _packed,
    "packed-varlen": partial(_packed, layout=VariableLengths),
    **dict.fromkeys(SIDES, _padded),
    "equal-shapes": _arrays,
    "deepspeed": lambda model, way, make: DeepSpeedModel(model, way.side, way.dtype),
    "deepspeed-injected": lambda model, way, make: InjectedModel(model, way.side, way.dtype),
}


def make_runner(model: Model, way: Way, make_linear: MakeLinear | None = None) -> Runner:
    if way.precision == "fp32":
        make_linear = linear_maker("fp32", {}) if way.device(model).card is None and onednn_is_quicker() else None
    backend = BACKENDS[way.backend](model, way, make_linear)
    budget = token_budget(way.device(model), model.parts.config, way.precision)
    if model.team.size > 1 and way.backend == "deepspeed":
        return Runner(model.task, backend, min(model.team.gather(budget)), may_shrink=False)
    return Runner(model.task, backend, budget)
