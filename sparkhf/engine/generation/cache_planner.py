"""Divides prompts into runs that can share a KV cache, and allocates those caches within the memory for them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sparkhf.engine.generation.base import MIN_PREFIX_TOKENS, MIN_PROMPTS_PER_PREFIX, group_by_prefix
from sparkhf.engine.generation.kv_cache import CacheSize, KVCache
from sparkhf.engine.generation.transformer import Network
from sparkhf.engine.runner import free_gpu_bytes
from sparkhf.engine.runtime.devices import Device
from sparkhf.tasks.generation.decoding import Decoding, Prompt

CPU_CACHE_BYTES = 1 << 30
# A slot's length is rounded up to a power of this number, so that the next rows are likely to fit the same cache.
LENGTH_STEP = 1.125


@dataclass(frozen=True)
class Run:
    """Prompts for one KV cache.

    Attributes:
        prefix: The tokens that they all start with, and that the cache holds only once. It may be empty.
        size: The cache that suits them.
        indices: Their positions in the list that was planned, the longest prompt first.
    """

    prefix: list[int]
    size: CacheSize
    indices: list[int]


class CachePlanner:
    """Sizes and allocates the KV caches of one network.

    Attributes:
        max_tokens: How many tokens fit in the memory for the KV cache, over all of its slots.
        cached_prefix: The shared prefix that was prefilled last. It is kept for later caches.
        cached_prefix_kv: The keys and values of that prefix, [layers, 2, kv_heads, prefix_length, head_dim].
    """

    def __init__(self, network: Network, decoding: Decoding, device: Device, dtype: torch.dtype) -> None:
        self.network = network
        self.decoding = decoding
        self.device = device.torch_device
        self.dtype = dtype
        decoder = network.decoder
        cache_bytes = CPU_CACHE_BYTES if device.index is None else free_gpu_bytes(device) / 2
        bytes_per_token = 2 * len(decoder.layers) * decoder.num_kv_heads * decoder.head_dim * dtype.itemsize
        self.max_tokens = cache_bytes // bytes_per_token
        self.cached_prefix: list[int] = []
        self.cached_prefix_kv: Tensor | None = None

    def plan(
        self, prompts: Sequence[Prompt], max_slots: int, memory_share: float, last_prefix: list[int] | None = None
    ) -> Iterator[Run]:
        """Yields runs that cover the prompts. They keep to the `last_prefix` where their own would gain little."""
        for shared, indices in group_by_prefix(prompts, self.decoding.is_decoder_only):
            prefix = shared if len(shared) >= MIN_PREFIX_TOKENS else []
            if last_prefix is not None and shared[: len(last_prefix)] == last_prefix:
                gains_little = len(shared) - len(last_prefix) < MIN_PREFIX_TOKENS
                prefix = last_prefix if gains_little or len(indices) < MIN_PROMPTS_PER_PREFIX else prefix
            while indices:
                size, count = self._size_cache(
                    [prompts[each] for each in indices], len(prefix), max_slots, memory_share
                )
                yield Run(prefix, size, indices[:count])
                indices = indices[count:]

    def allocate(self, prefix: list[int], size: CacheSize) -> KVCache:
        return KVCache(self.network, size, self.device, self.dtype, self._prefill_prefix(prefix))

    def _prefill_prefix(self, prefix: list[int]) -> Tensor | None:
        """Returns the keys and values of a prefix, if it has tokens. The cached prefix serves if it starts with it."""
        if not prefix:
            return None
        if self.cached_prefix[: len(prefix)] != prefix:
            cache = KVCache(self.network, CacheSize(slots=1, decoder_tokens=len(prefix)), self.device, self.dtype)
            # A prefill leaves out a prompt's last token, so a dummy token is appended.
            cache.prefill(0, [[*prefix, 0]])
            self.cached_prefix_kv = cache.self_attention_kv[:, :, 0]
            self.cached_prefix = prefix
        assert self.cached_prefix_kv is not None
        return self.cached_prefix_kv[:, :, :, : len(prefix)]

    def _size_cache(
        self, prompts: list[Prompt], prefix_length: int, max_slots: int, memory_share: float
    ) -> tuple[CacheSize, int]:
        """Returns the cache for the first of `prompts`, which are the longest, and how many prompts it is for.

        Where memory limits the number of slots, much shorter prompts are left for a later cache, which has more slots.
        """
        completions_per_prompt = self.decoding.count
        decoder_lengths = [
            len(self.decoding.decoder_input_ids(prompt)) - prefix_length + prompt.max_new_tokens for prompt in prompts
        ]
        encoder_tokens = 0 if self.decoding.is_decoder_only else _round_up(prompts[0].size)
        slot = CacheSize(slots=1, decoder_tokens=_round_up(max(decoder_lengths)), encoder_tokens=encoder_tokens)

        # However little memory there is, all completions of a prompt need slots at the same time.
        max_slots = max(int(max_slots * memory_share), completions_per_prompt)
        slots_in_memory = int(self.max_tokens * memory_share // slot.tokens)
        slots = max(min(slots_in_memory, max_slots), completions_per_prompt)
        count = len(prompts) if slots == max_slots else _count_long_prompts(prompts, prefix_length)
        return replace(slot, slots=min(slots, count * completions_per_prompt)), count


def _round_up(tokens: int) -> int:
    return max(tokens, math.ceil(LENGTH_STEP ** math.ceil(math.log(tokens, LENGTH_STEP))))


def _count_long_prompts(prompts: list[Prompt], prefix_length: int) -> int:
    """Returns how many prompts come before the first that needs under half of the tokens that the longest does."""
    needed_tokens = [prompt.size - prefix_length + prompt.max_new_tokens for prompt in prompts]
    return next((index for index, needed in enumerate(needed_tokens) if 2 * needed < needed_tokens[0]), len(prompts))
