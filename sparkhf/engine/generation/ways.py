"""The ways to generate, under the names that a plan has for them."""

import torch

from sparkhf.engine.backends.encoders import BackendChoice
from sparkhf.engine.forward.deepspeed_engine import DeepSpeedModel
from sparkhf.engine.forward.linear import HALF_TYPES, LinearFactory, linear_factory
from sparkhf.engine.forward.padded import copy_to_device, replace_linears
from sparkhf.engine.generation.base import Generator
from sparkhf.engine.generation.continuous import ContinuousBatchingGenerator
from sparkhf.engine.generation.ctranslate import CTranslate2Generator
from sparkhf.engine.generation.networks import read_network
from sparkhf.engine.generation.transformers_generate import TransformersGenerator
from sparkhf.engine.model import LocalModel
from sparkhf.tasks.generation.task import GenerationTask

# The plain model, as it is, that all others are checked against.
SINGLY = BackendChoice("reference", side=None, on_cpu=True)


def make_generator(model: LocalModel, choice: BackendChoice, make_linear: LinearFactory | None = None) -> Generator:
    task = model.task
    device = choice.device(model)
    make = make_linear if make_linear and choice.precision != "fp32" else linear_factory("fp32", {}, prepacks=True)
    assert isinstance(task, GenerationTask)
    if choice.backend == "ctranslate2":
        return CTranslate2Generator(model, task, choice.precision, choice.on_cpu)
    if choice.backend == "deepspeed":
        sliced = DeepSpeedModel(model, choice.side, choice.dtype).model
        return TransformersGenerator(
            task, sliced, choice.side is not None, None, may_shrink=model.tensor_parallel.size == 1
        )
    half = HALF_TYPES.get(choice.precision) if device.gpu else None
    plain = copy_to_device(model.plain, device.torch_device, half) if device.gpu else model.plain
    if choice.backend == "packed":
        return ContinuousBatchingGenerator(task, read_network(plain, make), device, half or torch.float32)
    lowered = plain if device.gpu or choice == SINGLY else replace_linears(plain, make)
    return TransformersGenerator(task, lowered, choice.side is not None, half)
