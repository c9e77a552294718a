"""Measures the memory that a Python worker holds, so that its growth can be charged to the model that it loads."""

from pathlib import Path

import psutil

from sparkhf.engine.runtime.devices import Device
from sparkhf.engine.runtime.node_cache import cache_root
from sparkhf.engine.runtime.resident_memory import release_free_memory

# Linux lists a process's memory mappings here, one on each line, which starts with its addresses: "7f00-7f80 r--p".
MAPPINGS_FILE = Path("/proc/self/maps")


def measure_memory(device: Device) -> int:
    """Returns the bytes that this process holds: its heap, the weights that it maps, and its tensors on the GPU.

    Mapped weights count in full. They become resident only when the model runs, which is after this is measured.
    """
    release_free_memory()
    memory = psutil.Process().memory_info()
    if MAPPINGS_FILE.exists():
        host_bytes = memory.rss - memory.shared + _count_mapped_bytes(cache_root())
    else:
        host_bytes = memory.rss
    if device.gpu is None:
        return host_bytes
    import torch

    return host_bytes + torch.cuda.memory_allocated(device.index)


def _count_mapped_bytes(folder: Path) -> int:
    """Returns the total size of this process's mappings of the files under a folder."""
    prefix = bytes(folder.resolve()) + b"/"
    address_ranges = [line.split()[0] for line in MAPPINGS_FILE.read_bytes().splitlines() if prefix in line]
    bounds = (address_range.split(b"-") for address_range in address_ranges)
    return sum(int(end, 16) - int(start, 16) for start, end in bounds)
