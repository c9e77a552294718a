"""Training through the rounding of the engine's int8 layers. Gradients pass as if nothing had been rounded."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparkhf.engine.forward.linear import (
    ActivationObserver,
    ActivationStatistics,
    activation_range,
    quantize_weight,
    smoothing_factors,
)
from sparkhf.engine.forward.packed import why_not_packed
from sparkhf.engine.forward.packed_weights import family_of
from sparkhf.engine.forward.padded import named_linears, weight_and_bias
from sparkhf.errors import UsageError
from sparkhf.tasks.base import PER_TOKEN, Task


def check_quantizable(config: Any) -> None:
    if config.model_type != "gpt2" and (reason := why_not_packed(config)):
        raise UsageError(f'"qat" is for GPT-2 and the models of the packed encoder: {reason}.')


def _rounded_layers(model: Any, task: Task) -> dict[str, list[nn.Module]]:
    """By the engine's name for each int8 product, the modules that it fuses."""
    if model.config.model_type == "gpt2":
        return {name: [module] for name, module in named_linears(model, with_head=task.generates).items()}
    family = family_of(model)
    layers = list(model.base_model.get_submodule(family.layers))
    paths = {"qkv": family.qkv, **{name: (family.parts[name],) for name in ("out", "up", "down")}}
    return {
        f"{number}.{name}": [layer.get_submodule(path) for path in fused]
        for number, layer in enumerate(layers if task.reads in PER_TOKEN else layers[:-1])
        for name, fused in paths.items()
    }


def quantize(model: Any, task: Task, show_rows: Callable[[], Any]) -> ActivationStatistics:
    """Makes the model's layers round from now on, as suits what they see while `show_rows` runs. Returns that."""
    layers = _rounded_layers(model, task)
    observer = ActivationObserver()
    hooks = [
        first.register_forward_pre_hook(lambda _, x, name=name: observer.note(name, x[0].flatten(0, -2)))
        for name, (first, *_) in layers.items()
    ]
    with torch.no_grad():
        show_rows()
    for hook in hooks:
        hook.remove()
    statistics = observer.statistics()
    for name, fused in layers.items():
        for module in fused:
            module.forward = partial(_simulated, module, fused, statistics[name])
    return statistics


class _InPlaceOf(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, exact: Tensor, rounded: Tensor) -> Tensor:
        return rounded.to(exact.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _simulated(module: nn.Module, fused: Sequence[nn.Module], statistics: Tensor, x: Tensor) -> Tensor:
    """What Int8Linear computes, in floats."""
    weight, bias = weight_and_bias(module)
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        exact = weight.float()
        (peak, mean) = statistics
        weight_peak = torch.stack([weight_and_bias(one)[0].abs().amax(dim=0) for one in fused]).amax(dim=0)
        outliers, spread, evening = smoothing_factors(peak, weight_peak.float())
        levels, scales = quantize_weight(exact * spread)
        rough_weight = levels.mul_(scales[:, None]).mul_(evening)
        rough_weight[:, outliers] = exact[:, outliers]
        correction = (exact @ mean - rough_weight @ mean).to(bias.dtype)

        evened = x.float() * evening
        low, step = activation_range(evened)
        rough_x = evened.sub_(low - step / 2).mul_(step.reciprocal()).floor_().mul_(step).add_(low).mul_(spread)
        rough_x[..., outliers] = x[..., outliers].float()
    return functional.linear(_InPlaceOf.apply(x, rough_x), _InPlaceOf.apply(weight, rough_weight), bias + correction)
