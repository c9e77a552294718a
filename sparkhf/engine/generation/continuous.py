"""Generation with continuous batching, on sparkhf's forward pass.

A sequence that finishes leaves its slot in the KV cache at once, and a waiting prompt takes a free slot.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparkhf.engine.generation.base import MIN_PREFIX_TOKENS, SCORING_BATCH_SIZE, Generated, Generator, group_by_prefix
from sparkhf.engine.generation.kv_cache import CacheSize, KVCache
from sparkhf.engine.generation.transformer import Network
from sparkhf.engine.runner import TOKENS_PER_THREAD, free_gpu_bytes
from sparkhf.engine.runtime.devices import Device
from sparkhf.tasks.generation.constraints import AllowedTokens
from sparkhf.tasks.generation.decoding import Prompt, restrict_logits
from sparkhf.tasks.generation.task import GenerationTask

# With this many sequences in a decode step, reading the weights is a small part of the step.
MAX_CPU_SLOTS = 128
MAX_GPU_SLOTS = 512
CPU_CACHE_BYTES = 1 << 30
GPU_PREFILL_TOKENS = 8192
# Slots are refilled only once this share of them is free, so that a prefill has many prompts too.
REFILL_SHARE = 1 / 8


@dataclass
class _Completion:
    """The state of a sequence that is being generated. A prompt has a completion for each text that it is to give.

    Attributes:
        seed: What decides this completion's samples, or None if it does not sample.
        last_token: The token that the model reads in the next decode step.
        logits_processors: transformers' processors for this sequence. They are kept only while it has a slot.
        allowed_tokens: The state of the task's constraint, if there is any. It is kept only as long.
        ids: The tokens that were generated so far.
        overflowed: Whether the greatest logit of the last decode step was infinite or NaN.
    """

    prompt: Prompt
    seed: int | None
    last_token: int
    logits_processors: list[Any] = field(default_factory=list)
    allowed_tokens: AllowedTokens | None = None
    ids: list[int] = field(default_factory=list)
    overflowed: bool = False


class ContinuousBatchingGenerator(Generator):
    """The generation backend "packed". It schedules prefills and decode steps over a `KVCache`, and picks the tokens.

    Attributes:
        max_slots: The greatest number of slots in a KV cache, and so of sequences in a decode step.
        max_prefill_tokens: The budget of prompt tokens for a single prefill.
        max_cache_tokens: How many tokens fit in the memory for the KV cache, over all of its slots.
        cached_prefix: The shared prefix that was prefilled last. It is kept for later calls of `generate`.
        cached_prefix_kv: The keys and values of that prefix, [layers, 2, kv_heads, prefix_length, head_dim].
    """

    def __init__(self, task: GenerationTask, network: Network, device: Device, dtype: torch.dtype) -> None:
        super().__init__(task)
        self.network = network
        self.torch_device = device.torch_device
        self.dtype = dtype
        self.max_slots = MAX_GPU_SLOTS if device.gpu else MAX_CPU_SLOTS
        self.max_prefill_tokens = GPU_PREFILL_TOKENS if device.gpu else TOKENS_PER_THREAD * torch.get_num_threads()
        decoder = network.decoder
        cache_bytes = CPU_CACHE_BYTES if device.index is None else free_gpu_bytes(device) / 2
        bytes_per_token = 2 * len(decoder.layers) * decoder.num_kv_heads * decoder.head_dim * dtype.itemsize
        self.max_cache_tokens = cache_bytes // bytes_per_token
        self.cached_prefix: list[int] = []
        self.cached_prefix_kv: Tensor | None = None

    def generate(self, prompts: Sequence[Prompt]) -> list[Generated]:
        result_by_index: dict[int, Generated] = {}
        for prefix, indices in group_by_prefix(prompts, self.task.is_decoder_only):
            prefix_kv = self._prefill_prefix(prefix)
            while indices:
                cache, prompt_count = self._allocate_cache([prompts[index] for index in indices], prefix_kv)
                batch = indices[:prompt_count]
                indices = indices[prompt_count:]
                results = self._generate_in_cache(cache, [prompts[index] for index in batch])
                result_by_index.update(zip(batch, results, strict=True))
        return [result_by_index[index] for index in range(len(prompts))]

    def token_log_probabilities(self, prompts: Sequence[Prompt], tokens: Sequence[list[int]]) -> np.ndarray:
        all_forced_ids = np.array(tokens)
        results = []
        for start in range(0, len(prompts), SCORING_BATCH_SIZE):
            end = start + SCORING_BATCH_SIZE
            forced_ids = torch.from_numpy(all_forced_ids[start:end]).to(self.torch_device)
            results.append(self._score_batch(prompts[start:end], forced_ids))
        return np.concatenate(results)

    def _score_batch(self, prompts: Sequence[Prompt], forced_ids: Tensor) -> np.ndarray:
        """Returns the log-probabilities of `forced_ids`, [prompts, length], with a decode step for each column."""
        longest = max(prompt.size for prompt in prompts)
        size = CacheSize(slots=len(prompts), decoder_tokens=longest + forced_ids.shape[1], encoder_tokens=longest)
        cache = KVCache(self.network, size, self.torch_device, self.dtype)
        cache.prefill(0, [prompt.ids for prompt in prompts])
        last_tokens = [self.decoding.decoder_input_ids(prompt)[-1] for prompt in prompts]
        log_probabilities = []
        for step_ids in forced_ids.T:
            log_probabilities.append(cache.decode_step(last_tokens).log_softmax(dim=1).gather(1, step_ids[:, None]))
            last_tokens = step_ids.tolist()
        return torch.cat(log_probabilities, dim=1).cpu().numpy()

    def _prefill_prefix(self, prefix: list[int]) -> Tensor | None:
        """Returns the keys and values of a shared prefix, or None if it is too short to be worth sharing.

        Nothing is computed if the cached prefix starts with this one.
        """
        if len(prefix) < MIN_PREFIX_TOKENS:
            return None
        if self.cached_prefix[: len(prefix)] != prefix:
            cache = KVCache(self.network, CacheSize(slots=1, decoder_tokens=len(prefix)), self.torch_device, self.dtype)
            # A prefill leaves out a prompt's last token, so a dummy token is appended.
            cache.prefill(0, [[*prefix, 0]])
            self.cached_prefix_kv = cache.self_attention_kv[:, :, 0]
            self.cached_prefix = prefix
        assert self.cached_prefix_kv is not None
        return self.cached_prefix_kv[:, :, :, : len(prefix)]

    def _allocate_cache(self, prompts: list[Prompt], prefix_kv: Tensor | None) -> tuple[KVCache, int]:
        """Returns a KV cache for the first of `prompts`, which are the longest, and how many prompts it is for.

        Where memory limits the number of slots, much shorter prompts are left for a later cache, which has more slots.
        """
        prefix_length = 0 if prefix_kv is None else prefix_kv.shape[3]
        completions_per_prompt = self.decoding.count
        decoder_tokens = np.array(
            [len(self.decoding.decoder_input_ids(prompt)) - prefix_length + prompt.max_new_tokens for prompt in prompts]
        )
        encoder_tokens = 0 if self.task.is_decoder_only else prompts[0].size

        # However little memory there is, all completions of a prompt need slots at the same time.
        max_slots = max(int(self.max_slots * self.memory_share), completions_per_prompt)
        slots_in_memory = int(self.max_cache_tokens * self.memory_share // (decoder_tokens.max() + encoder_tokens))
        slots = max(min(slots_in_memory, max_slots), completions_per_prompt)

        if slots == max_slots:
            prompt_count = len(prompts)
        else:
            prompt_count = _count_long_prompts(prompts, prefix_length, slot_tokens=decoder_tokens[0] + encoder_tokens)
        size = CacheSize(
            slots=min(slots, prompt_count * completions_per_prompt),
            decoder_tokens=int(decoder_tokens[:prompt_count].max()),
            encoder_tokens=encoder_tokens,
        )
        return KVCache(self.network, size, self.torch_device, self.dtype, prefix_kv), prompt_count

    def _generate_in_cache(self, cache: KVCache, prompts: list[Prompt]) -> list[Generated]:
        """Runs the loop of continuous batching until all completions of `prompts` have finished."""
        completions_by_prompt = [self._make_completions(prompt) for prompt in prompts]
        waiting = deque(completions_by_prompt)
        # A completion's index in this list is its slot in the cache.
        running: list[_Completion] = []
        while waiting or running:
            free_slots = cache.size.slots - len(running)
            if free_slots >= REFILL_SHARE * cache.size.slots:
                self._prefill_waiting(cache, running, waiting)
            self._append_tokens(running, logits=cache.decode_step([completion.last_token for completion in running]))
            self._free_finished(cache, running)
        return [_to_generated(completions) for completions in completions_by_prompt]

    def _make_completions(self, prompt: Prompt) -> list[_Completion]:
        """Returns a completion for each of the prompt's samples, or a single completion if it does not sample."""
        last_token = self.decoding.decoder_input_ids(prompt)[-1]
        return [_Completion(prompt, seed, last_token) for seed in prompt.seeds or [None]]

    def _prefill_waiting(self, cache: KVCache, running: list[_Completion], waiting: deque[list[_Completion]]) -> None:
        """Moves prompts from `waiting` to `running` while there are free slots for all completions of a prompt."""
        while waiting:
            first_slot = len(running)
            prompts_with_slots = (cache.size.slots - first_slot) // self.decoding.count
            if not prompts_with_slots:
                break
            # Prompts wait in order of length, so the next one is the longest.
            prefill_length = waiting[0][0].prompt.size - cache.prefix_length
            prompts_in_budget = max(int(self.max_prefill_tokens * self.memory_share) // prefill_length, 1)
            admitted = [waiting.popleft() for _ in range(min(prompts_with_slots, len(waiting), prompts_in_budget))]

            # A prompt is prefilled once, for its first completion. Its other completions get copies of that slot.
            cache.prefill(first_slot, [completions[0].prompt.ids for completions in admitted])
            running.extend(completions[0] for completions in admitted)
            for slot, completions in enumerate(admitted, first_slot):
                for completion in completions[1:]:
                    cache.copy_slot(source=slot, target=len(running))
                    running.append(completion)

            if not self.decoding.is_greedy:
                constraint = self.decoding.constraint
                for completion in running[first_slot:]:
                    completion.logits_processors = self.decoding.build_logits_processors(completion.prompt, "cpu")
                    completion.allowed_tokens = constraint.start() if constraint else None

    def _append_tokens(self, running: list[_Completion], logits: Tensor) -> None:
        """Picks the next token of each running completion from `logits`, of shape [len(running), vocab_size]."""
        if self.decoding.is_greedy:
            # NumPy's argmax is several times as quick as torch's on a CPU. Both take NaN for the greatest value.
            best_ids = torch.from_numpy(logits.numpy().argmax(axis=1)) if logits.is_cpu else logits.argmax(dim=1)
            tokens = best_ids.tolist()
            finite_flags = logits.gather(1, best_ids[:, None])[:, 0].isfinite().tolist()
        else:
            finite_flags = logits.amax(dim=1).isfinite().tolist()
            tokens = [
                self._pick_token(completion, scores) if is_finite else 0
                for completion, scores, is_finite in zip(running, logits.cpu().split(1), finite_flags, strict=True)
            ]
        for completion, token, is_finite in zip(running, tokens, finite_flags, strict=True):
            completion.ids.append(token)
            completion.last_token = token
            completion.overflowed = not is_finite

    def _pick_token(self, completion: _Completion, scores: Tensor) -> int:
        """Returns the next token from `scores`, [1, vocab_size], after the logits processors and the constraint."""
        if completion.logits_processors:
            input_ids = torch.tensor([self.decoding.decoder_input_ids(completion.prompt) + completion.ids])
            for processor in completion.logits_processors:
                scores = processor(input_ids, scores)
        if completion.allowed_tokens:
            scores = restrict_logits(scores, completion.allowed_tokens(completion.ids))
        if completion.seed is None:
            return int(scores.numpy().argmax())
        return self.decoding.sample(scores, completion.seed, len(completion.ids))

    def _free_finished(self, cache: KVCache, running: list[_Completion]) -> None:
        """Removes the finished completions from `running`. The last running one moves into each slot that is freed."""
        for slot in reversed(range(len(running))):
            completion = running[slot]
            if not self._is_finished(completion):
                continue
            if completion.overflowed:
                cache.clear_slot(slot)
            completion.logits_processors = []
            completion.allowed_tokens = None
            last_completion = running.pop()
            last_slot = len(running)
            if slot < last_slot:
                cache.copy_slot(source=last_slot, target=slot)
                running[slot] = last_completion

    def _is_finished(self, completion: _Completion) -> bool:
        return (
            completion.last_token in self.decoding.eos_token_ids
            or len(completion.ids) == completion.prompt.max_new_tokens
            or completion.overflowed
            or self.decoding.has_stopped(completion.ids)
        )


def _count_long_prompts(prompts: list[Prompt], prefix_length: int, slot_tokens: int) -> int:
    """Returns how many prompts come before the first that needs under half of `slot_tokens`, and at least 1."""
    for index, prompt in enumerate(prompts):
        needed_tokens = prompt.size - prefix_length + prompt.max_new_tokens
        if 2 * needed_tokens < slot_tokens:
            return max(index, 1)
    return len(prompts)


def _to_generated(completions: list[_Completion]) -> Generated:
    """Returns the token ids of a prompt's completions, or None if any of them overflowed."""
    if any(completion.overflowed for completion in completions):
        return None
    return [completion.ids for completion in completions]
