"""Checks the schema that a user gives for a task's result, and converts plain Python values to fit it.

A Spark type is given in its JSON form, as from `DataType.jsonValue()`: a name such as "long", or a dict for a struct,
an array or a map.
"""

import json
import re
from typing import Any

from sparkhf.errors import UsageError, quote_names
from sparkhf.tasks.base import Result

# The simple types that a result can have. For each name in Spark's JSON, this is the name in SQL.
SQL_NAMES = {
    "string": "string",
    "boolean": "boolean",
    "integer": "int",
    "long": "bigint",
    "float": "float",
    "double": "double",
}
# These Python types fit each simple type. They are compared exactly, so that a bool does not pass for an int.
PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "boolean": (bool,),
    "integer": (int,),
    "long": (int,),
    "float": (int, float),
    "double": (int, float),
}
# The integer types have this many bits besides the sign.
INTEGER_BITS = {"integer": 31, "long": 63}
RESERVED_FIELDS = ("truncated", "error")


class ResultSchema:
    """The fields of a task's result, from a Spark type that is given as JSON text.

    A struct gives the result's fields, and any other type gives the one field "value". UsageError is raised for a type
    that a result cannot have.

    Attributes:
        wraps_value: Whether the given type is not a struct, and so has become the field "value".
        struct_type: The Spark type of the whole result.
        fields: The Spark SQL type of each field, by name.
    """

    def __init__(self, as_json: str) -> None:
        spark_type = json.loads(as_json)
        self.wraps_value = isinstance(spark_type, str) or spark_type["type"] != "struct"
        if self.wraps_value:
            spark_type = {"type": "struct", "fields": [{"name": "value", "type": spark_type}]}
        self.struct_type: Any = spark_type
        self.fields = {field["name"]: _to_sql(field["type"]) for field in self.struct_type["fields"]}
        # Converting the whole struct also checks the names of its top-level fields.
        _to_sql(self.struct_type)
        if reserved := [name for name in self.fields if name.lower() in RESERVED_FIELDS]:
            raise UsageError(f'"schema" cannot have the field "{reserved[0]}", which every result ends with.')

    def to_result(self, value: Any) -> Result:
        """Returns the result that holds a value parsed from JSON. Raises UsageError if it does not fit the schema."""
        if self.wraps_value:
            value = {"value": value}
        elif isinstance(value, list) and len(value) == 1:
            # Most pipelines give the result for one input as a list of one.
            value = value[0]
        return _convert(value, self.struct_type, "result") or {}


def _type_name(spark_type: Any) -> str:
    return spark_type if isinstance(spark_type, str) else spark_type["type"]


def _to_sql(spark_type: Any) -> str:
    """Returns a Spark type as SQL writes it, such as "array<int>". Raises UsageError if a result cannot have it."""
    type_name = _type_name(spark_type)
    if type_name == "array":
        return f"array<{_to_sql(spark_type['elementType'])}>"
    if type_name == "map" and spark_type["keyType"] == "string":
        return f"map<string,{_to_sql(spark_type['valueType'])}>"
    if type_name == "struct" and all(re.fullmatch(r"\w+", field["name"], re.ASCII) for field in spark_type["fields"]):
        fields = ",".join(f"{field['name']}:{_to_sql(field['type'])}" for field in spark_type["fields"])
        return f"struct<{fields}>"
    if type_name not in SQL_NAMES:
        raise UsageError(
            f'"schema" cannot hold this {type_name}. It takes {", ".join(SQL_NAMES.values())}, arrays, maps '
            "with string keys, and structs whose names are letters, digits and underscores."
        )
    return SQL_NAMES[type_name]


def _convert(value: Any, spark_type: Any, path: str) -> Any:
    """Returns the value as a column of `spark_type` holds it. `path` says where in the result the value is.

    A value that does not fit is the schema's fault and not the row's, so it raises UsageError. The message shows no
    values, because they may be users' text.
    """
    type_name = _type_name(spark_type)
    if value is None:
        return None
    if type(value) in PYTHON_TYPES.get(type_name, ()):
        return _convert_simple(value, type_name, path)
    if type_name == "array" and isinstance(value, list):
        return [_convert(element, spark_type["elementType"], f"{path}[]") for element in value]
    if type_name == "map" and isinstance(value, dict):
        return {key: _convert(entry, spark_type["valueType"], f"{path}[]") for key, entry in value.items()}
    if type_name == "struct" and isinstance(value, dict):
        field_types = {field["name"]: field["type"] for field in spark_type["fields"]}
        # A missing field is null, but a dict that has only other keys shows that the schema is wrong.
        if not value or value.keys() & field_types.keys():
            return _convert_fields(value, field_types, path)
    raise UsageError(f'The pipeline\'s {path} is {_describe(value)}, and "schema" has {_to_sql(spark_type)} there.')


def _convert_simple(value: Any, type_name: str, path: str) -> Any:
    """Returns a value whose Python type fits a simple Spark type. Raises UsageError if an integer is out of range."""
    if type_name in INTEGER_BITS:
        limit = 2 ** INTEGER_BITS[type_name]
        if not -limit <= value < limit:
            raise UsageError(f'The {path} is too large for the {SQL_NAMES[type_name]} that "schema" has there.')
    return float(value) if type_name in ("float", "double") else value


def _convert_fields(value: dict[str, Any], field_types: dict[str, Any], path: str) -> dict[str, Any]:
    return {name: _convert(value.get(name), field_type, f"{path}.{name}") for name, field_type in field_types.items()}


def _describe(value: Any) -> str:
    """Returns a value's type, or a dict's keys, in words that show none of its content."""
    if isinstance(value, dict):
        return f"a dict with {quote_names(value)}"
    return f"of the type {type(value).__name__}"
