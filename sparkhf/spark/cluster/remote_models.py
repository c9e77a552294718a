"""Opens a model's folder that lies in an object store. The driver downloads only the files that scoring needs."""

from itertools import islice
from pathlib import Path

from sparkhf.errors import UsageError, without_password
from sparkhf.spark.cluster.file_systems import explain_unreachable, file_system
from sparkhf.spark.cluster.session import spark_session

MAX_FILES = 10_000


class RemoteFolderSource:
    """The `Source` of a model's files at a URI, which the session's file systems can read.

    Attributes:
        folder: The local folder for the files that have been fetched.
    """

    def __init__(self, uri: str, folder: Path) -> None:
        self.name = without_password(uri.rstrip("/"))
        self.folder = folder
        self._file_system = file_system(spark_session())
        with explain_unreachable(uri):
            self._root = self._file_system.qualify(uri)
            sizes = dict(islice(self._file_system.list_sizes(self._root), MAX_FILES + 1))
        if self._root in sizes:
            raise UsageError(f"{self.name} is a file. Give the folder that holds the model's config.json.")
        if not any(file.startswith(f"{self._root}/") for file in sizes):
            raise UsageError(f"There is no folder at {self.name}.")
        if len(sizes) > MAX_FILES:
            raise UsageError(f"{self.name} has over {MAX_FILES:,} files. Give the folder that holds just the model.")
        self._sizes = {file.removeprefix(f"{self._root}/"): size for file, size in sizes.items()}

    def fetch(self, file: str) -> Path | None:
        if file not in self._sizes:
            return None
        target = self.folder / file
        if not target.exists():
            with explain_unreachable(f"{self.name}/{file}"):
                self._file_system.download(f"{self._root}/{file}", target)
        return target

    def size(self, file: str) -> int | None:
        return self._sizes.get(file)

    def unknown_files(self) -> set[str]:
        return set()
