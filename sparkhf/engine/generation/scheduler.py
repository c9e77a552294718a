"""The loop of continuous batching, for one stream of prompts.

A sequence that finishes leaves its slot in the KV cache at once, and a waiting prompt takes a free slot. That prompt
may be of a later slice of rows, so the batch does not run empty at the end of each.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from sparkhf.engine.generation.base import Generated, to_output_array
from sparkhf.engine.generation.cache_planner import Run
from sparkhf.engine.generation.completions import Completion, append_next_tokens
from sparkhf.engine.generation.kv_cache import CacheSize, KVCache
from sparkhf.engine.runner import Fetch
from sparkhf.tasks.generation.decoding import Prompt

if TYPE_CHECKING:
    from sparkhf.engine.generation.continuous import ContinuousBatchingGenerator

# Slots are refilled only once this share of them is free, so that a prefill has many prompts too.
REFILL_SHARE = 1 / 8
# A run takes the present cache over if that has at least this share of the slots that it could use.
MIN_SLOT_SHARE = 3 / 4
# While sequences move to a larger cache, the two caches may take this many times the memory that is meant for one.
MOVING_MEMORY_FACTOR = 1.5

# The completions of one prompt.
Completions = list[Completion]


class Scheduler:
    """Generates for the prompts of each call of `start`. Nothing runs until the result of a call is fetched.

    Attributes:
        runs: The runs that have no cache yet, each with its prompts' completions.
        waiting: The prompts that are to get slots in the present cache, the longest first.
        running: The completions that have slots. An index in this list is a slot.
        unfinished: The prompts of all calls whose results have not been fetched.
    """

    def __init__(self, generator: ContinuousBatchingGenerator) -> None:
        self.generator = generator
        self.decoding = generator.decoding
        self.runs: deque[tuple[Run, list[Completions]]] = deque()
        self.waiting: deque[Completions] = deque()
        self.running: list[Completion] = []
        self.unfinished: list[Completions] = []
        self.cache: KVCache | None = None
        self.cache_prefix: list[int] | None = None

    def start(self, prompts: Sequence[Prompt]) -> Fetch:
        """Queues the prompts, and returns a function that generates until they are done, as a `Runner` does."""
        queued = self.add(prompts)

        def fetch() -> list[np.ndarray]:
            return list(map(to_output_array, self.finish(queued)))

        return fetch

    def add(self, prompts: Sequence[Prompt]) -> list[Completions]:
        """Queues the prompts, and returns their completions: one for each sample, or one if they do not sample."""
        queued = [[Completion(prompt, seed) for seed in prompt.seeds or [None]] for prompt in prompts]
        self.unfinished += queued
        self._plan(queued)
        return queued

    @torch.inference_mode()
    def finish(self, queued: list[Completions]) -> list[Generated]:
        """Runs until all of these completions have finished. Those that were queued later advance too."""
        remaining = list(queued)
        while remaining:
            if _is_finished(remaining[-1]):
                remaining.pop()
                continue
            try:
                self._step()
            except (MemoryError, RuntimeError) as error:
                self.generator.shrink_or_raise(error)
                self._start_over()
        self.unfinished = [completions for completions in self.unfinished if not _is_finished(completions)]
        return list(map(_to_generated, queued))

    def _plan(self, queued: list[Completions]) -> None:
        generator = self.generator
        last_prefix = self.runs[-1][0].prefix if self.runs else self.cache_prefix
        prompts = [completions[0].prompt for completions in queued]
        for run in generator.caches.plan(prompts, generator.max_slots, generator.memory_share, last_prefix):
            self.runs.append((run, [queued[index] for index in run.indices]))

    def _start_over(self) -> None:
        """Frees the cache, and queues the unfinished prompts again. Their seeds give them the same texts."""
        self.cache = self.cache_prefix = None
        self.runs.clear()
        self.waiting.clear()
        self.running.clear()
        self._plan([completions for completions in self.unfinished if not _is_finished(completions)])

    def _step(self) -> None:
        while self.waiting or self._take_next_run():
            self._prefill_waiting()
            if self.waiting:
                break
        assert self.cache
        logits = self.cache.decode_step([completion.last_token for completion in self.running])
        append_next_tokens(self.running, logits, self.decoding)
        self._free_finished(self.cache)

    def _take_next_run(self) -> bool:
        """Makes the next run's prompts the waiting ones, if there is a cache for them. Returns whether it has."""
        if not self.runs:
            return False
        run, queued = self.runs[0]
        cache = self.cache
        if not (cache and run.prefix == self.cache_prefix and _suits(cache.size, run.size)):
            if self.running:
                if not self._move_to_larger_cache(run):
                    return False
            else:
                self.cache = cache = None  # The old cache is freed first.
                self.cache = self.generator.caches.allocate(run.prefix, run.size)
                self.cache_prefix = run.prefix
        self.runs.popleft()
        self.waiting.extend(queued)
        return True

    def _move_to_larger_cache(self, run: Run) -> bool:
        """Moves the running sequences to a cache that suits the run too, if that is cheap and there is memory."""
        cache = self.cache
        assert cache
        generator = self.generator
        size = cache.size.covering(run.size)
        max_tokens = generator.caches.max_tokens * generator.memory_share
        has_memory = size.tokens <= max_tokens and cache.size.tokens + size.tokens <= MOVING_MEMORY_FACTOR * max_tokens
        if run.prefix != self.cache_prefix or not has_memory or 2 * len(self.running) > cache.size.slots:
            return False
        self.cache = generator.caches.allocate(run.prefix, size)
        for slot in range(len(self.running)):
            self.cache.copy_slot(source=slot, target=slot, source_cache=cache)
        return True

    def _prefill_waiting(self) -> None:
        """Moves prompts from `waiting` to `running` while there are free slots for all completions of a prompt."""
        cache = self.cache
        running = self.running
        assert cache
        if cache.size.slots - len(running) < REFILL_SHARE * cache.size.slots:
            return
        while self.waiting and (prompts_with_slots := (cache.size.slots - len(running)) // self.decoding.count):
            first_slot = len(running)
            # Prompts wait in order of length, so the next one is the longest.
            prompts_in_budget = self.generator.prompts_per_prefill(self.waiting[0][0].prompt, cache)
            count = min(prompts_with_slots, len(self.waiting), prompts_in_budget)
            admitted = [self.waiting.popleft() for _ in range(count)]

            # A prompt is prefilled once, for its first completion. Its other completions get copies of that slot.
            cache.prefill(first_slot, [completions[0].prompt.ids for completions in admitted])
            running.extend(completions[0] for completions in admitted)
            for slot, completions in enumerate(admitted, first_slot):
                for completion in completions[1:]:
                    cache.copy_slot(source=slot, target=len(running))
                    running.append(completion)
            for completion in running[first_slot:]:
                completion.begin(self.decoding, cache.device)

    def _free_finished(self, cache: KVCache) -> None:
        """Removes the finished completions from `running`. The last running one moves into each slot that is freed."""
        running = self.running
        for slot in reversed(range(len(running))):
            if not running[slot].is_finished:
                continue
            if running[slot].overflowed:
                cache.clear_slot(slot)
            last_completion = running.pop()
            last_slot = len(running)
            if slot < last_slot:
                cache.copy_slot(source=last_slot, target=slot)
                running[slot] = last_completion


def _suits(size: CacheSize, wanted: CacheSize) -> bool:
    has_long_slots = size.decoder_tokens >= wanted.decoder_tokens and size.encoder_tokens >= wanted.encoder_tokens
    return has_long_slots and size.slots >= MIN_SLOT_SHARE * wanted.slots


def _is_finished(completions: Completions) -> bool:
    return all(completion.is_finished for completion in completions)


def _to_generated(completions: Completions) -> Generated:
    """Returns the token ids of a prompt's completions, or None if any of them overflowed."""
    if any(completion.overflowed for completion in completions):
        return None
    return [completion.ids for completion in completions]
