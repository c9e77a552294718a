"""Pools the hidden states of tokens into one vector for each sequence, without synchronizing with the GPU."""

import torch
from torch import Tensor


def pool(hidden_states: Tensor, lengths: Tensor, mode: str, skipped_tokens: int | Tensor) -> Tensor:
    """Returns one vector for each sequence of a batch, in a tensor of shape (sequences, hidden size).

    Args:
        hidden_states: The hidden states of all sequences, concatenated without padding, of shape (tokens, hidden size).
        lengths: The number of tokens in each sequence, of shape (sequences,).
        mode: A pooling mode of sentence-transformers, such as "mean", "cls" or "lasttoken".
        skipped_tokens: How many tokens at the start of each sequence, such as a prompt, are left out: one number, or
            one for each sequence. A sequence's last token is never left out.
    """
    ends = lengths.cumsum(0)
    starts = ends - lengths
    skipped_counts = (lengths - 1).clamp(max=skipped_tokens)
    if mode == "cls":
        return hidden_states[starts + skipped_counts]
    if mode == "lasttoken":
        return hidden_states[ends - 1]

    def reduce_sequences(values: Tensor, reduction: str) -> Tensor:
        # `unsafe` skips the checks of `lengths`, which would wait for the GPU.
        return torch.segment_reduce(values, reduction, lengths=lengths, unsafe=True)

    # For each token, these are the index of its sequence and its position in that sequence.
    sequence_indices = torch.repeat_interleave(lengths, output_size=len(hidden_states))
    positions = torch.arange(len(hidden_states), device=hidden_states.device) - starts[sequence_indices]
    is_pooled = (positions >= skipped_counts[sequence_indices])[:, None]
    if mode == "max":
        return reduce_sequences(hidden_states.masked_fill(~is_pooled, -torch.inf), "max")

    weights = is_pooled * (positions[:, None] + 1) if mode == "weightedmean" else is_pooled
    weights = weights.to(hidden_states.dtype)
    total_weights = reduce_sequences(weights, "sum")
    divisors = total_weights.sqrt() if mode == "mean_sqrt_len_tokens" else total_weights
    return reduce_sequences(hidden_states * weights, "sum") / divisors
