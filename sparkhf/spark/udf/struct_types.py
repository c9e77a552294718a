"""Spells the Spark SQL type of a UDF's result."""

from collections.abc import Mapping


def struct_type(fields: Mapping[str, str]) -> str:
    """Returns "struct<...>" for the Spark SQL type of each field, by name."""
    named_types = ",".join(f"{name}:{sql_type}" for name, sql_type in fields.items())
    return f"struct<{named_types}>"
