"""Reads the parts of a completion that several tasks need."""

import json

from sparkhf.errors import RowError
from sparkhf.tasks.remote.base import Json


def read_text(choice: Json) -> str:
    """Returns the text of one of a reply's "choices", or its tool calls as JSON. Raises RowError if it is withheld."""
    message = choice.get("message") or {"content": choice["text"]}
    if choice.get("finish_reason") == "content_filter" or message.get("refusal"):
        raise RowError("The server or the model refused the row for its content.")
    if tool_calls := message.get("tool_calls"):
        return json.dumps([call["function"] for call in tool_calls], ensure_ascii=False)
    content = message.get("content")
    if isinstance(content, list):
        # Some servers give a model's reasoning and its answer as separate parts.
        content = "".join(part["text"] for part in content if part.get("type") == "text")
    if not content and choice.get("finish_reason") == "length":
        raise RowError('The reply has no text, since reasoning took all of its tokens. Raise "max_new_tokens".')
    text = content or ""
    text.encode()  # This refuses what is no string, and half of a surrogate pair, which no table can hold.
    return text


def read_usage(reply: Json) -> tuple[int, int] | None:
    """Returns the tokens in and out that a reply reports, or None if it reports none."""
    usage = reply.get("usage")
    if not isinstance(usage, dict) or not isinstance(usage.get("prompt_tokens"), int):
        return None
    return usage["prompt_tokens"], int(usage.get("completion_tokens") or 0)
