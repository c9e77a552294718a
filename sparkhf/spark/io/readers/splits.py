"""Tells from their names which split each of a dataset's files belongs to."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from sparkhf.errors import UsageError, quote_names

SPLIT_PATTERNS = {"train": "train(?:ing)?", "validation": "val(?:id(?:ation)?)?|dev|eval", "test": "test(?:ing)?"}
# These words after a split's name do not make another split: test_data.csv belongs to the split "test".
GENERIC_QUALIFIERS = ("_data", "_set", "_part", "_split")


def files_by_split(paths: Sequence[str]) -> dict[str, list[str]]:
    """Returns the paths of each split's files. If no name tells a split, all files are in "train"."""
    files = list(map(Path, paths))
    root = os.path.commonpath([file.parent for file in files])
    splits = defaultdict(list)
    for path, file in zip(paths, files, strict=True):
        splits[_split_of(file.relative_to(root))].append(path)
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
