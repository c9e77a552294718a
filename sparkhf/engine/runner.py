"""Runs model inputs through a forward pass in batches, and chooses how many tokens a batch may have.

A *model input* is a tokenized sequence, an image or a stretch of audio. Its *outputs* are the logits or hidden states
that the task reads: an array whose first dimension is 1, or for example the number of its tokens.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from sparkhf.engine.batching import batches_by_tokens
from sparkhf.engine.runtime.devices import Device, to_device
from sparkhf.tasks.base import PER_TOKEN, Task

# This many tokens keep a core's matrix products at their peak, and are few enough to stay in its cache.
TOKENS_PER_THREAD = 1024
# This many tokens give work to all of a large GPU, so larger batches would only take memory.
MAX_GPU_TOKENS = 65_536
# A token's activations take this many vectors of the hidden size at once, with a margin for the allocator's waste.
HIDDEN_VECTORS_PER_TOKEN = 32
# When the CPU or one of CUDA's libraries runs out of memory, only the error's message says so, and not its type.
OUT_OF_MEMORY_PHRASES = (
    "can't allocate memory",
    "out of memory",
    "_STATUS_ALLOC_FAILED",
    "bad_alloc",
    "Cannot allocate memory",
)

# A function like `Task.reduce`. It takes a batch's concatenated outputs, and how many belong to each model input.
Reduce = Callable[[Tensor, Tensor], Tensor]
# A function that waits for work that was started on the device, and returns the outputs of each model input.
Fetch = Callable[[], list[np.ndarray]]


class ForwardPass(Protocol):
    """Runs one batch through a model. A backend that runs in torch gives one to `BatchRunner`.

    Attributes:
        pads: Whether it pads each model input to the longest in its batch.
        ragged: Whether the model inputs of a batch may differ in length.
    """

    pads: bool
    ragged: bool

    def run(self, batch: Sequence[Any]) -> Tensor | list[Tensor]:
        """Runs the model on a batch of model inputs, and returns the outputs that the task reads.

        They are either a tensor with a row for each model input, or for each token if the task reads tokens, or a list
        with a tensor for each model input.
        """


def token_budget(device: Device, config: Any, precision: str) -> int:
    """Returns how many tokens a batch may have. The model must be on the device already, as free memory is measured."""
    if device.gpu is None or device.index is None:
        return TOKENS_PER_THREAD * torch.get_num_threads()
    return tokens_that_fit(free_gpu_bytes(device), getattr(config, "hidden_size", 1024), precision)


def free_gpu_bytes(device: Device) -> float:
    """Returns how much more GPU memory this process can allocate without exceeding its share of the GPU."""
    assert device.gpu
    free, _ = torch.cuda.mem_get_info(device.index)
    reserved = torch.cuda.memory_reserved(device.index)
    allocated = torch.cuda.memory_allocated(device.index)
    return min(free + reserved, device.gpu.memory * device.share) - allocated


def tokens_that_fit(free_bytes: float, hidden_size: int, precision: str) -> int:
    """Returns the token budget for that much free GPU memory, and a model of that hidden size."""
    bytes_per_value = 4 if precision == "fp32" else 2
    bytes_per_token = HIDDEN_VECTORS_PER_TOKEN * hidden_size * bytes_per_value
    tokens = max(free_bytes // bytes_per_token, TOKENS_PER_THREAD)
    return int(min(tokens, MAX_GPU_TOKENS))


class BatchRunner:
    """Sorts model inputs into batches for a forward pass, and returns their outputs in the original order.

    Attributes:
        task: The task, which says what outputs it reads and how they are reduced on the device.
        forward_pass: What runs each batch.
        token_budget: The maximum number of tokens in a batch.
        may_shrink: Whether a batch that runs out of memory lowers the budget for good and is retried, or else fails.
    """

    def __init__(self, task: Task, forward_pass: ForwardPass, token_budget: int, may_shrink: bool = True) -> None:
        self.task = task
        self.forward_pass = forward_pass
        self.token_budget = token_budget
        self.may_shrink = may_shrink

    def __call__(self, model_inputs: Sequence[Any]) -> np.ndarray:
        """Returns the concatenated outputs of all model inputs, in the form in which two backends can be compared."""
        fetch = self.start(model_inputs, self.task.reduce_to_compare)
        return np.concatenate(fetch())

    @torch.inference_mode()
    def start(self, model_inputs: Sequence[Any], reduce: Reduce | None = None) -> Fetch:
        """Queues all batches on the device, and returns a function that waits for them and gives their outputs.

        Each batch's outputs are reduced on the device, by the task's `reduce` unless another is given. They then all
        reach the CPU in a single copy.
        """
        reduce = reduce or self.task.reduce
        batch_outputs: list[Tensor] = []
        # This maps the index of each model input that has run to its number of outputs, in the order of running.
        output_counts: dict[int, int] = {}
        # The loop repeats only after running out of memory, to batch the remaining inputs under the lower budget.
        while pending := [index for index in range(len(model_inputs)) if index not in output_counts]:
            sizes = [model_inputs[index].size for index in pending]
            batches = batches_by_tokens(sizes, self.token_budget, self.forward_pass.pads, self.forward_pass.ragged)
            for positions in batches:
                indices = [pending[position] for position in positions]
                try:
                    outputs, counts = self._run_batch([model_inputs[index] for index in indices], reduce)
                except (MemoryError, RuntimeError) as error:
                    can_retry = len(indices) > 1 and self.may_shrink and is_out_of_memory(error)
                    if not can_retry:
                        raise
                    self.token_budget = sum(sizes[position] for position in positions) // 2
                    break
                batch_outputs.append(outputs)
                output_counts.update(zip(indices, counts, strict=True))
        device_outputs = torch.cat(batch_outputs) if batch_outputs else torch.empty(0)

        def fetch() -> list[np.ndarray]:
            cpu_outputs = device_outputs.cpu().numpy()
            ends = dict(zip(output_counts, accumulate(output_counts.values()), strict=True))
            return [cpu_outputs[ends[index] - output_counts[index] : ends[index]] for index in range(len(model_inputs))]

        return fetch

    def _run_batch(self, batch: Sequence[Any], reduce: Reduce) -> tuple[Tensor, list[int]]:
        """Returns a batch's reduced outputs, concatenated, and how many of them belong to each model input."""
        outputs = self.forward_pass.run(batch)
        if isinstance(outputs, list):
            counts = [len(input_outputs) for input_outputs in outputs]
            outputs = torch.cat(outputs)
        elif self.task.reads in PER_TOKEN:
            counts = [model_input.size for model_input in batch]
        else:
            counts = [1] * len(batch)
        reduced = reduce(outputs.float(), to_device(np.array(counts), outputs.device))
        is_pooled = len(reduced) != len(outputs)
        if is_pooled:
            counts = [1] * len(batch)
        return reduced, counts


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether an error means that the CPU or a GPU has run out of memory."""
    if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError):
        return True
    return any(phrase in str(error) for phrase in OUT_OF_MEMORY_PHRASES)
