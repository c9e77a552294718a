"""Small JSON files in the shared folder, by which the driver and the ranks tell each other things.

Each is written whole and then renamed: a reader never sees a part, and mounts of object stores cannot append.
"""

import json
from pathlib import Path
from typing import Any


def write_message(path: Path, content: Any) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(json.dumps(content))
    partial.replace(path)


def read_message(path: Path) -> Any:
    """None if there is no such note."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
