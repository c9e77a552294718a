"""Reads a cell that holds a file's bytes, or the path of a local file. Nothing is ever fetched from a URL."""

import errno
import os
import re
from collections.abc import Collection
from pathlib import Path
from stat import S_ISREG
from urllib.parse import unquote

from sparkhf.errors import RowError

# This cell stands in for a struct that has a path, and null for its bytes.
PATH_ONLY_CELL = b"sparkhf: only a path"
# The structs of Hugging Face datasets, and of Spark's binaryFile source, have their bytes in these fields.
CONTENT_FIELDS = ("bytes", "content")
URL_SCHEME = re.compile(r"\s*([a-z][a-z0-9+.-]+):/", re.IGNORECASE)
# These errors are the fault of the row's path. Any other, such as a mount that has gone away, is the machine's.
BAD_PATH_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ENAMETOOLONG, errno.ELOOP)


def describe_accepted_files(medium: str) -> str:
    """Returns a sentence, for an error message, on the columns that a model for "image" or "audio" takes."""
    return f'The model takes {medium} files: their bytes, their paths, or structs that have "bytes" or "content".'


def find_content_field(field_names: Collection[str]) -> str | None:
    """Returns the field of a struct that holds a file's bytes, or None if it has no such field."""
    return next((name for name in CONTENT_FIELDS if name in field_names), None)


def to_local_path(cell: str) -> Path:
    """Returns the local path that a plain path, a file: URI or a dbfs: URI means. Raises RowError for other URLs."""
    match = URL_SCHEME.match(cell)
    scheme = match[1].lower() if match else None
    if scheme == "file":
        path = re.sub("^/+", "/", cell.strip()[len("file:") :])
        # Spark's sources differ in whether they escape a space.
        return Path(path if os.path.exists(path) else unquote(path))
    if scheme == "dbfs":
        path = cell.strip()[len("dbfs:") :].lstrip("/")
        return Path("/" if path.startswith("Volumes/") else "/dbfs", path)
    if scheme or cell.startswith("data:"):
        raise RowError("The cell holds a URL, and none is ever fetched. Give the file's bytes, or a local path.")
    return Path(cell)


def read_cell(cell: str | bytes, max_bytes: int) -> bytes:
    """Returns the cell if it is bytes, and else the content of the file that it names.

    Raises RowError if there is no such file, or if the content is larger than `max_bytes`.
    """
    if cell == PATH_ONLY_CELL:
        raise RowError('The struct has a path but no bytes. Name its path as the column, as in "image.path".')
    if isinstance(cell, bytes):
        _check_size(len(cell), max_bytes)
        return cell

    missing_file_error = RowError("The cell is text, and no file that the executor can read has that path.")
    if "\0" in cell:
        raise missing_file_error
    try:
        path = to_local_path(cell)
        file_status = path.stat()
        if not S_ISREG(file_status.st_mode):
            raise missing_file_error
        _check_size(file_status.st_size, max_bytes)
        return path.read_bytes()
    except OSError as error:
        if error.errno in BAD_PATH_ERRNOS:
            raise missing_file_error from None
        raise


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise RowError(f"The file is larger than the limit of {max_bytes >> 20} MiB.")


def file_stamp(cell: str) -> str:
    """Returns the size and modification time of the file that a cell names, as a text that changes when the file does.

    The text is empty if the cell leads to no file.
    """
    try:
        file_status = to_local_path(cell).stat()
    except ValueError:  # The cell is a URL, or holds a character that no path can have.
        return ""
    except OSError as error:
        if error.errno in BAD_PATH_ERRNOS:
            return ""
        raise
    # The time is in whole milliseconds, since nodes' mounts of one folder may differ in anything finer.
    return f"{file_status.st_size} {file_status.st_mtime_ns // 1_000_000}"
