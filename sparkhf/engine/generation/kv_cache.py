"""The KV cache for continuous batching, with the prefill and the decode step that fill it."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sparkhf.engine.generation.packed_tokens import PackedTokens
from sparkhf.engine.generation.transformer import CrossAttend, Network, Stack
from sparkhf.engine.runtime.devices import to_device

# A prompt is read in blocks of this many tokens, since the attention mask has a row for each token of a block.
PREFILL_BLOCK_TOKENS = 512


@dataclass(frozen=True)
class CacheSize:
    """The dimensions of a KV cache.

    Attributes:
        slots: How many sequences it holds at once.
        decoder_tokens: How many tokens the decoder can read in each slot, not counting the shared prefix.
        encoder_tokens: How many tokens of the encoder's output each slot can hold for cross-attention.
    """

    slots: int
    decoder_tokens: int
    encoder_tokens: int = 0

    @property
    def tokens(self) -> int:
        """How many tokens it holds in all, which its memory is proportional to."""
        return self.slots * (self.decoder_tokens + self.encoder_tokens)

    def covering(self, other: "CacheSize") -> "CacheSize":
        """Returns the smallest size that is at least this one and the other in each dimension."""
        return CacheSize(*map(max, astuple(self), astuple(other)))


class KVCache:
    """The keys and values of the sequences being generated, and the forward passes that read and extend them.

    Each sequence has a *slot*, and may be at a different position from the others. The caller keeps the active
    sequences in the first slots, without gaps, so that attention can run on a slice of the cache.

    Args:
        network: The model to run.
        size: The dimensions of the cache, which is allocated at once.
        device: The device of the network.
        dtype: The dtype of the cache and of attention.
        prefix_kv: The keys and values of a prefix that all prompts share, of shape
            [layers, 2, kv_heads, prefix_length, head_dim]. They are held once, and not in each slot.

    Attributes:
        prefix_length: The length of the shared prefix, and so the position of the first token in a slot.
        self_attention_kv: The decoder's keys and values, [layers, 2, slots, kv_heads, decoder_tokens, head_dim].
        cross_attention_kv: Those of the encoder's output, [layers, 2, slots, kv_heads, encoder_tokens, head_dim].
        decoder_lengths: How many tokens each slot has in `self_attention_kv`.
        encoder_lengths: How many tokens each slot has in `cross_attention_kv`.
    """

    def __init__(
        self,
        network: Network,
        size: CacheSize,
        device: torch.device,
        dtype: torch.dtype,
        prefix_kv: Tensor | None = None,
    ) -> None:
        self.network = network
        self.decoder = network.decoder
        self.size = size
        self.device = device
        self.dtype = dtype
        self.prefix_kv = prefix_kv
        self.prefix_length = 0 if prefix_kv is None else prefix_kv.shape[3]
        self.self_attention_kv = self._allocate(size.decoder_tokens)
        self.cross_attention_kv = self._allocate(size.encoder_tokens)
        self.decoder_lengths = np.zeros(size.slots, np.int64)
        self.encoder_lengths = np.zeros(size.slots, np.int64)

    def _allocate(self, tokens_per_slot: int) -> Tensor:
        decoder = self.decoder
        shape = (len(decoder.layers), 2, self.size.slots, decoder.num_kv_heads, tokens_per_slot, decoder.head_dim)
        if self.device.type == "cpu" and self.dtype == torch.float32:
            # The pages of NumPy's zeros cost nothing until they are used.
            return torch.from_numpy(np.zeros(shape, np.float32))
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def prefill(self, first: int, prompts: Sequence[Sequence[int]]) -> None:
        """Reads prompts into consecutive slots, starting at the slot `first`.

        An encoder reads the whole of a prompt. A decoder-only model skips the shared prefix, and leaves the prompt's
        last token for the first decode step, so a prefill never computes logits.
        """
        slots = slice(first, first + len(prompts))
        self.decoder_lengths[slots] = 0
        if self.network.encoder:
            self._run_encoder(self.network.encoder, slots, prompts)
            return
        new_ids = [prompt[self.prefix_length : -1] for prompt in prompts]
        for start in range(0, max(map(len, new_ids)), PREFILL_BLOCK_TOKENS):
            blocks = [ids[start : start + PREFILL_BLOCK_TOKENS] for ids in new_ids]
            while not blocks[-1]:
                blocks.pop()
            self._run_decoder(slice(first, first + len(blocks)), blocks, is_prefill=True)

    def decode_step(self, tokens: Sequence[int]) -> Tensor:
        """Appends a token to each of the first slots, and returns their fp32 logits, [len(tokens), vocab_size]."""
        hidden = self._run_decoder(slice(0, len(tokens)), [[token] for token in tokens], is_prefill=False)
        return self.network.lm_head(self.decoder.final_norm(hidden)).float()

    def copy_slot(self, source: int, target: int, source_cache: "KVCache | None" = None) -> None:
        """Replaces the sequence in the slot `target` with a copy of that in `source`, by default of this cache."""
        other = source_cache or self
        self.decoder_lengths[target] = length = other.decoder_lengths[source]
        self.self_attention_kv[:, :, target, :, :length] = other.self_attention_kv[:, :, source, :, :length]
        self.encoder_lengths[target] = length = other.encoder_lengths[source]
        self.cross_attention_kv[:, :, target, :, :length] = other.cross_attention_kv[:, :, source, :, :length]

    def clear_slot(self, slot: int) -> None:
        """Zeroes a slot. The attention mask hides finite leftovers from the slot's next sequence, but not NaN."""
        self.self_attention_kv[:, :, slot] = 0
        self.cross_attention_kv[:, :, slot] = 0

    def _run_encoder(self, encoder: Stack, slots: slice, prompts: Sequence[Sequence[int]]) -> None:
        """Encodes the prompts, and stores every decoder layer's cross-attention keys and values in `slots`."""
        tokens = PackedTokens(prompts, start_positions=[0] * len(prompts), device=self.device)
        self.encoder_lengths[slots] = tokens.lengths
        positions = torch.arange(tokens.padded_shape[1], device=self.device)
        is_padding = positions >= to_device(tokens.lengths, self.device)[:, None, None, None]
        mask = self._additive_mask(is_padding)
        if encoder.relative_bias:
            mask = mask + encoder.relative_bias(positions - positions[:, None]).to(self.dtype)
        scale = None if encoder.scales_scores else 1.0

        def self_attend(layer_index: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            context = functional.scaled_dot_product_attention(
                tokens.pad(query), tokens.pad(key), tokens.pad(value), mask, scale=scale
            )
            return tokens.unpad(context)

        hidden = encoder.final_norm(
            encoder.run(tokens.ids, tokens.positions + self.prefix_length, self.dtype, self_attend)
        )
        token_slots = tokens.sequence_indices + slots.start
        for layer_index, layer in enumerate(self.decoder.layers):
            assert layer.cross_attention and layer.cross_attention.encoder_kv_proj
            kv = layer.cross_attention.encoder_kv_proj(hidden).to(self.dtype)
            kv = kv.view(len(hidden), 2, self.decoder.num_heads, -1)
            self.cross_attention_kv[layer_index][:, token_slots, :, tokens.positions] = kv

    def _run_decoder(self, slots: slice, new_ids: Sequence[Sequence[int]], is_prefill: bool) -> Tensor:
        """Appends a list of new tokens to each of `slots`, and returns their hidden states, [tokens, hidden_size].

        A prefill stops as soon as the last layer's keys and values are stored, so its result is not for use.
        """
        decoder = self.decoder
        # The positions of these tokens count from the end of the shared prefix, as the slots do.
        tokens = PackedTokens(new_ids, start_positions=self.decoder_lengths[slots].tolist(), device=self.device)
        self.decoder_lengths[slots] += tokens.lengths
        kv_length = int(self.decoder_lengths[slots].max())
        token_slots = tokens.sequence_indices + slots.start
        mask = self._causal_mask(tokens, kv_length)

        def self_attend(layer_index: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor | None:
            cached_keys, cached_values = self.self_attention_kv[layer_index]
            cached_keys[token_slots, :, tokens.positions] = key
            cached_values[token_slots, :, tokens.positions] = value
            if is_prefill and layer_index == len(decoder.layers) - 1:
                return None
            kv = self.self_attention_kv[layer_index, :, slots, :, :kv_length]
            prefix_kv = None if self.prefix_kv is None else self.prefix_kv[layer_index]
            return tokens.unpad(self._attend(tokens.pad(query), kv, mask, prefix_kv))

        cross_attend = self._make_cross_attend(slots, tokens) if self.network.encoder else None
        return decoder.run(tokens.ids, tokens.positions + self.prefix_length, self.dtype, self_attend, cross_attend)

    def _make_cross_attend(self, slots: slice, tokens: PackedTokens) -> CrossAttend:
        """Returns the function by which the decoder's new tokens attend to the encoder's output in `slots`."""
        kv_length = int(self.encoder_lengths[slots].max())
        is_padding = np.arange(kv_length) >= self.encoder_lengths[slots, None, None, None]
        mask = self._additive_mask(to_device(is_padding, self.device))

        def cross_attend(layer_index: int, query: Tensor) -> Tensor:
            kv = self.cross_attention_kv[layer_index, :, slots, :, :kv_length]
            return tokens.unpad(self._attend(tokens.pad(query), kv, mask, prefix_kv=None))

        return cross_attend

    def _causal_mask(self, tokens: PackedTokens, kv_length: int) -> Tensor:
        """Returns the decoder's additive mask with any relative bias, [sequences, 1 or heads, queries, kv_length].

        Hiding the keys after each query also hides the unused end of its slot.
        """
        query_positions = tokens.positions[tokens.pad_indices]
        distances = torch.arange(kv_length, device=self.device) - query_positions[:, :, None]
        mask = self._additive_mask(distances[:, None] > 0)
        if self.decoder.relative_bias:
            mask = mask + self.decoder.relative_bias(distances).transpose(0, 1).to(self.dtype)
        return mask

    def _additive_mask(self, is_masked: Tensor) -> Tensor:
        """Returns what to add to attention scores: minus infinity where `is_masked` is true, and 0 elsewhere."""
        return torch.zeros(is_masked.shape, dtype=self.dtype, device=self.device).masked_fill_(is_masked, -torch.inf)

    def _attend(self, query: Tensor, kv: Tensor, mask: Tensor, prefix_kv: Tensor | None) -> Tensor:
        """Returns a layer's attention output, in the shape of `query`.

        In grouped-query attention, the heads that share a KV head attend as a single head with more queries, so keys
        and values are never repeated.

        Args:
            query: The queries, [sequences, heads, queries, head_dim].
            kv: The keys and values in the sequences' slots, [2, sequences, kv_heads, kv_length, head_dim].
            mask: The additive mask for `kv`.
            prefix_kv: The keys and values of any shared prefix, [2, kv_heads, prefix_length, head_dim].
        """
        decoder = self.decoder
        num_sequences, _, num_queries, head_dim = query.shape
        group_size = decoder.num_heads // decoder.num_kv_heads
        scale = head_dim**-0.5 if decoder.scales_scores else 1.0
        grouped_query = query.reshape(num_sequences, decoder.num_kv_heads, group_size * num_queries, head_dim)
        # The mask of a single query is broadcast over its group.
        if group_size > 1 and num_queries > 1:
            mask = mask.repeat(1, 1, group_size, 1)
        if prefix_kv is None:
            context = functional.scaled_dot_product_attention(grouped_query, kv[0], kv[1], mask, scale=scale)
        else:
            context = _attend_with_prefix(grouped_query * scale, kv, mask, prefix_kv)
        return context.reshape(query.shape)


def _attend_with_prefix(scaled_query: Tensor, kv: Tensor, mask: Tensor, prefix_kv: Tensor) -> Tensor:
    """Returns attention over the shared prefix and each sequence's slot, with a single softmax across both.

    `scaled_query` and the result have shape [sequences, kv_heads, queries, head_dim].
    """
    prefix_length = prefix_kv.shape[2]
    scores = torch.cat([_matmul_shared(scaled_query, prefix_kv[0].mT), (scaled_query @ kv[0].mT).add_(mask)], dim=3)
    prefix_weights, slot_weights = scores.softmax(dim=3).tensor_split([prefix_length], dim=3)
    return (slot_weights @ kv[1]).add_(_matmul_shared(prefix_weights, prefix_kv[1]))


def _matmul_shared(per_sequence: Tensor, shared: Tensor) -> Tensor:
    """Multiplies [sequences, kv_heads, queries, m] by [kv_heads, m, n], giving [sequences, kv_heads, queries, n].

    The queries of all sequences are stacked, so that they meet the shared prefix in a single product.
    """
    product = per_sequence.transpose(0, 1).flatten(1, 2) @ shared
    return product.unflatten(1, (len(per_sequence), -1)).transpose(0, 1)
