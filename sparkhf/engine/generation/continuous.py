"""Generates with sparkhf's own forward pass. A finished text leaves its slot at once, and the next prompt takes it."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparkhf.engine.generation.base import MIN_PREFIX_TOKENS, Generated, Generator, group_by_prefix
from sparkhf.engine.generation.kv_cache import CacheSize, KVCache
from sparkhf.engine.generation.networks import Network
from sparkhf.engine.runner import TOKENS_PER_THREAD, free_bytes
from sparkhf.engine.runtime.devices import Device
from sparkhf.tasks.generation.constraints import AllowedTokens
from sparkhf.tasks.generation.decoding import Prompt, restrict_logits
from sparkhf.tasks.generation.task import GenerationTask

# Rows in a step: enough that reading the weights is a small part of it.
CPU_ROWS = 128
GPU_ROWS = 512
CPU_CACHE_BYTES = 1 << 30
GPU_PROMPT_TOKENS = 8192
# Slots are filled once this share of them is free, so that prompts too are read many at a time.
REFILL_SHARE = 1 / 8


@dataclass
class _Text:
    prompt: Prompt
    draw: int | None
    last: int  # the token that the model reads next
    rules: list[Any]
    allowed: AllowedTokens | None
    ids: list[int] = field(default_factory=list)
    overflowed: bool = False


class ContinuousBatchingGenerator(Generator):
    def __init__(self, task: GenerationTask, network: Network, device: Device, dtype: torch.dtype) -> None:
        super().__init__(task)
        self.network = network
        self.torch_device = device.torch_device
        self.dtype = dtype
        stack = network.decoder
        self.most_rows = GPU_ROWS if device.gpu else CPU_ROWS
        self.prompt_tokens = GPU_PROMPT_TOKENS if device.gpu else TOKENS_PER_THREAD * torch.get_num_threads()
        cache_bytes = CPU_CACHE_BYTES if device.index is None else free_bytes(device) / 2
        self.cache_tokens = cache_bytes // (2 * len(stack.layers) * stack.key_heads * stack.size * dtype.itemsize)
        self.opening: tuple[list[int], Tensor | None] = [], None

    def generate(self, prompts: Sequence[Prompt]) -> list[Generated]:
        done: dict[int, Generated] = {}
        for opening, group in group_by_prefix(prompts, self.task.is_decoder_only):
            shared = self._read_opening(opening)
            while group:
                slots, fitting = self._open([prompts[index] for index in group], shared)
                texts = self._run(slots, [prompts[index] for index in group[:fitting]])
                for index, own in zip(group, texts, strict=False):
                    done[index] = None if any(text.overflowed for text in own) else [text.ids for text in own]
                group = group[fitting:]
        return [done[index] for index in range(len(prompts))]

    def token_log_probabilities(self, prompts: Sequence[Prompt], tokens: Sequence[list[int]]) -> np.ndarray:
        lines = []
        forced = np.array(tokens)
        for start in range(0, len(prompts), 8):
            some = prompts[start : start + 8]
            own = torch.from_numpy(forced[start : start + 8]).to(self.torch_device)
            longest = max(prompt.size for prompt in some)
            slots = KVCache(
                self.network, CacheSize(len(some), longest + own.shape[1], longest), self.torch_device, self.dtype
            )
            slots.prefill(0, [prompt.ids for prompt in some])
            last = [self.decoding.before(prompt)[-1] for prompt in some]
            steps = []
            for column in own.T:
                steps.append(slots.decode_step(last).log_softmax(dim=1).gather(1, column[:, None]))
                last = column.tolist()
            lines.append(torch.cat(steps, dim=1).cpu().numpy())
        return np.concatenate(lines)

    def _read_opening(self, opening: list[int]) -> Tensor | None:
        """Its keys and values, which are kept for the next prompts."""
        if len(opening) < MIN_PREFIX_TOKENS:
            return None
        if self.opening[0][: len(opening)] != opening:
            slots = KVCache(self.network, CacheSize(1, len(opening)), self.torch_device, self.dtype)
            slots.prefill(0, [[*opening, 0]])
            self.opening = opening, slots.own[:, :, 0]
        assert self.opening[1] is not None
        return self.opening[1][:, :, :, : len(opening)]

    def _open(self, prompts: list[Prompt], shared: Tensor | None) -> tuple[KVCache, int]:
        """Slots for the first prompts, which are the longest, and how many those are."""
        offset = 0 if shared is None else shared.shape[3]
        count = self.decoding.count
        needs = np.array([len(self.decoding.before(prompt)) - offset + prompt.max_new_tokens for prompt in prompts])
        source = 0 if self.task.is_decoder_only else prompts[0].size
        most_rows = max(int(self.most_rows * self.share), count)
        rows = max(min(int(self.cache_tokens * self.share // (needs.max() + source)), most_rows), count)
        # Where memory is the limit, much shorter prompts get more slots of their own.
        halved = (
            place
            for place, one in enumerate(prompts)
            if 2 * (one.size - offset + one.max_new_tokens) < needs[0] + source
        )
        fitting = len(prompts) if rows == most_rows else max(next(halved, len(prompts)), 1)
        room = CacheSize(min(rows, fitting * count), int(needs[:fitting].max()), source)
        return KVCache(self.network, room, self.torch_device, self.dtype, shared), fitting

    def _run(self, slots: KVCache, prompts: list[Prompt]) -> list[list[_Text]]:
        texts = [self._texts(prompt) for prompt in prompts]
        waiting = deque(texts)
        active = list[_Text]()
        rows = len(slots.lengths)
        while waiting or active:
            if rows - len(active) >= REFILL_SHARE * rows:
                self._refill(slots, active, waiting)
            self._choose(active, slots.decode_step([text.last for text in active]))
            for slot in reversed(range(len(active))):
                if self._is_done(text := active[slot]):
                    if text.overflowed:
                        slots.clear(slot)
                    text.rules = []
                    text.allowed = None
                    last = active.pop()
                    if slot < len(active):
                        slots.copy(len(active), slot)
                        active[slot] = last
        return texts

    def _texts(self, prompt: Prompt) -> list[_Text]:
        last = self.decoding.before(prompt)[-1]
        return [_Text(prompt, draw, last, [], None) for draw in prompt.draws or [None]]

    def _refill(self, slots: KVCache, active: list[_Text], waiting: deque[list[_Text]]) -> None:
        decoding = self.decoding
        count = self.decoding.count
        while waiting and (free := (len(slots.lengths) - len(active)) // count):
            width = waiting[0][0].prompt.size - slots.offset
            at_once = min(free, len(waiting), max(int(self.prompt_tokens * self.share) // width, 1))
            first = len(active)
            new = [waiting.popleft() for _ in range(at_once)]
            slots.prefill(first, [own[0].prompt.ids for own in new])
            active += [own[0] for own in new]
            for slot, own in enumerate(new, first):
                for text in own[1:]:
                    slots.copy(slot, len(active))
                    active.append(text)
            for text in active[first:] if not decoding.is_greedy else ():
                text.rules = decoding.rules(text.prompt, "cpu")
                text.allowed = decoding.constraint.start() if decoding.constraint else None

    def _choose(self, active: list[_Text], logits: Tensor) -> None:
        if self.decoding.is_greedy:
            # Both take NaN for the greatest. NumPy's is several times as quick on a CPU.
            best = torch.from_numpy(logits.numpy().argmax(axis=1)) if logits.is_cpu else logits.argmax(dim=1)
            tokens = best.tolist()
            finite = logits.gather(1, best[:, None])[:, 0].isfinite().tolist()
        else:
            finite = logits.amax(dim=1).isfinite().tolist()
            rows = logits.cpu().split(1)
            tokens = [self._pick(text, row) if ok else 0 for text, row, ok in zip(active, rows, finite, strict=True)]
        for text, token, is_finite in zip(active, tokens, finite, strict=True):
            text.ids.append(token)
            text.last = token
            text.overflowed = not is_finite

    def _pick(self, text: _Text, scores: Tensor) -> int:
        if text.rules:
            read = torch.tensor([self.decoding.before(text.prompt) + text.ids])
            for rule in text.rules:
                scores = rule(read, scores)
        if text.allowed:
            scores = restrict_logits(scores, text.allowed(text.ids))
        return (
            int(scores.numpy().argmax())
            if text.draw is None
            else self.decoding.sample(scores, text.draw, len(text.ids))
        )

    def _is_done(self, text: _Text) -> bool:
        ended = text.last in self.decoding.eos_token_ids or len(text.ids) == text.prompt.max_new_tokens
        return ended or text.overflowed or self.decoding.has_stopped(text.ids)
