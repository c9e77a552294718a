"""The ways to generate, under the names that a plan has for them."""

import torch

from sparkhf.engine.backends.encoders import Way
from sparkhf.engine.forward.deepspeed_engine import DeepSpeedModel
from sparkhf.engine.forward.linear import HALF_TYPES, MakeLinear, linear_maker
from sparkhf.engine.forward.padded import on_device, with_linears
from sparkhf.engine.generation.base import Generator
from sparkhf.engine.generation.continuous import Continuous
from sparkhf.engine.generation.ctranslate import Converted
from sparkhf.engine.generation.networks import read_network
from sparkhf.engine.generation.transformers_generate import Plain
from sparkhf.engine.model import Model
from sparkhf.tasks.builtin.text_generation import TextGeneration

# The plain model, as it is, that all others are checked against.
SINGLY = Way("reference", side=None, on_cpu=True)


def make_generator(model: Model, way: Way, make_linear: MakeLinear | None = None) -> Generator:
    task, device = model.task, way.device(model)
    make = make_linear if make_linear and way.precision != "fp32" else linear_maker("fp32", {}, prepacks=True)
    assert isinstance(task, TextGeneration)
    if way.backend == "ctranslate2":
        return Converted(model, task, way.precision, way.on_cpu)
    if way.backend == "deepspeed":
        sliced = DeepSpeedModel(model, way.side, way.dtype).model
        return Plain(task, sliced, way.side is not None, None, may_shrink=model.team.size == 1)
    half = HALF_TYPES.get(way.precision) if device.card else None
    plain = on_device(model.plain, device.place, half) if device.card else model.plain
    if way.backend == "packed":
        return Continuous(task, read_network(plain, make), device, half or torch.float32)
    lowered = plain if device.card or way == SINGLY else with_linears(plain, make)
    return Plain(task, lowered, way.side is not None, half)
