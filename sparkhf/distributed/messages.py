"""Messages between the driver and the ranks, which are small JSON files in a folder that all nodes share.

A message is written whole and then renamed. So a reader never sees part of one, and nothing is appended to a file,
which a mounted object store cannot do.
"""

import json
from pathlib import Path
from typing import Any


def write_message(path: Path, content: Any) -> None:
    """Writes `content` as JSON, and replaces any earlier message at `path` in one step."""
    partial_path = path.with_name(f".{path.name}.partial")
    partial_path.write_text(json.dumps(content))
    partial_path.replace(path)


def read_message(path: Path) -> Any:
    """Returns the content of the message at `path`, or None if there is no such message."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
