"""The int8 matrix product of a block of quantized tokens, and all that is done to its sums while in registers."""

from dataclasses import dataclass

from sparkhf.engine.kernels.activations import ACTIVATIONS
from sparkhf.engine.kernels.builder import INT32, Array, KernelBuilder, Target, Value, Variable
from sparkhf.engine.kernels.tiles import Tile, multiply_add_int8

VALUES_PER_WORD = 4
FLOATS_PER_CACHE_LINE = 16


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


class ProductWriter:
    """Multiplies a tile at a time, and finishes each tile while its sums are still in registers.

    Attributes:
        weight: The int8 weight in strips, of the shape [out_features / lanes, words, lanes].
        product: oneDNN's integer product as floats, [rows, out_features], which takes the place of that weight.
        fp32_weight: What multiplies a token's outlier channels and its minimum, then the bias, and then the scale of
            each output channel. It has the shape [outliers + 3, out_features].
        column_offsets: For each vector of a tile, how far its columns lie after the tile's first.
    """

    def __init__(self, builder: KernelBuilder, spec: ProductSpec, first_token: Value, tokens: Value) -> None:
        self.builder = builder
        self.spec = spec
        if spec.multiplies:
            self.quantized = builder.array("quantized", INT32)
            self.weight = builder.array("weight", INT32)
        else:
            self.product = builder.array("product")
        if spec.adds_residual:
            self.residual = builder.array("residual").at(first_token * spec.width)
        self.fp32_inputs = builder.array("fp32_inputs")
        self.fp32_weight = builder.array("fp32_weight")
        self.outputs = builder.array("outputs").at(first_token * spec.width)
        self.tokens = tokens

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
            self._prefetch_rows(first_row, first_column)
            get_sums = self._multiply if self.spec.multiplies else self._read_product
            tile = self._dequantize(get_sums(first_row, first_column), first_row, first_column)
            for index, row in enumerate(tile):
                self._store(row, (first_row + index).minimum(self.tokens - 1), first_column)

    def _prefetch_rows(self, first_row: Value, first_column: Value) -> None:
        """Starts to fetch the memory that a tile needs only at its end."""
        for matrix in (self.outputs, self.residual) if self.spec.adds_residual else (self.outputs,):
            corner = matrix.at(first_row * self.spec.width + first_column)
            for row in range(self.rows):
                for column in range(0, self.columns_per_tile, FLOATS_PER_CACHE_LINE):
                    corner.prefetch(row * self.spec.width + column)

    def _multiply(self, first_row: Value, first_column: Value) -> list[list[Value]]:
        builder = self.builder
        words = self.spec.in_features // VALUES_PER_WORD
        left = self.quantized.at(first_row * words)
        strips = [self.weight.at(first_column * words).at(offset * words) for offset in self.column_offsets]
        next_weights = self._share_of_next_weights(first_row // self.rows, first_column)
        tile = Tile(builder, self.rows, len(strips), multiply_add_int8)
        with builder.loop(0, words, 4, updates=tile.sums) as first_word:
            next_weights.prefetch(first_word * (builder.lanes // 4))
            for word in range(4):
                tile.add_word(left, words, strips, builder.lanes, first_word + word)
        return [[sums.to_float() for sums in row] for row in tile.rows]

    def _share_of_next_weights(self, tile_index: Value, first_column: Value) -> Array:
        """Returns the quarter of a strip that a tile fetches from memory, so that the next columns find it cached."""
        lanes = self.builder.lanes
        words = self.spec.in_features // VALUES_PER_WORD
        strips_per_half = self.columns_per_tile // lanes
        strip = tile_index // 4 % len(self.column_offsets)
        offset = strip // strips_per_half * self.spec.width + strip % strips_per_half * lanes
        next_strip = self.weight.at((first_column + self.columns_per_tile + offset) * words)
        return next_strip.at(tile_index % 4 * (words * lanes // 4))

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
