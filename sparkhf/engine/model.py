"""A model's files on this node, and its weights in each form that a backend may ask for."""

from __future__ import annotations

import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sparkhf.compat import INT8_STATISTICS, load_weights
from sparkhf.engine.runtime import node_cache
from sparkhf.engine.runtime.devices import Device
from sparkhf.engine.runtime.resident_memory import release_free_memory, release_library_pages
from sparkhf.engine.spec import ModelSpec
from sparkhf.errors import UsageError
from sparkhf.tasks.base import Task
from sparkhf.tasks.parts import ModelParts

if TYPE_CHECKING:
    from torch import Tensor

# This is part of the names in the node's cache. Raise it when what is stored there, or how it is chosen, changes.
CACHE_VERSION = 9
# Checkpoints may lack weights with these names, since only training reads them.
TRAINING_ONLY_WEIGHTS = ("masked_spec_embed", "num_batches_tracked")
# This matches a weight of a transformer's numbered layers, and not that of a head which the task does without.
LAYER_WEIGHT = re.compile(r"(^|\.)(layers?|h)\.\d+\..*\.weight$")


@dataclass(frozen=True)
class TensorParallelGroup:
    """The ranks that each hold a shard of one model. They must run the same batches, in the same order.

    Attributes:
        size: How many ranks share the model.
        group: Their process group in torch.distributed.
        gather: Returns the value of every rank of the job, also of those in other groups.
    """

    size: int = 1
    group: Any = None
    gather: Callable[[Any], list[Any]] = lambda value: [value]


NO_TENSOR_PARALLELISM = TensorParallelGroup()


@dataclass
class LocalModel:
    """What a backend is given to open: the model's task, settings and device. No weight is read until it is used.

    Attributes:
        unused_weights: After `load`, the weights in the model's files that belong to its layers and were not loaded.
        half_type: "bf16" or "fp16" for a large model, which is held only once, in that type. See `single_copy.py`.
    """

    parts: ModelParts
    task: Task
    spec: ModelSpec
    device: Device
    tensor_parallel: TensorParallelGroup = NO_TENSOR_PARALLELISM
    unused_weights: list[str] = field(default_factory=list)
    half_type: str | None = None

    def load(self, dtype: Any = None) -> Any:
        """Returns a new copy of the transformers model on the CPU, by default in fp32. Refuses missing weights."""
        loaded = load_weights(self.task.auto_class, self.parts.folder, self.spec.trust_remote_code, dtype)
        if loaded.mismatched:
            raise UsageError(
                f"The model's weights do not fit its config.json: {loaded.mismatched[0]} has another shape."
            )
        model = loaded.model.eval().requires_grad_(False)
        self.unused_weights = [name for name in loaded.unexpected if LAYER_WEIGHT.search(name)]
        missing = [name for name in loaded.missing if not any(part in name for part in TRAINING_ONLY_WEIGHTS)]
        # Many checkpoints leave out the pooler, which only a classifier needs.
        if self.task.reads != "logits" and any("pooler" in name for name in missing):
            model.base_model.pooler = None
            missing = [name for name in missing if "pooler" not in name]
        if missing:
            raise UsageError(
                f"The model's files lack {len(missing)} of the weights that {self.task.name} needs, such as "
                f"{missing[0]}, so its answers would be random. Use a model that was trained for this task."
            )
        return model

    @cached_property
    def plain(self) -> Any:
        """The transformers model that computes in fp32. Backends share this copy, and must not change its weights.

        It is on the CPU, unless it has a `half_type`.
        """
        model = self._load_widened() if self.half_type else self.load()
        # The first load imports transformers' model code, and much else with it.
        release_library_pages()
        release_free_memory()
        return model

    def _load_widened(self) -> Any:
        from sparkhf.engine.forward.linear import HALF_DTYPES
        from sparkhf.engine.forward.widened import widen

        # Weights that keep their stored type are only mapped from their files, and so go straight to a GPU.
        return widen(self.load(HALF_DTYPES[str(self.half_type)]).to(self.device.torch_device))

    def unload_plain(self) -> bool:
        """Drops `plain` if the packed weights stand in for it, and returns whether it has. It can be loaded again."""
        return "packed" in vars(self) and vars(self).pop("plain", None) is not None

    @cached_property
    def trained_statistics(self) -> dict[str, Tensor]:
        """The activation statistics that quantization-aware training saved for int8. Other models have none."""
        from safetensors.torch import load_file

        path = self.parts.folder / INT8_STATISTICS
        return load_file(path) if path.exists() else {}

    @cached_property
    def packed(self) -> dict[str, Tensor]:
        """The weights for the packed encoder, mapped from a file in the node's cache.

        So all workers of a node share one copy, and a new worker need not import transformers' model code.
        """
        from safetensors.torch import load_file, save_file

        from sparkhf.engine.forward.packed_weights import packed_weights

        def write(folder: Path) -> None:
            # A write that fails halfway would first fill the disk that Spark shuffles to.
            size = sum(weight.nbytes for weight in self.plain.parameters())
            if shutil.disk_usage(folder).free < size:
                raise OSError(f"{folder.parent} lacks {size / 2**20:,.0f} MiB of free space for the weights")
            save_file(packed_weights(self.plain, self.task.reads), folder / "weights.safetensors")

        folder = node_cache.get_or_create(f"packed{CACHE_VERSION}-{self.spec.files}-{self.task.auto_class}", write)
        return load_file(folder / "weights.safetensors")
