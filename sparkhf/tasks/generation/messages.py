"""Reads a conversation from a cell, and changes the texts in its messages while all else stays as it is.

A message is a dict that goes to the chat template whole, with its tool calls and any other fields.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sparkhf.errors import RowError
from sparkhf.tasks.base import MESSAGE_FIELDS, MESSAGES
from sparkhf.tasks.text import as_text

Message = dict[str, Any]
# A content part of one of these types needs an input that is no text.
MEDIA_PART_TYPES = (
    "image",
    "image_url",
    "input_image",
    "audio",
    "input_audio",
    "audio_url",
    "video",
    "video_url",
    "file",
)


def is_conversation(cell: Any) -> bool:
    return isinstance(cell, bytes) and cell.startswith(MESSAGES)


def read_messages(cell: bytes) -> list[Message]:
    """Returns the conversation in a cell that starts with `MESSAGES`. Raises RowError if it is empty or incomplete."""
    messages = [_read_message(entry) for entry in json.loads(as_text(cell.removeprefix(MESSAGES))) if entry]
    if not messages:
        raise RowError("The conversation is empty, or a message has no role or no content.")
    return messages


def _read_message(entry: Message) -> Message:
    # A struct has every field in every message, and templates test for a field by its presence. So a null field is
    # left out, as transformers 5 does. A null content stays: that is how logs write a turn of only tool calls.
    message: Message = {"role": None, "content": None}
    for name, value in entry.items():
        if value is not None:
            message[name.lower() if name.lower() in MESSAGE_FIELDS else name] = value
    has_other_fields = len(message) > 2
    content = message["content"]
    if not isinstance(message["role"], str) or not (isinstance(content, str | list) or has_other_fields):
        raise RowError("The conversation is empty, or a message has no role or no content.")
    if isinstance(content, list) and any(
        isinstance(part, dict) and part.get("type") in MEDIA_PART_TYPES for part in content
    ):
        raise RowError("A message holds an image, audio or a file, and sparkhf gives a language model only text.")
    message["role"] = message["role"].strip().lower()
    return message


def list_texts(messages: Sequence[Message]) -> list[str]:
    """Returns the texts that may be cut to fit: each content that is a string, and the text of each content part."""
    texts: list[str] = []

    def collect(text: str) -> str:
        texts.append(text)
        return text

    _map_texts(messages, collect)
    return texts


def with_texts(messages: Sequence[Message], texts: Sequence[str]) -> list[Message]:
    """Returns the messages with `texts` in the places of those that `list_texts` gives."""
    remaining: Iterator[str] = iter(texts)
    return _map_texts(messages, lambda _: next(remaining))


def _map_texts(messages: Sequence[Message], change: Callable[[str], str]) -> list[Message]:
    def change_content(content: Any) -> Any:
        if isinstance(content, list):
            return list(map(change_content, content))
        if isinstance(content, dict) and isinstance(content.get("text"), str):
            return {**content, "text": change(content["text"])}
        return change(content) if isinstance(content, str) else content

    return [{**message, "content": change_content(message["content"])} for message in messages]


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Returns a JSON value with every string in it changed, at any depth and among the keys too."""
    if isinstance(value, dict):
        return {change(name): map_strings(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
