"""A model in DeepSpeed's inference engine, whole or sliced over a team of ranks."""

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
    """DeepSpeed settles on one kind of device for each process, when it is first imported."""
    require("deepspeed", 'The backend "deepspeed"')
    os.environ["DS_ACCELERATOR"] = device_kind
    # It builds its kernels with ninja, which pip puts beside Python.
    if (programs := os.path.dirname(sys.executable)) not in (path := os.environ.get("PATH", os.defpath)):
        os.environ["PATH"] = os.pathsep.join([path, programs])
    import deepspeed

    # On a CPU it would first spend a minute compiling an all-reduce that works only within one node.
    disable_deepspeed_op(deepspeed, "deepspeed_shm_comm")
    if (taken := deepspeed.get_accelerator().device_name()) != device_kind:
        raise RuntimeError(f"this process has already set DeepSpeed up for the device {taken}")
    return deepspeed


class DeepSpeedModel(PaddedModel):
    """A rank that is alone joins no process group, and so opens no port."""

    def __init__(self, model: LocalModel, side: PaddingSide, dtype: torch.dtype) -> None:
        # A copy of its own, since DeepSpeed casts, moves and slices the weights where they are.
        super().__init__(model.load(), model.task.reads, side)
        deepspeed = import_deepspeed(model.device.kind)
        tensor_parallel = model.tensor_parallel
        whole = self._weight_count()
        slicing = {}
        if tensor_parallel.size > 1:
            deepspeed.init_distributed(torch.distributed.get_backend(), verbose=False)
            teams = SimpleNamespace(get_model_parallel_group=lambda: tensor_parallel.group)
            slicing = {"tp_size": tensor_parallel.size, "tp_group": tensor_parallel.group, "mpu": teams}
        self.forward = deepspeed.init_inference(self.model, dtype=dtype, tensor_parallel=slicing)
        if tensor_parallel.size > 1 and max(tensor_parallel.gather(self._weight_count())) >= whole:
            raise ValueError("DeepSpeed left all of its weights whole")

    def _weight_count(self) -> int:
        return sum(weight.numel() for weight in self.model.parameters())
