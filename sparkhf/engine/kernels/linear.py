"""The kernels of an int8 linear layer: its norm, the quantizing of its input, and its product with all that follows.

`forward/linear.py` explains the quantization. Each kernel works on a block of tokens that fits in the L2 cache.
"""

from dataclasses import dataclass

from sparkhf.engine.kernels.activations import ACTIVATIONS
from sparkhf.engine.kernels.builder import INT8, INT32, INT64, Array, KernelBuilder, Target, Value, Variable
from sparkhf.engine.kernels.tiles import Tile, multiply_add_int8

MAX_QUANTIZED_ACTIVATION = 255.0
VALUES_PER_WORD = 4


def tile_rows(target: Target) -> int:
    """Returns how many tokens the product works on at once. With its vectors, they fill the CPU's registers."""
    return 6 if target.lanes == 16 or target.has_vnni else 4


@dataclass(frozen=True)
class ProductSpec:
    """A linear layer's sizes, and what happens to its output.

    Attributes:
        outliers: How many input channels stay in fp32.
        is_gated: Whether the first half of the outputs, after the activation, is multiplied by the second half.
        multiplies: Whether the kernel computes the integer product. If not, it is handed oneDNN's.
    """

    in_features: int
    out_features: int
    outliers: int
    activation: str | None
    is_gated: bool
    adds_residual: bool
    multiplies: bool

    @property
    def width(self) -> int:
        """The number of values that are written for each token."""
        return self.out_features // 2 if self.is_gated else self.out_features


def write_norm(builder: KernelBuilder, width: int, eps: float, is_rms: bool) -> None:
    """Writes a layer norm or an RMS norm. Its input and its output may be the same tensor."""
    inputs = builder.array("inputs")
    outputs = builder.array("outputs")
    weight = builder.array("weight")
    bias = builder.array("bias")
    with builder.loop(0, builder.integer("tokens")) as token:
        row = inputs.at(token * width)
        mean = builder.constant(0.0)
        if not is_rms:
            total = builder.filled(0.0)
            with builder.loop(0, width, builder.lanes, updates=[total]) as channel:
                total.set(total + row.vector(channel))
            mean = total.sum() / float(width)
        squares = builder.filled(0.0)
        with builder.loop(0, width, builder.lanes, updates=[squares]) as channel:
            centred = row.vector(channel) - mean
            squares.set(squares + centred * centred)
        scale = 1.0 / (squares.sum() / float(width) + eps).sqrt()
        with builder.loop(0, width, builder.lanes) as channel:
            normalized = (row.vector(channel) - mean) * scale
            outputs[token * width + channel] = normalized * weight.vector(channel) + bias.vector(channel)


def write_quantize(builder: KernelBuilder, in_features: int, outliers: int) -> None:
    """Writes the kernel that smooths each token, finds its range, and rounds it to 8 bits.

    It fills "quantized", [rows, in_features], and "fp32_inputs", [rows, outliers + 2]. The latter has each token's
    outlier channels, its minimum and its scale. The rows after the last token, which fill a tile, repeat that token.
    """
    inputs = builder.array("inputs")
    factors = builder.array("factors")
    outlier_channels = builder.array("outlier_channels", INT64)
    quantized = builder.array("quantized", INT8)
    fp32_inputs = builder.array("fp32_inputs")
    last_token = builder.integer("tokens") - 1
    with builder.loop(0, builder.integer("rows")) as row_index:
        row = inputs.at(row_index.minimum(last_token) * in_features)
        minimum, maximum = _find_range(builder, row, factors, in_features)
        scale = ((maximum - minimum) / MAX_QUANTIZED_ACTIVATION).maximum(1e-12)
        inverse_scale = 1.0 / scale
        with builder.loop(0, in_features, builder.lanes) as channel:
            smoothed = row.vector(channel) * factors.vector(channel)
            quantized[row_index * in_features + channel] = ((smoothed - minimum) * inverse_scale).round().narrow(INT8)

        fp32_row = fp32_inputs.at(row_index * (outliers + 2))
        if outliers:
            with builder.loop(0, outliers) as outlier:
                fp32_row[outlier] = row[outlier_channels[outlier]]
        fp32_row[outliers] = minimum
        fp32_row[outliers + 1] = scale


def _find_range(builder: KernelBuilder, row: Array, factors: Array, width: int) -> tuple[Value, Value]:
    """Returns the least and the greatest of a token's smoothed values."""
    # Two vectors are read in each pass, so that one's comparisons need not wait for the other's.
    minimum = builder.filled(3e38)
    maximum = builder.filled(-3e38)
    with builder.loop(0, width, 2 * builder.lanes, updates=[minimum, maximum]) as channel:
        first, second = (row.vector(start) * factors.vector(start) for start in (channel, channel + builder.lanes))
        minimum.set(minimum.minimum(first.minimum(second)))
        maximum.set(maximum.maximum(first.maximum(second)))
    return minimum.reduce(Value.minimum), maximum.reduce(Value.maximum)


def write_product(builder: KernelBuilder, spec: ProductSpec) -> None:
    """Writes the kernel that turns quantized tokens into a layer's outputs."""
    _ProductWriter(builder, spec).write()


