"""Paths in the folder that the driver and the executors share, whether that is a mount or an object store.

On a file system that can do all that a local disk does, such as NFS, a shared path is a `pathlib.Path`. Anywhere else
it is an `ObjectPath`, which has those of Path's methods that sparkhf uses. The functions here take either.
"""

from __future__ import annotations

import hashlib
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pyarrow import fs

from sparkhf.engine.runtime import node_cache

# A store has no folders, and so a write would bring a deleted one back. An empty file of this name stands for a folder.
FOLDER_MARKER = ".folder"
COPY_BLOCK_BYTES = 8 << 20


@dataclass(frozen=True)
class Store:
    """A folder in which files are only ever written whole: in an object store, or on a mount of one.

    Attributes:
        uri: The folder's URI or mounted path, as Spark and the user know it.
        file_system: pyarrow's file system. It may hold keys.
        root: The folder's path within that file system.
        renames: Whether a file is written under another name first. An object store shows only whole files anyway.
        copy_prefix: How the names of this job's copies in the nodes' caches begin.
    """

    uri: str
    file_system: Any = field(repr=False, compare=False)
    root: str
    renames: bool = False
    copy_prefix: str = field(default_factory=lambda: f"work-{uuid.uuid4().hex[:16]}-")


@dataclass(frozen=True, order=True)
class ObjectPath:
    """A file or a folder in a store. As on a disk, a write into a folder that is gone raises FileNotFoundError."""

    store: Store = field(compare=False)
    parts: tuple[str, ...] = ()

    def __truediv__(self, name: str) -> ObjectPath:
        return ObjectPath(self.store, (*self.parts, *name.split("/")))

    def __str__(self) -> str:
        return "/".join([self.store.uri, *self.parts])

    @property
    def name(self) -> str:
        return self.parts[-1]

    @property
    def parent(self) -> ObjectPath:
        return ObjectPath(self.store, self.parts[:-1])

    @property
    def key(self) -> str:
        """The path within pyarrow's file system."""
        return "/".join([self.store.root, *self.parts])

    def exists(self) -> bool:
        """Returns whether this is a file, or a folder that `mkdir` has made."""
        return not self.parts or (self / FOLDER_MARKER).size() is not None or self.size() is not None

    def size(self) -> int | None:
        """Returns the size of the file in bytes, or None if there is no file here."""
        info = self.store.file_system.get_file_info(self.key)
        return info.size if info.is_file else None

    def mkdir(self, parents: bool = False, exist_ok: bool = True) -> None:
        """Makes the folder, unless it exists."""
        if not self.parts:
            return
        if parents:
            self.parent.mkdir(parents=True)
        else:
            self._require_parent()
        if (self / FOLDER_MARKER).size() is None:
            (self / FOLDER_MARKER).put(lambda stream: None)

    def glob(self, pattern: str) -> list[ObjectPath]:
        """Returns the files and folders directly in this folder whose names match the pattern."""
        names = (info.base_name for info in self._list(recursive=False))
        return [self / name for name in names if name != FOLDER_MARKER and fnmatchcase(name, pattern)]

    def read_bytes(self) -> bytes:
        with self.store.file_system.open_input_stream(self.key, compression=None) as stream:
            return stream.read()

    def write_bytes(self, content: bytes) -> None:
        self._require_parent()
        self.put(lambda stream: stream.write(content))

    def touch(self) -> None:
        self.write_bytes(b"")

    def replace(self, target: Any) -> None:
        """Moves a small file to another path of the store."""
        target.write_bytes(self.read_bytes())
        self.unlink()

    def unlink(self, missing_ok: bool = True) -> None:
        """Deletes the file, if it exists."""
        with suppress(FileNotFoundError):
            self.store.file_system.delete_file(self.key)

    def rmdir(self) -> None:
        """Deletes the folder. Raises OSError unless it is empty."""
        if self.glob("*"):
            raise OSError(f"{self} is not empty.")
        self.store.file_system.delete_dir(self.key)

    def remove_tree(self) -> None:
        """Deletes the folder with all that it holds."""
        # The markers go first, so that nobody writes into a folder that is being emptied.
        markers = [info.path for info in self._list(recursive=True) if info.base_name == FOLDER_MARKER]
        for marker in sorted(markers, key=len):
            with suppress(FileNotFoundError):
                self.store.file_system.delete_file(marker)
        self.store.file_system.delete_dir(self.key)

    def upload(self, source: Path) -> None:
        """Copies a local file to this path, or adds the files of a local folder to the folder at this path."""
        self._require_parent()
        files = [file for file in source.rglob("*") if file.is_file()] if source.is_dir() else [source]
        for file in files:
            ObjectPath(self.store, self.parts + file.relative_to(source).parts).upload_file(file)

    def download(self, target: Path) -> None:
        """Copies the file or the folder at this path to a local path."""
        if self.size() is not None:
            download_file(self.store.file_system, self.key, target)
            return
        files = [info.path for info in self._list(recursive=True) if info.is_file and info.base_name != FOLDER_MARKER]
        if not files:
            raise FileNotFoundError(f"There is nothing at {self}.")
        for file in files:
            download_file(self.store.file_system, file, target / file.removeprefix(f"{self.key}/"))

    def _list(self, recursive: bool) -> list[Any]:
        return self.store.file_system.get_file_info(fs.FileSelector(self.key, True, recursive))

    def _require_parent(self) -> None:
        if not self.parent.exists():
            raise FileNotFoundError(f"The folder {self.parent} does not exist.")

    def upload_file(self, source: Path) -> None:
        """Copies a local file to this path, whether or not its folder exists."""
        with source.open("rb") as file:
            self.put(lambda stream: shutil.copyfileobj(file, stream, COPY_BLOCK_BYTES))

    def put(self, write: Callable[[Any], Any]) -> None:
        """Writes the file from its start to its end. No reader sees a part of it."""
        file_system = self.store.file_system
        if file_system.type_name == "local":
            file_system.create_dir(self.parent.key)
        first_key = (self.parent / _partial_name()).key if self.store.renames else self.key
        with file_system.open_output_stream(first_key, compression=None) as stream:
            write(stream)
        if self.store.renames:
            file_system.move(first_key, self.key)


