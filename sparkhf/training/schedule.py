"""Pure functions that plan a training step: each rank's rows, their micro-batches, and the learning rate."""

import heapq
import math
from collections.abc import Sequence

import numpy as np


def assign_rows(lengths: Sequence[int], rank: int, ranks: int, passes: int) -> list[list[int]]:
    """Returns the indices of the rows that `rank` takes, the longest first, in exactly `passes` lists.

    Each row goes to the rank with the fewest tokens so far, so that no rank waits for another. A list may be empty.
    """
    # This is a heap of each rank's tokens and its number.
    loads = [(0, number) for number in range(ranks)]
    indices = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        tokens, least_loaded_rank = loads[0]
        heapq.heapreplace(loads, (tokens + lengths[index], least_loaded_rank))
        if least_loaded_rank == rank:
            indices.append(index)
    count = len(indices)
    return [indices[count * number // passes : count * (number + 1) // passes] for number in range(passes)]


def micro_batches(lengths: Sequence[int], overhead: float) -> list[slice]:
    """Returns consecutive slices that split a batch of sequences with these lengths, ideally the longest first.

    The batch is split wherever that saves more tokens of padding than `overhead`, the cost of one more forward pass.
    """
    slices = []
    pending = [(0, len(lengths))]
    while pending:
        start, stop = pending.pop()
        # A split before position i pads the sequences from there on to widths[i], and no longer to widths[0].
        widths = np.maximum.accumulate(np.array(lengths[start:stop])[::-1])[::-1]
        saved_tokens = (widths[0] - widths) * np.arange(stop - start, 0, -1)
        if saved_tokens.max() > overhead:
            split = start + int(saved_tokens.argmax())
            # The first half goes on top of the stack, so that the slices come out in order.
            pending += [(split, stop), (start, split)]
        else:
            slices.append(slice(start, stop))
    return slices


def learning_rate_factor(step: int, steps: int, warmup_ratio: float, schedule: str) -> float:
    """Returns the fraction of the learning rate to use at `step`, counted from 0, as transformers' schedulers do."""
    warmup_steps = int(steps * warmup_ratio)
    if step < warmup_steps:
        return step / warmup_steps
    progress = (step - warmup_steps) / (steps - warmup_steps)
    factors = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1.0}
    return factors[schedule]
