"""Linear layers in fp32, bf16, fp16 and int8, and timings that tell which of them are quick on this CPU.

Nearly all of a model's time goes into its linear layers, so on a CPU they are all that a lower precision changes.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from sparkhf import compat
from sparkhf.engine.runner import is_out_of_memory

# A linear layer, from [tokens, in_features] to [tokens, out_features].
Linear = Callable[[Tensor], Tensor]
# Builds a linear layer from its name, its weight of shape [out_features, in_features], and its bias.
LinearFactory = Callable[[str, Tensor, Tensor], Linear]
# For each layer's name, a tensor of shape [2, in_features]: each input channel's largest magnitude, then its mean.
ActivationStatistics = dict[str, Tensor]

HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Weights get 7 bits. A CPU without VNNI adds pairs of u8 * s8 products in 16 bits, where 8-bit weights would saturate.
MAX_QUANTIZED_WEIGHT = 64
MAX_QUANTIZED_ACTIVATION = 255
# In an int8 layer, one input channel in this many is treated as an outlier and stays in fp32.
CHANNELS_PER_OUTLIER = 128
# A smaller gain on the bare matrix product is lost again to conversions and to rescoring close calls in fp32.
WORTHWHILE_SPEEDUP = 1.2
# Layers that are compared take this many turns at being timed, and each one's quickest call counts.
TIMING_ROUNDS = 5


def smoothing_factors(peak: Tensor, weight_peak: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Picks a layer's outlier channels, and computes SmoothQuant-style smoothing factors for its other channels.

    Args:
        peak: The largest magnitude of each input channel's activations on the calibration rows, [in_features].
        weight_peak: The largest magnitude of each input channel's weights, [in_features].

    Returns:
        The indices of the outlier channels, the factors for the weights, and the factors for the activations. The two
        factors of a channel are reciprocals, so they cancel in the product. Both are 0 for an outlier channel.
    """
    peak = _clamp_small_peaks(peak)
    weight_peak = _clamp_small_peaks(weight_peak)
    outliers = (peak * weight_peak).topk(len(peak) // CHANNELS_PER_OUTLIER).indices
    factors = (peak / weight_peak).sqrt()
    weight_factors = factors.index_fill(0, outliers, 0)
    activation_factors = factors.reciprocal().index_fill_(0, outliers, 0)
    return outliers, weight_factors, activation_factors


def _clamp_small_peaks(peaks: Tensor) -> Tensor:
    """Raises each peak to half the median, since a channel that is small in calibration may be large on other text."""
    return peaks.clamp(min=peaks.median() / 2 + 1e-6)


def quantize_weight(smoothed: Tensor, max_weight: int = MAX_QUANTIZED_WEIGHT) -> tuple[Tensor, Tensor]:
    """Quantizes a smoothed weight of shape [out_features, in_features], symmetrically and in place.

    Returns the quantized values, still as floats, and the scale of each output channel.
    """
    scales = smoothed.abs().amax(dim=1).clamp(min=1e-12) / max_weight
    return smoothed.div_(scales[:, None]).round_(), scales


def activation_range(smoothed: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each token's minimum and scale, both [..., 1], for quantizing smoothed activations to 8 bits."""
    minimum = smoothed.amin(dim=-1, keepdim=True)
    maximum = smoothed.amax(dim=-1, keepdim=True)
    return minimum, maximum.sub_(minimum).div_(MAX_QUANTIZED_ACTIVATION).clamp_(min=1e-12)


@dataclass(frozen=True)
class QuantizedLayer:
    """A linear layer's weights for int8, with per-channel weight scales and dynamic per-token activation ranges.

    Per-token ranges keep a row's result independent of the other rows in its batch. Transformers have a few input
    channels with huge activations, which would leave the other channels hardly any resolution. So the worst channels,
    the outliers, go through a thin fp32 product instead. The others are smoothed as in SmoothQuant, which moves part
    of their range from the activations into the weights.

    Attributes:
        weight: The smoothed weight in int8, [out_features, in_features].
        weight_scales: The scale of each of its output channels.
        outliers: The indices of the outlier channels.
        activation_factors: What each input channel is multiplied by before it is quantized.
        fp32_weight: [outliers + 2, out_features]. It multiplies a token's outlier channels, its minimum, and 1.
    """

    weight: Tensor
    weight_scales: Tensor
    outliers: Tensor
    activation_factors: Tensor
    fp32_weight: Tensor

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor, statistics: Tensor, max_weight: int) -> "QuantizedLayer":
        """Quantizes a layer, given the peak and the mean of each input channel on the calibration rows."""
        peak, mean = statistics
        outliers, weight_factors, activation_factors = smoothing_factors(peak, weight.abs().amax(dim=0))
        quantized, scales = quantize_weight(weight * weight_factors, max_weight)
        # The error that the quantized weights make on the mean input is known, so the bias can make up for it.
        exact_product = weight @ mean.index_fill(0, outliers, 0)
        bias = bias + exact_product - quantized @ (mean * activation_factors) * scales
        fp32_weight = torch.cat([weight[:, outliers].T, (quantized.sum(dim=1) * scales)[None], bias[None]])
        return cls(quantized.to(torch.int8), scales, outliers, activation_factors, fp32_weight)


class OneDnnInt8Product:
    """Multiplies unsigned 8-bit inputs by an int8 weight, and gives the sums times each output channel's scale."""

    def __init__(self, weight: Tensor, scales: Tensor) -> None:
        self.prepacked_weight = torch.ops.onednn.qlinear_prepack(weight, None)
        self.scales = scales
        self.zero_points = torch.zeros(len(weight), dtype=torch.int64)

    def __call__(self, quantized: Tensor) -> Tensor:
        return torch.ops.onednn.qlinear_pointwise(
            quantized,
            1.0,  # The input's scale and zero point are neutral, because the caller applies each token's.
            0,
            self.prepacked_weight,
            self.scales,
            self.zero_points,
            None,  # The caller adds the bias.
            1.0,  # The output's scale and zero point are neutral, because it is in fp32.
            0,
            torch.float32,
            "none",  # No activation function is fused in.
            [],
            "",
        )


class Int8Linear:
    """A `QuantizedLayer` that runs on torch's own operators.

    Args:
        weight: The fp32 weight, [out_features, in_features].
        bias: The fp32 bias, [out_features].
        statistics: The peak and the mean of each input channel on the calibration rows, [2, in_features].
    """

    def __init__(self, weight: Tensor, bias: Tensor, statistics: Tensor) -> None:
        layer = QuantizedLayer.of(weight, bias, statistics, MAX_QUANTIZED_WEIGHT)
        self.product = OneDnnInt8Product(layer.weight, layer.weight_scales)
        self.outliers = layer.outliers
        self.activation_factors = layer.activation_factors
        self.fp32_weight = layer.fp32_weight

    def __call__(self, x: Tensor) -> Tensor:
        smoothed = x * self.activation_factors
        minimum, scale = activation_range(smoothed)
        # The cast truncates, so half a step is added to make it round. Going through int16 makes it vectorized.
        quantized = smoothed.sub_(minimum - scale / 2).mul_(scale.reciprocal()).to(torch.int16).to(torch.uint8)
        # One thin product adds the outlier channels, each token's minimum and the bias.
        outlier_channels = x.gather(1, self.outliers.expand(len(x), -1))
        fp32_input = torch.cat([outlier_channels, minimum, torch.ones_like(minimum)], dim=1)
        return self.product(quantized).mul_(scale).addmm_(fp32_input, self.fp32_weight)


def _make_onednn_linear(weight: Tensor, bias: Tensor, prepacks: bool) -> Linear:
    """Returns a linear layer that runs on oneDNN, in the dtype of `bias`.

    A weight that is not prepacked stays in its memory-mapped file, and is just as quick when there are many tokens.
    """
    onednn_weight = compat.onednn_prepack(weight, expected_rows=64) if prepacks else weight

    def linear(x: Tensor) -> Tensor:
        if not len(x):
            return bias.new_empty(0, len(bias))
        return compat.onednn_linear()(x.to(bias.dtype), onednn_weight, bias, "none", [], "")

    return linear


@cache
def onednn_is_faster() -> bool:
    """Returns whether oneDNN's fp32 matrix product is enough faster than torch's default on this CPU to be used.

    torch defaults to MKL, which leaves AVX-512 unused on AMD's CPUs, and so runs at half their speed.
    """
    x = torch.ones(256, 768)
    weight = torch.ones(1536, 768)
    bias = torch.ones(1536)
    torch_linear = partial(functional.linear, weight=weight, bias=bias)
    onednn_linear = _make_onednn_linear(weight, bias, prepacks=False)
    torch_seconds = []
    onednn_seconds = []
    try:
        for _ in range(TIMING_ROUNDS):
            torch_seconds.append(_time_call(torch_linear, x))
            onednn_seconds.append(_time_call(onednn_linear, x))
    except (AttributeError, RuntimeError):
        return False
    return min(torch_seconds) >= WORTHWHILE_SPEEDUP * min(onednn_seconds)


@dataclass(frozen=True)
class TorchLinears:
    """A `LinearFactory` that builds each layer on torch's fastest operator for the precision and the device.

    Attributes:
        precision: "fp32", "bf16", "fp16" or "int8".
        statistics: The calibration statistics for int8. A layer that has none stays in fp32.
        prepacks: Whether fp32 weights are copied into oneDNN's layout, which pays when a call has few tokens.
    """

    precision: str
    statistics: ActivationStatistics
    prepacks: bool = False

    def __call__(self, name: str, weight: Tensor, bias: Tensor) -> Linear:
        if self.precision == "int8" and name in self.statistics:
            return Int8Linear(weight, bias, self.statistics[name])
        if self.precision == "bf16" and weight.is_cpu and compat.onednn_supports_bf16():
            return _make_onednn_linear(weight.bfloat16(), bias.bfloat16(), prepacks=True)
        if self.precision in HALF_DTYPES:
            dtype = HALF_DTYPES[self.precision]
            half_weight = weight.to(dtype)
            half_bias = bias.to(dtype)
            return lambda x: functional.linear(x.to(dtype), half_weight, half_bias)
        if weight.is_cpu and onednn_is_faster():
            return _make_onednn_linear(weight, bias, self.prepacks)
        return partial(functional.linear, weight=weight, bias=bias)


class ActivationObserver:
    """Collects the statistics that calibrate int8. It is a `LinearFactory` whose fp32 layers record their inputs.

    Attributes:
        batches_by_layer: For each layer's name and each batch, the input channels' largest magnitudes, their sums, and
            the number of tokens.
    """

    def __init__(self) -> None:
        self.batches_by_layer: dict[str, list[tuple[Tensor, Tensor, int]]] = {}

    def __call__(self, name: str, weight: Tensor, bias: Tensor) -> Linear:
        def linear(x: Tensor) -> Tensor:
            self.record(name, x)
            return functional.linear(x, weight, bias)

        return linear

    def record(self, name: str, x: Tensor) -> None:
        """Records a batch of inputs to the layer `name`, of shape [tokens, in_features]."""
        if len(x):
            peaks = x.abs().amax(dim=0)
            self.batches_by_layer.setdefault(name, []).append((peaks, x.sum(dim=0), len(x)))

    def statistics(self) -> ActivationStatistics:
        """Returns the peak and the mean of each layer's input channels, over all recorded batches."""
        statistics = {}
        for name, batches in self.batches_by_layer.items():
            peaks, sums, token_counts = zip(*batches, strict=True)
            peak = torch.stack(peaks).amax(dim=0)
            mean = torch.stack(sums).sum(dim=0) / sum(token_counts)
            statistics[name] = torch.stack([peak, mean])
        return statistics


@cache
def measure_speedups(against_torch_fp32: bool = False) -> dict[str, float]:
    """Returns how many times faster than fp32 each lower precision is on this CPU, the fastest first.

    They are timed because a CPU's flags do not tell: bf16 runs everywhere, at a tenth of fp32's speed or at five times
    it. A precision that this CPU or this torch cannot run is left out. Timing takes up to a second, so it is cached.

    Args:
        against_torch_fp32: Whether to compare with torch's default fp32, which training uses, even where oneDNN's is
            faster.
    """
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(128, 768, generator=generator)
    weight = torch.randn(1536, 768, generator=generator)
    linears = _make_working_linears(weight, x, against_torch_fp32)
    seconds = dict.fromkeys(linears, math.inf)
    # The precisions take turns, so that a burst of other work on the node slows no one of them alone.
    for _ in range(TIMING_ROUNDS):
        for precision, linear in linears.items():
            # The first call brings the weights back into the CPU's cache.
            seconds[precision] = min(seconds[precision], _time_call(linear, x), _time_call(linear, x))
        # A precision that is far slower than fp32 is not worth the time of measuring it well.
        linears = {name: linear for name, linear in linears.items() if seconds[name] < 10 * seconds["fp32"]}
    fp32_seconds = seconds.pop("fp32")
    return {precision: fp32_seconds / seconds[precision] for precision in sorted(seconds, key=seconds.__getitem__)}


def _make_working_linears(weight: Tensor, x: Tensor, against_torch_fp32: bool) -> dict[str, Linear]:
    """Returns a layer with that weight for each precision in which this CPU and this torch multiply `x` rightly."""
    expected = x @ weight.T
    linears = {}
    for precision in ("fp32", "int8", *HALF_DTYPES):
        try:
            make_linear = TorchLinears(precision, statistics={"": torch.ones(2, x.shape[1])})
            linear = make_linear("", weight, torch.zeros(len(weight)))
            if against_torch_fp32 and precision == "fp32":
                linear = partial(functional.linear, weight=weight)
            is_wrong = (linear(x) - expected).norm() > 0.05 * expected.norm()
            if is_wrong:
                continue
        except (AttributeError, RuntimeError) as error:
            # A lack of memory says nothing of the CPU, and the node would keep a plan without this precision.
            if is_out_of_memory(error):
                raise
            continue
        linears[precision] = linear
    return linears


def _time_call(linear: Linear, x: Tensor) -> float:
    """Returns the seconds that one call of `linear` takes."""
    start = time.perf_counter()
    linear(x)
    return time.perf_counter() - start
