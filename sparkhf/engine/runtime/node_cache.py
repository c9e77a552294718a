"""A cache of folders on a node's disk. The first worker that needs a folder writes it, and all workers share it.

Each folder has a manifest, which lists its files so that damage can be noticed. Beside the folder NAME lie its lock,
NAME.lock, and while it is being written, NAME.partial.
"""

import errno
import json
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

MANIFEST = ".manifest"
# A folder that nobody has asked for in this long is deleted when another folder is written.
MAX_UNUSED_SECONDS = 7 * 24 * 3600

# For each file's path within a folder, a manifest has the file's size and its modification time in nanoseconds.
Manifest = dict[str, list[int]]
# These are the folders that this process has been given, each with its manifest at that time.
_opened_folders: dict[Path, Manifest] = {}


def cache_root() -> Path:
    """Creates and returns the cache's folder: SPARKHF_CACHE_DIR, or else this user's private temporary folder."""
    if configured_root := os.environ.get("SPARKHF_CACHE_DIR"):
        Path(configured_root).mkdir(parents=True, exist_ok=True)
        return Path(configured_root).absolute()
    root = Path(tempfile.gettempdir(), f"sparkhf-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    if root.lstat().st_uid != os.getuid():
        raise PermissionError(f"{root} belongs to another user. Set SPARKHF_CACHE_DIR to a folder of your own.")
    return root


def get_or_create(name: str, fill: Callable[[Path], None]) -> Path:
    """Returns the folder `name`. If it is absent or damaged, one process has `fill` write it while the others wait.

    The folder gets its name only once it is complete, and a process's lock is released when it dies. So a worker that
    is killed midway leaves nothing that another would read or wait for.
    """
    folder = cache_root() / name
    with _lock_for(folder):
        manifest = _read_manifest(folder)
        if manifest is None or not _is_unchanged(folder, manifest):
            _remove_folder(folder)
            _remove_unused_folders(folder.parent)
            partial_folder = folder.with_suffix(".partial")
            partial_folder.mkdir()
            manifest = _fill_folder(partial_folder, fill)
            partial_folder.rename(folder)
        # A folder's modification time records its last use.
        os.utime(folder)
    _opened_folders[folder] = manifest
    return folder


def remove_all(prefix: str) -> None:
    """Deletes the folders whose names begin so, with their locks. Nobody may use them any longer."""
    for path in cache_root().glob(f"{prefix}*"):
        _opened_folders.pop(path, None)
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def forget_damaged_folders() -> bool:
    """Returns whether any folder that this process has been given has changed since, and forgets those that have.

    The caller must then load its models again, because a process that has memory-mapped a file crashes when it reads
    past the point where the file was truncated.
    """
    damaged_folders = [folder for folder, manifest in _opened_folders.items() if not _is_unchanged(folder, manifest)]
    for folder in damaged_folders:
        del _opened_folders[folder]
    return bool(damaged_folders)


def _lock_for(folder: Path, timeout: float = -1) -> FileLock:
    """Returns the lock of a folder, not yet acquired. With the default timeout, acquiring it waits for ever."""
    return FileLock(folder.with_suffix(".lock"), timeout=timeout)


def _fill_folder(folder: Path, fill: Callable[[Path], None]) -> Manifest:
    """Has `fill` write a new folder, and returns its manifest. If that fails, the folder takes no space."""
    try:
        fill(folder)
        return _write_manifest(folder)
    except Exception as error:
        # Libraries report a full disk in errors of their own, but all of them quote the system's words.
        no_space_left = os.strerror(errno.ENOSPC)
        shutil.rmtree(folder, ignore_errors=True)
        if no_space_left in str(error):
            cure = "Free some space there, or set SPARKHF_CACHE_DIR to a folder on a larger disk."
            where = f"{folder.parent} on {socket.gethostname()}"
            raise OSError(errno.ENOSPC, f"{no_space_left}, for {where}. {cure}") from error
        raise


def _size_and_mtime(file: Path) -> list[int]:
    status = file.stat()
    return [status.st_size, status.st_mtime_ns]


def _write_manifest(folder: Path) -> Manifest:
    """Flushes the folder's files to the disk, and then writes and returns their manifest."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    for file in files:
        # After a power cut, a file that had not reached the disk can have its full size and hold zeros.
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
    manifest = {str(file.relative_to(folder)): _size_and_mtime(file) for file in files}
    (folder / MANIFEST).write_text(json.dumps(manifest))
    return manifest


def _read_manifest(folder: Path) -> Manifest | None:
    """Returns a folder's manifest, or None if it is absent or damaged."""
    try:
        return json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def _is_unchanged(folder: Path, manifest: Manifest) -> bool:
    """Returns whether each file in the manifest still has its size and modification time.

    Those stand in for checksums, for which every new worker would have to read gigabytes.
    """
    try:
        return all(_size_and_mtime(folder / name) == recorded for name, recorded in manifest.items())
    except FileNotFoundError:
        # Cleaners of temporary folders delete old files singly, and may leave the rest.
        return False


def _remove_folder(folder: Path) -> None:
    """Deletes a folder, and whatever an interrupted attempt to write it has left."""
    for path in (folder, folder.with_suffix(".partial")):
        shutil.rmtree(path, ignore_errors=True)


def _remove_unused_folders(root: Path) -> None:
    """Deletes the cached folders that have been unused for over MAX_UNUSED_SECONDS, except those that are locked."""
    for manifest_file in root.glob(f"*/{MANIFEST}"):
        folder = manifest_file.parent
        # A folder without a lock file was not made by this cache.
        if not folder.with_suffix(".lock").exists():
            continue
        with suppress(Timeout, FileNotFoundError), _lock_for(folder, timeout=0):
            if time.time() - folder.stat().st_mtime > MAX_UNUSED_SECONDS:
                _remove_folder(folder)
