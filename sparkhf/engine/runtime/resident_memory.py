"""Gives back memory that a process needed only while it imported its libraries and checked a model.

Serverless Databricks and YARN end a Python worker whose memory passes a limit. YARN counts the resident set, and so
charges each worker for the libraries that all of them share.
"""

import ctypes
import mmap
import platform
import re
from pathlib import Path

MAPPINGS_FILE = Path("/proc/self/smaps")
# This matches a read-only mapping of a shared library: its addresses, and how much of it the loader has overwritten.
LIBRARY_MAPPING = re.compile(
    rb"^(?P<start>[0-9a-f]+)-(?P<end>[0-9a-f]+) r-[-x]p [^\n]*\.so[.\d]*\n.*?^Anonymous: +(?P<overwritten>\d+)",
    re.MULTILINE | re.DOTALL,
)


def release_free_memory() -> None:
    """Returns the heap's free pages to the operating system. Otherwise glibc keeps them, and they count as in use."""
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def release_library_pages() -> None:
    """Takes the code and the constants of shared libraries out of the resident set, until they are next used.

    Importing torch and transformers touches over 300 MB of them, most of it in CUDA's libraries and never again. The
    pages stay in the page cache, so one that is needed comes back without a read from the disk.
    """
    if not (_has_glibc() and MAPPINGS_FILE.exists()):
        return
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    for mapping in LIBRARY_MAPPING.finditer(MAPPINGS_FILE.read_bytes()):
        # A page that holds relocated addresses differs from the file, and would lose them.
        if int(mapping["overwritten"]) == 0:
            start = int(mapping["start"], 16)
            madvise(start, int(mapping["end"], 16) - start, mmap.MADV_DONTNEED)


def _has_glibc() -> bool:
    libc_name, _ = platform.libc_ver()
    return libc_name == "glibc"
