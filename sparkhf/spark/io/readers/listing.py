"""Lists the files that a path, folder or pattern stands for, and keeps count of each one that is not read."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from stat import S_ISREG
from typing import NamedTuple

from sparkhf.errors import UsageError, quote_names
from sparkhf.spark.cluster.file_systems import escape_glob, explain_unreachable
from sparkhf.spark.io.readers.formats import TABULAR_FORMATS, format_of, suffix_of

# Spark, Hadoop and Delta keep files and folders of these names beside the data.
BOOKKEEPING_NAME = re.compile(
    r"_SUCCESS|_(common_)?metadata|_(started|committed)_(vacuum)?\d+|\..*\.crc|.*_\$folder\$"
    r"|_temporary|_spark_metadata|_delta_log|_change_data|\.spark-staging-.*"
)
# Word keeps such a file beside a document while that is open.
WORD_LOCK_FILE = re.compile(r"(?i)/~\$[^/]*\.docx$")
# The datasets library keeps these files beside the data.
METADATA_FILES = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
# Listing a remote folder takes the driver a few calls to the JVM for each file.
MAX_REMOTE_FILES = 100_000
MAX_EXAMPLES = 3
MAX_KINDS_IN_WARNING = 10


@dataclass(frozen=True)
class SkippedFiles:
    """The files of one kind that are in a job's input, and that it did not read.

    Attributes:
        kind: Their suffix, such as ".pdf", or another reason, such as "hidden" or "empty".
        files: How many there are.
        examples: The paths of up to three of them, within the input's folder.
    """

    kind: str
    files: int
    examples: list[str]


class ListedFile(NamedTuple):
    """A file's absolute path or URI, its path within the input's folder, and its size in bytes."""

    path: str
    name: str
    size: int

    @property
    def has_underscore(self) -> bool:
        """Whether Spark passes over the file in a folder, because its name or a folder's starts with an underscore."""
        return any(part.startswith("_") and "=" not in part for part in self.name.split("/"))


@dataclass
class Listing:
    """The files of a job's input. Each is either in `files`, or counted as skipped.

    Attributes:
        path: The file, folder or pattern. It has no scheme if it is local.
        is_local: Whether Python can read the files on the driver.
        is_folder: Whether `path` is a folder, and not a file or a pattern.
        files: The files that are still to be read, sorted by their paths.
        is_complete: Whether all files are listed. In a remote folder, only the first MAX_REMOTE_FILES are.
    """

    path: str
    is_local: bool
    is_folder: bool
    files: list[ListedFile] = field(default_factory=list)
    is_complete: bool = True
    _skipped_names: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def skip(self, name: str, kind: str) -> None:
        self._skipped_names[kind].append(name)

    def skip_where(self, find_kind: Callable[[ListedFile], str | None]) -> None:
        """Skips each file for which the function returns a kind."""
        kinds = list(map(find_kind, self.files))
        for file, kind in zip(self.files, kinds, strict=True):
            if kind:
                self.skip(file.name, kind)
        self.files = [file for file, kind in zip(self.files, kinds, strict=True) if not kind]

    def keep_formats(self, formats: Mapping[str, str]) -> None:
        """Skips the files whose suffixes are not in `formats`."""
        self.skip_where(lambda file: None if format_of(file.path, formats) else suffix_of(file.path) or "no suffix")

    @property
    def paths(self) -> list[str]:
        return [file.path for file in self.files]

    @property
    def skipped(self) -> list[SkippedFiles]:
        """The files that are not read, the most frequent kind first."""
        groups = [
            SkippedFiles(kind, len(names), sorted(names)[:MAX_EXAMPLES]) for kind, names in self._skipped_names.items()
        ]
        return sorted(groups, key=lambda group: (-group.files, group.kind))

    def describe_skipped(self) -> str:
        """Returns the counts and examples of the skipped files, for a message."""
        skipped = self.skipped
        kinds = [
            f"{group.files:,} {group.kind} ({quote_names(group.examples)})" for group in skipped[:MAX_KINDS_IN_WARNING]
        ]
        if other_count := sum(group.files for group in skipped[MAX_KINDS_IN_WARNING:]):
            kinds.append(f"{other_count:,} of other kinds")
        return "; ".join(kinds)

    @property
    def spark_pattern(self) -> str:
        """`path` as Spark must be given it. A remote folder's name may have characters that Spark would expand."""
        return escape_glob(self.path) if self.is_folder and not self.is_local else self.path

    def check_is_complete(self) -> None:
        """Raises UsageError if some files are not listed, for a reader that must open each of them."""
        if not self.is_complete:
            raise UsageError(f"{self.path} has over {MAX_REMOTE_FILES:,} files. Choose fewer with a pattern.")

    def list_warnings(self, input_name: str) -> list[str]:
        warnings = []
        if count := sum(group.files for group in self.skipped):
            warnings.append(f"{count:,} file(s) in {input_name} are not read: {self.describe_skipped()}.")
        if not self.is_complete:
            warnings.append(
                f"Only the first {MAX_REMOTE_FILES:,} files in {input_name} were listed. Any later ones that Spark "
                "does not read are not counted."
            )
        return warnings


