"""Runs a model in DeepSpeed's inference engine, either whole or sharded over a tensor-parallel group."""

import os
import sys
from types import SimpleNamespace
from typing import Any

import torch

from sparkhf.compat import disable_deepspeed_op
from sparkhf.engine.forward.padded import PaddedModel, PaddingSide
from sparkhf.engine.model import LocalModel
from sparkhf.errors import require


def import_deepspeed(device_kind: str) -> Any:
    """Returns the module `deepspeed`, set up for `device_kind`, such as "cpu" or "cuda".

    DeepSpeed settles on an accelerator when a process first imports it. Raises RuntimeError if that was another one.
    """
    require("deepspeed", 'The backend "deepspeed"')
    os.environ["DS_ACCELERATOR"] = device_kind
    # DeepSpeed builds its kernels with ninja, which pip installs beside Python.
    python_folder = os.path.dirname(sys.executable)
    search_path = os.environ.get("PATH", os.defpath)
    if python_folder not in search_path:
        os.environ["PATH"] = os.pathsep.join([search_path, python_folder])
    import deepspeed

    # On a CPU, DeepSpeed would first spend a minute compiling an all-reduce that works only within one node.
    disable_deepspeed_op(deepspeed, "deepspeed_shm_comm")
    accelerator = deepspeed.get_accelerator().device_name()
    if accelerator != device_kind:
        raise RuntimeError(f"this process has already set DeepSpeed up for the device {accelerator}")
    return deepspeed


class DeepSpeedModel(PaddedModel):
    """The forward pass of padded batches through DeepSpeed's inference engine, without kernel injection.

    With tensor parallelism, each rank of the group holds a shard of the weights, and the constructor raises ValueError
    if DeepSpeed cannot shard the model. Without it, the rank joins no process group, and so opens no port.
    """

    def __init__(self, model: LocalModel, side: PaddingSide, dtype: torch.dtype) -> None:
        # The model is loaded afresh, because DeepSpeed casts, moves and shards the weights in place.
        super().__init__(model.load(), model.task.reads, side)
        deepspeed = import_deepspeed(model.device.device_type)
        tensor_parallel = model.tensor_parallel
        unsharded_count = self._count_parameters()
        parallel_config = {}
        if tensor_parallel.size > 1:
            deepspeed.init_distributed(torch.distributed.get_backend(), verbose=False)
            model_parallel_unit = SimpleNamespace(get_model_parallel_group=lambda: tensor_parallel.group)
            parallel_config = {
                "tp_size": tensor_parallel.size,
                "tp_group": tensor_parallel.group,
                "mpu": model_parallel_unit,
            }
        self.forward = deepspeed.init_inference(self.model, dtype=dtype, tensor_parallel=parallel_config)
        if tensor_parallel.size > 1:
            counts_by_rank = tensor_parallel.gather(self._count_parameters())
            if max(counts_by_rank) >= unsharded_count:
                raise ValueError("DeepSpeed left all of its weights whole")

    def _count_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())
