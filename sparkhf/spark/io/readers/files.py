"""Finds the data files that a path, folder or pattern stands for, and the split that each belongs to."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from sparkhf.errors import UsageError, quote_names

FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), "CSV"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "JSON"),
    ".parquet": "Parquet",
    ".arrow": "Arrow",
}
# Each such file is one row for the scoring job.
DOCUMENTS = {
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".jpg", ".jpeg", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp"), "image"),
    **dict.fromkeys((".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a"), "audio"),
}
# What the datasets library keeps beside the data.
NOT_DATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
SPLITS = {"train": "train(?:ing)?", "validation": "val(?:id(?:ation)?)?|dev|eval", "test": "test(?:ing)?"}


def format_of(file: str, kinds: Mapping[str, str] = FORMATS) -> str | None:
    return kinds.get(Path(file.lower().removesuffix(".gz")).suffix)


def local_files(reference: str, kinds: Mapping[str, str] = FORMATS) -> list[Path]:
    path = Path(reference).expanduser().absolute()
    if path.is_dir():
        found = [file for file in path.rglob("*") if not any(p[0] in "._" for p in file.relative_to(path).parts)]
    else:
        found = [path] if path.exists() else list(map(Path, glob.glob(str(path), recursive=True)))
    files = sorted(
        file for file in found if file.is_file() and format_of(file.name, kinds) and file.name not in NOT_DATA
    )
    if not files:
        problem = f"{reference} is or holds no data file" if found else f"There is no table or file at {path}"
        raise UsageError(f"{problem}. sparkhf reads files that end in {', '.join(kinds)}.")

    for folder in {folder for file in files for folder in file.parents}:
        # Its files also hold the rows that were deleted or replaced.
        if (folder / "_delta_log").is_dir():
            raise UsageError(f"{folder} is a Delta table. Give its own path, and not its files or a folder above it.")
    return files


def files_by_split(reference: str) -> dict[str, list[str]]:
    """Local files by their absolute paths. A URI is left for Spark to list."""
    if re.match(r"\w+:/", reference):
        if format_of(reference) not in ("Parquet", "JSON"):
            raise UsageError(
                f"Of {reference}, sparkhf reads a Delta table, or files that end in .parquet or .jsonl, as in "
                "FOLDER/*.parquet. Copy or mount other files, or read them yourself and pass the DataFrame."
            )
        return {"train": [reference]}
    files = local_files(reference)
    root = os.path.commonpath([file.parent for file in files])
    splits = defaultdict(list)
    for file in files:
        splits[_split_of(file.relative_to(root))].append(str(file))
    if "" in splits and len(splits) > 1:
        odd = quote_names((Path(file).name for file in splits[""]), 3)
        raise UsageError(
            f"The name of {odd} tells no split, and other files' names do. Put train, validation or "
            "test in it, or choose the files with a pattern."
        )
    return {split or "train": files for split, files in splits.items()}


def _split_of(file: Path) -> str:
    for part in (file.name.lower(), *map(str.lower, reversed(file.parent.parts))):
        for split, spellings in SPLITS.items():
            # A word after it makes a split of its own, as MNLI's validation_matched is.
            if found := re.search(f"(?<![a-z])(?:{spellings})(?![a-z])(_[a-z]+)?", part):
                named = split != "train" and found[1] not in (None, "_data", "_set", "_part", "_split")
                return split + found[1] if named else split
    return ""
