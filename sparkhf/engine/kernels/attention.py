"""The kernel for attention over a packed batch, with both of its matrix products in 16-bit integers.

Those run at twice the speed of floats. 8-bit integers would be faster again, but they nearly double a model's error on
long texts, and so the number of rows that are scored twice.
"""

import math
from dataclasses import dataclass

from sparkhf.engine.kernels.activations import LOG2_E, exp2
from sparkhf.engine.kernels.builder import FLOAT32, INT16, INT32, INT64, Array, KernelBuilder, Target, Value, Variable
from sparkhf.engine.kernels.tiles import Tile, multiply_add_int16

# Sums of products are kept under this bound, which leaves room in 32 bits for the rounding of each factor.
MAX_SUM = 2.0e9
MAX_INT16 = 32_000.0
# Attention weights get this many times as many quantized values as the values that they weigh. Most weights are tiny.
WEIGHT_LEVELS_PER_VALUE_LEVEL = 8.0
MASKED_SCORE = -1e30
VECTORS_PER_TILE = 2


@dataclass(frozen=True)
class AttentionSpec:
    """The shape of a layer's attention.

    Attributes:
        left: How many earlier tokens a query sees, or None for all.
        right: How many later tokens it sees, or None for all.
        has_bias: Whether a bias is added to each score, by the head and by the distance from the query to the key.
    """

    num_heads: int
    num_kv_heads: int
    head_dim: int
    left: int | None
    right: int | None
    has_bias: bool


def keys_per_tile(target: Target) -> int:
    return VECTORS_PER_TILE * target.lanes


def _queries_per_tile(target: Target) -> int:
    return target.lanes // 2


def scratch_words(target: Target, head_dim: int, max_length: int) -> int:
    """Returns how many 32-bit words of scratch memory one call of the kernel needs."""
    padded_length = max_length + keys_per_tile(target)
    queries = _queries_per_tile(target)
    return padded_length * (head_dim + 2 * queries) + (queries + 2) * head_dim


def write_rotate(builder: KernelBuilder, num_heads: int, head_dim: int) -> None:
    """Writes the kernel that applies rotary position embeddings to each token's heads, in place."""
    half = head_dim // 2
    heads, cosines, sines = map(builder.array, ("heads", "cosines", "sines"))
    stride = builder.integer("stride")
    with builder.loop(0, builder.integer("tokens")) as token, builder.loop(0, num_heads) as head:
        row = heads.at(token * stride + head * head_dim)
        for channel in range(0, half, builder.lanes):
            cosine = cosines.at(token * half).vector(channel)
            sine = sines.at(token * half).vector(channel)
            first = row.vector(channel)
            second = row.vector(half + channel)
            row[channel] = first * cosine - second * sine
            row[half + channel] = second * cosine + first * sine


def write_attention(builder: KernelBuilder, spec: AttentionSpec) -> None:
    """Writes the kernel that attends within each sequence, for a range of the key and value heads."""
    _AttentionWriter(builder, spec).write()


