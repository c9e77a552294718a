"""The places that a model's files come from: a local folder, or one commit of a Hugging Face hub repository."""

from contextlib import suppress
from pathlib import Path
from typing import Protocol

from sparkhf.errors import UsageError, first_line

ADAPTER_CONFIG = "adapter_config.json"
# The HTTP statuses with which the hub, or a mirror of it, says that it has no such file.
MISSING_FILE_STATUSES = (403, 404)


class Source(Protocol):
    """Gives a model's files by name. `name` is what messages call the model."""

    name: str

    def fetch(self, file: str) -> Path | None:
        """Returns the local path of one of the model's files, or None if the model has no such file."""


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


class HubSource:
    """A model in a hub repository, which must hold `required_file`.

    The revision is pinned to a commit at once, so that all files belong together even if the branch moves.

    Attributes:
        listing: The names of the repository's files, or None if the server did not list them.
        cache_only: Whether no server answered, so that files can come only from the local cache.
    """

    def __init__(self, repository: str, revision: str | None, token: str | None, required_file: str) -> None:
        from huggingface_hub import HfApi, hf_hub_download

        self.repository = repository
        self.token = token
        try:
            # The hub's cache keeps a file in a folder that is named after the commit.
            self.commit = Path(hf_hub_download(repository, required_file, revision=revision, token=token)).parent.name
        except Exception as error:
            at_revision = f' at revision "{revision}"' if revision else ""
            raise UsageError(
                f'"{repository}" is not a folder, and the Hugging Face hub gave no {required_file} for '
                f"it{at_revision}. Check the name, and give a token (HF_TOKEN) if it is private or gated. "
                f"The hub said: {first_line(error)}"
            ) from error
        self.name = f"{repository}@{self.commit}"
        self.listing: list[str] | None = None
        self.cache_only = False
        try:
            self.listing = HfApi(token=token).list_repo_files(repository, revision=self.commit)
        except Exception as error:  # noqa: BLE001 - The type depends on the hub client's HTTP library.
            # A mirror without listings still answers, and is asked file by file. No answer leaves only the cache.
            self.cache_only = _http_status(error) is None

    def fetch(self, file: str) -> Path | None:
        """Returns the path of the downloaded file, or None if there is none. Raises OSError if the download fails."""
        from huggingface_hub import hf_hub_download

        if self.listing is not None and file not in self.listing:
            return None
        try:
            path = hf_hub_download(
                self.repository, file, revision=self.commit, token=self.token, local_files_only=self.cache_only
            )
        except Exception as error:
            # A failed download must not pass for an absent file: without modules.json, say, pooling would change.
            is_absent = self.listing is None and (self.cache_only or _http_status(error) in MISSING_FILE_STATUSES)
            if is_absent:
                return None
            raise OSError(f"{file} of {self.name} could not be downloaded: {first_line(error)}") from error
        return Path(path)


def _http_status(error: BaseException | None) -> int | None:
    """Returns the HTTP status behind an error or its causes, or None if no server answered."""
    if error is None:
        return None
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None) or _http_status(error.__cause__)


def open_source(reference: str, revision: str | None, token: str | None, required_file: str = "config.json") -> Source:
    """Returns the local folder that `reference` names if there is one, and else the hub repository.

    The repository must hold `required_file`. In place of config.json, a PEFT adapter's config will do.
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
        if required_file == "config.json" and _http_status(error) in MISSING_FILE_STATUSES:
            # If the repository holds no adapter either, the first error is the one to show.
            with suppress(UsageError):
                return HubSource(reference, revision, token, ADAPTER_CONFIG)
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
