"""Chooses the device on which a process runs its models. Importing this module does not load torch."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from sparkhf.engine.runtime.node_cache import cache_root
from sparkhf.errors import UsageError

if TYPE_CHECKING:
    import numpy as np
    import torch

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
# NVIDIA's driver keeps a file here for each GPU that this process may open.
DEVICE_FILES = Path("/dev")


@dataclass(frozen=True)
class Gpu:
    """The properties of a GPU, as torch reports them.

    Attributes:
        name: The name of the GPU's model.
        uuid: Its UUID without the prefix "GPU-", or "" if torch does not report it.
        capability: The major number of its CUDA compute capability.
        memory: Its total memory in bytes.
    """

    name: str
    uuid: str
    capability: int
    memory: int


@dataclass(frozen=True)
class Device:
    """The CPU, or a GPU together with the fraction of it that this process may use.

    Attributes:
        index: The GPU's number in torch, or None for the CPU.
        gpu: The GPU's properties, or None for the CPU.
        share: The fraction of the GPU's memory that this process may use.
        warning: A message for the user, if the CPU was chosen on a node whose GPU torch cannot see.
    """

    index: int | None = None
    gpu: Gpu | None = None
    share: float = 1.0
    warning: str | None = None

    @property
    def device_type(self) -> str:
        """The device type, as torch names it."""
        return "cpu" if self.index is None else "cuda"

    @property
    def torch_device(self) -> torch.device:
        import torch

        return torch.device("cpu" if self.index is None else f"cuda:{self.index}")

    @property
    def half_precisions(self) -> list[str]:
        """The 16-bit precisions that the GPU's tensor cores run, in order of preference."""
        return ["bf16", "fp16"] if self.gpu and self.gpu.capability >= 8 else ["fp16"]

    def activate(self) -> None:
        """Makes this GPU the current CUDA device. For the CPU, it does nothing."""
        if self.index is not None:
            import torch

            torch.cuda.set_device(self.index)


CPU = Device()


def choose_device(
    device_setting: str,
    address: str | None = None,
    share: float = 1.0,
    local_rank_and_size: tuple[int, int] | None = None,
    workers_on_node: int = 1,
) -> Device:
    """Returns the device for this process. Raises UsageError if a GPU is required and torch cannot see it.

    If Spark assigned no GPU, the processes of a node take its GPUs round-robin, and divide their memory equally.

    Args:
        device_setting: The setting "device", which is "auto", "cpu" or "cuda".
        address: The address of the GPU that Spark assigned to the task, if any.
        share: The fraction of that GPU that Spark assigned.
        local_rank_and_size: This process's local rank and the number of ranks on its node. Spark's Python workers have
            no rank, so they pass None and claim a number by a lock.
        workers_on_node: How many Python workers Spark runs at once on this node, for a process that is one of them.
    """
    if device_setting == "cpu":
        return CPU
    gpus = visible_gpus()
    if not gpus:
        return _fall_back_to_cpu(device_setting, address)
    if address is not None:
        index = torch_index_of_gpu(address, os.environ.get(VISIBLE_DEVICES), gpus)
        return Device(index, gpus[index], share)
    if local_rank_and_size:
        process_number, process_count = local_rank_and_size
    else:
        process_number, _ = _claim_process_number()
        process_count = workers_on_node
    index = process_number % len(gpus)
    processes_per_gpu = math.ceil(process_count / len(gpus))
    return Device(index, gpus[index], share=1 / processes_per_gpu)


def require_gpu(address: str | None) -> None:
    """Raises UsageError, which names the cause, if torch sees no GPU. It takes none of a GPU's memory."""
    import torch

    if not torch.cuda.is_available():
        _fall_back_to_cpu("cuda", address)


def visible_gpus() -> list[Gpu]:
    """Returns the GPUs that torch can use, in torch's order."""
    if VISIBLE_DEVICES not in os.environ:
        # Spark's addresses are nvidia-smi's numbers, and CUDA would number the fastest GPU first.
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    import torch

    if not torch.cuda.is_available():
        return []
    properties = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return [
        Gpu(name=gpu.name, uuid=str(getattr(gpu, "uuid", "")), capability=gpu.major, memory=gpu.total_memory)
        for gpu in properties
    ]


def torch_index_of_gpu(address: str, mask: str | None, gpus: Sequence[Gpu]) -> int:
    """Returns torch's number for the GPU that Spark assigned. Raises UsageError if it is none of `gpus`.

    Args:
        address: Spark's name for the GPU, which is nvidia-smi's number or a UUID.
        mask: The value of CUDA_VISIBLE_DEVICES, if it is set.
        gpus: The GPUs that torch sees.
    """
    mask_entries = [entry.strip() for entry in mask.split(",")][: len(gpus)] if mask else []
    if address in mask_entries:
        return mask_entries.index(address)
    uuid = address.removeprefix("GPU-").removeprefix("MIG-")
    uuids = [gpu.uuid for gpu in gpus]
    if uuid in uuids:
        return uuids.index(uuid)
    if len(gpus) == 1:
        # A container, or the platform, has hidden all GPUs but that of the task.
        return 0
    is_mask_numeric = any(entry.isdigit() for entry in mask_entries)
    if address.isdigit() and int(address) < len(gpus) and not is_mask_numeric:
        return int(address)
    visibility = f"{VISIBLE_DEVICES} is {mask}" if mask else f"torch sees {len(gpus)}"
    raise UsageError(
        f"Spark gave this task GPU {address}, but {visibility}. Have Spark list only the visible GPUs, as "
        "conf/spark/find-gpus.sh does."
    )


def _fall_back_to_cpu(device_setting: str, address: str | None) -> Device:
    """Returns the CPU for a process in which torch sees no GPU. Raises UsageError if Spark or the user chose a GPU."""
    reason = _why_no_gpu_is_visible()
    if address is not None:
        raise UsageError(f"Spark gave this task GPU {address}, but torch sees no GPU there: {reason}.")
    if device_setting == "cuda":
        raise UsageError(f'"device" is "cuda", but torch sees no GPU where the model runs: {reason}.')
    is_hidden_on_purpose = os.environ.get(VISIBLE_DEVICES) in ("", "-1")
    if not is_hidden_on_purpose and any(DEVICE_FILES.glob("nvidia[0-9]*")):
        return Device(warning=f"A node has a GPU that torch cannot see, and the model runs on its CPU: {reason}.")
    return CPU


def _why_no_gpu_is_visible() -> str:
    import torch

    cuda_version = torch.version.cuda
    if cuda_version is None:
        return f"torch {torch.__version__} is built without CUDA"
    if VISIBLE_DEVICES in os.environ:
        return f'{VISIBLE_DEVICES} is "{os.environ[VISIBLE_DEVICES]}", or the driver does not suit CUDA {cuda_version}'
    return f"there is no NVIDIA GPU with a driver that suits CUDA {cuda_version}"


@cache
def _claim_process_number() -> tuple[int, FileLock]:
    """Returns the lowest number that no living process on this node has claimed, and the lock that now claims it.

    The lock is returned so that the cache keeps it held until this process ends.
    """
    number = 0
    while True:
        lock = FileLock(cache_root() / f"turn-{number}.lock", thread_local=False)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            number += 1
        else:
            return number, lock


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Returns an array as a tensor on the device, without waiting for a GPU.

    The copy to a GPU starts from pinned memory, so that it joins the CUDA stream while this process goes on.
    """
    import torch

    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
