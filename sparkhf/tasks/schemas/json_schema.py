"""A JSON Schema from a Spark type, and the other way round. Both are JSON here."""

from typing import Any

from sparkhf.errors import UsageError

SPARK_TYPES = {"string": "string", "boolean": "boolean", "integer": "long", "number": "double"}
KINDS_OF_VALUES = {str: "string", bool: "boolean", int: "integer", float: "number"}
DEEPEST = 16


def is_spark_type(schema: Any) -> bool:
    return isinstance(schema, str) or any(key in schema for key in ("fields", "elementType", "keyType"))


def from_spark(kind: Any) -> dict[str, Any]:
    """Every field is required, and none is null."""
    name = kind if isinstance(kind, str) else kind["type"]
    if name == "struct":
        properties = {field["name"]: from_spark(field["type"]) for field in kind["fields"]}
        return {"type": "object", "properties": properties, "required": list(properties)}
    if name == "array":
        return {"type": "array", "items": from_spark(kind["elementType"])}
    if name == "map":
        return {"type": "object", "additionalProperties": from_spark(kind["valueType"])}
    if name == "integer":
        return {"type": name, "minimum": -(2**31), "maximum": 2**31 - 1}
    return {"type": {"long": "integer", "float": "number", "double": "number"}.get(name, name)}


def forbid_extra_properties(schema: Any) -> Any:
    """Without fields that it does not name, since no column would hold them."""
    if isinstance(schema, list):
        return list(map(forbid_extra_properties, schema))
    if not isinstance(schema, dict):
        return schema
    closed = {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
    return {
        **closed,
        **{key: value if key in ("enum", "const") else forbid_extra_properties(value) for key, value in schema.items()},
    }


def to_spark(schema: Any, root: Any, where: str = "value") -> Any:
    if not isinstance(schema, dict) or where.count(".") + where.count("[") > DEEPEST:
        raise UsageError(f'"schema" has no type at {where[:60]}, or holds itself, as no column can.')
    if reference := schema.get("$ref"):
        target = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        if not reference.startswith("#") or (isinstance(target, dict) and "$ref" in target):
            raise UsageError(f'"schema" can refer only to its own definitions, and not to {reference}.')
        return to_spark(target, root, where)
    if (several := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")) and "type" not in schema:
        return _one([to_spark(each, root, where) for each in several if each != {"type": "null"}], where)
    values = schema.get("enum") or ([schema["const"]] if "const" in schema else [])
    names = schema.get("type") or [KINDS_OF_VALUES.get(type(value)) for value in values if value is not None]
    name = _one([each for each in ([names] if isinstance(names, str) else names) if each != "null"], where)
    if name == "array":
        return {"type": "array", "elementType": to_spark(schema.get("items"), root, f"{where}[]")}
    if name == "object" and schema.get("properties"):
        fields = schema["properties"].items()
        return {"type": "struct", "fields": [{"name": n, "type": to_spark(s, root, f"{where}.{n}")} for n, s in fields]}
    if name == "object":
        inner = to_spark(schema.get("additionalProperties"), root, f"{where}[]")
        return {"type": "map", "keyType": "string", "valueType": inner}
    if name not in SPARK_TYPES:
        raise UsageError(f'"schema" has the unknown type {name} at {where}.')
    return SPARK_TYPES[name]


def _one(kinds: list[Any], where: str) -> Any:
    if not kinds or any(kind != kinds[0] for kind in kinds):
        raise UsageError(f'"schema" must give {where} exactly one type besides null, as a column has.')
    return kinds[0]
