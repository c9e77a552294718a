"""Samples a token so that the choice depends on the sequence's seed and step, and never on the rest of the batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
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
# "top_k" keeps all tokens that tie with the last one, so this many more are looked at.
SPARE_CANDIDATES = 64
# Without "top_k", each logit takes several 64-bit numbers. This many stay in a CPU's cache, or spare a GPU's memory.
LOGITS_AT_ONCE = {"cpu": 1 << 17, "cuda": 1 << 24}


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


class Sampler:
    """Samples the next token of every sequence in a batch at once, on the device that has the logits.

    Args:
        arguments: A value or None for each name in `WARPERS`.
    """

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.warpers = build_warpers(arguments)
        # "top_h" comes before "top_k", and looks at all tokens.
        self.top_k = arguments["top_k"] if arguments["top_h"] is None else None
        # Without "top_k", transformers' warper for "top_p" would sort the whole vocabulary.
        ends_with_top_p = bool(self.warpers) and type(self.warpers[-1]).__name__ == WARPERS["top_p"][0]
        self.top_p = self.warpers.pop().top_p if ends_with_top_p and not self.top_k else None  # type: ignore[attr-defined]

    def __call__(self, logits: Tensor, seeds: Sequence[int], steps: Sequence[int]) -> Tensor:
        """Returns a token for each row of `logits`. `steps` has how many tokens each sequence has generated."""
        import torch

        keys = torch.from_numpy(np.array([seeds, steps], np.uint64).view(np.int64).T).to(logits.device)
        if not self.top_k or self.top_k + SPARE_CANDIDATES >= logits.shape[1]:
            return self._sample_among_all(logits, keys)
        # Only the likeliest tokens can be drawn, so the warpers need not sort the whole vocabulary.
        best_logits, best_ids = logits.topk(self.top_k + SPARE_CANDIDATES)
        candidates = best_ids.sort().values
        tokens = self._sample(logits.gather(1, candidates), candidates, keys)
        last_logits = best_logits[:, -1]
        has_more_ties = (last_logits == best_logits[:, self.top_k - 1]) & last_logits.isfinite()
        if has_more_ties.any():
            tokens[has_more_ties] = self._sample_among_all(logits[has_more_ties], keys[has_more_ties])
        return tokens

    def _sample_among_all(self, logits: Tensor, keys: Tensor) -> Tensor:
        import torch

        all_ids = torch.arange(logits.shape[1], device=logits.device)
        rows_at_once = max(1, LOGITS_AT_ONCE[logits.device.type] // logits.shape[1])
        parts = zip(logits.split(rows_at_once), keys.split(rows_at_once), strict=True)
        return torch.cat([self._sample(part, all_ids.expand_as(part), part_keys) for part, part_keys in parts])

    def _sample(self, logits: Tensor, candidates: Tensor, keys: Tensor) -> Tensor:
        """Returns one of each row's `candidates`, drawn from the softmax of their warped logits.

        It uses the Gumbel-max trick, with noise that is a hash of the seed, the step and the token. So there is no
        random generator whose state could depend on the batch. Unlike a point on the cumulative distribution, the
        choice also all but never turns on rounding. `keys` has each row's seed and step.
        """
        for warper in self.warpers:
            logits = warper(None, logits)
        seeds, steps = keys.split(1, dim=1)
        random_bits = _mix_bits(_mix_bits(candidates + (steps << 32)).bitwise_xor_(seeds))
        # The top 52 bits give a number that is strictly between 0 and 1.
        uniform = _shift_right(random_bits, 12).double().add_(0.5).div_(2.0**52)
        noisy_logits = uniform.log_().neg_().log_().neg_().add_(logits)
        if self.top_p is None:
            best = noisy_logits.argmax(dim=1, keepdim=True)
        else:
            best = _best_in_nucleus(noisy_logits, logits, self.top_p)
        return candidates.gather(1, best)[:, 0]


def _best_in_nucleus(noisy_logits: Tensor, logits: Tensor, top_p: float) -> Tensor:
    """Returns the column of each row's greatest noisy logit among those that "top_p" keeps, [rows, 1], with no sort.

    transformers drops a token if it and all less likely ones have at most 1 - top_p together. So the winner is tested,
    and if it fails, it and all below it are ruled out. A few rounds are enough.
    """
    import torch

    probabilities = logits.softmax(dim=1)
    columns = torch.arange(logits.shape[1], device=logits.device)
    while True:
        best = noisy_logits.argmax(dim=1, keepdim=True)
        best_logits = logits.gather(1, best)
        is_at_most_best = (logits < best_logits) | ((logits == best_logits) & (columns <= best))
        mass = (probabilities * is_at_most_best).sum(dim=1, keepdim=True)
        is_dropped = (mass <= 1 - top_p) & best_logits.isfinite() & ~is_at_most_best.all(dim=1, keepdim=True)
        if not is_dropped.any():
            return best
        noisy_logits.masked_fill_(is_at_most_best & is_dropped, -torch.inf)


def _mix_bits(bits: Tensor) -> Tensor:
    """Hashes each 64-bit integer in place, with SplitMix64's mixing function. Sums and products wrap around."""
    bits += _as_signed(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= _shift_right(bits, shift)
        bits *= _as_signed(factor)
    return bits.bitwise_xor_(_shift_right(bits, 31))


def _shift_right(bits: Tensor, count: int) -> Tensor:
    """Shifts in zeros, as for unsigned integers, on which torch does no arithmetic."""
    return (bits >> count).bitwise_and_((1 << (64 - count)) - 1)


def _as_signed(unsigned: int) -> int:
    return unsigned - (1 << 64)
