"""The base class of the generation backends, and the grouping of prompts by their shared prefix."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from sparkhf.engine.runner import Fetch, is_out_of_memory
from sparkhf.tasks.generation.decoding import Prompt
from sparkhf.tasks.generation.label_tree import LabelTree
from sparkhf.tasks.generation.task import GenerationTask

# The new token ids of each of a prompt's completions, or None if the model's logits overflowed on that prompt.
Generated = list[list[int]] | None
# Backends are compared with each other on this many tokens after each prompt.
CHECKED_TOKENS = 6
# The number of prompts that `token_log_probabilities` runs together.
SCORING_BATCH_SIZE = 8
# Prompts that agree in this many leading tokens are taken to share an instruction, if there are enough of them.
MIN_PREFIX_TOKENS = 16
MIN_PROMPTS_PER_PREFIX = 4
# A generator that runs out of memory with less than this share of its usual budget gives up.
MIN_MEMORY_SHARE = 1 / 256


class Generator(ABC):
    """A backend that generates text. It takes the place of the `BatchRunner` that other tasks have.

    A subclass defines `generate` and `token_log_probabilities`.

    Args:
        task: The task, whose `decoding` holds the arguments of generation.
        may_shrink: Whether to try again with smaller batches after running out of memory.

    Attributes:
        memory_share: The factor by which a subclass scales its batches. Each out-of-memory error halves it.
    """

    def __init__(self, task: GenerationTask, may_shrink: bool = True) -> None:
        self.task = task
        self.decoding = task.decoding
        self.may_shrink = may_shrink
        self.memory_share = 1.0

    @abstractmethod
    def generate(self, prompts: Sequence[Prompt]) -> list[Generated]:
        """Returns the completions of each prompt, in the order of `prompts`."""

    @abstractmethod
    def token_log_probabilities(self, prompts: Sequence[Prompt], tokens: Sequence[list[int]]) -> np.ndarray:
        """Returns the log-probability of each token if each prompt were continued by its list in `tokens`.

        The lists all have the same length, and the result has shape [prompts, length].
        """

    def label_log_probabilities(self, prompts: Sequence[Prompt], tree: LabelTree) -> np.ndarray:
        """Returns the log-probability of each label as the answer to each prompt, [prompts, labels]."""
        raise NotImplementedError(f"{type(self).__name__} gives no logits.")

    @torch.inference_mode()
    def __call__(self, prompts: Sequence[Prompt]) -> np.ndarray:
        """Returns log-probabilities of shape [prompts, length] by which two backends can be compared.

        They are those of each prompt being continued by a few of its tokens, taken from its middle onwards. For a task
        with labels, they are those of the labels.
        """
        if tree := self.task.label_tree:
            return self.label_log_probabilities(prompts, tree)
        length = min(CHECKED_TOKENS, *(prompt.max_new_tokens for prompt in prompts))
        continuations = []
        for prompt in prompts:
            # The ids are repeated so that even a short prompt has enough of them.
            repeated_ids = prompt.ids * length
            continuations.append(repeated_ids[prompt.size // 2 :][:length])
        return self.token_log_probabilities(prompts, continuations)

    @torch.inference_mode()
    def start(self, prompts: Sequence[Prompt]) -> Fetch:
        """Runs all prompts, and returns a function that gives each one's completions, or its labels' values."""
        while True:
            try:
                outputs = self._run(prompts) if prompts else []
                return lambda: outputs
            except (MemoryError, RuntimeError) as error:
                self.shrink_or_raise(error)

    def _run(self, prompts: Sequence[Prompt]) -> list[np.ndarray]:
        if tree := self.task.label_tree:
            return list(self.label_log_probabilities(prompts, tree)[:, None])
        return list(map(to_output_array, self.generate(prompts)))

    def shrink_or_raise(self, error: Exception) -> None:
        """Halves the batches if the error is a lack of memory and they can still shrink. Otherwise it raises it."""
        if not (self.may_shrink and self.memory_share >= MIN_MEMORY_SHARE and is_out_of_memory(error)):
            raise error
        self.memory_share /= 2


def to_output_array(generated: Generated) -> np.ndarray:
    """Returns a prompt's completions as an object array of lists of ids, or a single NaN if the model overflowed."""
    return np.array([np.nan]) if generated is None else np.fromiter(generated, object)


def group_by_prefix(prompts: Sequence[Prompt], is_decoder_only: bool) -> list[tuple[list[int], list[int]]]:
    """Groups prompts that start alike, so that a backend can prefill their shared prefix once.

    Returns a pair for each group: its shared prefix, and the indices of its prompts, the longest prompt first. Prompts
    whose start is rare form a last group together. A prefix never holds a prompt's last token, and it may be short or
    empty. An encoder-decoder model has a single group, with an empty prefix.
    """
    longest_first = sorted(range(len(prompts)), key=lambda index: -prompts[index].size)
    indices_by_start = defaultdict(list)
    for index in longest_first:
        start = tuple(prompts[index].ids[:MIN_PREFIX_TOKENS]) if is_decoder_only else ()
        indices_by_start[start].append(index)

    min_group_size = max(MIN_PROMPTS_PER_PREFIX, len(prompts) / 16)
    groups = [group for group in indices_by_start.values() if len(group) >= min_group_size]
    grouped = {index for group in groups for index in group}
    ungrouped = [index for index in longest_first if index not in grouped]
    if ungrouped:
        groups.append(ungrouped)

    if not is_decoder_only:
        return [([], group) for group in groups]
    return [(_common_prefix([prompts[index].ids[:-1] for index in group]), group) for group in groups]


def _common_prefix(sequences: list[list[int]]) -> list[int]:
    """Returns the tokens that all sequences start with."""
    prefix = []
    # Whatever the first and the last in sorted order have in common, all sequences between them have too.
    for token, other_token in zip(min(sequences), max(sequences), strict=False):
        if token != other_token:
            break
        prefix.append(token)
    return prefix
