"""The bytes of a cell that holds a file, or the path of one. Nothing is ever fetched."""

import errno
import os
import re
from pathlib import Path
from stat import S_ISREG
from urllib.parse import unquote

from sparkhf.errors import RowError

# Stands in for a struct that has a path, and null for its bytes.
ONLY_A_PATH = b"sparkhf: only a path"
# Where the structs of Hugging Face datasets, and of Spark's binaryFile source, have their bytes.
CONTENT_FIELDS = ("bytes", "content")
SCHEME = re.compile(r"\s*([a-z][a-z0-9+.-]+):/", re.IGNORECASE)
# Any other error, such as a mount that has gone away, is the machine's.
OF_THE_PATH = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ENAMETOOLONG, errno.ELOOP)


def describe_accepted_files(medium: str) -> str:
    return f'The model takes {medium} files: their bytes, their paths, or structs that have "bytes" or "content".'


def local_path(cell: str) -> Path:
    scheme = (found[1].lower() if (found := SCHEME.match(cell)) else None) or ("data" * cell.startswith("data:"))
    if scheme == "file":
        path = re.sub("^/+", "/", cell.strip()[len("file:") :])
        # Spark's sources differ in whether they escape a space.
        return Path(path if os.path.exists(path) else unquote(path))
    if scheme == "dbfs":
        path = cell.strip()[len("dbfs:") :].lstrip("/")
        return Path("/" if path.startswith("Volumes/") else "/dbfs", path)
    if scheme:
        raise RowError("The cell holds a URL, and none is ever fetched. Give the file's bytes, or a local path.")
    return Path(cell)


def read_cell(cell: str | bytes, most_bytes: int) -> bytes:
    if cell == ONLY_A_PATH:
        raise RowError('The struct has a path but no bytes. Name its path as the column, as in "image.path".')
    too_large = RowError(f"The file is larger than the limit of {most_bytes >> 20} MiB.")
    if isinstance(cell, bytes):
        if len(cell) > most_bytes:
            raise too_large
        return cell
    missing = RowError("The cell is text, and no file that the executor can read has that path.")
    try:
        if "\0" in cell or not S_ISREG((found := (path := local_path(cell)).stat()).st_mode):
            raise missing
        if found.st_size > most_bytes:
            raise too_large
        return path.read_bytes()
    except OSError as error:
        if error.errno in OF_THE_PATH:
            raise missing from None
        raise


def file_stamp(cell: str) -> str:
    """Changes when the file does. A path that leads to none has an empty one."""
    try:
        found = local_path(cell).stat()
    except ValueError:
        return ""
    except OSError as error:
        if error.errno in OF_THE_PATH:
            return ""
        raise
    # Whole milliseconds, since nodes' mounts of one folder may differ in anything finer.
    return f"{found.st_size} {found.st_mtime_ns // 1_000_000}"
