"""Attention over rows that lie one after another in a matrix of tokens, in the way that suits each device."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sparkhf.compat import variable_length_attention
from sparkhf.engine.runtime.devices import to_device

# Rows down to this share of a group's first are padded to it.
LEAST_FILL = 0.75


class EqualRuns:
    """For a CPU: neighbours of equal length attend in one call, with no mask and no copy."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.runs = [(len(list(equals)), length) for length, equals in groupby(lengths)]
        self.sizes = [rows * length for rows, length in self.runs]

    def attend(self, qkv: Tensor) -> Tensor:
        """From tokens x 3 x heads x size to tokens x heads x size."""
        context = torch.empty_like(qkv[:, 0])
        for run, part, out in zip(self.runs, qkv.split(self.sizes), context.split(self.sizes), strict=True):
            out.unflatten(0, run).copy_(_attend(part.unflatten(0, run)))
        return context

    def mix(self, probes: Tensor, x: Tensor) -> Tensor:
        """For each of a row's probes, the mean of its tokens, weighted by the softmax of their products with it."""
        parts = zip(self.runs, x.split(self.sizes), probes.split([rows for rows, _ in self.runs]), strict=True)
        return torch.cat([_mix(probe, part.unflatten(0, run)) for run, part, probe in parts])


class PaddedGroups:
    """For a GPU, where a call costs more than a little padding: neighbours of like length attend under a mask."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths = np.array(lengths)
        self.device = device
        self.borders = np.cumsum([0, *lengths])

    @cached_property
    def groups(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Each group's tokens as rows x width, which of those are real, and the places of the real ones."""
        lengths = self.lengths.tolist()
        firsts = [0]
        for row, length in enumerate(lengths):
            if not LEAST_FILL * lengths[firsts[-1]] <= length <= lengths[firsts[-1]]:
                firsts.append(row)
        groups = []
        for first, end in zip(firsts, [*firsts[1:], len(lengths)], strict=True):
            positions = np.arange(lengths[first])
            own = self.lengths[first:end, None]
            # A row is padded with its own last token: another row's NaN would pass through the mask.
            tokens = self.borders[first:end, None] + np.minimum(positions, own - 1)
            real = positions < own
            groups.append(
                (
                    to_device(tokens, self.device),
                    to_device(real, self.device),
                    to_device(np.flatnonzero(real), self.device),
                )
            )
        return groups

    def attend(self, qkv: Tensor) -> Tensor:
        return torch.cat(
            [_attend(qkv[tokens], real[:, None, None]).flatten(0, 1)[places] for tokens, real, places in self.groups]
        )

    def attend_for_training(self, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
        """With gradients and dropout. There is a query for each token, or one for each row."""
        tokens = torch.cat([tokens.flatten() for tokens, _, _ in self.groups])
        shapes = [real.shape for _, real, _ in self.groups]

        def grouped(x: Tensor) -> list[Tensor]:
            # One gather and one split: the backward pass of each would otherwise fill a whole matrix for every group.
            if len(x) < len(key):
                return [part[:, :, None] for part in x.split([rows for rows, _ in shapes])]
            parts = x.index_select(0, tokens).split([shape.numel() for shape in shapes])
            return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]

        contexts = []
        for *qkv, (_, real, places) in zip(*map(grouped, (query, key, value)), self.groups, strict=True):
            context = functional.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], real[:, None, None], dropout)
            context = context.transpose(1, 2).flatten(0, 1)
            contexts.append(context if len(query) < len(key) else context.index_select(0, places))
        return torch.cat(contexts)

    def mix(self, probes: Tensor, x: Tensor) -> Tensor:
        parts = zip(self.groups, probes.split([len(tokens) for tokens, _, _ in self.groups]), strict=True)
        return torch.cat([_mix(probe, x[tokens], real[:, None]) for (tokens, real, _), probe in parts])


class VariableLengths(PaddedGroups):
    """One call of FlashAttention for the whole batch. It takes half precision, on an A100 or later."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        super().__init__(lengths, device)
        self.offsets = to_device(self.borders.astype(np.int32), device)
        self.longest = max(lengths)

    def attend(self, qkv: Tensor) -> Tensor:
        return variable_length_attention()(*qkv.unbind(1), self.offsets, self.offsets, self.longest, self.longest)


AttentionLayout = EqualRuns | PaddedGroups


def _attend(qkv: Tensor, mask: Tensor | None = None) -> Tensor:
    query, key, value = qkv.permute(2, 0, 3, 1, 4)
    return functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2)


def _mix(probes: Tensor, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
    scores = probes @ tokens.transpose(1, 2)
    return (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(dim=2) @ tokens
