"""Which rows a rank takes of a step, and at what rate it learns. Pure functions."""

import math
from collections.abc import Sequence


def deal(lengths: Sequence[int], rank: int, ranks: int, passes: int) -> list[list[int]]:
    """The indices of a rank's rows, in exactly `passes` parts, of which some may be empty.

    Dealt by length, so that the ranks get about equal work and a part's rows need little padding.
    """
    own = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)[rank::ranks]
    return [own[len(own) * part // passes : len(own) * (part + 1) // passes] for part in range(passes)]


def rate_factor(step: int, steps: int, warmup_ratio: float, schedule: str) -> float:
    """The share of the learning rate for the step of that number, counted from 0; as in transformers."""
    warmup = int(steps * warmup_ratio)
    if step < warmup:
        return step / warmup
    done = (step - warmup) / (steps - warmup)
    return {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1.0}[schedule]
