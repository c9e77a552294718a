"""Gradients as 8-bit levels, in rows that each have their own scale."""

import numpy as np
import torch
from torch import Tensor

ROW = 1024
LEVELS = 127
# A row's levels, and then the four bytes of its step.
CODED_ROW = ROW + 4
# At least this share of a row's largest value is sent. Else one that is always above the quantile would never arrive.
LEAST_CLIP = 0.25
# Keeps what is left over from decaying into denormal numbers, which are slow.
LEAST_STEP = 1e-20
# So many rows stay in a core's cache from one operation to the next.
CPU_ROWS = 128


def encode(rows: Tensor, quantile: float) -> Tensor:
    """Clips each row at that quantile of its magnitudes. What was clipped or rounded away is left in `rows`.

    A row that is not finite decodes to NaN, and leaves nothing behind.
    """
    coded = rows.new_empty(len(rows), CODED_ROW, dtype=torch.int8)
    for values, into in zip(_blocks(rows), _blocks(coded), strict=True):
        step = _clips(values.abs(), quantile).div_(LEVELS).clamp_(min=LEAST_STEP)
        levels = torch.div(values, step).round_().clamp_(-LEVELS, LEVELS)
        # By way of int16, the cast is vectorized.
        into[:, :ROW] = levels.to(torch.int16)
        into[:, ROW:] = step.view(torch.int8)
        values.sub_(levels.mul_(step)).nan_to_num_(0, 0, 0)
    return coded


def decode(coded: Tensor, into: Tensor) -> Tensor:
    for part, values in zip(_blocks(coded), _blocks(into), strict=True):
        values.copy_(part[:, :ROW]).mul_(part[:, ROW:].view(torch.float32))
    return into


def average(coded: Tensor, ranks: int) -> tuple[Tensor, Tensor]:
    """From every rank's version of some rows: their mean, coded, and what rounding that left over.

    The mean is not clipped again, which spares a second search for quantiles.
    """
    versions = coded.unflatten(0, (ranks, -1))
    mean = coded.new_zeros(versions.shape[1], ROW, dtype=torch.float32)
    for version in versions:
        for part, total in zip(_blocks(version), _blocks(mean), strict=True):
            total += part[:, :ROW].float().mul_(part[:, ROW:].view(torch.float32) / ranks)
    return encode(mean, 1.0), mean


def _blocks(rows: Tensor) -> tuple[Tensor, ...]:
    return rows.split(CPU_ROWS) if rows.is_cpu else (rows,)


def _clips(sizes: Tensor, quantile: float) -> Tensor:
    peak = sizes.amax(dim=1, keepdim=True)
    place = round(quantile * (ROW - 1))
    if place == ROW - 1:
        return peak
    if sizes.is_cpu:  # NumPy's selection is vectorized, and torch's is not
        clip = torch.from_numpy(np.partition(sizes.numpy(), place, axis=1)[:, place, None])
    else:
        clip = sizes.kthvalue(place + 1, dim=1, keepdim=True).values
    # In a sparse row, the few large values are all that there is to send.
    return torch.where(clip > peak / LEVELS, torch.maximum(clip, LEAST_CLIP * peak), peak)
