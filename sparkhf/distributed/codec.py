"""Quantizes gradients to int8, so that the ranks send each other a quarter of the bytes.

Gradients are laid out as fp32 rows of shape (rows, ROW), and each row is quantized with its own scale. Encoded rows
are int8, of shape (rows, ENCODED_ROW_BYTES).
"""

import numpy as np
import torch
from torch import Tensor

# This many values share a scale.
ROW_LENGTH = 1024
MAX_QUANTIZED_VALUE = 127
# An encoded row holds its quantized values, and then the four bytes of its fp32 scale.
ENCODED_ROW_BYTES = ROW_LENGTH + 4
# At least this share of a row's largest value is sent. Otherwise, a value that is always above the quantile would
# never arrive in full.
MIN_CLIP_SHARE = 0.25
# This keeps the residual from decaying into denormal numbers, which are slow.
MIN_SCALE = 1e-20
# This many rows stay in a core's cache from one operation to the next.
CPU_BLOCK_ROWS = 128


def encode(rows: Tensor, quantile: float) -> Tensor:
    """Clips each row at that quantile of its magnitudes, and returns the encoded rows.

    `rows` is changed in place: it is left with the residual, which is what was clipped or rounded away. A row that is
    not finite decodes to NaN, and leaves no residual.
    """
    encoded = rows.new_empty(len(rows), ENCODED_ROW_BYTES, dtype=torch.int8)
    for block, encoded_block in zip(_split_into_blocks(rows), _split_into_blocks(encoded), strict=True):
        scales = _clip_thresholds(block.abs(), quantile).div_(MAX_QUANTIZED_VALUE).clamp_(min=MIN_SCALE)
        quantized = torch.div(block, scales).round_().clamp_(-MAX_QUANTIZED_VALUE, MAX_QUANTIZED_VALUE)
        # The cast to int8 is vectorized if it goes through int16.
        encoded_block[:, :ROW_LENGTH] = quantized.to(torch.int16)
        encoded_block[:, ROW_LENGTH:] = scales.view(torch.int8)
        block.sub_(quantized.mul_(scales)).nan_to_num_(nan=0, posinf=0, neginf=0)
    return encoded


def decode(encoded: Tensor, into: Tensor) -> Tensor:
    """Dequantizes the encoded rows into the fp32 rows `into`, and returns those."""
    for encoded_block, block in zip(_split_into_blocks(encoded), _split_into_blocks(into), strict=True):
        block.copy_(encoded_block[:, :ROW_LENGTH]).mul_(_read_scales(encoded_block))
    return into


def average(encoded: Tensor, ranks: int) -> tuple[Tensor, Tensor]:
    """Returns the encoded mean of some rows over the ranks, and the fp32 residual of rounding that mean.

    `encoded` holds rank 0's rows, then rank 1's, and so on. The mean is not clipped again, which spares a
    second search for quantiles.
    """
    rows_by_rank = encoded.unflatten(0, (ranks, -1))
    mean = encoded.new_zeros(rows_by_rank.shape[1], ROW_LENGTH, dtype=torch.float32)
    for rank_rows in rows_by_rank:
        for encoded_block, mean_block in zip(_split_into_blocks(rank_rows), _split_into_blocks(mean), strict=True):
            mean_block += encoded_block[:, :ROW_LENGTH].float().mul_(_read_scales(encoded_block) / ranks)
    encoded_mean = encode(mean, quantile=1.0)
    # Encoding has left only the residual in `mean`.
    return encoded_mean, mean


def _split_into_blocks(rows: Tensor) -> tuple[Tensor, ...]:
    """Returns views of the rows that each fit a CPU core's cache. A GPU takes all rows as one block."""
    return rows.split(CPU_BLOCK_ROWS) if rows.is_cpu else (rows,)


def _read_scales(encoded: Tensor) -> Tensor:
    """Returns a view of the encoded rows' scales, of shape (rows, 1)."""
    return encoded[:, ROW_LENGTH:].view(torch.float32)


def _clip_thresholds(magnitudes: Tensor, quantile: float) -> Tensor:
    """Returns the magnitude at which each row is clipped, of shape (rows, 1)."""
    largest = magnitudes.amax(dim=1, keepdim=True)
    sorted_index = round(quantile * (ROW_LENGTH - 1))
    if sorted_index == ROW_LENGTH - 1:
        return largest
    if magnitudes.is_cpu:
        # NumPy's selection is vectorized, and torch's is not.
        quantiles = torch.from_numpy(np.partition(magnitudes.numpy(), sorted_index, axis=1)[:, sorted_index, None])
    else:
        quantiles = magnitudes.kthvalue(sorted_index + 1, dim=1, keepdim=True).values
    # A sparse row is not clipped, because its few large values are all that there is to send.
    is_dense = quantiles > largest / MAX_QUANTIZED_VALUE
    return torch.where(is_dense, torch.maximum(quantiles, MIN_CLIP_SHARE * largest), largest)
