"""Runs a Network on rows that are each at their own place in their own text.

Rows in work hold the first slots of one cache of keys and values. Only attention sees them padded.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sparkhf.engine.generation.networks import Attention, Layer, Network, Stack
from sparkhf.engine.runtime.devices import to_device

# From a layer's number and its tokens' queries, keys and values, each tokens x heads x size. None ends the pass.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor | None]


class Tokens:
    """Some rows' new tokens, one row after another."""

    def __init__(self, rows: Sequence[Sequence[int]], starts: Sequence[int], device: torch.device) -> None:
        self.lengths = lengths = np.array([len(row) for row in rows])
        real = np.arange(lengths.max()) < lengths[:, None]
        owners, columns = np.nonzero(real)
        self.ids = to_device(np.fromiter(chain.from_iterable(rows), np.int64), device)
        self.owners = to_device(owners, device)
        self.places = to_device(np.asarray(starts)[owners] + columns, device)
        self.shape = real.shape
        self.is_even = bool(real.all())
        self.real = to_device(np.flatnonzero(real), device)
        # A row is padded with its own last token.
        last = lengths.cumsum()[:, None] - 1
        self.padded = to_device(np.minimum(last - lengths[:, None] + 1 + np.arange(real.shape[1]), last), device)

    def pad(self, x: Tensor) -> Tensor:
        """From tokens x heads x size to rows x heads x width x size."""
        return (x.unflatten(0, self.shape) if self.is_even else x[self.padded]).transpose(1, 2)

    def unpad(self, x: Tensor) -> Tensor:
        flat = x.transpose(1, 2).flatten(0, 1).flatten(1)
        return flat if self.is_even else flat[self.real]


@dataclass(frozen=True)
class CacheSize:
    rows: int
    tokens: int  # that the decoder reads of a row, besides the shared ones
    source_tokens: int = 0


