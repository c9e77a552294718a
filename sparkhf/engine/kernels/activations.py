"""Activation functions for kernels. They are polynomials, whose error is far below that of rounding to 8 bits."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from sparkhf.engine.kernels.builder import FLOAT32, INT16, INT32, ROUNDING_CONSTANT, Value

LOG2_E = 1 / math.log(2)
# Beyond this magnitude, GELU is taken to be 0 or its input.
GELU_RANGE = 4.0


def _evaluate_polynomial(coefficients: Sequence[float], x: Value) -> Value:
    """Returns the polynomial's value by Horner's method. The first coefficient is the constant."""
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result


def _rounded(coefficients: np.ndarray) -> list[float]:
    return coefficients.astype(np.float32).tolist()


@cache
def _fit_exp2(start: float) -> list[float]:
    """Returns the coefficients of a cubic that is near 2 ** x from `start` to `start` + 1."""
    fitted = np.polynomial.Chebyshev.interpolate(np.exp2, 3, domain=[start, start + 1])
    return _rounded(fitted.convert(kind=np.polynomial.Polynomial).coef)


def exp2(x: Value) -> Value:
    """Returns 2 ** x for x up to 100, with a relative error of about 1e-4."""
    if x.builder.lanes == 16:
        return _exp2_with_avx512(x)
    x = x.maximum(-100.0)
    shifted = x + ROUNDING_CONSTANT
    fraction = x - (shifted - ROUNDING_CONSTANT)
    power_of_fraction = _evaluate_polynomial(_fit_exp2(-0.5), fraction)
    # The whole part of x is in the lowest bits of `shifted`, and goes into the float's exponent.
    return (power_of_fraction.bitcast(INT32) + (shifted.bitcast(INT32) << 23)).bitcast(FLOAT32)


def _exp2_with_avx512(x: Value) -> Value:
    """Returns 2 ** x with the instructions that take a float's fraction, and that scale by a power of two."""
    builder = x.builder
    all_lanes = Value(builder, INT16(-1))
    # These two are the instructions' codes for their ways of rounding.
    round_down = builder.constant(9)
    usual_rounding = builder.constant(4)
    fraction = builder.call("llvm.x86.avx512.mask.reduce.ps.512", x.type, x, round_down, x, all_lanes, usual_rounding)
    power = _evaluate_polynomial(_fit_exp2(0.0), fraction)
    return builder.call("llvm.x86.avx512.mask.scalef.ps.512", x.type, power, x, x, all_lanes, usual_rounding)


def _normal_cdf(x: float) -> float:
    return (1 + math.erf(x / math.sqrt(2))) / 2


def _tanh_cdf(x: float) -> float:
    return (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


@cache
def _fit_cdf(cdf: Callable[[float], float]) -> list[float]:
    """Returns the coefficients of a polynomial p, for which 0.5 + x * p(x * x) is near the CDF."""
    samples = GELU_RANGE * np.cos(np.linspace(0, np.pi / 2, 64, endpoint=False))
    targets = [(cdf(sample) - 0.5) / sample for sample in samples]
    # The first sample is the end of the range. The fit must give 1 there, since it holds for all larger inputs.
    targets[0] = 0.5 / GELU_RANGE
    weights = samples**2
    weights[0] *= 1e4
    return _rounded(np.polynomial.polynomial.polyfit(samples**2, targets, 7, w=weights))


def _gelu(cdf: Callable[[float], float], x: Value) -> Value:
    x = x.maximum(-GELU_RANGE)
    clamped = x.minimum(GELU_RANGE)
    return x * (_evaluate_polynomial(_fit_cdf(cdf), clamped * clamped) * clamped + 0.5)


def _silu(x: Value) -> Value:
    return x / (exp2((x * -LOG2_E).minimum(100.0)) + 1.0)


# These go by transformers' names.
ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "gelu": partial(_gelu, _normal_cdf),
    "gelu_new": partial(_gelu, _tanh_cdf),
    "gelu_pytorch_tanh": partial(_gelu, _tanh_cdf),
    "relu": lambda x: x.maximum(0.0),
    "silu": _silu,
    "swish": _silu,
}
