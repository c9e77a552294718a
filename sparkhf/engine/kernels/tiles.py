"""The inner loop of an integer matrix product: a tile of sums that stays in vector registers.

Both operands are read as 32-bit *words*, each of which holds four 8-bit or two 16-bit values that are adjacent in the
dimension which is summed over.
"""

from collections.abc import Callable, Sequence

from sparkhf.engine.kernels.builder import INT8, INT16, INT32, Array, Index, KernelBuilder, Value, Variable

# Takes a vector of sums and two vectors of words. It multiplies their values, and adds each word's products to its sum.
MultiplyAdd = Callable[[Value, Value, Value], Value]


def multiply_add_int8(sums: Value, unsigned: Value, signed: Value) -> Value:
    """Multiplies unsigned bytes by signed bytes. Without VNNI, two products must add up to a 16-bit number."""
    builder = sums.builder
    if builder.target.has_vnni:
        return builder.call(f"llvm.x86.avx512.vpdpbusd.{32 * builder.lanes}", sums.type, sums, unsigned, signed)
    intrinsic = "llvm.x86.avx512.pmaddubs.w.512" if builder.lanes == 16 else "llvm.x86.avx2.pmadd.ub.sw"
    pair_sums = builder.call(intrinsic, sums.bitcast(INT16).type, unsigned.bitcast(INT8), signed.bitcast(INT8))
    pairs_of_ones = builder.filled(0x00010001)
    return multiply_add_int16(sums, pair_sums.bitcast(INT32), pairs_of_ones)


def multiply_add_int16(sums: Value, left: Value, right: Value) -> Value:
    """Multiplies signed 16-bit values."""
    builder = sums.builder
    if builder.target.has_vnni:
        return builder.call(f"llvm.x86.avx512.vpdpwssd.{32 * builder.lanes}", sums.type, sums, left, right)
    intrinsic = "llvm.x86.avx512.pmaddw.d.512" if builder.lanes == 16 else "llvm.x86.avx2.pmadd.wd"
    return sums + builder.call(intrinsic, sums.type, left.bitcast(INT16), right.bitcast(INT16))


class Tile:
    """The sums of a few rows of a matrix product, for a few vectors of its columns. They start at zero.

    Attributes:
        rows: For each row, its vectors of sums.
        sums: All of those vectors.
    """

    def __init__(self, builder: KernelBuilder, rows: int, vectors: int, multiply_add: MultiplyAdd) -> None:
        self.builder = builder
        self.multiply_add = multiply_add
        self.rows = [[builder.filled(0) for _ in range(vectors)] for _ in range(rows)]
        self.sums: list[Variable] = [sums for row in self.rows for sums in row]

    def add_word(self, left: Array, left_stride: int, strips: Sequence[Array], strip_stride: int, word: Index) -> None:
        """Adds the products of one word of each row with one word of each column.

        Args:
            left: The left matrix, in words, from the tile's first row on.
            left_stride: How many words apart its rows are.
            strips: For each vector of the tile, its columns of the right matrix.
            strip_stride: How many words apart the rows of a strip are.
            word: Which word to multiply.
        """
        columns = [strip.vector(word * strip_stride) for strip in strips]
        for index, row in enumerate(self.rows):
            row_word = left.at(word)[index * left_stride].broadcast()
            for sums, column_words in zip(row, columns, strict=True):
                sums.set(self.multiply_add(sums, row_word, column_words))
