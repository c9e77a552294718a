"""A result schema that the user gives, and plain values held to it."""

import json
import re
from typing import Any

from sparkhf.errors import UsageError, quote_names
from sparkhf.tasks.base import Result

# By their names in Spark's JSON: the name in SQL, and the Python types that fit.
SIMPLE: dict[str, tuple[str, tuple[type, ...]]] = {
    "string": ("string", (str,)),
    "boolean": ("boolean", (bool,)),
    "integer": ("int", (int,)),
    "long": ("bigint", (int,)),
    "float": ("float", (int, float)),
    "double": ("double", (int, float)),
}
BITS = {"integer": 31, "long": 63}
RESERVED = ("truncated", "error")


class ResultSchema:
    """From a Spark type as JSON. A struct gives the result's fields, and any other type the one field `value`."""

    def __init__(self, as_json: str) -> None:
        kind = json.loads(as_json)
        self.wraps = isinstance(kind, str) or kind["type"] != "struct"
        self.kind: Any = {"type": "struct", "fields": [{"name": "value", "type": kind}]} if self.wraps else kind
        self.fields = {field["name"]: _in_sql(field["type"]) for field in self.kind["fields"]}
        _in_sql(self.kind)
        if taken := [name for name in self.fields if name.lower() in RESERVED]:
            raise UsageError(f'"schema" cannot have the field "{taken[0]}", which every result ends with.')

    def fill(self, value: Any) -> Result:
        if not self.wraps and isinstance(value, list) and len(value) == 1:
            (value,) = value  # as most pipelines give one input's result
        return _held({"value": value} if self.wraps else value, self.kind, "result") or {}


def _in_sql(kind: Any) -> str:
    name = kind if isinstance(kind, str) else kind["type"]
    if name == "array":
        return f"array<{_in_sql(kind['elementType'])}>"
    if name == "map" and kind["keyType"] == "string":
        return f"map<string,{_in_sql(kind['valueType'])}>"
    if name == "struct" and all(re.fullmatch(r"\w+", field["name"], re.ASCII) for field in kind["fields"]):
        return "struct<" + ",".join(f"{field['name']}:{_in_sql(field['type'])}" for field in kind["fields"]) + ">"
    if name not in SIMPLE:
        raise UsageError(
            f'"schema" cannot hold this {name}. It takes {", ".join(sql for sql, _ in SIMPLE.values())}, arrays, maps '
            "with string keys, and structs whose names are letters, digits and underscores."
        )
    return SIMPLE[name][0]


def _held(value: Any, kind: Any, where: str) -> Any:
    """A misfit is the schema's fault and not the row's. Its message shows no values, which may be users' text."""
    name = kind if isinstance(kind, str) else kind["type"]
    if name in BITS and type(value) is int and not -(2 ** BITS[name]) <= value < 2 ** BITS[name]:
        raise UsageError(f'The {where} is too large for the {SIMPLE[name][0]} that "schema" has there.')
    if value is None or (name in SIMPLE and type(value) in SIMPLE[name][1]):
        return float(value) if name in ("float", "double") and value is not None else value
    if name == "array" and isinstance(value, list):
        return [_held(each, kind["elementType"], f"{where}[]") for each in value]
    if name == "map" and isinstance(value, dict):
        return {key: _held(each, kind["valueType"], f"{where}[]") for key, each in value.items()}
    if (
        name == "struct"
        and isinstance(value, dict)
        and (not value or value.keys() & {f["name"] for f in kind["fields"]})
    ):
        fields = {field["name"]: field["type"] for field in kind["fields"]}
        return {key: _held(value.get(key), own, f"{where}.{key}") for key, own in fields.items()}
    found = f"a dict with {quote_names(value)}" if isinstance(value, dict) else f"of the type {type(value).__name__}"
    raise UsageError(f'The pipeline\'s {where} is {found}, and "schema" has {_in_sql(kind)} there.')
