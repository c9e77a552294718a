"""The loop that feeds a backend, and the size of its batches."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from sparkhf.engine.batching import batches_by_tokens
from sparkhf.engine.runtime.devices import Device, to_device
from sparkhf.tasks.base import PER_TOKEN, Task

# Enough rows to keep a core's matrix products at their peak, and few enough to stay in its cache.
TOKENS_PER_THREAD = 1024
# Larger batches would only take memory: this many tokens give every unit of a large card work.
MOST_GPU_TOKENS = 65_536
# What is alive at once for each token, in a layer's widths, with room for the allocator's waste.
WIDTHS_PER_TOKEN = 32
# A CPU and CUDA's libraries have no error type of their own for this.
OUT_OF_MEMORY = ("can't allocate memory", "out of memory", "_STATUS_ALLOC_FAILED")

Reduce = Callable[[Tensor, Tensor], Tensor]
Fetch = Callable[[], list[np.ndarray]]


class ForwardPass(Protocol):
    pads: bool
    ragged: bool

    def run(self, batch: Sequence[Any]) -> Tensor | list[Tensor]:
        """What the task reads: a line for each piece or for each of its tokens, or a list with each piece's lines."""


def token_budget(device: Device, config: Any, precision: str) -> int:
    """For a model that is already on the device."""
    if device.gpu is None or device.index is None:
        return TOKENS_PER_THREAD * torch.get_num_threads()
    return tokens_that_fit(free_bytes(device), getattr(config, "hidden_size", 1024), precision)


def free_bytes(device: Device) -> float:
    """Of this process's share of a GPU."""
    assert device.gpu
    free, _ = torch.cuda.mem_get_info(device.index)
    held = torch.cuda.memory_reserved(device.index)
    in_use = torch.cuda.memory_allocated(device.index)
    return min(free + held, device.gpu.memory * device.share) - in_use


def tokens_that_fit(room: float, width: int, precision: str) -> int:
    token_bytes = WIDTHS_PER_TOKEN * width * (4 if precision == "fp32" else 2)
    return int(min(max(room // token_bytes, TOKENS_PER_THREAD), MOST_GPU_TOKENS))


class BatchRunner:
    """Sorts pieces into batches for a backend, and returns their lines in the order given."""

    def __init__(self, task: Task, backend: ForwardPass, token_budget: int, may_shrink: bool = True) -> None:
        self.task = task
        self.backend = backend
        self.token_budget = token_budget
        self.may_shrink = may_shrink

    def __call__(self, model_inputs: Sequence[Any]) -> np.ndarray:
        """All lines, in the form in which two backends can be compared."""
        return np.concatenate(self.start(model_inputs, self.task.reduce_to_compare)())

    @torch.inference_mode()
    def start(self, model_inputs: Sequence[Any], reduce: Reduce | None = None) -> Fetch:
        """Queues all batches on the device. What it returns waits for them, and fetches their lines in one copy."""
        counts: dict[int, int] = {}  # of each piece's lines, in the order of `values`
        values: list[Tensor] = []
        while waiting := [index for index in range(len(model_inputs)) if index not in counts]:
            sizes = [model_inputs[index].size for index in waiting]
            for batch in batches_by_tokens(sizes, self.token_budget, self.backend.pads, self.backend.ragged):
                try:
                    lines, own = self._run(
                        [model_inputs[waiting[place]] for place in batch], reduce or self.task.reduce
                    )
                except (MemoryError, RuntimeError) as error:
                    if len(batch) == 1 or not (self.may_shrink and is_out_of_memory(error)):
                        raise
                    self.token_budget = sum(sizes[place] for place in batch) // 2
                    break
                values.append(lines)
                counts.update(zip((waiting[place] for place in batch), own, strict=True))
        joined = torch.cat(values) if values else torch.empty(0)

        def fetch() -> list[np.ndarray]:
            lines = joined.cpu().numpy()
            ends = dict(zip(counts, accumulate(counts.values()), strict=True))
            return [lines[ends[index] - counts[index] : ends[index]] for index in range(len(model_inputs))]

        return fetch

    def _run(self, batch: Sequence[Any], reduce: Reduce) -> tuple[Tensor, list[int]]:
        outputs = self.backend.run(batch)
        if isinstance(outputs, list):
            outputs, counts = torch.cat(outputs), [len(own) for own in outputs]
        else:
            counts = [model_input.size if self.task.reads in PER_TOKEN else 1 for model_input in batch]
        lines = reduce(outputs.float(), to_device(np.array(counts), outputs.device))
        return lines, counts if len(lines) == len(outputs) else [1] * len(batch)


def is_out_of_memory(error: BaseException) -> bool:
    known = isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)
    return known or any(words in str(error) for words in OUT_OF_MEMORY)
