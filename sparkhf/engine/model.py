"""A model's files on this node, and the devices that are to run it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from sparkhf.compat import INT8_STATISTICS, load_model
from sparkhf.engine.forward.packed_weights import packed_weights
from sparkhf.engine.runtime import node_cache
from sparkhf.engine.runtime.devices import Device
from sparkhf.engine.spec import ModelSpec
from sparkhf.errors import UsageError

# Part of the names in the node's cache: raise it when what is stored there, or how it is chosen, changes.
CACHE_VERSION = 6


@dataclass(frozen=True)
class TensorParallelGroup:
    """The ranks that each hold a slice of one model. They must run the same batches, in the same order."""

    size: int = 1
    group: Any = None  # of torch.distributed
    gather: Callable[[Any], list[Any]] = lambda value: [value]  # every rank's value, from all teams


NO_TENSOR_PARALLELISM = TensorParallelGroup()


class LocalModel:
    """Weights are read only in the form that is asked for."""

    def __init__(
        self,
        folder: Path,
        spec: ModelSpec,
        device: Device,
        tensor_parallel: TensorParallelGroup = NO_TENSOR_PARALLELISM,
    ) -> None:
        self.spec = spec
        self.device = device
        self.tensor_parallel = tensor_parallel
        self.parts, self.task = spec.open(folder)

    def load(self) -> Any:
        """A new copy of the plain model: in fp32, on the CPU."""
        model, missing = load_model(self.task.auto_class, self.parts.folder, self.spec.trust_remote_code)
        # Many checkpoints leave out the pooler, which only a classifier cannot do without.
        if self.task.reads != "logits" and any("pooler" in name for name in missing):
            model.base_model.pooler = None
        unread = ("masked_spec_embed", "num_batches_tracked", *(() if self.task.reads == "logits" else ("pooler",)))
        missing = [name for name in missing if not any(part in name for part in unread)]
        if missing:
            raise UsageError(
                f"The model's files lack {len(missing)} of the weights that {self.task.name} needs, such as "
                f"{missing[0]}, so its answers would be random. Use a model that was trained for this task."
            )
        return model

    @cached_property
    def plain(self) -> Any:
        return self.load()

    @cached_property
    def trained_statistics(self) -> dict[str, Tensor]:
        """For int8; empty unless the model was trained through that rounding."""
        return load_file(path) if (path := self.parts.folder / INT8_STATISTICS).exists() else {}

    @cached_property
    def packed(self) -> dict[str, Tensor]:
        """Mapped from a file, so that a node's workers share one copy and a new one skips transformers' models."""
        folder = node_cache.get_or_create(
            f"packed{CACHE_VERSION}-{self.spec.files}-{self.task.auto_class}",
            lambda target: save_file(packed_weights(self.plain, self.task.reads), target / "weights.safetensors"),
        )
        return load_file(folder / "weights.safetensors")
