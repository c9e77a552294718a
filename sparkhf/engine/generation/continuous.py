"""The generation backend "packed": sparkhf's forward pass over a KV cache, with the batching in `scheduler.py`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sparkhf.engine.backends.base import Runner
from sparkhf.engine.generation.base import SCORING_BATCH_SIZE, Generated, Generator
from sparkhf.engine.generation.cache_planner import CachePlanner
from sparkhf.engine.generation.kv_cache import CacheSize, KVCache
from sparkhf.engine.generation.scheduler import Scheduler
from sparkhf.engine.generation.transformer import Network
from sparkhf.engine.runner import TOKENS_PER_THREAD
from sparkhf.engine.runtime.devices import Device
from sparkhf.tasks.generation.decoding import Prompt
from sparkhf.tasks.generation.label_tree import LabelTree
from sparkhf.tasks.generation.task import GenerationTask

# With this many sequences in a decode step, reading the weights is a small part of the step.
MAX_CPU_SLOTS = 128
MAX_GPU_SLOTS = 512
GPU_PREFILL_TOKENS = 8192


class ContinuousBatchingGenerator(Generator):
    """Generates text, and scores given tokens and labels, with a `Network`.

    Attributes:
        caches: What sizes and allocates its KV caches.
        max_slots: The greatest number of slots in a KV cache, and so of sequences in a decode step.
        max_prefill_tokens: The budget of prompt tokens for a single prefill.
    """

    def __init__(self, task: GenerationTask, network: Network, device: Device, dtype: torch.dtype) -> None:
        super().__init__(task)
        self.caches = CachePlanner(network, task.decoding, device, dtype)
        self.max_slots = MAX_GPU_SLOTS if device.gpu else MAX_CPU_SLOTS
        self.max_prefill_tokens = GPU_PREFILL_TOKENS if device.gpu else TOKENS_PER_THREAD * torch.get_num_threads()

    def open_stream(self) -> Runner:
        """Returns a runner that fills its batch with the prompts of later calls, while it finishes an earlier one's."""
        return self if self.task.label_tree else Scheduler(self)

    def prompts_per_prefill(self, longest: Prompt, cache: KVCache) -> int:
        return max(int(self.max_prefill_tokens * self.memory_share) // (longest.size - cache.prefix_length), 1)

    def generate(self, prompts: Sequence[Prompt]) -> list[Generated]:
        scheduler = Scheduler(self)
        return scheduler.finish(scheduler.add(prompts))

    def token_log_probabilities(self, prompts: Sequence[Prompt], tokens: Sequence[list[int]]) -> np.ndarray:
        all_forced_ids = np.array(tokens)
        results = []
        for start in range(0, len(prompts), SCORING_BATCH_SIZE):
            end = start + SCORING_BATCH_SIZE
            forced_ids = torch.from_numpy(all_forced_ids[start:end]).to(self.caches.device)
            results.append(self._score_batch(prompts[start:end], forced_ids))
        return np.concatenate(results)

    def _score_batch(self, prompts: Sequence[Prompt], forced_ids: Tensor) -> np.ndarray:
        """Returns the log-probabilities of `forced_ids`, [prompts, length], with a decode step for each column."""
        longest = max(prompt.size for prompt in prompts)
        encoder_tokens = 0 if self.task.is_decoder_only else longest
        cache = self.caches.allocate([], CacheSize(len(prompts), longest + forced_ids.shape[1], encoder_tokens))
        last_tokens = self._prefill(cache, prompts)
        log_probabilities = []
        for step_ids in forced_ids.T:
            log_probabilities.append(cache.decode_step(last_tokens).log_softmax(dim=1).gather(1, step_ids[:, None]))
            last_tokens = step_ids.tolist()
        return torch.cat(log_probabilities, dim=1).cpu().numpy()

    def label_log_probabilities(self, prompts: Sequence[Prompt], tree: LabelTree) -> np.ndarray:
        results = np.empty((len(prompts), tree.label_count), np.float32)
        short_prompts = [replace(prompt, max_new_tokens=tree.depth) for prompt in prompts]
        for run in self.caches.plan(short_prompts, self.max_slots, self.memory_share):
            cache = self.caches.allocate(run.prefix, run.size)
            for start in range(0, len(run.indices), run.size.slots):
                batch = run.indices[start : start + run.size.slots]
                results[batch] = self._walk_tree(cache, [prompts[index] for index in batch], tree)
            del cache
        return results

    def _walk_tree(self, cache: KVCache, prompts: Sequence[Prompt], tree: LabelTree) -> np.ndarray:
        """Reads the prompts once, and takes a decode step for each path of the tree, depth first."""
        last_tokens = self._prefill(cache, prompts)
        prompt_lengths = cache.decoder_lengths.copy()
        logits_by_path = {}
        for path, children in tree.children.items():
            # A slot still has the path's earlier tokens, and what follows them is of a subtree that is done.
            cache.decoder_lengths[:] = prompt_lengths + len(path)
            logits = cache.decode_step([path[-1]] * len(prompts) if path else last_tokens)
            logits_by_path[path] = logits[:, children].cpu().numpy()
        log_probabilities = tree.log_probabilities(logits_by_path)
        for slot in np.flatnonzero(~np.isfinite(log_probabilities).all(axis=1)):
            cache.clear_slot(int(slot))
        return log_probabilities

    def _prefill(self, cache: KVCache, prompts: Sequence[Prompt]) -> list[int]:
        """Reads the prompts into the first slots, and returns the token that each is to read in its first step."""
        start = 0
        while start < len(prompts):
            end = start + self.prompts_per_prefill(max(prompts[start:], key=lambda prompt: prompt.size), cache)
            cache.prefill(start, [prompt.ids for prompt in prompts[start:end]])
            start = end
        return [self.decoding.decoder_input_ids(prompt)[-1] for prompt in prompts]