def list_local_files(reference: str, formats: Mapping[str, str] = TABULAR_FORMATS) -> Listing:
    """Lists the files in those formats that a file, folder or pattern on the driver stands for.

    Raises UsageError if there are none, or if any belongs to a Delta table.
    """
    path = Path(reference).expanduser().absolute()
    matches = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)
    if not matches:
        raise UsageError(f"There is no table or file at {path}. sparkhf reads files that end in {', '.join(formats)}.")
    listing = Listing(str(path), is_local=True, is_folder=path.is_dir())
    root = str(path) if listing.is_folder else os.path.commonpath([os.path.dirname(match) for match in matches])
    for file in sorted({file for match in matches for file in _walk(match)}):
        _add_local_file(listing, file, name=os.path.relpath(file, root), is_named=file == listing.path)
    _skip_all_but_data(listing, formats)
    if not listing.files:
        raise UsageError(f"{_why_no_data_files(reference, listing)} It reads files that end in {', '.join(formats)}.")
    _check_not_in_delta_table(listing)
    return listing


def list_remote_files(path: str, sizes: Iterable[tuple[str, int]], formats: Mapping[str, str]) -> Listing:
    """Lists the files in those formats at a URI. `sizes` has the URI and the size of every file there."""
    with explain_unreachable(path):
        found = sorted(islice(sizes, MAX_REMOTE_FILES + 1))
    is_folder = any(uri.startswith(f"{path}/") for uri, _ in found)
    listing = Listing(path, is_local=False, is_folder=is_folder, is_complete=len(found) <= MAX_REMOTE_FILES)
    root = path if is_folder else re.split(r"[][{}*?]", path)[0].rpartition("/")[0]
    for uri, size in found:
        _add_file(listing, ListedFile(uri, uri.removeprefix(f"{root}/"), size))
    tables = sorted({uri.partition("/_delta_log/")[0] for uri, _ in found if "/_delta_log/" in uri})
    listing.skip_where(lambda file: "with a leading underscore" if file.has_underscore else None)
    _skip_all_but_data(listing, formats)
    for table in tables:
        if any(file.startswith(f"{table}/") for file in listing.paths):
            raise UsageError(f"{table} is a Delta table. Give its own path, and not its files or a folder above it.")
    return listing


def _walk(path: str, ancestors: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yields the file itself, or all files in a folder at any depth. Links are followed, except in circles."""
    if not os.path.isdir(path):
        yield path
        return
    real_path = os.path.realpath(path)
    if real_path in ancestors:
        return
    try:
        names = os.listdir(path)
    except OSError as error:
        raise UsageError(f"The folder {path} cannot be read: {error.strerror}.") from None
    for name in names:
        if not BOOKKEEPING_NAME.fullmatch(name):
            yield from _walk(os.path.join(path, name), ancestors | {real_path})


def _add_local_file(listing: Listing, path: str, name: str, is_named: bool) -> None:
    """Adds a file, or skips it. `is_named` says whether the user gave just this file, which is then never hidden."""
    try:
        status = os.stat(path)
    except OSError:
        listing.skip(name, "unreadable")
        return
    if not S_ISREG(status.st_mode):
        listing.skip(name, "unreadable")
    elif is_named:
        listing.files.append(ListedFile(path, name, status.st_size))
    else:
        _add_file(listing, ListedFile(path, name, status.st_size))


def _add_file(listing: Listing, file: ListedFile) -> None:
    parts = file.name.split("/")
    if any(map(BOOKKEEPING_NAME.fullmatch, parts)):
        return
    # Such files are the system's, as "._DSC0001.JPG" is macOS's, or an editor's.
    if any(part.startswith(".") for part in parts) or WORD_LOCK_FILE.search(f"/{file.name}"):
        listing.skip(file.name, "hidden")
    else:
        listing.files.append(file)


def _skip_all_but_data(listing: Listing, formats: Mapping[str, str]) -> None:
    listing.skip_where(lambda file: "dataset metadata" if os.path.basename(file.path) in METADATA_FILES else None)
    listing.keep_formats(formats)
    # By Spark's custom, a file such as _schema.json describes the data beside it. One like the others is more data.
    usual_suffixes = {suffix_of(file.path) for file in listing.files if not file.has_underscore}

    def find_description(file: ListedFile) -> str | None:
        is_unlike_others = usual_suffixes and format_of(file.path) and suffix_of(file.path) not in usual_suffixes
        return suffix_of(file.path) if file.has_underscore and is_unlike_others else None

    listing.skip_where(find_description)


def _why_no_data_files(reference: str, listing: Listing) -> str:
    path = Path(listing.path)
    others = f" It has {listing.describe_skipped()}." if listing.skipped else ""
    if path.is_dir():
        return f"The folder {reference} has no data file of a type that sparkhf reads.{others}"
    if not path.exists():
        return f"The pattern {reference} matches no data file of a type that sparkhf reads."
    if path.name in METADATA_FILES:
        return f"sparkhf skips {reference}, since the datasets library gives that name to its metadata."
    return f"The file {reference} is not of a type that sparkhf reads."


def _check_not_in_delta_table(listing: Listing) -> None:
    """Raises UsageError for a Delta table's files, which also hold the rows that were deleted or replaced.

    A table in a folder such as _scored is one that the user has put out of Spark's sight, and is only skipped.
    """
    parents = {Path(folder) for folder in set(map(os.path.dirname, listing.paths))}
    folders = {folder for parent in parents for folder in (parent, *parent.parents)}
    tables = tuple(f"{folder}/" for folder in folders if (folder / "_delta_log").is_dir())
    listing.skip_where(
        lambda file: "of a Delta table" if file.has_underscore and file.path.startswith(tables) else None
    )
    for table in tables:
        if not listing.files or any(path.startswith(table) for path in listing.paths):
            raise UsageError(
                f"{table.rstrip('/')} is a Delta table. Give its own path, and not its files or a folder above it."
            )
