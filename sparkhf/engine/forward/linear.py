"""A linear layer at each precision. Nearly all of a model's time goes here, so this is all that precision changes."""

import time
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from sparkhf import compat

Linear = Callable[[Tensor], Tensor]
# From a layer's name, weight and bias.
LinearFactory = Callable[[str, Tensor, Tensor], Linear]
# By layer name: each input channel's largest magnitude, and below that its mean.
ActivationStatistics = dict[str, Tensor]

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# 7 bits: without VNNI, a CPU adds pairs of u8 * s8 products in 16 bits, where 8-bit weights would saturate.
WEIGHT_LEVELS = 64
CHANNELS_PER_OUTLIER = 128
# A smaller gain on the bare product is lost again to conversions and to scoring close calls twice.
WORTHWHILE_SPEEDUP = 1.2


def smoothing_factors(peak: Tensor, weight_peak: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The input channels that stay in fp32; and for the others, the factors of their weights and of their inputs."""
    # A channel that was quiet on the probes may be loud on other text.
    peak, weight_peak = (peaks.clamp(min=peaks.median() / 2 + 1e-6) for peaks in (peak, weight_peak))
    outliers = (peak * weight_peak).topk(len(peak) // CHANNELS_PER_OUTLIER).indices
    spread = (peak / weight_peak).sqrt()
    return outliers, spread.index_fill(0, outliers, 0), spread.reciprocal().index_fill_(0, outliers, 0)


def quantize_weight(evened: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds in place. Returns the levels, and each output channel's scale."""
    scales = evened.abs().amax(dim=1).clamp(min=1e-12) / WEIGHT_LEVELS
    return evened.div_(scales[:, None]).round_(), scales


def activation_range(evened: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's lowest level, and the step between two."""
    low = evened.amin(dim=-1, keepdim=True)
    return low, evened.amax(dim=-1, keepdim=True).sub_(low).div_(255).clamp_(min=1e-12)


class Int8Linear:
    """Weights with a scale for each output channel, inputs with a range for each token.

    A range for each token keeps a row's result apart from its neighbours'. Transformers have a few input channels
    with huge values, which would leave the rest no levels: the worst go through a thin fp32 product instead, and
    the others share their spread with the weights.
    """

    def __init__(self, weight: Tensor, bias: Tensor, statistics: Tensor) -> None:
        peak, mean = statistics
        self.outliers, spread, self.evening = smoothing_factors(peak, weight.abs().amax(dim=0))
        levels, self.scales = quantize_weight(weight * spread)
        self.zeros = torch.zeros(len(weight), dtype=torch.int64)
        rounded = levels * self.scales[:, None]
        self.packed = torch.ops.onednn.qlinear_prepack(levels.to(torch.int8), None)
        # What rounding the weights does to the average input is known, and can be taken back.
        bias = bias + (weight * spread - rounded) @ (mean * self.evening)
        self.rest = torch.cat([weight[:, self.outliers].T, rounded.sum(dim=1)[None], bias[None]])

    def __call__(self, x: Tensor) -> Tensor:
        evened = x * self.evening
        low, step = activation_range(evened)
        # The cast drops the fraction, hence half a step; by way of int16 it is vectorized.
        levels = evened.sub_(low - step / 2).mul_(step.reciprocal()).to(torch.int16).to(torch.uint8)
        product = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 0, self.packed, self.scales, self.zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        # One thin product adds the outlier channels, each token's offset and the bias.
        thin = torch.cat([x.gather(1, self.outliers.expand(len(x), -1)), low, torch.ones_like(low)], dim=1)
        return product.mul_(step).addmm_(thin, self.rest)


def _in_onednn(weight: Tensor, bias: Tensor, prepacks: bool) -> Linear:
    """A weight that is not prepacked stays where it is mapped, and is as quick for many tokens."""
    own = compat.onednn_prepack(weight, expected_rows=64) if prepacks else weight

    def linear(x: Tensor) -> Tensor:
        if not len(x):
            return bias.new_empty(0, len(bias))
        return compat.onednn_linear()(x.to(bias.dtype), own, bias, "none", [], "")

    return linear


@cache
def onednn_is_faster() -> bool:
    """In fp32. torch takes MKL, which leaves AVX-512 unused on AMD's CPUs, and so runs at half their speed."""
    x = torch.ones(256, 768)
    weight = torch.ones(1536, 768)
    bias = torch.ones(1536)
    ways = (partial(functional.linear, weight=weight, bias=bias), _in_onednn(weight, bias, prepacks=False))
    try:
        plain, other = map(min, zip(*([_time(choice, x) for choice in ways] for _ in range(5)), strict=True))
    except (AttributeError, RuntimeError):
        return False
    return plain >= WORTHWHILE_SPEEDUP * other


def linear_factory(precision: str, statistics: ActivationStatistics, prepacks: bool = False) -> LinearFactory:
    def make(name: str, weight: Tensor, bias: Tensor) -> Linear:
        if precision == "int8" and name in statistics:
            return Int8Linear(weight, bias, statistics[name])
        if precision == "bf16" and weight.is_cpu and compat.onednn_supports_bf16():
            return _in_onednn(weight.bfloat16(), bias.bfloat16(), prepacks=True)
        if dtype := HALF_TYPES.get(precision):
            half_weight = weight.to(dtype)
            half_bias = bias.to(dtype)
            return lambda x: functional.linear(x.to(dtype), half_weight, half_bias)
        if weight.is_cpu and onednn_is_faster():
            return _in_onednn(weight, bias, prepacks)
        return partial(functional.linear, weight=weight, bias=bias)

    return make


class ActivationObserver:
    """Makes fp32 layers that take note of their inputs."""

    def __init__(self) -> None:
        self.seen: dict[str, list[tuple[Tensor, Tensor, int]]] = {}

    def __call__(self, name: str, weight: Tensor, bias: Tensor) -> Linear:
        def linear(x: Tensor) -> Tensor:
            self.note(name, x)
            return functional.linear(x, weight, bias)

        return linear

    def note(self, name: str, x: Tensor) -> None:
        if len(x):
            self.seen.setdefault(name, []).append((x.abs().amax(dim=0), x.sum(dim=0), len(x)))

    def statistics(self) -> ActivationStatistics:
        statistics = {}
        for name, batches in self.seen.items():
            peaks, sums, counts = zip(*batches, strict=True)
            statistics[name] = torch.stack([torch.stack(peaks).amax(dim=0), torch.stack(sums).sum(dim=0) / sum(counts)])
        return statistics


@cache
def measure_speedups(over_plain: bool = False) -> dict[str, float]:
    """How many times quicker than fp32 each lower precision is here, the quickest first.

    `over_plain` compares with torch's own fp32, which training has.
    Timed, because a CPU's flags do not tell: bf16 runs everywhere, at a tenth of fp32's speed or at five times it.
    A precision that this CPU or this torch cannot run is left out. Timing takes up to a second, so it is done once.
    """
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(128, 768, generator=generator)
    weight = torch.randn(1536, 768, generator=generator)
    expected = x @ weight.T
    seconds: dict[str, float] = {}
    for precision in ("fp32", "int8", *HALF_TYPES):
        try:
            linear = linear_factory(precision, {"": torch.ones(2, 768)})("", weight, torch.zeros(len(weight)))
            linear = partial(functional.linear, weight=weight) if over_plain and precision == "fp32" else linear
            if (linear(x) - expected).norm() > 0.05 * expected.norm():
                continue
        except (AttributeError, RuntimeError):
            continue
        seconds[precision] = _time(linear, x)
        if seconds[precision] < 10 * seconds["fp32"]:
            seconds[precision] = min(_time(linear, x) for _ in range(9))
    plain = seconds.pop("fp32")
    return {precision: plain / seconds[precision] for precision in sorted(seconds, key=seconds.__getitem__)}


def _time(linear: Linear, x: Tensor) -> float:
    start = time.perf_counter()
    linear(x)
    return time.perf_counter() - start
