"""Converts a Spark type to a JSON Schema, and the other way round.

A Spark type is given in its JSON form, as from `DataType.jsonValue()`: a name such as "long", or a dict for a struct,
an array or a map.
"""

import json
from typing import Any

from sparkhf.errors import UsageError
from sparkhf.tasks.schemas.result_schema import ResultSchema

SPARK_TYPE_BY_JSON_TYPE = {"string": "string", "boolean": "boolean", "integer": "long", "number": "double"}
# The other simple Spark types that a result can have are called the same in JSON Schema.
JSON_TYPE_BY_SPARK_TYPE = {"long": "integer", "float": "number", "double": "number"}
JSON_TYPE_BY_PYTHON_TYPE = {str: "string", bool: "boolean", int: "integer", float: "number"}
# A schema that nests deeper than this is taken to be recursive.
MAX_DEPTH = 16


def is_spark_type(schema: Any) -> bool:
    """Returns whether parsed JSON describes a Spark type, as opposed to being a JSON Schema."""
    return isinstance(schema, str) or any(key in schema for key in ("fields", "elementType", "keyType"))


def read_output_schema(schema: Any) -> tuple[ResultSchema, dict[str, Any]]:
    """Returns the result's field "value" for a Spark type or a JSON Schema, and the JSON Schema to enforce."""
    spark_type = schema if is_spark_type(schema) else to_spark(schema, schema)
    result_schema = ResultSchema(json.dumps({"type": "struct", "fields": [{"name": "value", "type": spark_type}]}))
    return result_schema, forbid_extra_properties(from_spark(schema) if is_spark_type(schema) else schema)


def from_spark(spark_type: Any) -> dict[str, Any]:
    """Returns the JSON Schema for the Spark type `spark_type`. Every field is required, and none may be null."""
    type_name = spark_type if isinstance(spark_type, str) else spark_type["type"]
    if type_name == "struct":
        properties = {field["name"]: from_spark(field["type"]) for field in spark_type["fields"]}
        return {"type": "object", "properties": properties, "required": list(properties)}
    if type_name == "array":
        return {"type": "array", "items": from_spark(spark_type["elementType"])}
    if type_name == "map":
        return {"type": "object", "additionalProperties": from_spark(spark_type["valueType"])}
    if type_name == "integer":
        return {"type": type_name, "minimum": -(2**31), "maximum": 2**31 - 1}
    return {"type": JSON_TYPE_BY_SPARK_TYPE.get(type_name, type_name)}


def forbid_extra_properties(schema: Any) -> Any:
    """Returns a copy of a JSON Schema whose objects allow only the properties that they name.

    No column would hold any others. An object that sets "additionalProperties" itself keeps its setting.
    """
    if isinstance(schema, list):
        return list(map(forbid_extra_properties, schema))
    if not isinstance(schema, dict):
        return schema
    closed_schema: dict[str, Any] = {}
    if schema.get("type") == "object" and "properties" in schema:
        closed_schema["additionalProperties"] = False
    for key, value in schema.items():
        # "enum" and "const" hold literal values, which are not schemas.
        closed_schema[key] = value if key in ("enum", "const") else forbid_extra_properties(value)
    return closed_schema


def to_spark(schema: Any, root: Any, path: str = "value") -> Any:
    """Returns the Spark type that holds the values of a JSON Schema. Raises UsageError if no column could.

    Args:
        schema: The JSON Schema, or a part of it.
        root: The whole JSON Schema, in which each "$ref" is looked up.
        path: The path of this part for error messages, such as "value.items[]".
    """
    depth = path.count(".") + path.count("[")
    if not isinstance(schema, dict) or depth > MAX_DEPTH:
        raise UsageError(f'"schema" has no type at {path[:60]}, or holds itself, as no column can.')
    if reference := schema.get("$ref"):
        return to_spark(_resolve_reference(reference, root), root, path)
    alternatives = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    if alternatives and "type" not in schema:
        spark_types = [to_spark(member, root, path) for member in alternatives if member != {"type": "null"}]
        return _require_single_type(spark_types, path)

    json_type = _require_single_type(_list_json_types(schema), path)
    if json_type == "array":
        return {"type": "array", "elementType": to_spark(schema.get("items"), root, f"{path}[]")}
    if json_type == "object":
        return _object_to_spark(schema, root, path)
    if json_type not in SPARK_TYPE_BY_JSON_TYPE:
        raise UsageError(f'"schema" has the unknown type {json_type} at {path}.')
    return SPARK_TYPE_BY_JSON_TYPE[json_type]


def _resolve_reference(reference: str, root: Any) -> Any:
    """Returns the part of `root` that a "$ref" such as "#/$defs/Item" points to, or None if there is none."""
    target = root
    for key in reference.split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    leads_to_another_reference = isinstance(target, dict) and "$ref" in target
    if not reference.startswith("#") or leads_to_another_reference:
        raise UsageError(f'"schema" can refer only to its own definitions, and not to {reference}.')
    return target


def _list_json_types(schema: dict[str, Any]) -> list[Any]:
    """Returns the types besides null that a schema states, or else those of its "enum" or "const" values."""
    json_types = schema.get("type")
    if not json_types:
        values = schema.get("enum") or [schema.get("const")]
        json_types = [JSON_TYPE_BY_PYTHON_TYPE.get(type(value)) for value in values if value is not None]
    elif isinstance(json_types, str):
        json_types = [json_types]
    return [json_type for json_type in json_types if json_type != "null"]


def _object_to_spark(schema: dict[str, Any], root: Any, path: str) -> dict[str, Any]:
    """Returns a struct type for an object that names its properties, and a map type for any other."""
    if properties := schema.get("properties"):
        fields = [
            {"name": name, "type": to_spark(property_schema, root, f"{path}.{name}")}
            for name, property_schema in properties.items()
        ]
        return {"type": "struct", "fields": fields}
    value_type = to_spark(schema.get("additionalProperties"), root, f"{path}[]")
    return {"type": "map", "keyType": "string", "valueType": value_type}


def _require_single_type(types: list[Any], path: str) -> Any:
    """Returns the type that all of `types` are equal to. Raises UsageError if they differ, or if there is none."""
    if not types or any(other_type != types[0] for other_type in types):
        raise UsageError(f'"schema" must give {path} exactly one type besides null, as a column has.')
    return types[0]