SharedPath = Path | ObjectPath


def download_file(file_system: Any, key: str, target: Path) -> None:
    """Copies a file of one of pyarrow's file systems to a local path, whose folders it makes."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with file_system.open_input_stream(key, compression=None) as stream, target.open("wb") as file:
        shutil.copyfileobj(stream, file, COPY_BLOCK_BYTES)


def _partial_name() -> str:
    return f".{uuid.uuid4().hex}.partial"


def list_folder(folder: SharedPath, pattern: str) -> list[SharedPath]:
    """Returns what lies directly in a folder and has a name that matches the pattern, in the order of the names."""
    entries: list[SharedPath] = [*folder.glob(pattern)]
    return sorted(entries, key=str)


def remove_tree(folder: SharedPath) -> None:
    """Deletes as much of a folder as can be deleted. The folder need not exist."""
    if isinstance(folder, Path):
        shutil.rmtree(folder, ignore_errors=True)
        return
    with suppress(OSError):
        folder.remove_tree()


def file_size(file: SharedPath) -> int | None:
    """Returns the size of a file in bytes, or None if it does not exist."""
    if isinstance(file, ObjectPath):
        return file.size()
    return file.stat().st_size if file.exists() else None


def poll_seconds(folder: SharedPath) -> float:
    """Returns how long to wait between two looks into a folder. A store charges for each request."""
    return 0.05 if isinstance(folder, Path) else 1


def copy_from_shared(file: SharedPath, target: Path) -> None:
    """Copies a shared file to a local path."""
    if isinstance(file, Path):
        shutil.copyfile(file, target)
    else:
        file.download(target)


def open_shared(file: SharedPath) -> Any:
    """Opens a shared file to be read once from its start to its end."""
    if isinstance(file, Path):
        return file.open("rb")
    return file.store.file_system.open_input_stream(file.key, compression=None, buffer_size=COPY_BLOCK_BYTES)


def local_copy(path: SharedPath) -> Path:
    """Returns a local path for a file or folder that no longer changes. A store's is downloaded once for each node."""
    if isinstance(path, Path):
        return path
    name = path.store.copy_prefix + hashlib.sha256(path.key.encode()).hexdigest()[:16]
    return node_cache.get_or_create(name, lambda folder: path.download(folder / path.name)) / path.name


@contextmanager
def writing_file(file: SharedPath) -> Iterator[Path]:
    """Yields a local path to write. If the block writes it and ends well, it appears at `file`, all at once."""
    if isinstance(file, ObjectPath):
        with _uploading_to(file) as local_file:
            yield local_file
        return
    partial_file = file.with_name(_partial_name())
    yield partial_file
    if partial_file.exists():
        partial_file.replace(file)
    elif not file.parent.exists():
        raise FileNotFoundError(f"The folder {file.parent} does not exist.")


@contextmanager
def writing_folder(folder: SharedPath) -> Iterator[Path]:
    """Yields a local folder whose files are in `folder` once the block ends. Several ranks may add to the same one."""
    if isinstance(folder, Path):
        folder.mkdir(exist_ok=True)
        yield folder
        return
    with _uploading_to(folder) as local_folder:
        local_folder.mkdir()
        yield local_folder


@contextmanager
def _uploading_to(target: ObjectPath) -> Iterator[Path]:
    # The folder has the name of a local copy, so that what a killed rank leaves is removed with those.
    with tempfile.TemporaryDirectory(prefix=target.store.copy_prefix, dir=node_cache.cache_root()) as scratch:
        local_path = Path(scratch, target.name)
        yield local_path
        if local_path.exists():
            target.upload(local_path)
