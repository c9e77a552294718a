"""Temporary changes that a launcher makes to another library, or to the environment variables."""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_lock = threading.Lock()
# The keys of these two are a module and the name of its patched attribute.
_user_counts: Counter[tuple[Any, str]] = Counter()
_original_values: dict[tuple[Any, str], Any] = {}


@contextmanager
def patched(module: Any, name: str, value: Any) -> Iterator[None]:
    """Replaces a module's attribute by `value`, for as long as any thread is in such a block.

    A hyperparameter search runs several launches at once. The `value` of the first to enter serves all of them, and the
    last to leave restores the original.
    """
    key = (module, name)
    with _lock:
        if not _user_counts[key]:
            _original_values[key] = getattr(module, name)
            setattr(module, name, value)
        _user_counts[key] += 1
    try:
        yield
    finally:
        with _lock:
            _user_counts[key] -= 1
            if not _user_counts[key]:
                setattr(module, name, _original_values.pop(key))


@contextmanager
def restoring_environment() -> Iterator[None]:
    """Undoes the block's changes to os.environ, since Spark uses a Python worker again for other tasks."""
    original = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)
