"""Finds the data files that a path, folder or pattern stands for, and the split that each belongs to."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from sparkhf.errors import UsageError, quote_names

# A file in one of these formats holds many rows. The keys are suffixes.
TABULAR_FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), "CSV"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "JSON"),
    ".parquet": "Parquet",
    ".arrow": "Arrow",
}
# A file in one of these formats is one row for the scoring job.
DOCUMENT_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".jpg", ".jpeg", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp"), "image"),
    **dict.fromkeys((".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a"), "audio"),
}
# The datasets library keeps these files beside the data.
METADATA_FILES = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
SPLIT_PATTERNS = {"train": "train(?:ing)?", "validation": "val(?:id(?:ation)?)?|dev|eval", "test": "test(?:ing)?"}
# These words after a split's name do not make another split: test_data.csv belongs to the split "test".
GENERIC_QUALIFIERS = ("_data", "_set", "_part", "_split")


def format_of(file: str, formats: Mapping[str, str] = TABULAR_FORMATS) -> str | None:
    """Returns the format that the file's suffix has in `formats`, or None. A final ".gz" is ignored."""
    return formats.get(Path(file.lower().removesuffix(".gz")).suffix)


def list_local_files(reference: str, formats: Mapping[str, str] = TABULAR_FORMATS) -> list[Path]:
    """Returns the sorted files in those formats that a file, folder or pattern on the driver stands for.

    Raises UsageError if there are none, or if any belongs to a Delta table.
    """
    path = Path(reference).expanduser().absolute()
    matches = _expand(path)
    if not matches:
        raise UsageError(f"There is no table or file at {path}. sparkhf reads files that end in {', '.join(formats)}.")
    files = sorted(match for match in matches if _is_data_file(match, formats))
    if not files:
        raise UsageError(f"{_why_no_data_files(reference, path)} It reads files that end in {', '.join(formats)}.")
    _check_not_in_delta_table(files)
    return files


def _expand(path: Path) -> list[Path]:
    """Returns all that a folder holds at any depth, or the file itself, or what a pattern matches."""
    if path.is_dir():
        return [entry for entry in path.rglob("*") if not _is_hidden(entry.relative_to(path))]
    if path.exists():
        return [path]
    return [Path(match) for match in glob.glob(str(path), recursive=True)]


def _is_hidden(relative_path: Path) -> bool:
    return any(part.startswith((".", "_")) for part in relative_path.parts)


def _is_data_file(path: Path, formats: Mapping[str, str]) -> bool:
    return path.is_file() and format_of(path.name, formats) is not None and path.name not in METADATA_FILES


def _why_no_data_files(reference: str, path: Path) -> str:
    if path.is_dir():
        return f"The folder {reference} has no data file of a type that sparkhf reads."
    if not path.exists():
        return f"The pattern {reference} matches no data file of a type that sparkhf reads."
    if path.name in METADATA_FILES:
        return f"sparkhf skips {reference}, since the datasets library gives that name to its metadata."
    return f"The file {reference} is not of a type that sparkhf reads."


def _check_not_in_delta_table(files: Iterable[Path]) -> None:
    """Raises UsageError for a Delta table's files, which also hold the rows that were deleted or replaced."""
    for folder in {folder for file in files for folder in file.parents}:
        if (folder / "_delta_log").is_dir():
            raise UsageError(f"{folder} is a Delta table. Give its own path, and not its files or a folder above it.")


def files_by_split(reference: str) -> dict[str, list[str]]:
    """Returns the absolute paths of each split's files. If no name tells a split, all files are in "train".

    A URI is returned as it is, for Spark to list.
    """
    if re.match(r"\w+:/", reference):
        if format_of(reference) not in ("Parquet", "JSON"):
            raise UsageError(
                f"Of {reference}, sparkhf reads a Delta table, or files that end in .parquet or .jsonl, as in "
                "FOLDER/*.parquet. Copy or mount other files, or read them yourself and pass the DataFrame."
            )
        return {"train": [reference]}
    files = list_local_files(reference)
    root = os.path.commonpath([file.parent for file in files])
    splits = defaultdict(list)
    for file in files:
        splits[_split_of(file.relative_to(root))].append(str(file))
    if None in splits and len(splits) > 1:
        unassigned = quote_names((Path(file).name for file in splits[None]), 3)
        raise UsageError(
            f"The name of {unassigned} tells no split, and other files' names do. Put train, validation or "
            "test in it, or choose the files with a pattern."
        )
    return {split or "train": split_files for split, split_files in splits.items()}


def _split_of(file: Path) -> str | None:
    """Returns the split that the file's name tells, or else the name of the nearest folder that tells one."""
    for name in reversed(file.parts):
        for split, pattern in SPLIT_PATTERNS.items():
            match = re.search(f"(?<![a-z])(?:{pattern})(?![a-z])(_[a-z]+)?", name.lower())
            if not match:
                continue
            # A word after the split's name makes a separate split, such as MNLI's validation_matched.
            qualifier = match[1]
            if split != "train" and qualifier and qualifier not in GENERIC_QUALIFIERS:
                return split + qualifier
            return split
    return None
