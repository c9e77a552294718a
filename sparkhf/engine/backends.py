"""The ways to run a model, and the loop that feeds one."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from sparkhf.compat import load_model
from sparkhf.engine import node_cache
from sparkhf.engine.batching import batches_by_tokens
from sparkhf.engine.linear import MakeLinear, linear_maker
from sparkhf.engine.packed import PackedEncoder
from sparkhf.engine.packed_weights import packed_weights
from sparkhf.engine.padded import PaddedModel
from sparkhf.engine.spec import Spec
from sparkhf.errors import UsageError
from sparkhf.tasks.base import Encoded, Task

# Enough rows to keep a core's matrix products at their peak, and few enough to stay in its cache.
TOKENS_PER_THREAD = 1024
# Part of the names in the node's cache: raise it when what is stored there, or how it is chosen, changes.
CACHE_VERSION = 1


class Backend(Protocol):
    pads: bool
    ragged: bool

    def run(self, batch: Sequence[Encoded]) -> Sequence[Tensor]:
        """What the task reads, for each row."""


class Model:
    """A model's files on this node. Weights are read only in the form that is asked for."""

    def __init__(self, folder: Path, spec: Spec) -> None:
        self.spec = spec
        self.parts, self.task = spec.open(folder)

    @cached_property
    def plain(self) -> Any:
        model, missing = load_model(self.task.auto_class, self.parts.folder, self.spec.trust_remote_code)
        # Only a classifier reads BERT's pooler, and many checkpoints leave it out.
        missing = [name for name in missing if self.task.reads == "logits" or "pooler" not in name]
        if missing:
            raise UsageError(
                f"The model's files lack {len(missing)} of the weights that {self.task.name} needs, such as "
                f"{missing[0]}, so its answers would be random. Use a model that was trained for this task."
            )
        return model

    @cached_property
    def packed(self) -> dict[str, Tensor]:
        """Mapped from a file, so that a node's workers share one copy and a new one skips transformers' models."""
        with_head = self.task.reads == "logits"
        folder = node_cache.ensure(
            f"packed{CACHE_VERSION}-{self.spec.files}-{'classifier' if with_head else 'encoder'}",
            lambda target: save_file(packed_weights(self.plain, with_head), target / "weights.safetensors"),
        )
        return load_file(folder / "weights.safetensors")


# In order of preference. With no MakeLinear, a backend runs in fp32.
BACKENDS: dict[str, Callable[[Model, MakeLinear | None], Backend]] = {
    "packed": lambda model, make: PackedEncoder(
        model.parts.config, model.packed, model.task.reads, make or linear_maker("fp32", {})
    ),
    "padded": lambda model, make: PaddedModel(model.plain, model.task.reads, "right", make),
    "padded-left": lambda model, make: PaddedModel(model.plain, model.task.reads, "left", make),
    "equal-lengths": lambda model, make: PaddedModel(model.plain, model.task.reads, None, make),
}


class Runner:
    """Sorts rows into batches for a backend, and returns their values in the order given."""

    def __init__(self, task: Task, backend: Backend, token_budget: int | None = None) -> None:
        self.task, self.backend = task, backend
        self.token_budget = token_budget or TOKENS_PER_THREAD * torch.get_num_threads()

    @torch.inference_mode()
    def __call__(self, rows: Sequence[Encoded]) -> np.ndarray:
        values: dict[int, np.ndarray] = {}
        while waiting := [index for index in range(len(rows)) if index not in values]:
            lengths = [len(rows[index].ids) for index in waiting]
            for batch in batches_by_tokens(lengths, self.token_budget, self.backend.pads, self.backend.ragged):
                indices = [waiting[place] for place in batch]
                try:
                    outputs = self.backend.run([rows[index] for index in indices])
                except (MemoryError, RuntimeError) as error:
                    if len(batch) == 1 or not _is_out_of_memory(error):
                        raise
                    self.token_budget = sum(lengths[place] for place in batch) // 2
                    break
                values.update(zip(indices, self.task.reduce(outputs), strict=True))
        return np.stack([values[index] for index in range(len(rows))])


def _is_out_of_memory(error: Exception) -> bool:
    # On a CPU, torch has no error type of its own for this.
    return isinstance(error, MemoryError | torch.cuda.OutOfMemoryError) or "can't allocate memory" in str(error)
