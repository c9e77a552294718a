"""Small functions on label names and label columns, which several label readers use."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pyspark.sql import Column
from pyspark.sql import functions as sql


def map_values(key: Column, mapping: Mapping[str, str]) -> Column:
    """Returns `mapping[key]` as a column. The mapping must have every key that occurs."""
    # Spark searches a map entry by entry, so none is used for the identity, or for the keys 0, 1, 2 and so on.
    if all(old == new for old, new in mapping.items()):
        return key
    indices = [str(index) for index in range(len(mapping))]
    if mapping.keys() == set(indices):
        values = sql.from_json(sql.lit(json.dumps([mapping[index] for index in indices])), "array<string>")
        return values[key.cast("int")]
    return sql.from_json(sql.lit(json.dumps(mapping)), "map<string,string>")[key]


def in_model_order(names: Sequence[str], config: Any) -> list[str]:
    """Returns the names in the order of the starting model's head, if that has just these labels, and else as given."""
    by_folded_name = {name.casefold(): name for name in names}
    model_labels = [str(name).casefold() for _, name in sorted(config.id2label.items())]
    if len(by_folded_name) == len(names) and sorted(model_labels) == sorted(by_folded_name):
        return [by_folded_name[name] for name in model_labels]
    return list(names)


def find_field(struct: Any, candidates: Sequence[str]) -> str | None:
    """Returns the first of the lower-case `candidates` that a struct type has as a field, in any letter case."""
    fields = {name.lower() for name in struct.names}
    return next((name for name in candidates if name in fields), None)
