"""Samples a token so that the choice depends on the sequence's seed and step, and never on the rest of the batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

# For each sampling argument, this gives transformers' logits warper and the value with which it does nothing. The
# order is that in which `generate` applies them.
WARPERS = {
    "temperature": ("TemperatureLogitsWarper", 1),
    "top_h": ("TopHLogitsWarper", None),
    "top_k": ("TopKLogitsWarper", 0),
    "top_p": ("TopPLogitsWarper", 1),
    "min_p": ("MinPLogitsWarper", None),
    "typical_p": ("TypicalLogitsWarper", 1),
    "epsilon_cutoff": ("EpsilonLogitsWarper", 0),
    "eta_cutoff": ("EtaLogitsWarper", 0),
}
# transformers samples from the 50 likeliest tokens unless it is told otherwise.
DEFAULT_SAMPLING_ARGUMENTS = {"top_k": 50}


def build_warpers(arguments: Mapping[str, Any]) -> list[Callable[[Tensor | None, Tensor], Tensor]]:
    """Returns the logits warpers that have an effect, given a value or None for each name in `WARPERS`."""
    import transformers

    warpers = []
    for name, (class_name, neutral_value) in WARPERS.items():
        value = arguments[name]
        if value not in (None, neutral_value):
            warper_class = getattr(transformers, class_name)
            warpers.append(warper_class(value if name == "top_k" else float(value)))
    return warpers


def sample_token(logits: np.ndarray, seed: int, step: int) -> int:
    """Returns a token id that is drawn from the softmax of `logits`, which have the shape (vocabulary,).

    It uses the Gumbel-max trick, with noise that is a hash of the seed, the step and the token. So there is no random
    generator whose state could depend on the batch. Unlike a point on the cumulative distribution, the choice also
    all but never turns on rounding.
    """
    candidates = np.flatnonzero(logits > -np.inf)
    if len(candidates) == 0:
        return 0
    step_and_token = candidates.astype(np.uint64) + np.uint64(step << 32)
    random_bits = _mix_bits(_mix_bits(step_and_token) ^ np.uint64(seed))
    # The top 52 bits give a number that is strictly between 0 and 1.
    uniform = ((random_bits >> np.uint64(12)) + 0.5) / 2.0**52
    return int(candidates[np.argmax(logits[candidates] - np.log(-np.log(uniform)))])


def _mix_bits(bits: np.ndarray) -> np.ndarray:
    """Hashes each 64-bit integer with SplitMix64's mixing function."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))
