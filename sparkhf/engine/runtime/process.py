"""Sets a process up for running a model."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# From glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_MMAP_MAX = -4


@contextmanager
def gc_paused() -> Iterator[None]:
    """Looking for garbage among the objects of torch and transformers is a third of the time to import them."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def set_up_process(threads: int, keeps_memory: bool = False) -> None:
    """`keeps_memory` is for training, which frees all gradients at each step and needs them again at the next."""
    # Left alone, torch and the tokenizer would each start a thread for every core of the node, in every worker.
    os.environ["RAYON_NUM_THREADS"] = str(threads)
    os.environ["TOKENIZERS_PARALLELISM"] = str(threads > 1).lower()
    # oneDNN keeps a compiled kernel for each of the last 1,024 shapes, and packed batches keep bringing new ones.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "32")
    import torch

    torch.set_num_threads(threads)
    if platform.libc_ver()[0] == "glibc":
        # By default each layer's matrices go back to the kernel and are faulted in again: a tenth of int8's time.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1 if keeps_memory else 128 << 20)
        if keeps_memory:
            libc.mallopt(M_MMAP_MAX, 0)
