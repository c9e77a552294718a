"""Folders that are made once on a node and shared by its workers."""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

MANIFEST = ".manifest"
KEEP_SECONDS = 7 * 24 * 3600

# For each file of a folder, its size and modification time.
Stamps = dict[str, list[int]]
# The folders that this process has been given, as they were then.
_opened: dict[Path, Stamps] = {}


def cache_root() -> Path:
    if chosen := os.environ.get("SPARKHF_CACHE_DIR"):
        Path(chosen).mkdir(parents=True, exist_ok=True)
        return Path(chosen).absolute()
    root = Path(tempfile.gettempdir(), f"sparkhf-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    if root.lstat().st_uid != os.getuid():
        raise PermissionError(f"{root} belongs to another user. Set SPARKHF_CACHE_DIR to a folder of your own.")
    return root


def get_or_create(name: str, fill: Callable[[Path], None]) -> Path:
    """Returns the folder `name`. If it is absent or damaged, one process has `fill` write it while the others wait.

    The folder gets its name only once it is whole, and the lock dies with its holder, so a worker that is killed
    half way leaves nothing that another would read or wait for.
    """
    folder = cache_root() / name
    with _lock(folder):
        stamps = _read_manifest(folder)
        if stamps is None or not _is_unchanged(folder, stamps):
            _remove(folder)
            _prune(folder.parent)
            partial = folder.with_suffix(".partial")
            partial.mkdir()
            fill(partial)
            stamps = _write_manifest(partial)
            partial.rename(folder)
        os.utime(folder)
    _opened[folder] = stamps
    return folder


def forget_damaged() -> bool:
    """Returns whether any folder that this process has been given has changed since, and forgets those that have.

    A process that has mapped a file crashes when it reads past the place where the file was cut short.
    """
    damaged = [folder for folder, stamps in _opened.items() if not _is_unchanged(folder, stamps)]
    for folder in damaged:
        del _opened[folder]
    return bool(damaged)


def _lock(folder: Path, timeout: float = -1) -> FileLock:
    return FileLock(folder.with_suffix(".lock"), timeout=timeout)


def _stamp(file: Path) -> list[int]:
    status = file.stat()
    return [status.st_size, status.st_mtime_ns]


def _write_manifest(folder: Path) -> Stamps:
    files = [path for path in folder.rglob("*") if path.is_file()]
    for file in files:
        # After a power cut, a file that had not reached the disk can have its full size and hold zeros.
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
    stamps = {str(file.relative_to(folder)): _stamp(file) for file in files}
    (folder / MANIFEST).write_text(json.dumps(stamps))
    return stamps


def _read_manifest(folder: Path) -> Stamps | None:
    try:
        return json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def _is_unchanged(folder: Path, stamps: Stamps) -> bool:
    """Stamps stand in for checksums, for which every new worker would have to read gigabytes."""
    try:
        return all(_stamp(folder / file) == stamp for file, stamp in stamps.items())
    except FileNotFoundError:  # Cleaners of temporary folders delete old files one by one.
        return False


def _remove(folder: Path) -> None:
    for path in (folder, folder.with_suffix(".partial")):
        shutil.rmtree(path, ignore_errors=True)


def _prune(root: Path) -> None:
    for manifest in root.glob(f"*/{MANIFEST}"):
        folder = manifest.parent
        if folder.with_suffix(".lock").exists():
            with suppress(Timeout, FileNotFoundError), _lock(folder, timeout=0):
                if time.time() - folder.stat().st_mtime > KEEP_SECONDS:
                    _remove(folder)
