"""Keeps the names of a label column's classes in the column's metadata."""

from collections.abc import Sequence
from typing import Any

from pyspark.sql import types as kinds


def names_as_metadata(names: Sequence[str]) -> dict[str, Any]:
    """In Spark ML's own form, which StringIndexer writes and IndexToString reads."""
    return {"ml_attr": {"type": "nominal", "vals": list(names)}}


def names_in_metadata(column: kinds.StructField) -> list[str]:
    return list((column.metadata or {}).get("ml_attr", {}).get("vals", []))
