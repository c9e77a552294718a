"""Changes to a launcher's library that last while any thread needs them: a search has several launches at once."""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_lock = threading.Lock()
_users: Counter[tuple[Any, str]] = Counter()
_originals: dict[tuple[Any, str], Any] = {}


@contextmanager
def patched(module: Any, name: str, value: Any) -> Iterator[None]:
    """The first user's `value` serves all."""
    key = module, name
    with _lock:
        if not _users[key]:
            _originals[key] = getattr(module, name)
            setattr(module, name, value)
        _users[key] += 1
    try:
        yield
    finally:
        with _lock:
            _users[key] -= 1
            if not _users[key]:
                setattr(module, name, _originals.pop(key))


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
