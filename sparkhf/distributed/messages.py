"""Messages between the driver and the ranks, which are small JSON files in a folder that all nodes share.

A reader never sees part of a message, and nothing is appended to a file, which an object store cannot do.
"""

import json
from typing import Any

from sparkhf.distributed.shared_paths import SharedPath, writing_file


def write_message(path: SharedPath, content: Any) -> None:
    """Writes `content` as JSON, and replaces any earlier message at `path` in one step."""
    with writing_file(path) as file:
        file.write_text(json.dumps(content))


def read_message(path: SharedPath) -> Any:
    """Returns the content of the message at `path`, or None if there is no such message."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
