"""Folders that are made once on a node and shared by its workers."""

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


def cache_root() -> Path:
    if chosen := os.environ.get("SPARKHF_CACHE_DIR"):
        Path(chosen).mkdir(parents=True, exist_ok=True)
        return Path(chosen).absolute()
    root = Path(tempfile.gettempdir(), f"sparkhf-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    if root.lstat().st_uid != os.getuid():
        raise PermissionError(f"{root} belongs to another user. Set SPARKHF_CACHE_DIR to a folder of your own.")
    return root


def ensure(name: str, fill: Callable[[Path], None]) -> Path:
    """The whole folder `name`. If it is not there, one process has `fill` write it while the others wait.

    The folder gets its name only once it is whole, and the lock dies with its holder, so a worker that is killed
    half way leaves nothing that another would read or wait for.
    """
    folder = cache_root() / name
    with _lock(folder):
        if not _is_whole(folder):
            _remove(folder)
            _prune(folder.parent)
            partial = folder.with_suffix(".partial")
            partial.mkdir()
            fill(partial)
            files = [str(path.relative_to(partial)) for path in partial.rglob("*") if path.is_file()]
            (partial / MANIFEST).write_text("\n".join(files))
            partial.rename(folder)
        os.utime(folder)
    return folder


def _lock(folder: Path, timeout: float = -1) -> FileLock:
    return FileLock(folder.with_suffix(".lock"), timeout=timeout)


def _is_whole(folder: Path) -> bool:
    # Cleaners of temporary folders delete old files one by one.
    manifest = folder / MANIFEST
    return manifest.exists() and all((folder / file).exists() for file in manifest.read_text().splitlines())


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
