"""Sets up a process's threads, memory allocator and garbage collector for running a model."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# These are parameters of mallopt, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_MMAP_MAX = -4


@contextmanager
def gc_paused() -> Iterator[None]:
    """Turns Python's garbage collector off while the block runs.

    Looking for garbage among the objects of torch and transformers takes a third of the time to import them.
    """
    # `gc.disable` would not last, since PySpark enables the collector whenever it has read a broadcast variable.
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def set_up_process(threads: int, keeps_memory: bool = False) -> None:
    """Limits torch and the tokenizer to `threads` threads, bounds oneDNN's cache, and tunes the memory allocator.

    If `keeps_memory` is true, freed memory is not returned to the operating system. That suits training, which frees
    all gradients at each step and needs them again at the next.
    """
    # Left alone, torch and the tokenizer would each start a thread for every core of the node, in every worker.
    os.environ["RAYON_NUM_THREADS"] = str(threads)
    os.environ["TOKENIZERS_PARALLELISM"] = str(threads > 1).lower()
    # oneDNN keeps a compiled kernel for each of the last 1,024 shapes, and packed batches keep bringing new shapes.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "32")
    import torch

    torch.set_num_threads(threads)
    libc_name, _ = platform.libc_ver()
    if libc_name == "glibc":
        _tune_glibc_malloc(keeps_memory)


def _tune_glibc_malloc(keeps_memory: bool) -> None:
    """Makes malloc reuse large blocks that were freed.

    By default, each layer's matrices go back to the operating system and are faulted in again, which takes a tenth of
    the time of an int8 model.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1 if keeps_memory else 128 << 20)
    if keeps_memory:
        libc.mallopt(M_MMAP_MAX, 0)