class KVCache:
    def __init__(
        self, network: Network, room: CacheSize, device: torch.device, dtype: torch.dtype, shared: Tensor | None = None
    ) -> None:
        """`shared` has the keys and values of a start that all prompts have, as layers x 2 x heads x tokens x size."""
        self.network = network
        self.stack = network.decoder
        self.device = device
        self.dtype = dtype
        self.shared = shared
        self.offset = 0 if shared is None else shared.shape[3]
        self.own, self.source = (self._cache(room.rows, tokens) for tokens in (room.tokens, room.source_tokens))
        self.lengths, self.source_lengths = np.zeros((2, room.rows), np.int64)

    def _cache(self, rows: int, tokens: int) -> Tensor:
        shape = (len(self.stack.layers), 2, rows, self.stack.key_heads, tokens, self.stack.size)
        if self.device.type == "cpu" and self.dtype == torch.float32:
            return torch.from_numpy(np.zeros(shape, np.float32))  # whose pages cost nothing until they are used
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def prefill(self, first: int, prompts: Sequence[Sequence[int]]) -> None:
        """Reads prompts into the slots from `first` on: whole for an encoder, else up to their last token."""
        slots = slice(first, first + len(prompts))
        self.lengths[slots] = 0
        if self.network.encoder:
            self._encode(slots, Tokens(prompts, [0] * len(prompts), self.device), self.network.encoder)
        elif any(len(prompt) > self.offset + 1 for prompt in prompts):
            self._decode(slots, [prompt[self.offset : -1] for prompt in prompts], to_the_end=False)

    def decode_step(self, tokens: Sequence[int]) -> Tensor:
        """Gives each of the first slots one more token, and returns their logits."""
        x = self._decode(slice(0, len(tokens)), [[token] for token in tokens], to_the_end=True)
        return self.network.head(self.stack.last_norm(x)).float()

    def copy(self, origin: int, target: int) -> None:
        for cache, lengths in ((self.own, self.lengths), (self.source, self.source_lengths)):
            lengths[target] = length = lengths[origin]
            cache[:, :, target, :, :length] = cache[:, :, origin, :, :length]

    def clear(self, slot: int) -> None:
        """A mask hides any finite leftover from the slot's next row, but not NaN."""
        self.own[:, :, slot] = 0
        self.source[:, :, slot] = 0

    def _encode(self, slots: slice, tokens: Tokens, encoder: Stack) -> None:
        self.source_lengths[slots] = tokens.lengths
        places = torch.arange(tokens.shape[1], device=self.device)
        mask = self._mask(places >= to_device(tokens.lengths, self.device)[:, None, None, None])
        mask = mask + encoder.bias(places - places[:, None]).to(self.dtype) if encoder.bias else mask

        def attend(_: int, *qkv: Tensor) -> Tensor:
            (query, key, value) = map(tokens.pad, qkv)
            scale = None if encoder.scaled else 1.0
            return tokens.unpad(functional.scaled_dot_product_attention(query, key, value, mask, scale=scale))

        x = encoder.last_norm(self._through(encoder, tokens, attend))
        for number, layer in enumerate(self.stack.layers):
            assert layer.cross and layer.cross.source
            pairs = layer.cross.source(x).to(self.dtype).view(len(x), 2, self.stack.heads, -1)
            self.source[number][:, tokens.owners + slots.start, :, tokens.places] = pairs

    def _decode(self, slots: slice, rows: Sequence[Sequence[int]], to_the_end: bool) -> Tensor:
        stack = self.stack
        tokens = Tokens(rows, self.lengths[slots].tolist(), self.device)
        self.lengths[slots] += tokens.lengths
        width = int(self.lengths[slots].max())
        owners = tokens.owners + slots.start
        distances = torch.arange(width, device=self.device) - tokens.places[tokens.padded][:, :, None]
        mask = self._mask(distances[:, None] > 0)
        mask = mask + stack.bias(distances).transpose(0, 1).to(self.dtype) if stack.bias else mask

        def attend(number: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor | None:
            keys, values = self.own[number]
            keys[owners, :, tokens.places] = key
            values[owners, :, tokens.places] = value
            if not to_the_end and number == len(stack.layers) - 1:
                return None
            shared = None if self.shared is None else self.shared[number]
            return tokens.unpad(self._attend(tokens.pad(query), self.own[number, :, slots, :, :width], mask, shared))

        if not self.network.encoder:
            return self._through(stack, tokens, attend)
        seen = int(self.source_lengths[slots].max())
        unseen = self._mask(to_device(np.arange(seen) >= self.source_lengths[slots, None, None, None], self.device))

        def cross(number: int, query: Tensor) -> Tensor:
            return tokens.unpad(self._attend(tokens.pad(query), self.source[number, :, slots, :, :seen], unseen, None))

        return self._through(stack, tokens, attend, cross)

    def _mask(self, hidden: Tensor) -> Tensor:
        return torch.zeros(hidden.shape, dtype=self.dtype, device=self.device).masked_fill_(hidden, -torch.inf)

    def _attend(self, query: Tensor, pairs: Tensor, mask: Tensor, shared: Tensor | None) -> Tensor:
        """Heads that share their keys attend as one head with more queries."""
        stack = self.stack
        (rows, _, width, size) = query.shape
        groups = stack.heads // stack.key_heads
        scale = size**-0.5 if stack.scaled else 1.0
        grouped = query.reshape(rows, stack.key_heads, groups * width, size)
        mask = mask.repeat(1, 1, groups, 1) if groups > 1 and width > 1 else mask
        if shared is None:
            return functional.scaled_dot_product_attention(grouped, pairs[0], pairs[1], mask, scale=scale).reshape(
                query.shape
            )

        def with_all_rows(x: Tensor, other: Tensor) -> Tensor:
            """The shared tokens meet every row's queries in one product."""
            return (x.transpose(0, 1).flatten(1, 2) @ other).unflatten(1, (rows, -1)).transpose(0, 1)

        grouped = grouped * scale
        scores = torch.cat([with_all_rows(grouped, shared[0].mT), (grouped @ pairs[0].mT).add_(mask)], dim=3)
        early, late = scores.softmax(dim=3).tensor_split([self.offset], dim=3)
        return (late @ pairs[1]).add_(with_all_rows(early, shared[1])).reshape(query.shape)

    def _through(
        self, stack: Stack, tokens: Tokens, attend: Attend, cross: Callable[[int, Tensor], Tensor] | None = None
    ) -> Tensor:
        positions = tokens.places + self.offset
        x = stack.embed(tokens.ids, positions)
        turns = stack.rotation(positions) if stack.rotation else None

        def before(part: Attention | Layer) -> Tensor:
            return part.norm(x) if stack.norms_first else x

        def after(part: Attention | Layer, change: Tensor) -> Tensor:
            return x + change if stack.norms_first else part.norm(x + change)

        for number, layer in enumerate(stack.layers):
            qkv = layer.own.into(before(layer.own)).view(len(x), -1, stack.size)
            query, key, value = qkv.split([stack.heads, stack.key_heads, stack.key_heads], dim=1)
            if norms := layer.own.head_norms:
                query = norms[0](query)
                key = norms[1](key)
            if turns:
                query = _rotated(query, *turns)
                key = _rotated(key, *turns)
            if (context := attend(number, query.to(self.dtype), key.to(self.dtype), value.to(self.dtype))) is None:
                break
            x = after(layer.own, layer.own.out(context))
            if cross and layer.cross:
                query = layer.cross.into(before(layer.cross)).view(len(x), -1, stack.size)
                x = after(layer.cross, layer.cross.out(cross(number, query.to(self.dtype))))
            wide = layer.up(before(layer))
            gate, value = wide.chunk(2, dim=1) if stack.gated else (wide, None)
            x = after(layer, layer.down(stack.activation(gate) if value is None else stack.activation(gate) * value))
        return x


def _rotated(x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=2)
    return torch.addcmul(x * cosines, torch.cat([-second, first], dim=2), sines)
