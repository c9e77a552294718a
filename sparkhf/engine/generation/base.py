"""What the ways to generate share."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile

import numpy as np
import torch

from sparkhf.engine.runner import Fetch, is_out_of_memory
from sparkhf.tasks.generation.decoding import Prompt
from sparkhf.tasks.generation.task import GenerationTask

# For each text of a prompt, its new tokens. None stands for a prompt on which the model overflowed.
Generated = list[list[int]] | None
CHECKED_TOKENS = 6
# Prompts that agree this far are taken to have one instruction, if there are enough of them.
MIN_PREFIX_TOKENS = 16
LEAST_SHARERS = 4


class Generator(ABC):
    """Stands where other tasks have a Runner."""

    def __init__(self, task: GenerationTask, may_shrink: bool = True) -> None:
        self.task = task
        self.decoding = task.decoding
        self.may_shrink = may_shrink
        self.share = 1.0  # of its usual memory

    @abstractmethod
    def generate(self, prompts: Sequence[Prompt]) -> list[Generated]: ...

    @abstractmethod
    def token_log_probabilities(self, prompts: Sequence[Prompt], tokens: Sequence[list[int]]) -> np.ndarray:
        """The log-probability of each of the tokens, had they followed their prompt."""

    @torch.inference_mode()
    def __call__(self, prompts: Sequence[Prompt]) -> np.ndarray:
        """A line for each prompt, by which two ways can be compared: how likely it is that it repeats itself."""
        count = min(CHECKED_TOKENS, *(prompt.max_new_tokens for prompt in prompts))
        return self.token_log_probabilities(
            prompts, [(prompt.ids * count)[prompt.size // 2 :][:count] for prompt in prompts]
        )

    @torch.inference_mode()
    def start(self, prompts: Sequence[Prompt]) -> Fetch:
        while True:
            try:
                lines = list(map(_as_lines, self.generate(prompts) if prompts else []))
                return lambda: lines
            except (MemoryError, RuntimeError) as error:
                if self.share < 1 / 256 or not (self.may_shrink and is_out_of_memory(error)):
                    raise
                self.share /= 2


def _as_lines(generated: Generated) -> np.ndarray:
    return np.array([np.nan]) if generated is None else np.fromiter(generated, object)


def _common_start(rows: list[list[int]]) -> list[int]:
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(min(rows), max(rows), strict=False))]


def group_by_prefix(prompts: Sequence[Prompt], continues: bool) -> list[tuple[list[int], list[int]]]:
    """Groups of prompts, the longest first, each with the tokens that they all start with before their last."""
    order = sorted(range(len(prompts)), key=lambda index: -prompts[index].size)
    groups = defaultdict(list)
    for index in order:
        groups[tuple(prompts[index].ids[:MIN_PREFIX_TOKENS]) if continues else ()].append(index)
    large = [group for group in groups.values() if len(group) >= max(LEAST_SHARERS, len(prompts) / 16)]
    taken = {index for group in large for index in group}
    return [
        (_common_start([prompts[index].ids[:-1] for index in group]) if continues else [], group)
        for group in (*large, [index for index in order if index not in taken])
        if group
    ]
