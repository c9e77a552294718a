"""Which rows a rank takes of a step, and at what rate it learns. Pure functions."""

import heapq
import math
from collections.abc import Sequence

import numpy as np


def assign_rows(lengths: Sequence[int], rank: int, ranks: int, passes: int) -> list[list[int]]:
    """The indices of a rank's rows, the longest first, in exactly `passes` parts, of which some may be empty.

    Each row goes to the rank with the fewest tokens so far, so that none waits for another.
    """
    loads = [(0, other) for other in range(ranks)]
    own = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        tokens, taker = loads[0]
        heapq.heapreplace(loads, (tokens + lengths[index], taker))
        own += [index] * (taker == rank)
    return [own[len(own) * part // passes : len(own) * (part + 1) // passes] for part in range(passes)]


def micro_batches(lengths: Sequence[int], overhead: float) -> list[slice]:
    """Cuts rows, the longest first, wherever that spares more tokens of padding than the `overhead` of a pass."""
    cuts = []
    pending = [(0, len(lengths))]
    while pending:
        start, stop = pending.pop()
        widths = np.maximum.accumulate(np.array(lengths[start:stop])[::-1])[::-1]
        spared = (widths[0] - widths) * np.arange(stop - start, 0, -1)
        if spared.max() > overhead:
            middle = start + int(spared.argmax())
            pending += [(middle, stop), (start, middle)]
        else:
            cuts.append(slice(start, stop))
    return cuts


def learning_rate_factor(step: int, steps: int, warmup_ratio: float, schedule: str) -> float:
    """The share of the learning rate for the step of that number, counted from 0; as in transformers."""
    warmup = int(steps * warmup_ratio)
    if step < warmup:
        return step / warmup
    done = (step - warmup) / (steps - warmup)
    return {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1.0}[schedule]
