"""Which device a process runs its models on. Importing this does not load torch."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from sparkhf.engine.runtime.node_cache import cache_root
from sparkhf.errors import UsageError

if TYPE_CHECKING:
    import numpy as np
    import torch

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
# NVIDIA's driver keeps a file here for each card that this process may open.
DEVICE_FILES = Path("/dev")


@dataclass(frozen=True)
class Gpu:
    name: str
    uuid: str
    capability: int  # the major number
    memory: int


@dataclass(frozen=True)
class Device:
    index: int | None = None  # as torch numbers the GPUs; None is the CPU
    gpu: Gpu | None = None
    share: float = 1.0  # of the card's memory
    warning: str | None = None

    @property
    def kind(self) -> str:
        return "cpu" if self.index is None else "cuda"

    @property
    def torch_device(self) -> torch.device:
        import torch

        return torch.device("cpu" if self.index is None else f"cuda:{self.index}")

    @property
    def half_precisions(self) -> list[str]:
        """What a card's tensor cores run, the preferred one first."""
        return ["bf16", "fp16"] if self.gpu and self.gpu.capability >= 8 else ["fp16"]

    def activate(self) -> None:
        import torch

        if self.index is not None:
            torch.cuda.set_device(self.index)


CPU = Device()


def choose_device(
    asked: str, address: str | None = None, share: float = 1.0, turn: tuple[int, int] | None = None
) -> Device:
    """`address` and `share` are what Spark assigned. Without one, a node's processes take the GPUs in turn.

    A rank knows its `turn`, and of how many. Spark's workers find theirs by a lock, and may be one for every core.
    """
    if asked == "cpu":
        return CPU
    gpus = visible_gpus()
    if not gpus:
        return _without_gpu(asked, address)
    if address is not None:
        index = index_of(address, os.environ.get(VISIBLE_DEVICES), gpus)
        return Device(index, gpus[index], share)
    number, processes = turn or (_own_turn()[0], os.cpu_count() or 1)
    index = number % len(gpus)
    return Device(index, gpus[index], 1 / -(-processes // len(gpus)))


def visible_gpus() -> list[Gpu]:
    if VISIBLE_DEVICES not in os.environ:
        # Spark's addresses are nvidia-smi's, and CUDA would number the fastest card first.
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    import torch

    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() if torch.cuda.is_available() else 0))
    return [Gpu(gpu.name, str(getattr(gpu, "uuid", "")), gpu.major, gpu.total_memory) for gpu in found]


def index_of(address: str, mask: str | None, gpus: Sequence[Gpu]) -> int:
    """torch's number for the GPU that Spark calls `address`: nvidia-smi's number, or a UUID."""
    shown = [entry.strip() for entry in mask.split(",")][: len(gpus)] if mask else []
    if address in shown:
        return shown.index(address)
    uuids = [gpu.uuid for gpu in gpus]
    if (uuid := address.removeprefix("GPU-").removeprefix("MIG-")) in uuids:
        return uuids.index(uuid)
    if len(gpus) == 1:
        return 0  # a container, or the platform, has hidden all but the task's own
    if address.isdigit() and int(address) < len(gpus) and not any(map(str.isdigit, shown)):
        return int(address)
    seen = f"{VISIBLE_DEVICES} is {mask}" if mask else f"torch sees {len(gpus)}"
    raise UsageError(
        f"Spark gave this task GPU {address}, but {seen}. Have Spark list only the visible GPUs, as "
        "conf/spark/find-gpus.sh does."
    )


def _without_gpu(asked: str, address: str | None) -> Device:
    import torch

    if torch.version.cuda is None:
        why = f"torch {torch.__version__} is built without CUDA"
    elif VISIBLE_DEVICES in os.environ:
        why = f'{VISIBLE_DEVICES} is "{os.environ[VISIBLE_DEVICES]}", or the driver does not suit CUDA {torch.version.cuda}'
    else:
        why = f"there is no NVIDIA card with a driver that suits CUDA {torch.version.cuda}"
    if address is not None:
        raise UsageError(f"Spark gave this task GPU {address}, but torch sees no GPU there: {why}.")
    if asked == "cuda":
        raise UsageError(f'"device" is "cuda", but torch sees no GPU where the model runs: {why}.')
    if os.environ.get(VISIBLE_DEVICES) not in ("", "-1") and any(DEVICE_FILES.glob("nvidia[0-9]*")):
        return Device(warning=f"A node has a GPU that torch cannot see, and the model runs on its CPU: {why}.")
    return CPU


@cache
def _own_turn() -> tuple[int, FileLock]:
    """The lowest number that no living process on this node holds, and the lock that holds it."""
    for turn in count():
        lock = FileLock(cache_root() / f"turn-{turn}.lock", thread_local=False)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            continue
        return turn, lock
    raise AssertionError


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """From pinned memory, a copy to a GPU joins its queue, and this process goes on."""
    import torch

    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
