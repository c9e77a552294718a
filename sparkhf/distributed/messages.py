"""Messages between the driver and the ranks, which are small JSON files in a folder that all nodes share.

A reader never sees part of a message, and nothing is appended to a file, which an object store cannot do.
"""

import json
from contextlib import suppress
from typing import Any

from sparkhf.distributed.shared_paths import SharedPath, writing_file

READ_RETRIES = 20


def write_message(path: SharedPath, content: Any) -> None:
    """Writes `content` as JSON, and replaces any earlier message at `path` in one step."""
    with writing_file(path) as file:
        file.write_text(json.dumps(content))


def read_message(path: SharedPath) -> Any:
    """Returns the content of the message at `path`, or None if there is no such message."""
    # pyarrow asks a store for a file's size and then for that many bytes. If the file is replaced between, that fails.
    for _ in range(READ_RETRIES):
        with suppress(OSError, ValueError):
            return _read_once(path)
    return _read_once(path)


def _read_once(path: SharedPath) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