class _AttentionWriter:
    """Quantizes one head's keys and values for one sequence, and then attends from a tile of queries at a time.

    Keys are taken in *groups* of a tile's width. The scratch arrays hold words of two 16-bit values, but for `scores`:

    Attributes:
        packed_keys: [key groups, head_dim / 2, keys of a group].
        packed_values: [groups of channels, pairs of keys, channels of a group].
        packed_queries: [queries of a tile, head_dim / 2].
        scores: [key groups, queries of a tile, keys of a group], as floats in units of log 2.
        weights: The same scores after the exponential, as 16-bit integers.
        value_scales: For each channel, what one step of its quantized values is worth.
    """

    def __init__(self, builder: KernelBuilder, spec: AttentionSpec) -> None:
        self.builder = builder
        self.spec = spec
        self.lanes = builder.lanes
        self.group_size = keys_per_tile(builder.target)
        self.tile_queries = _queries_per_tile(builder.target)
        self.words = spec.head_dim // 2
        self.score_levels = float(math.floor(math.sqrt(MAX_SUM / spec.head_dim)))

        self.query_stride = builder.integer("query_stride")
        self.key_stride = builder.integer("key_stride")
        self.value_stride = builder.integer("value_stride")
        # This points at the first head's bias for the distance 0.
        self.bias = builder.array("bias") if spec.has_bias else None
        self.bias_stride = builder.integer("bias_stride") if spec.has_bias else None

        padded_length = builder.integer("max_length") + self.group_size
        self.packed_keys = builder.array("scratch", INT32)
        self.packed_values = self.packed_keys.at(padded_length * self.words)
        self.scores = self.packed_values.at(padded_length * self.words).view(FLOAT32)
        self.weights = self.scores.at(padded_length * self.tile_queries).view(INT32)
        self.packed_queries = self.weights.at(padded_length * self.tile_queries)
        self.value_scales = self.packed_queries.at(self.tile_queries * spec.head_dim).view(FLOAT32)
        self.one_key = self.value_scales.at(spec.head_dim).view(INT32)

    def write(self) -> None:
        builder = self.builder
        spec = self.spec
        queries, keys, values, context = map(builder.array, ("queries", "keys", "values", "context"))
        borders = builder.array("borders", INT64)
        first_kv_head = builder.integer("first_kv_head")
        end_kv_head = builder.integer("end_kv_head")
        heads_per_kv_head = spec.num_heads // spec.num_kv_heads
        with builder.loop(0, builder.integer("sequences")) as sequence:
            start = borders[sequence]
            self.length = borders[sequence + 1] - start
            self.padded_length = self.length.round_up(self.group_size)
            value_levels = (MAX_SUM / WEIGHT_LEVELS_PER_VALUE_LEVEL / self.length.to_float()).sqrt()
            self.value_levels = value_levels.minimum(MAX_INT16 / WEIGHT_LEVELS_PER_VALUE_LEVEL)
            with builder.loop(first_kv_head, end_kv_head) as kv_head:
                key_scale = self._pack_keys(keys.at(start * self.key_stride + kv_head * spec.head_dim))
                self._pack_values(values.at(start * self.value_stride + kv_head * spec.head_dim))
                with builder.loop(kv_head * heads_per_kv_head, (kv_head + 1) * heads_per_kv_head) as head:
                    head_queries = queries.at(start * self.query_stride + head * spec.head_dim)
                    head_context = context.at((start * spec.num_heads + head) * spec.head_dim)
                    self._attend_from_head(head, head_queries, key_scale, head_context)

    def _row(self, matrix: Array, stride: Value | int, token: Value) -> Array:
        """Returns a token's row. The rows that fill a tile after the sequence's end are its last token's."""
        return matrix.at(token.minimum(self.length - 1) * stride)

    def _channel_peaks(self, matrix: Array, stride: Value) -> list[Variable]:
        """Returns the largest magnitude of each channel over the sequence, as a list of vectors."""
        peaks = [self.builder.filled(1e-20) for _ in range(0, self.spec.head_dim, self.lanes)]
        with self.builder.loop(0, self.length, updates=peaks) as token:
            for index, peak in enumerate(peaks):
                peak.set(peak.maximum(matrix.at(token * stride).vector(index * self.lanes).abs()))
        return peaks

    def _find_scale(self, matrix: Array, stride: Value) -> Value:
        """Returns what one step of a head's quantized queries or keys is worth."""
        peaks: list[Value] = list(self._channel_peaks(matrix, stride))
        while len(peaks) > 1:
            peaks.append(peaks.pop().maximum(peaks.pop()))
        return peaks[0].reduce(Value.maximum) / self.score_levels

    def _quantize_row(self, row: Array, inverse_scale: Value, words: Array) -> None:
        for channel in range(0, self.spec.head_dim, self.lanes):
            words.view(INT16)[channel] = (row.vector(channel) * inverse_scale).round().narrow(INT16)

    def _pack_keys(self, keys: Array) -> Value:
        """Fills `packed_keys`, and returns their scale. What lies after the last key is masked later."""
        scale = self._find_scale(keys, self.key_stride)
        inverse_scale = 1.0 / scale
        with self.builder.loop(0, self.length) as key:
            self._quantize_row(keys.at(key * self.key_stride), inverse_scale, self.one_key)
            place_in_group = key % self.group_size
            column = self.packed_keys.at((key - place_in_group) * self.words + place_in_group)
            with self.builder.loop(0, self.words, 8) as first_word:
                for word in range(8):
                    column.at(first_word * self.group_size)[word * self.group_size] = self.one_key.at(first_word)[word]
        return scale

    def _pack_values(self, values: Array) -> None:
        """Fills `packed_values` and `value_scales`. What lies after the last value gets the weight 0."""
        inverse_scales = []
        for index, peak in enumerate(self._channel_peaks(values, self.value_stride)):
            self.value_scales[index * self.lanes] = peak / self.value_levels
            inverse_scales.append(self.value_levels / peak)
        with self.builder.loop(0, self.length, 2) as key:
            rows = [self._row(values, self.value_stride, token) for token in (key, key + 1)]
            for index, inverse_scale in enumerate(inverse_scales):
                low, high = ((row.vector(index * self.lanes) * inverse_scale).round() for row in rows)
                channel_group, offset = divmod(index * self.lanes, self.group_size)
                self._value_words(self.builder.index(channel_group), key)[offset] = (low & 0xFFFF) | (high << 16)

    def _value_words(self, channel_group: Value, key: Value) -> Array:
        """Returns a group of channels of `packed_values`, from an even key on."""
        return self.packed_values.at((channel_group * self.padded_length + key) * (self.group_size // 2))

    def _attend_from_head(self, head: Value, queries: Array, key_scale: Value, context: Array) -> None:
        query_scale = self._find_scale(queries, self.query_stride)
        inverse_scale = 1.0 / query_scale
        score_scale = query_scale * key_scale * (LOG2_E / math.sqrt(self.spec.head_dim))
        with self.builder.loop(0, self.length, self.tile_queries) as first_query:
            with self.builder.loop(0, self.tile_queries) as row:
                query = self._row(queries, self.query_stride, first_query + row)
                self._quantize_row(query, inverse_scale, self.packed_queries.at(row * self.words))
            first_key, end_key = self._visible_keys(first_query)
            maxima = self._compute_scores(head, first_query, first_key, end_key, score_scale)
            inverse_totals = self._compute_weights(maxima, first_key, end_key)
            self._weigh_values(first_query, first_key, end_key, inverse_totals, context)

    def _visible_keys(self, first_query: Value) -> tuple[Value, Value]:
        """Returns the range of keys that any query of a tile sees. It starts where a group does."""
        first_key = self.builder.index(0)
        end_key = self.length
        if self.spec.left is not None:
            first_key = (first_query - self.spec.left).maximum(0) // self.group_size * self.group_size
        if self.spec.right is not None:
            end_key = end_key.minimum(first_query + (self.tile_queries + self.spec.right))
        return first_key, end_key

    def _compute_scores(
        self, head: Value, first_query: Value, first_key: Value, end_key: Value, scale: Value
    ) -> list[Value]:
        """Fills `scores`, and returns each query's greatest."""
        builder = self.builder
        maxima = [builder.filled(MASKED_SCORE) for _ in range(self.tile_queries)]
        with builder.loop(first_key, end_key, self.group_size, updates=maxima) as group_start:
            tile = self._multiply(self.packed_queries, self.words, self.packed_keys.at(group_start * self.words))
            group_scores = self.scores.at(group_start * self.tile_queries)
            for row, maximum in enumerate(maxima):
                query = (first_query + row).minimum(self.length - 1)
                for index, sums in enumerate(tile.rows[row]):
                    scores = self._bias_and_mask(sums.to_float() * scale, head, query, group_start + index * self.lanes)
                    group_scores[row * self.group_size + index * self.lanes] = scores
                    maximum.set(maximum.maximum(scores))
        return [maximum.reduce(Value.maximum) for maximum in maxima]

    def _multiply(self, left: Array, words: int, right: Array, tile: Tile | None = None) -> Tile:
        """Adds the product of `left`, [queries, words], and `right`, [words, group size], to a tile or a new one."""
        tile = tile or self._new_tile()
        strips = [right.at(index * self.lanes) for index in range(VECTORS_PER_TILE)]
        with self.builder.loop(0, words, 4, updates=tile.sums) as first_word:
            for word in range(4):
                tile.add_word(left, words, strips, self.group_size, first_word + word)
        return tile

    def _new_tile(self) -> Tile:
        return Tile(self.builder, self.tile_queries, VECTORS_PER_TILE, multiply_add_int16)

    def _bias_and_mask(self, scores: Value, head: Value, query: Value, first_key: Value) -> Value:
        """Returns one query's scores for a vector of keys, with their bias, and masked where it sees no key."""
        if self.bias and self.bias_stride:
            scores = scores + self.bias.vector(head * self.bias_stride + first_key - query) * LOG2_E
        keys = self.builder.lane_numbers() + first_key.narrow(INT32)
        is_visible = keys < self.length.narrow(INT32)
        if self.spec.left is not None:
            is_visible &= keys >= (query - self.spec.left).narrow(INT32)
        if self.spec.right is not None:
            is_visible &= keys <= (query + self.spec.right).narrow(INT32)
        return scores.where(is_visible, MASKED_SCORE)

    def _compute_weights(self, maxima: list[Value], first_key: Value, end_key: Value) -> list[Value]:
        """Fills `weights`, and returns one over each query's sum of them."""
        weight_levels = self.value_levels * WEIGHT_LEVELS_PER_VALUE_LEVEL
        totals = [self.builder.filled(0) for _ in maxima]
        with self.builder.loop(first_key, end_key, self.group_size, updates=totals) as group_start:
            scores = self.scores.at(group_start * self.tile_queries)
            weights = self.weights.view(INT16).at(group_start * self.tile_queries)
            for row, (maximum, total) in enumerate(zip(maxima, totals, strict=True)):
                for index in range(row * self.group_size, (row + 1) * self.group_size, self.lanes):
                    quantized = (exp2(scores.vector(index) - maximum) * weight_levels).round()
                    weights[index] = quantized.narrow(INT16)
                    total.set(total + quantized)
        return [1.0 / total.sum().to_float() for total in totals]

    def _weigh_values(
        self, first_query: Value, first_key: Value, end_key: Value, inverse_totals: list[Value], context: Array
    ) -> None:
        """Stores the attention output of a tile of queries."""
        words_per_group = self.group_size // 2
        with self.builder.loop(0, self.spec.head_dim // self.group_size) as channel_group:
            tile = self._new_tile()
            with self.builder.loop(first_key, end_key, self.group_size, updates=tile.sums) as group_start:
                weights = self.weights.at(group_start * (self.tile_queries // 2))
                self._multiply(weights, words_per_group, self._value_words(channel_group, group_start), tile)
            for row, inverse_total in enumerate(inverse_totals):
                outputs = self._row(context, self.spec.num_heads * self.spec.head_dim, first_query + row)
                for index, sums in enumerate(tile.rows[row]):
                    channel = channel_group * self.group_size + index * self.lanes
                    outputs[channel] = sums.to_float() * inverse_total * self.value_scales.vector(channel)
