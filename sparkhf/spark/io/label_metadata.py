"""Keeps the names of a label column's classes in the column's metadata."""

from collections.abc import Sequence
from typing import Any

from pyspark.sql.types import StructField


def names_as_metadata(names: Sequence[str]) -> dict[str, Any]:
    """Returns column metadata with the class names, in the form that StringIndexer writes and IndexToString reads."""
    return {"ml_attr": {"type": "nominal", "vals": list(names)}}


def names_in_metadata(column: StructField) -> list[str]:
    """Returns the class names in the column's metadata, or an empty list if it has none."""
    return list((column.metadata or {}).get("ml_attr", {}).get("vals", []))
