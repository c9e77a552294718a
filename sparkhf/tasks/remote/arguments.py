"""Translates the option "generation", which has the names of transformers' `generate`, into fields of a request."""

from collections.abc import Mapping
from typing import Any

from sparkhf.errors import UsageError, did_you_mean
from sparkhf.tasks.remote.base import Json

SAMPLING_ARGUMENTS = ("top_p", "top_k", "min_p")
# These are fields of the OpenAI API, and are sent as they are.
API_ARGUMENTS = ("max_completion_tokens", "reasoning_effort", "frequency_penalty", "presence_penalty", "logit_bias")
KNOWN_ARGUMENTS = (
    *("max_new_tokens", "do_sample", "temperature", "stop_strings"),
    *SAMPLING_ARGUMENTS,
    *API_ARGUMENTS,
    "extra_body",
)
# What to write in place of an argument that the nearest known name would mislead about.
HINTS = {
    "max_tokens": ' Here it is "max_new_tokens".',
    "repetition_penalty": ' If your server knows it, give "{extra_body: {repetition_penalty: ...}}".',
}
# sparkhf sets these fields itself, or could not read the reply if they were set.
RESERVED_FIELDS = {"model", "messages", "prompt", "stream", "n", "response_format", "max_tokens"}


class RequestArguments:
    """What "generation" says about each request. The constructor raises UsageError for what no server can follow.

    Args:
        arguments: The value of "generation".
        default_new_tokens: The limit on new tokens if the user gives none.
        count: How many texts are wanted for a prompt.

    Attributes:
        samples: Whether tokens are sampled. Unless the user asks for that, the temperature is 0.
        max_new_tokens: The limit on the tokens of one text.
        fields: The fields for the request's body.
    """

    def __init__(self, arguments: Mapping[str, Any], default_new_tokens: int, count: int = 1) -> None:
        _check_names(arguments)
        limit_name = "max_completion_tokens" if "max_completion_tokens" in arguments else "max_new_tokens"
        self.max_new_tokens = arguments.get(limit_name, default_new_tokens)
        if type(self.max_new_tokens) is not int or self.max_new_tokens < 1:
            raise UsageError(f'"{limit_name}" in "generation" must be a whole number above 0.')
        temperature = arguments.get("temperature")
        self.samples_by_default = bool(temperature) or count > 1
        self.samples = bool(arguments.get("do_sample", self.samples_by_default)) and temperature != 0
        if not self.samples:
            _check_needs_no_sampling(arguments, count)

        fields: Json = {name: arguments.get(name) for name in (*SAMPLING_ARGUMENTS, *API_ARGUMENTS)}
        fields["max_tokens"] = self.max_new_tokens if limit_name == "max_new_tokens" else None
        # A null leaves the temperature to the server, as models that reason demand.
        fields["temperature"] = arguments.get("temperature", None if self.samples else 0)
        stop_strings = arguments.get("stop_strings")
        fields["stop"] = [stop_strings] if isinstance(stop_strings, str) else stop_strings
        given_fields = {name: value for name, value in fields.items() if value is not None}
        self.fields = {**given_fields, **arguments.get("extra_body", {})}


def _check_names(arguments: Mapping[str, Any]) -> None:
    for name in arguments:
        if name not in KNOWN_ARGUMENTS:
            suggestion = HINTS.get(name) or did_you_mean(name, KNOWN_ARGUMENTS)
            raise UsageError(
                f'For a server, "generation" cannot have "{name}".{suggestion} It takes {", ".join(KNOWN_ARGUMENTS)}. '
                "The last holds any other fields that your server knows."
            )
    if "max_new_tokens" in arguments and "max_completion_tokens" in arguments:
        raise UsageError('Give only one of "max_new_tokens" and "max_completion_tokens".')
    extra_body = arguments.get("extra_body", {})
    if not isinstance(extra_body, Mapping):
        raise UsageError('"extra_body" must be a mapping, as in "{repetition_penalty: 1.1}".')
    if reserved := sorted(extra_body.keys() & RESERVED_FIELDS):
        raise UsageError(f'"extra_body" cannot set "{reserved[0]}", which sparkhf sets itself.')


def _check_needs_no_sampling(arguments: Mapping[str, Any], count: int) -> None:
    if count > 1:
        raise UsageError(f'{count} texts for a prompt need "do_sample", and a "temperature" above 0.')
    for name in ("temperature", *SAMPLING_ARGUMENTS):
        if arguments.get(name):
            raise UsageError(f'"{name}" has no effect without sampling. Add "do_sample: true" to "generation".')
