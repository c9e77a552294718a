"""Token vectors to one vector a row, for a whole batch at once and without waiting for a GPU."""

import torch
from torch import Tensor


def pool(tokens: Tensor, lengths: Tensor, mode: str, unpooled: int) -> Tensor:
    """`tokens` holds the rows one after another. Each row's first `unpooled` are left out, but never its last."""
    ends = lengths.cumsum(0)
    starts = ends - lengths
    skipped = (lengths - 1).clamp(max=unpooled)
    if mode in ("cls", "lasttoken"):
        return tokens[starts + skipped if mode == "cls" else ends - 1]

    def over_rows(values: Tensor, how: str) -> Tensor:
        return torch.segment_reduce(values, how, lengths=lengths, unsafe=True)

    row = torch.repeat_interleave(lengths, output_size=len(tokens))
    position = torch.arange(len(tokens), device=tokens.device) - starts[row]
    counted = (position >= skipped[row])[:, None]
    if mode == "max":
        return over_rows(tokens.masked_fill(~counted, -torch.inf), "max")
    weights = (counted * (position[:, None] + 1) if mode == "weightedmean" else counted).to(tokens.dtype)
    total = over_rows(weights, "sum")
    return over_rows(tokens * weights, "sum") / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