class _ProductWriter:
    """Multiplies a tile at a time, and finishes each tile while its sums are still in registers.

    Attributes:
        weight: The int8 weight in strips, of the shape [out_features / lanes, words, lanes].
        product: oneDNN's integer product as floats, [rows, out_features], which takes the place of that weight.
        fp32_weight: What multiplies a token's outlier channels and its minimum, then the bias, and then the scale of
            each output channel. It has the shape [outliers + 3, out_features].
        column_offsets: For each vector of a tile, how far its columns lie after the tile's first.
    """

    def __init__(self, builder: KernelBuilder, spec: ProductSpec) -> None:
        self.builder = builder
        self.spec = spec
        if spec.multiplies:
            self.quantized = builder.array("quantized", INT32)
            self.weight = builder.array("weight", INT32)
        else:
            self.product = builder.array("product")
        if spec.adds_residual:
            self.residual = builder.array("residual")
        self.fp32_inputs = builder.array("fp32_inputs")
        self.fp32_weight = builder.array("fp32_weight")
        self.outputs = builder.array("outputs")
        self.tokens = builder.integer("tokens")

        self.rows = tile_rows(builder.target)
        halves = [0, spec.width] if spec.is_gated else [0]
        fits_four_vectors = builder.lanes == 16 and spec.out_features % (4 * builder.lanes) == 0
        self.columns_per_tile = (4 if fits_four_vectors else 2) * builder.lanes // len(halves)
        self.column_offsets = [
            half + offset for half in halves for offset in range(0, self.columns_per_tile, builder.lanes)
        ]

    def write(self) -> None:
        with (
            self.builder.loop(0, self.spec.width, self.columns_per_tile) as first_column,
            self.builder.loop(0, self.tokens, self.rows) as first_row,
        ):
            get_sums = self._multiply if self.spec.multiplies else self._read_product
            tile = self._dequantize(get_sums(first_row, first_column), first_row, first_column)
            for index, row in enumerate(tile):
                self._store(row, (first_row + index).minimum(self.tokens - 1), first_column)

    def _multiply(self, first_row: Value, first_column: Value) -> list[list[Value]]:
        builder = self.builder
        words = self.spec.in_features // VALUES_PER_WORD
        left = self.quantized.at(first_row * words)
        strips = [self.weight.at(first_column * words).at(offset * words) for offset in self.column_offsets]
        # While these columns are in use, each tile fetches a part of the next ones from memory.
        next_strip = (first_row // self.rows) % len(strips)
        next_weights = self.weight.at((first_column + self.columns_per_tile + self._offset_of(next_strip)) * words)
        tile = Tile(builder, self.rows, len(strips), multiply_add_int8)
        with builder.loop(0, words, 2, updates=tile.sums) as word:
            next_weights.prefetch(word * builder.lanes + (first_row // (self.rows * len(strips))) % 2 * builder.lanes)
            tile.add_word(left, words, strips, builder.lanes, word)
            tile.add_word(left, words, strips, builder.lanes, word + 1)
        return [[sums.to_float() for sums in row] for row in tile.rows]

    def _offset_of(self, strip: Value) -> Value:
        strips_per_half = self.columns_per_tile // self.builder.lanes
        return strip // strips_per_half * self.spec.width + strip % strips_per_half * self.builder.lanes

    def _read_product(self, first_row: Value, first_column: Value) -> list[list[Value]]:
        corner = self.product.at(first_row * self.spec.out_features + first_column)
        return [
            [corner.vector(row * self.spec.out_features + offset) for offset in self.column_offsets]
            for row in range(self.rows)
        ]

    def _dequantize(self, sums: list[list[Value]], first_row: Value, first_column: Value) -> list[list[Variable]]:
        """Scales a tile's sums, and adds the bias and the products that stay in fp32."""
        outliers = self.spec.outliers
        input_stride = outliers + 2
        fp32_inputs = self.fp32_inputs.at(first_row * input_stride)

        def read_weights(weight_row: Value | int) -> list[Value]:
            start = self.fp32_weight.at(first_column).at(weight_row * self.spec.out_features)
            return [start.vector(offset) for offset in self.column_offsets]

        biases = read_weights(outliers + 1)
        weight_scales = read_weights(outliers + 2)
        tile = []
        for index, row in enumerate(sums):
            token_scale = fp32_inputs[index * input_stride + outliers + 1]
            vectors = zip(row, weight_scales, biases, strict=True)
            tile.append([Variable(total * token_scale * scale + bias) for total, scale, bias in vectors])

        with self.builder.loop(0, outliers + 1, updates=[values for row in tile for values in row]) as channel:
            channel_weights = read_weights(channel)
            for index, outputs in enumerate(tile):
                channel_input = fp32_inputs.at(channel)[index * input_stride].broadcast()
                for values, weights in zip(outputs, channel_weights, strict=True):
                    values.set(values + channel_input * weights)
        return tile

    def _store(self, row: list[Variable], token: Value, first_column: Value) -> None:
        """Applies the activation, the gate and the residual to one token's part of a tile, and stores it."""
        vectors = self.columns_per_tile // self.builder.lanes
        start = token * self.spec.width + first_column
        for index in range(vectors):
            values: Value = row[index]
            if self.spec.activation:
                values = ACTIVATIONS[self.spec.activation](values)
            if self.spec.is_gated:
                values = values * row[vectors + index]
            if self.spec.adds_residual:
                values = values + self.residual.at(start).vector(index * self.builder.lanes)
            self.outputs.at(start)[index * self.builder.lanes] = values
