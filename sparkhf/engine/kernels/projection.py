"""The kernel for an int8 linear layer with the work around it. `forward/linear.py` explains the quantization.

It takes a block of tokens at a time through two steps, while the block is in the L2 cache:

1. *Quantize*: the norm before the layer, smoothing, each token's range, and rounding to 8 bits.
2. *Finish*: the integer product, rescaling, the bias, the activation, the gate, the residual, and the norm after it.

Where oneDNN computes the integer product, each step is a kernel of its own.
"""

from dataclasses import dataclass

from sparkhf.engine.forward.linear import MAX_QUANTIZED_ACTIVATION
from sparkhf.engine.kernels.builder import INT8, INT64, Array, KernelBuilder, Value
from sparkhf.engine.kernels.product import ProductSpec, ProductWriter, tile_rows


@dataclass(frozen=True)
class NormSpec:
    """A layer norm or an RMS norm."""

    eps: float
    is_rms: bool


@dataclass(frozen=True)
class ProjectionSpec:
    """A linear layer, and the norms before and after it."""

    product: ProductSpec
    norm_before: NormSpec | None
    norm_after: NormSpec | None


def write_projection(builder: KernelBuilder, spec: ProjectionSpec) -> None:
    """Writes both steps, for any number of tokens. The scratch tensors hold "block_size" of them."""
    tokens = builder.integer("tokens")
    block_size = builder.integer("block_size")
    with builder.loop(0, tokens, block_size) as first_token:
        block_tokens = (tokens - first_token).minimum(block_size)
        _quantize(builder, spec, first_token, block_tokens)
        _finish(builder, spec, first_token, block_tokens)


def write_quantize(builder: KernelBuilder, spec: ProjectionSpec) -> None:
    """Writes the first step, for one block."""
    _quantize(builder, spec, builder.integer("first_token"), builder.integer("tokens"))


def write_finish(builder: KernelBuilder, spec: ProjectionSpec) -> None:
    """Writes the second step, for one block."""
    _finish(builder, spec, builder.integer("first_token"), builder.integer("tokens"))


def _quantize(builder: KernelBuilder, spec: ProjectionSpec, first_token: Value, tokens: Value) -> None:
    """Fills "quantized", [rows, in_features], and "fp32_inputs", [rows, outliers + 2].

    The latter has each token's outlier channels, its minimum and its scale. The rows after the last token, which fill a
    tile, repeat that token.
    """
    width = spec.product.in_features
    outliers = spec.product.outliers
    inputs = builder.array("inputs").at(first_token * width)
    factors = builder.array("factors")
    outlier_channels = builder.array("outlier_channels", INT64)
    quantized = builder.array("quantized", INT8)
    fp32_inputs = builder.array("fp32_inputs")
    with builder.loop(0, tokens.round_up(tile_rows(builder.target))) as row_index:
        row = inputs.at(row_index.minimum(tokens - 1) * width)
        next_row = row.at(width)
        if spec.norm_before:
            normalized = builder.array("normalized")
            _normalize(builder, "norm_before", spec.norm_before, width, row, normalized)
            row = normalized
        minimum, maximum = _find_range(builder, row, factors, width)
        scale = ((maximum - minimum) / float(MAX_QUANTIZED_ACTIVATION)).maximum(1e-12)
        inverse_scale = 1.0 / scale
        with builder.loop(0, width, builder.lanes) as channel:
            next_row.prefetch(channel)
            smoothed = row.vector(channel) * factors.vector(channel)
            quantized[row_index * width + channel] = ((smoothed - minimum) * inverse_scale).round().narrow(INT8)

        fp32_row = fp32_inputs.at(row_index * (outliers + 2))
        if outliers:
            with builder.loop(0, outliers) as outlier:
                fp32_row[outlier] = row[outlier_channels[outlier]]
        fp32_row[outliers] = minimum
        fp32_row[outliers + 1] = scale


def _find_range(builder: KernelBuilder, row: Array, factors: Array, width: int) -> tuple[Value, Value]:
    """Returns the least and the greatest of a token's smoothed values."""
    minimum = builder.filled(3e38)
    maximum = builder.filled(-3e38)
    # Each pass reads two vectors, which halves the chain of comparisons that must wait for each other.
    with builder.loop(0, width, 2 * builder.lanes, updates=[minimum, maximum]) as channel:
        first, second = (row.vector(start) * factors.vector(start) for start in (channel, channel + builder.lanes))
        minimum.set(minimum.minimum(first.minimum(second)))
        maximum.set(maximum.maximum(first.maximum(second)))
    return minimum.reduce(Value.minimum), maximum.reduce(Value.maximum)


def _finish(builder: KernelBuilder, spec: ProjectionSpec, first_token: Value, tokens: Value) -> None:
    product = ProductWriter(builder, spec.product, first_token, tokens)
    product.write()
    if spec.norm_after:
        with builder.loop(0, tokens) as token:
            row = product.outputs.at(token * spec.product.width)
            _normalize(builder, "norm_after", spec.norm_after, spec.product.width, row, row)


def _normalize(builder: KernelBuilder, name: str, norm: NormSpec, width: int, row: Array, output: Array) -> None:
    """Normalizes one token, with the weight and the bias that the kernel is given under the norm's name."""
    weight = builder.array(f"{name}_weight")
    bias = builder.array(f"{name}_bias")
    halves = (0, width // 2)
    mean = builder.constant(0.0)
    if not norm.is_rms:
        total = builder.filled(0.0)
        with builder.loop(0, width // 2, builder.lanes, updates=[total]) as channel:
            first, second = (row.vector(channel + half) for half in halves)
            total.set(total + (first + second))
        mean = total.sum() / float(width)
    squares = [builder.filled(0.0) for _ in halves]
    with builder.loop(0, width // 2, builder.lanes, updates=squares) as channel:
        for half, sums in zip(halves, squares, strict=True):
            centred = row.vector(channel + half) - mean
            sums.set(sums + centred * centred)
    scale = 1.0 / ((squares[0] + squares[1]).sum() / float(width) + norm.eps).sqrt()
    with builder.loop(0, width, builder.lanes) as channel:
        output[channel] = (row.vector(channel) - mean) * scale * weight.vector(channel) + bias.vector(channel)
