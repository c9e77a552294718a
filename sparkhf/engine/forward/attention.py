"""Attention over a packed batch, whose sequences lie end to end in one matrix of tokens.

An attention layout is built for each batch from the lengths of its sequences, and keeps each token's attention within
its sequence. There is a layout for CPUs, one for any GPU, and one for GPUs that have FlashAttention. Each has:

- `attend`, from queries, keys and values of shape [tokens, heads, head_dim] to an output of the queries' shape. Keys
  and values may have fewer heads.
- `rotate`, which applies rotary position embeddings.
- `pool`, which is attention with a single query for each sequence and head, and with the hidden states as both keys
  and values. It takes queries of shape [sequences, heads, hidden_size] and hidden states of shape
  [tokens, hidden_size], and returns [sequences, heads, hidden_size].
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sparkhf.compat import variable_length_attention
from sparkhf.engine.forward.families import CAUSAL, WHOLE_SEQUENCE, Window
from sparkhf.engine.runtime.devices import to_device

# A sequence joins a padded group only if it is at least this share of the length of the group's first sequence.
MIN_LENGTH_RATIO = 0.75
# Under a sliding window, this many queries attend at a time, so that time and memory are linear in a text's length.
QUERIES_PER_WINDOWED_CALL = 128


@dataclass(frozen=True, eq=False)
class AttentionPattern:
    """How a layer's attention differs from the plain kind, in which every token sees its whole sequence.

    Attributes:
        distance_bias: What each head adds to a score, by how far the key lies after the query: [heads, distances]. The
            distance 0 is in the middle, and the ends hold for all greater distances.
        extra_scores: Takes queries and keys, [sequences, heads, length, head_dim], and returns more terms for their
            products, [sequences, heads, length, length].
        score_factor: What the products are multiplied by, besides one over the square root of head_dim.
    """

    window: Window = WHOLE_SEQUENCE
    distance_bias: Tensor | None = None
    extra_scores: Callable[[Tensor, Tensor], Tensor] | None = None
    score_factor: float = 1.0

    @property
    def has_plain_scores(self) -> bool:
        return self.distance_bias is None and self.extra_scores is None and self.score_factor == 1

    @property
    def is_plain(self) -> bool:
        return self.has_plain_scores and self.window == WHOLE_SEQUENCE


PLAIN_ATTENTION = AttentionPattern()


class _Layout:
    """What all attention layouts share."""

    def rotate(self, heads: Tensor, cosines: Tensor, sines: Tensor) -> None:
        """Rotates `heads`, [tokens, heads, head_dim], in place. The others have the shape [tokens, head_dim / 2]."""
        first, second = heads.chunk(2, dim=2)
        first_times_sine = first * sines[:, None]
        first.mul_(cosines[:, None]).addcmul_(second, sines[:, None], value=-1)
        second.mul_(cosines[:, None]).add_(first_times_sine)


class EqualLengthAttention(_Layout):
    """The attention layout for a CPU. Adjacent sequences of equal length attend in one call, with no mask or copy.

    Attributes:
        run_shapes: For each run of equal lengths, its number of sequences and their length.
        token_counts: The number of tokens in each run.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.run_shapes = [(len(list(run)), length) for length, run in groupby(lengths)]
        self.token_counts = [sequences * length for sequences, length in self.run_shapes]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, pattern: AttentionPattern) -> Tensor:
        """Returns the attention output, [tokens, heads, head_dim]."""
        context = query.new_empty(query.shape)
        runs = zip(*(tensor.split(self.token_counts) for tensor in (query, key, value, context)), strict=True)
        for shape, run in zip(self.run_shapes, runs, strict=True):
            run_query, run_key, run_value, run_context = (tensor.unflatten(0, shape) for tensor in run)
            run_context.copy_(_attend(run_query, run_key, run_value, pattern))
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


