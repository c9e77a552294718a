"""Where a model's files come from: a folder, or one commit of a hub repository."""

from contextlib import suppress
from pathlib import Path
from typing import Protocol

from sparkhf.errors import UsageError, first_line

ADAPTER_CONFIG = "adapter_config.json"


class Source(Protocol):
    name: str

    def fetch(self, file: str) -> Path | None:
        """The local path of one of the model's files, or None if the model has no such file."""


class FolderSource:
    """A folder, and others that are looked in for the files that it lacks."""

    def __init__(self, path: Path, *others: Path) -> None:
        self.paths = [each.absolute() for each in (path, *others)]
        self.name = str(self.paths[0])

    def fetch(self, file: str) -> Path | None:
        return next((path / file for path in self.paths if (path / file).is_file()), None)


class HubSource:
    """Pins the revision to a commit at once, so that all files belong together even if the branch moves."""

    def __init__(self, repository: str, revision: str | None, token: str | None, marker: str) -> None:
        from huggingface_hub import HfApi, hf_hub_download

        self.repository = repository
        self.token = token
        try:
            self.commit = Path(hf_hub_download(repository, marker, revision=revision, token=token)).parent.name
        except Exception as error:
            at = f' at revision "{revision}"' if revision else ""
            raise UsageError(
                f'"{repository}" is not a folder, and the Hugging Face hub gave no {marker} for it{at}. Check the '
                f"name, and give a token (HF_TOKEN) if it is private or gated. The hub said: {first_line(error)}"
            ) from error
        self.name = f"{repository}@{self.commit}"
        self.listing: list[str] | None = None
        self.cache_only = False
        try:
            self.listing = HfApi(token=token).list_repo_files(repository, revision=self.commit)
        except Exception as error:  # noqa: BLE001 - the type depends on the hub client's HTTP library
            # A mirror with no listings answers, and is asked file by file. No answer leaves only the cache.
            self.cache_only = _status(error) is None

    def fetch(self, file: str) -> Path | None:
        from huggingface_hub import hf_hub_download

        if self.listing is not None and file not in self.listing:
            return None
        try:
            return Path(
                hf_hub_download(
                    self.repository, file, revision=self.commit, token=self.token, local_files_only=self.cache_only
                )
            )
        except Exception as error:
            # A failed download must not pass for an absent file: without modules.json, say, pooling would change.
            if self.listing is None and (self.cache_only or _status(error) in (403, 404)):
                return None
            raise OSError(f"{file} of {self.name} could not be downloaded: {first_line(error)}") from error


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, if a server answered."""
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status(error.__cause__)


def open_source(reference: str, revision: str | None, token: str | None, marker: str = "config.json") -> Source:
    """The folder of that name, else the hub repository, which must hold the file `marker`."""
    path = Path(reference).expanduser()
    if reference and path.is_dir():
        if revision:
            raise UsageError(f'"revision" is for hub models, and {reference} is a folder.')
        return FolderSource(path)
    if path.is_file():
        raise UsageError(f"{reference} is a file. Give the folder that holds the model's config.json.")
    if "@" in reference and not reference.startswith(("/", ".", "~")):
        raise UsageError(
            f'For a registered model\'s alias, write "models:/{reference}". For a hub commit, set "revision".'
        )
    if not reference or reference.startswith(("/", ".", "~")) or reference.count("/") > 1 or ":" in reference:
        raise UsageError(f'There is no folder "{reference}" on the driver, and that is not a hub id (owner/name).')
    try:
        return HubSource(reference, revision, token, marker)
    except UsageError as error:
        with suppress(UsageError):
            if marker == "config.json" and _status(error) in (403, 404):
                return HubSource(reference, revision, token, ADAPTER_CONFIG)
        raise
