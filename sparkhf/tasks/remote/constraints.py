"""Asks a server to keep to "choices" or "schema", and checks that its reply does, since not all servers obey."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from sparkhf.errors import RowError, UsageError, first_line, require
from sparkhf.tasks.base import Result
from sparkhf.tasks.remote.base import Json
from sparkhf.tasks.schemas import json_schema

# The OpenAI API takes only an object as the root of a schema, so any other value is this property of one.
WRAPPER = "answer"
# A server may put this many tokens of JSON, white space and Markdown around a choice.
WRAPPER_TOKENS = 64
# A model that is not held to the choices may put these around one.
DECORATION = " \t\r\n\"'`*."


def _wrap(schema: Json) -> Json:
    """Returns the schema of an object whose one property has this schema. Definitions stay at the root."""
    definitions: Json = {name: schema[name] for name in ("$defs", "definitions") if name in schema}
    value = {name: entry for name, entry in schema.items() if name not in definitions}
    wrapper = {"type": "object", "properties": {WRAPPER: value}, "required": [WRAPPER], "additionalProperties": False}
    return {**wrapper, **definitions}


def _response_format(schema: Json) -> Json:
    return {"type": "json_schema", "json_schema": {"name": WRAPPER, "schema": schema, "strict": _is_strict(schema)}}


def _is_strict(schema: Any) -> bool:
    """Returns whether every object requires all of its properties and allows no others, as strict mode demands."""
    if isinstance(schema, list):
        return all(map(_is_strict, schema))
    if not isinstance(schema, dict):
        return True
    if schema.get("type") == "object":
        requires_all = set(schema.get("required", ())) == set(schema.get("properties", ()))
        if not requires_all or schema.get("additionalProperties") is not False:
            return False
    return all(map(_is_strict, schema.values()))


def _parse_json(text: str) -> Any:
    """Returns the value of a JSON text. Raises ValueError for anything else, such as NaN."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    return json.loads(text, parse_constant=refuse)


class ChoiceFormat:
    """Holds a reply to one of a list of texts.

    Attributes:
        response_format: The field of that name, for a request.
        max_tokens: How many tokens a reply may need.
    """

    def __init__(self, choices: Sequence[str]) -> None:
        self.choices = list(dict.fromkeys(choices))
        self.response_format = _response_format(_wrap({"type": "string", "enum": self.choices}))
        self.max_tokens = WRAPPER_TOKENS + max(len(choice.encode()) for choice in choices)

    def find(self, reply: str) -> str | None:
        """Returns the choice that the reply is, as JSON or as plain text in any letter case; or else None."""
        try:
            text = str(_parse_json(reply)[WRAPPER])
        except (ValueError, TypeError, KeyError):
            text = reply.strip()
        if text in self.choices:
            return text
        bare_text = text.strip(DECORATION).lower()
        matches = [choice for choice in self.choices if choice.strip(DECORATION).lower() == bare_text]
        return matches[0] if len(matches) == 1 else None

    def read(self, reply: str) -> Result:
        """Returns the result's "text". Raises RowError if the reply is none of the choices."""
        choice = self.find(reply)
        if choice is None:
            raise RowError('The reply is none of the "choices". The server may not support "response_format".')
        return {"text": choice}


class SchemaFormat:
    """Holds a reply to a Spark type or a JSON Schema, which is given as parsed JSON.

    Attributes:
        response_format: The field of that name, for a request.
        result_schema: The result's field "value".
    """

    def __init__(self, schema: Any) -> None:
        require("jsonschema", '"schema" for a server', extra="endpoint")
        from jsonschema import Draft202012Validator, SchemaError
        from jsonschema.validators import validator_for

        self.result_schema, enforced = json_schema.read_output_schema(schema)
        self.validator_class = validator_for(enforced, default=Draft202012Validator)
        try:
            self.validator_class.check_schema(enforced)
        except SchemaError as error:
            raise UsageError(f'"schema" is no valid JSON Schema: {first_line(error)}') from None
        self.is_wrapped = enforced.get("type") != "object"
        self.schema = _wrap(enforced) if self.is_wrapped else enforced
        self.response_format = _response_format(self.schema)

    @cached_property
    def validator(self) -> Any:
        from referencing import Registry

        # With a registry of its own, it fetches no "$ref" from the network.
        return self.validator_class(self.schema, registry=Registry())

    def read(self, reply: str) -> Result:
        """Returns the result's "text" and "value". Raises RowError if the reply breaks the schema."""
        try:
            parsed = _parse_json(reply)
        except ValueError:
            raise RowError('The reply is no JSON. The server may not support "response_format".') from None
        if not self.validator.is_valid(parsed):
            raise RowError('The reply does not fit "schema".')
        value = parsed[WRAPPER] if self.is_wrapped else parsed
        try:
            return {"text": json.dumps(value, ensure_ascii=False), **self.result_schema.to_result({"value": value})}
        except (ValueError, OverflowError):
            raise RowError('The model wrote a value that the types of "schema" cannot hold.') from None
