"""Bidirectional self-attention over a packed batch, whose sequences lie end to end in one matrix of tokens.

An attention layout is built for each batch from the lengths of its sequences, and keeps each token's attention within
its sequence. There is a layout for CPUs, one for any GPU, and one for GPUs that have FlashAttention. Each has:

- `attend`, from fused queries, keys and values of shape [tokens, 3, heads, head_dim] to [tokens, heads, head_dim].
- `pool`, which is attention with a single query for each sequence and head, and with the hidden states as both keys
  and values. It takes queries of shape [sequences, heads, hidden_size] and hidden states of shape
  [tokens, hidden_size], and returns [sequences, heads, hidden_size].
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sparkhf.compat import variable_length_attention
from sparkhf.engine.runtime.devices import to_device

# A sequence joins a padded group only if it is at least this share of the length of the group's first sequence.
MIN_LENGTH_RATIO = 0.75


class EqualLengthAttention:
    """The attention layout for a CPU. Adjacent sequences of equal length attend in one call, with no mask or copy.

    Attributes:
        run_shapes: For each run of equal lengths, its number of sequences and their length.
        token_counts: The number of tokens in each run.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.run_shapes = [(len(list(run)), length) for length, run in groupby(lengths)]
        self.token_counts = [sequences * length for sequences, length in self.run_shapes]

    def attend(self, qkv: Tensor) -> Tensor:
        """Returns the attention output, [tokens, heads, head_dim], for `qkv` of shape [tokens, 3, heads, head_dim]."""
        context = torch.empty_like(qkv[:, 0])
        runs = zip(self.run_shapes, qkv.split(self.token_counts), context.split(self.token_counts), strict=True)
        for shape, run_qkv, run_context in runs:
            run_context.unflatten(0, shape).copy_(_attend(run_qkv.unflatten(0, shape)))
        return context

    def pool(self, queries: Tensor, hidden_states: Tensor) -> Tensor:
        """Returns, for each query, the attention-weighted mean of the hidden states of its sequence."""
        states_by_run = hidden_states.split(self.token_counts)
        queries_by_run = queries.split([sequences for sequences, _ in self.run_shapes])
        runs = zip(self.run_shapes, queries_by_run, states_by_run, strict=True)
        return torch.cat([_pool(run_queries, states.unflatten(0, shape)) for shape, run_queries, states in runs])


class _PaddedGroup(NamedTuple):
    """Adjacent sequences of a packed batch, padded to the length of the first."""

    token_indices: Tensor  # [sequences, length]. Indexing the packed tokens with it pads them.
    mask: Tensor  # [sequences, length], and false at padding.
    unpad_indices: Tensor  # [tokens]. Indexing the flattened group with it drops the padding.