class PaddedGroupAttention(_Layout):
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

    def attend(self, query: Tensor, key: Tensor, value: Tensor, pattern: AttentionPattern) -> Tensor:
        """Returns the attention output, [tokens, heads, head_dim]."""
        contexts = []
        for group in self.groups:
            group_query, group_key, group_value = (tensor[group.token_indices] for tensor in (query, key, value))
            context = _attend(group_query, group_key, group_value, pattern, group.mask[:, None, None])
            contexts.append(context.flatten(0, 1)[group.unpad_indices])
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

    def attend(self, query: Tensor, key: Tensor, value: Tensor, pattern: AttentionPattern) -> Tensor:
        if not pattern.is_plain or key.shape != query.shape:
            return super().attend(query, key, value, pattern)
        flash_attention = variable_length_attention()
        return flash_attention(query, key, value, self.cu_seqlens, self.cu_seqlens, self.max_seqlen, self.max_seqlen)


AttentionLayout = EqualLengthAttention | PaddedGroupAttention


def _attend(
    query: Tensor, key: Tensor, value: Tensor, pattern: AttentionPattern, is_token: Tensor | None = None
) -> Tensor:
    """Attends within sequences of one length. All tensors have the shape [sequences, length, heads, head_dim].

    `is_token` has the shape [sequences, 1, 1, length], and is false at padding, which follows a sequence's tokens.
    """
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    _, heads, length, head_dim = query.shape
    if (heads_per_key := heads // key.shape[1]) > 1:
        key, value = (tensor.repeat_interleave(heads_per_key, dim=1) for tensor in (key, value))
    window = pattern.window
    if window == CAUSAL and pattern.has_plain_scores:
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2)
    if window.left is not None and window.right is not None and length > min(window.left, window.right) + 1:
        assert pattern.has_plain_scores
        return _attend_in_window(query, key, value, window.left, window.right, is_token).transpose(1, 2)

    scale = pattern.score_factor * head_dim**-0.5
    mask = None
    if pattern.extra_scores:
        mask = pattern.extra_scores(query, key).mul_(scale)
    elif pattern.distance_bias is not None:
        max_distance = pattern.distance_bias.shape[1] // 2
        positions = torch.arange(length, device=query.device)
        distances = (positions - positions[:, None]).clamp_(-max_distance, max_distance)
        mask = pattern.distance_bias[None, :, distances + max_distance].to(query.dtype)
    if is_token is not None:
        mask = is_token if mask is None else mask.where(is_token, -torch.inf)
    return functional.scaled_dot_product_attention(query, key, value, mask, scale=scale).transpose(1, 2)


def _attend_in_window(
    query: Tensor, key: Tensor, value: Tensor, left: int, right: int, is_token: Tensor | None
) -> Tensor:
    """Attends under a sliding window, for tensors of the shape [sequences, heads, length, head_dim]."""
    length = query.shape[2]
    positions = torch.arange(length, device=query.device)
    contexts = []
    for start in range(0, length, QUERIES_PER_WINDOWED_CALL):
        queries = slice(start, start + QUERIES_PER_WINDOWED_CALL)
        keys = slice(max(start - left, 0), queries.stop + right)
        distances = positions[keys] - positions[queries, None]
        mask = (distances >= -left) & (distances <= right)
        if is_token is not None:
            # Padding sees itself, since a query without any key would give NaN.
            mask = (mask & is_token[..., keys]) | (distances == 0)
        contexts.append(
            functional.scaled_dot_product_attention(query[:, :, queries], key[:, :, keys], value[:, :, keys], mask)
        )
    return torch.cat(contexts, dim=2)


def _pool(queries: Tensor, hidden_states: Tensor, mask: Tensor | None = None) -> Tensor:
    """Averages `hidden_states`, [sequences, length, hidden_size], by the softmax of their products with each query."""
    scores = queries @ hidden_states.transpose(1, 2)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    return scores.softmax(dim=2) @ hidden_states
