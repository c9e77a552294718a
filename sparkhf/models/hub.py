"""Fetches the files of one commit of a Hugging Face hub repository, and tells an absent file from an unknown one.

A file that cannot be fetched must not pass for one that the model lacks: without modules.json, pooling would change.
So what the hub has said about a commit is recorded in the hub's cache, for runs that cannot reach the hub.
"""

import json
import re
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from sparkhf.compat import cached_hub_listing
from sparkhf.errors import UsageError, first_line

# The HTTP statuses with which the hub, or a mirror of it, says that it has no such file.
MISSING_FILE_STATUSES = (403, 404)
# This matches the `name` of a HubSource, and gives its repository and its commit.
HUB_MODEL = re.compile(r"([\w.-]+(?:/[\w.-]+)?)@([0-9a-f]{40})")


class HubSource:
    """A model in a hub repository, which must hold `required_file`.

    The revision is pinned to a commit at once, so that all files belong together even if the branch moves.

    Attributes:
        listing: The names of the repository's files, or None if neither the server nor the cache has a list.
        has_file: Without a listing, the server's answers about single files, in this run and in earlier ones.
        cache_only: Whether a request for a file went unanswered, so that files can come only from the local cache.
    """

    def __init__(
        self, repository: str, revision: str | None, token: str | None, required_file: str, cache_only: bool = False
    ) -> None:
        from huggingface_hub import hf_hub_download

        self.repository = repository
        self.token = token
        self.cache_only = cache_only
        try:
            path = hf_hub_download(
                repository, required_file, revision=revision, token=token, local_files_only=cache_only
            )
        except Exception as error:
            at_revision = f' at revision "{revision}"' if revision else ""
            raise UsageError(
                f'"{repository}" is not a folder, and the Hugging Face hub gave no {required_file} for '
                f"it{at_revision}. Check the name, and give a token (HF_TOKEN) if it is private or gated. "
                f"The hub said: {first_line(error)}"
            ) from error
        # The hub's cache keeps a file in REPOSITORY/snapshots/COMMIT.
        snapshot = Path(path).parent
        self.commit = snapshot.name
        self.name = f"{repository}@{self.commit}"
        self._record_path = snapshot.parents[1] / f".sparkhf-{self.commit}.json"
        self._unknown_files: set[str] = set()

        record = json.loads(self._record_path.read_bytes()) if self._record_path.exists() else {}
        self.has_file: dict[str, bool] = record.get("has_file", {})
        self.listing: list[str] | None = record.get("listing") or self._request_listing()
        if self.listing and not record.get("listing"):
            self._save_record()

    def _request_listing(self) -> list[str] | None:
        from huggingface_hub import HfApi

        # The error's type depends on the hub client's HTTP library. Without a listing, each file is asked for singly.
        with suppress(Exception):
            return HfApi(token=self.token).list_repo_files(self.repository, revision=self.commit)
        return cached_hub_listing(self.repository, self.commit)

    def fetch(self, file: str) -> Path | None:
        """Returns the path of the downloaded file, or None if it is absent or unknown.

        Raises OSError if the server refuses the file, or if the model is known to have it and it cannot be fetched.
        """
        from huggingface_hub import hf_hub_download

        if self.listing is not None and file not in self.listing:
            return None
        try:
            path = hf_hub_download(
                self.repository, file, revision=self.commit, token=self.token, local_files_only=self.cache_only
            )
        except Exception as error:
            status = http_status(error)
            was_refused = status is not None and status not in MISSING_FILE_STATUSES
            if was_refused or self.listing is not None or self.has_file.get(file):
                raise OSError(f"{file} of {self.name} could not be downloaded: {first_line(error)}") from error
            if status is None:
                self._note_unanswered(file)
            else:
                self._note_answer(file, exists=False)
            return None
        self._note_answer(file, exists=True)
        return Path(path)

    def size(self, file: str) -> int | None:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

        cached_path = try_to_load_from_cache(self.repository, file, revision=self.commit)
        if isinstance(cached_path, str):
            return Path(cached_path).stat().st_size
        is_absent = cached_path is not None or (self.listing is not None and file not in self.listing)
        if is_absent or self.cache_only:
            return None
        # Whatever keeps the hub from answering, `fetch` reports it.
        with suppress(Exception):
            return get_hf_file_metadata(hf_hub_url(self.repository, file, revision=self.commit), token=self.token).size
        return None

    def unknown_files(self) -> set[str]:
        """Returns the files that were asked for and are not cached, and about which no server has answered."""
        return self._unknown_files

    def _note_unanswered(self, file: str) -> None:
        from huggingface_hub import try_to_load_from_cache

        self.cache_only = True
        # For a file that the hub has told another library it lacks, this gives a marker in place of None.
        is_marked_absent = try_to_load_from_cache(self.repository, file, revision=self.commit) is not None
        if not is_marked_absent and file not in self.has_file:
            self._unknown_files.add(file)

    def _note_answer(self, file: str, exists: bool) -> None:
        if self.listing is None and self.has_file.get(file) != exists:
            self.has_file[file] = exists
            self._save_record()

    def _save_record(self) -> None:
        # A cache that is shared for reading only gets no record. The rename keeps other processes from reading half.
        with suppress(OSError):
            partial_path = self._record_path.with_suffix(f".{uuid4().hex}")
            partial_path.write_text(json.dumps({"listing": self.listing, "has_file": self.has_file}))
            partial_path.replace(self._record_path)


def http_status(error: BaseException | None) -> int | None:
    """Returns the HTTP status behind an error or its causes, or None if no server answered."""
    if error is None:
        return None
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None) or http_status(error.__cause__)
