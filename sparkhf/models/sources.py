"""The places that a model's files come from, and the function that opens the one that a user names."""

from contextlib import suppress
from pathlib import Path
from typing import Protocol

from sparkhf.errors import UsageError
from sparkhf.models.hub import MISSING_FILE_STATUSES, HubSource, http_status

ADAPTER_CONFIG = "adapter_config.json"
MODULES_FILE = "modules.json"
MAX_MODEL_BYTES = 64 << 30


class Source(Protocol):
    """Gives a model's files by name. `name` is what messages call the model."""

    name: str

    def fetch(self, file: str) -> Path | None:
        """Returns the local path of one of the model's files, or None if the model is not known to have it."""

    def size(self, file: str) -> int | None:
        """Returns the size of a file in bytes without downloading it, or None if it is absent or nobody tells."""

    def unknown_files(self) -> set[str]:
        """Returns the files that `fetch` did not find, although the model may have them."""


class FolderSource:
    """A model in a local folder. The `fallbacks` are searched, in order, for the files that the folder lacks."""

    def __init__(self, folder: Path, *fallbacks: Path, name: str | None = None) -> None:
        self.folders = [path.absolute() for path in (folder, *fallbacks)]
        self.name = str(self.folders[0]) if name is None else name

    def fetch(self, file: str) -> Path | None:
        for folder in self.folders:
            if (folder / file).is_file():
                return folder / file
        return None

    def size(self, file: str) -> int | None:
        path = self.fetch(file)
        return path.stat().st_size if path else None

    def unknown_files(self) -> set[str]:
        return set()


class SubfolderSource:
    """The files in a subfolder of another source, where older sentence-transformers models keep their transformer."""

    def __init__(self, source: Source, subfolder: str) -> None:
        self.source = source
        self.subfolder = subfolder
        self.name = source.name

    def fetch(self, file: str) -> Path | None:
        return self.source.fetch(f"{self.subfolder}/{file}")

    def size(self, file: str) -> int | None:
        return self.source.size(f"{self.subfolder}/{file}")

    def unknown_files(self) -> set[str]:
        return {file.removeprefix(f"{self.subfolder}/") for file in self.source.unknown_files()}


def check_model_size(name: str, size: int) -> None:
    """Raises UsageError if a model's files, or just some of them, are too large to send to the executors."""
    if size > MAX_MODEL_BYTES:
        raise UsageError(f"{name} is {size / 2**30:.1f} GiB, and at most {MAX_MODEL_BYTES >> 30} GiB are broadcast.")


def open_source(reference: str, revision: str | None, token: str | None, required_file: str = "config.json") -> Source:
    """Returns the local folder that `reference` names if there is one, and else the hub repository.

    The repository must hold `required_file`. In place of config.json, a PEFT adapter's config will do, or the list of a
    sentence-transformers model's modules.
    """
    path = Path(reference).expanduser()
    if reference and path.is_dir():
        if revision:
            raise UsageError(f'"revision" is for hub models, and {reference} is a folder.')
        return FolderSource(path)
    if path.is_file():
        raise UsageError(f"{reference} is a file. Give the folder that holds the model's config.json.")
    _check_hub_id(reference)
    try:
        return HubSource(reference, revision, token, required_file)
    except UsageError as error:
        status = http_status(error)
        if required_file == "config.json" and (status is None or status in MISSING_FILE_STATUSES):
            for other_file in (ADAPTER_CONFIG, MODULES_FILE):
                # If the repository holds neither, the first error is the one to show.
                with suppress(UsageError):
                    return HubSource(reference, revision, token, other_file, cache_only=status is None)
        raise


def _check_hub_id(reference: str) -> None:
    """Raises UsageError if a reference, which is known not to be a folder, cannot be a hub id either."""
    looks_like_path = reference.startswith(("/", ".", "~"))
    if "@" in reference and not looks_like_path:
        raise UsageError(
            f'For a registered model\'s alias, write "models:/{reference}". For a hub commit, set "revision".'
        )
    if not reference or looks_like_path or reference.count("/") > 1 or ":" in reference:
        raise UsageError(f'There is no folder "{reference}" on the driver, and that is not a hub id (owner/name).')