class PaddedGroupAttention:
    """The attention layout for a GPU, where a kernel launch costs more than a little padding.

    Adjacent sequences of similar length are padded, and attend in one call under a mask.

    Attributes:
        borders: The index of each sequence's first token, followed by the total number of tokens.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths = np.array(lengths)
        self.device = device
        self.borders = np.cumsum([0, *lengths])

    @cached_property
    def groups(self) -> list[_PaddedGroup]:
        """The groups that the batch is cut into, in the order of their sequences."""
        lengths = self.lengths.tolist()
        starts = [0]
        for index, length in enumerate(lengths):
            padded_length = lengths[starts[-1]]
            if not MIN_LENGTH_RATIO * padded_length <= length <= padded_length:
                starts.append(index)
        ends = [*starts[1:], len(lengths)]
        return [self._make_group(start, end) for start, end in zip(starts, ends, strict=True)]

    def _make_group(self, start: int, end: int) -> _PaddedGroup:
        """Returns the group of the sequences from `start` up to `end`, of which the first is the longest."""
        positions = np.arange(self.lengths[start])
        lengths = self.lengths[start:end, None]
        # A sequence is padded with its last token, because another sequence's NaN would pass through the mask.
        token_indices = self.borders[start:end, None] + np.minimum(positions, lengths - 1)
        mask = positions < lengths
        return _PaddedGroup(
            token_indices=to_device(token_indices, self.device),
            mask=to_device(mask, self.device),
            unpad_indices=to_device(np.flatnonzero(mask), self.device),
        )

    def attend(self, qkv: Tensor) -> Tensor:
        """Returns the attention output, [tokens, heads, head_dim], for `qkv` of shape [tokens, 3, heads, head_dim]."""
        contexts = [
            _attend(qkv[group.token_indices], group.mask[:, None, None]).flatten(0, 1)[group.unpad_indices]
            for group in self.groups
        ]
        return torch.cat(contexts)

    def attend_for_training(self, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
        """Returns the attention output with dropout, in a form whose backward pass is cheap.

        `key` and `value` have shape [tokens, heads, head_dim]. `query` has that shape too or, with a single query for
        each sequence, [sequences, heads, head_dim]. The output has the shape of `query`.
        """
        token_indices = torch.cat([group.token_indices.flatten() for group in self.groups])
        shapes = [group.mask.shape for group in self.groups]

        def pad_into_groups(states: Tensor) -> list[Tensor]:
            """Returns a tensor of shape [sequences, heads, length, head_dim] for each group."""
            # One gather and one split serve all groups. Otherwise the backward pass would fill a whole matrix for each.
            parts = states.index_select(0, token_indices).split([shape.numel() for shape in shapes])
            return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]

        has_single_query = len(query) < len(key)
        if has_single_query:
            queries = [part[:, :, None] for part in query.split([sequences for sequences, _ in shapes])]
        else:
            queries = pad_into_groups(query)
        keys = pad_into_groups(key)
        values = pad_into_groups(value)

        contexts = []
        for group, group_query, group_key, group_value in zip(self.groups, queries, keys, values, strict=True):
            context = functional.scaled_dot_product_attention(
                group_query, group_key, group_value, attn_mask=group.mask[:, None, None], dropout_p=dropout
            )
            context = context.transpose(1, 2).flatten(0, 1)
            contexts.append(context if has_single_query else context.index_select(0, group.unpad_indices))
        return torch.cat(contexts)

    def pool(self, queries: Tensor, hidden_states: Tensor) -> Tensor:
        """Returns, for each query, the attention-weighted mean of the hidden states of its sequence."""
        queries_by_group = queries.split([len(group.mask) for group in self.groups])
        pooled = [
            _pool(group_queries, hidden_states[group.token_indices], group.mask[:, None])
            for group, group_queries in zip(self.groups, queries_by_group, strict=True)
        ]
        return torch.cat(pooled)


class VarlenFlashAttention(PaddedGroupAttention):
    """The attention layout that runs a whole batch in one call of variable-length FlashAttention.

    It needs half precision, and an A100 or a later GPU.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        super().__init__(lengths, device)
        self.cu_seqlens = to_device(self.borders.astype(np.int32), device)
        self.max_seqlen = max(lengths)

    def attend(self, qkv: Tensor) -> Tensor:
        flash_attention = variable_length_attention()
        query, key, value = qkv.unbind(1)
        return flash_attention(query, key, value, self.cu_seqlens, self.cu_seqlens, self.max_seqlen, self.max_seqlen)


AttentionLayout = EqualLengthAttention | PaddedGroupAttention


def _attend(qkv: Tensor, mask: Tensor | None = None) -> Tensor:
    """Returns [sequences, length, heads, head_dim] for `qkv` of shape [sequences, length, 3, heads, head_dim]."""
    query, key, value = qkv.permute(2, 0, 3, 1, 4)
    return functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2)


def _pool(queries: Tensor, hidden_states: Tensor, mask: Tensor | None = None) -> Tensor:
    """Averages `hidden_states`, [sequences, length, hidden_size], by the softmax of their products with each query."""
    scores = queries @ hidden_states.transpose(1, 2)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    return scores.softmax(dim=2) @ hidden_states
