"""Quantization-aware training: the model's linear layers simulate the engine's int8 layers in floating point.

Gradients pass through as if nothing had been quantized, which is known as the straight-through estimator.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparkhf.engine.forward.families import family_of, why_not_bert_like
from sparkhf.engine.forward.linear import (
    ActivationObserver,
    ActivationStatistics,
    activation_range,
    quantize_weight,
    smoothing_factors,
)
from sparkhf.engine.forward.padded import named_linears, weight_and_bias
from sparkhf.errors import UsageError
from sparkhf.tasks.base import PER_TOKEN, Task


def check_quantizable(config: Any) -> None:
    """Raises UsageError unless a model with this config supports quantization-aware training."""
    if config.model_type == "gpt2":
        return
    if reason := why_not_bert_like(config):
        raise UsageError(f'"qat" is for GPT-2 and BERT-like encoders: {reason}.')


def simulate_int8(model: Any, task: Task, run_calibration_rows: Callable[[], None]) -> ActivationStatistics:
    """Makes the model's linear layers simulate int8 from now on, and returns the statistics that they use for it.

    The statistics are those of the layers' inputs while `run_calibration_rows` runs the model.
    """
    layers = _quantized_layers(model, task)
    observer = ActivationObserver()

    def observe(name: str, module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        observer.record(name, arguments[0].flatten(0, -2))

    # Fused modules all get the same input, so it is enough to observe the first.
    hooks = [fused[0].register_forward_pre_hook(partial(observe, name)) for name, fused in layers.items()]
    with torch.no_grad():
        run_calibration_rows()
    for hook in hooks:
        hook.remove()
    statistics = observer.statistics()
    for name, fused in layers.items():
        for module in fused:
            module.forward = partial(_simulated_forward, module, fused, statistics[name])
    return statistics


def _quantized_layers(model: Any, task: Task) -> dict[str, list[nn.Module]]:
    """Returns the engine's name for each of its int8 layers, with the model's modules that it fuses into that layer."""
    if model.config.model_type == "gpt2":
        return {name: [module] for name, module in named_linears(model, with_head=task.generates).items()}
    family = family_of(model)
    encoder_layers = list(model.base_model.get_submodule(family.layers))
    if task.reads not in PER_TOKEN:
        # There the engine computes only one token of each sequence in the last layer, and does not quantize it.
        encoder_layers = encoder_layers[:-1]
    paths_by_name = {"qkv": family.qkv} | {name: (family.parts[name],) for name in ("out", "up", "down")}
    modules_by_name = {}
    for index, layer in enumerate(encoder_layers):
        for name, paths in paths_by_name.items():
            modules_by_name[f"{index}.{name}"] = [layer.get_submodule(path) for path in paths]
    return modules_by_name


class _StraightThrough(torch.autograd.Function):
    """Gives the quantized tensor in the forward pass, and passes the gradient on to the exact one unchanged."""

    @staticmethod
    def forward(context: Any, exact: Tensor, quantized: Tensor) -> Tensor:
        return quantized.to(exact.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _simulated_forward(module: nn.Module, fused: Sequence[nn.Module], statistics: Tensor, x: Tensor) -> Tensor:
    """Returns what the engine's Int8Linear would compute for `module`, by quantizing and dequantizing in floats.

    Args:
        module: The linear layer.
        fused: The modules that the engine fuses into one layer, `module` included. They share smoothing factors.
        statistics: The largest magnitude and the mean of each input channel, of the shape (2, input channels).
        x: The layer's input, of the shape (..., input channels).
    """
    weight, bias = weight_and_bias(module)
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        exact_weight = weight.float()
        input_peak, input_mean = statistics
        weight_peak = torch.stack([weight_and_bias(linear)[0].abs().amax(dim=0) for linear in fused]).amax(dim=0)
        # The two factors of a channel are reciprocals, so each undoes the other. Outlier channels stay exact.
        outliers, weight_factors, input_factors = smoothing_factors(input_peak, weight_peak.float())
        quantized_values, scales = quantize_weight(exact_weight * weight_factors)
        simulated_weight = quantized_values.mul_(scales[:, None]).mul_(input_factors)
        simulated_weight[:, outliers] = exact_weight[:, outliers]
        # The bias takes back the error that quantizing the weight causes on the mean input.
        bias_correction = (exact_weight @ input_mean - simulated_weight @ input_mean).to(bias.dtype)

        smoothed_x = x.float() * input_factors
        minimum, step = activation_range(smoothed_x)
        # Half a step makes the floor round to the nearest value.
        quantized_x = smoothed_x.sub_(minimum - step / 2).mul_(step.reciprocal()).floor_()
        simulated_x = quantized_x.mul_(step).add_(minimum).mul_(weight_factors)
        simulated_x[..., outliers] = x[..., outliers].float()
    return functional.linear(
        _StraightThrough.apply(x, simulated_x),
        _StraightThrough.apply(weight, simulated_weight),
        bias + bias_correction,
    )
