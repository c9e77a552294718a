"""Tells a table's path from its catalog name, and splits and joins catalog names as Spark SQL spells them."""

import re

# A part of a catalog name: the text between backticks, or else a word that has none.
NAME_PART = re.compile(r"`((?:[^`]|``)*)`|([^.`\s]+)")


def is_path(reference: str) -> bool:
    """Returns whether the user's reference to a table is a path, and not a catalog name."""
    return "/" in reference or reference.startswith((".", "~"))


def split_name(name: str) -> list[str]:
    """Returns the parts of a name such as catalog.schema.table, without their backticks."""
    return [plain or quoted.replace("``", "`") for quoted, plain in NAME_PART.findall(name)]


def join_name(parts: list[str]) -> str:
    """Returns the catalog name that has these parts, with backticks around those that need them."""
    return ".".join(map(_quote_if_needed, parts))


def _quote_if_needed(part: str) -> str:
    if re.fullmatch(r"[A-Za-z]\w*", part, re.ASCII):
        return part
    return f"`{part.replace('`', '``')}`"
