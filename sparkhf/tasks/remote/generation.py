"""The task text-generation, through a server's chat completions or its plain completions."""

import hashlib
import json
import secrets
from collections.abc import Sequence
from functools import partial
from typing import Any

from sparkhf.errors import RowError, UsageError
from sparkhf.tasks.base import ROW_KEY, Columns, Result, Row
from sparkhf.tasks.generation.decoding import DEFAULT_MAX_NEW_TOKENS
from sparkhf.tasks.generation.messages import is_conversation, read_messages
from sparkhf.tasks.generation.options import RESULT_FIELDS, GenerationOptions
from sparkhf.tasks.generation.prompts import CHAT_OPTIONS
from sparkhf.tasks.inputs.template import PLACEHOLDER, template_columns
from sparkhf.tasks.objectives.answers import Replies
from sparkhf.tasks.remote.arguments import RequestArguments
from sparkhf.tasks.remote.base import Fallbacks, Json, RemoteTask, Request, Send
from sparkhf.tasks.remote.constraints import ChoiceFormat, SchemaFormat
from sparkhf.tasks.remote.replies import read_text, read_usage
from sparkhf.tasks.text import as_text

# `transformers serve` samples only if this field says so, whatever the temperature. Other servers ignore or refuse it.
TRANSFORMERS_SAMPLING = {"generation_config": '{"do_sample": true}'}
# Every server takes a seed below this, even with a text's number added.
SEED_LIMIT = 2**30


class RemoteGeneration(RemoteTask):
    """Sends a row's prompt or conversation, and gives the fields that text-generation has in the worker."""

    name = "text-generation"
    Options = GenerationOptions
    generates = True
    problem = "replies"
    objective = Replies
    label_reader = "sparkhf.spark.labels.readers.replies:ReplyReader"
    usual_labels = ("completion", "response", "label", "target")

    def __init__(self, options: GenerationOptions) -> None:
        self.refuse_options(options, "src_lang", "tgt_lang")
        self.options = options
        self.is_chat = options.chat is not False
        for name in CHAT_OPTIONS:
            if getattr(options, name) is not None and not self.is_chat:
                raise UsageError(f'"{name}" is for chat models. For any other, use "prefix" or "template".')
        self.format = _choose_format(options)
        self.allowed_texts = list(dict.fromkeys(options.choices or ()))
        self.count = options.num_generations or 1
        self.default_new_tokens = getattr(self.format, "max_tokens", DEFAULT_MAX_NEW_TOKENS)
        self.arguments = RequestArguments(options.generation or {}, self.default_new_tokens, self.count)
        self.samples = self.arguments.samples
        self.repeats = not self.samples or options.seed is not None
        self.uses_tools = bool(options.tools)
        self.fields = dict(RESULT_FIELDS)
        if isinstance(self.format, SchemaFormat):
            self.fields |= self.format.result_schema.fields
        self.column_names = () if options.template is None else template_columns(options.template)
        if names := self.column_names:
            self.columns = Columns(least=len(names), most=len(names), usual=(names,), by_name=True)
        else:
            self.columns = Columns(usual=(("text",), ("prompt",), ("messages",)), takes_messages=True)
        self.fallbacks = self._list_fallbacks()

    def _list_fallbacks(self) -> Fallbacks:
        if not self.samples:
            return Fallbacks({})
        # With "n", a prompt is paid for once for all of its texts.
        several = [{"n": self.count}] if self.count > 1 else []
        return Fallbacks(*({**fields, **extra} for fields in (*several, {}) for extra in (TRANSFORMERS_SAMPLING, {})))

    def option_defaults(self, parts: Any) -> dict[str, Any]:
        generation = {"max_new_tokens": self.default_new_tokens, "do_sample": self.arguments.samples_by_default}
        if not self.samples:
            generation["temperature"] = 0
        return {"prefix": "", "chat": True, "num_generations": 1, "generation": generation}

    def answer(self, rows: Sequence[Row], send: Send) -> list[Result]:
        (row,) = rows
        has_key = isinstance(row[-1], bytes) and row[-1].startswith(ROW_KEY)
        body = self._make_body(row[:-1] if has_key else row)
        seed = self._choose_seed(body, row_key=row[-1] if has_key else b"")
        texts: list[Result] = []
        usages = []
        # A server that ignores "n" gives one text at a time.
        while len(texts) < self.count:
            reply = self.fallbacks.send(send, partial(self._make_request, body, seed, len(texts)))
            first_choice, *other_choices = reply["choices"]
            texts += map(self._read_choice, [first_choice, *other_choices])
            usages.append(read_usage(reply))
        result = {**texts[0], "texts": [each["text"] for each in texts[: self.count]], "truncated": False}
        if known_usages := list(filter(None, usages)):
            result["input_tokens"] = sum(tokens_in for tokens_in, _ in known_usages)
            result["output_tokens"] = sum(tokens_out for _, tokens_out in known_usages)
        return [result]

    def _make_body(self, cells: Row) -> Json:
        options = self.options
        body = dict(self.arguments.fields)
        if self.format:
            body["response_format"] = self.format.response_format
        if not self.is_chat:
            return {**body, "prompt": self._make_prompt(cells)}
        if is_conversation(cells[0]) and not (options.prefix or options.template):
            messages = read_messages(cells[0])
        else:
            messages = [{"role": "user", "content": self._make_prompt(cells)}]
        if options.system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": options.system}, *messages]
        chat_fields = {"tools": options.tools, "chat_template_kwargs": options.chat_template_kwargs}
        return {**body, "messages": messages, **{name: value for name, value in chat_fields.items() if value}}

    def _make_prompt(self, cells: Row) -> str:
        if is_conversation(cells[0]):
            raise UsageError('A column of messages needs a chat model, and takes no "template" or "prefix".')
        texts = list(map(as_text, cells))
        text_by_column = dict(zip(self.column_names, texts, strict=False))
        template = self.options.template
        text = PLACEHOLDER.sub(lambda match: text_by_column[match[1]], template) if template else texts[0]
        return (self.options.prefix or "") + text

    def _choose_seed(self, body: Json, row_key: bytes) -> int | None:
        """Returns a seed that follows from the user's and the row, or None to leave sampling to the server."""
        if not self.samples:
            return None
        if self.options.seed is None:
            # A server with a fixed seed of its own would otherwise give the same text to each request for a row.
            return secrets.randbelow(SEED_LIMIT) if self.count > 1 else None
        entropy = json.dumps([self.options.seed, body.get("messages"), body.get("prompt")]).encode() + row_key
        return int.from_bytes(hashlib.sha256(entropy).digest(), "big") % SEED_LIMIT

    def _make_request(self, body: Json, seed: int | None, done: int, optional_fields: Json) -> Request:
        """Returns the request for a row that has `done` of its texts."""
        fields = {**optional_fields, **body}
        if "n" in fields:
            fields["n"] -= done
        if seed is not None:
            fields["seed"] = seed + done
        path = "chat/completions" if self.is_chat else "completions"
        return Request(path, fields, self.arguments.max_new_tokens * fields.get("n", 1))

    def _read_choice(self, choice: Json) -> Result:
        text = read_text(choice)
        finish_reason = str(choice.get("finish_reason") or "stop")
        if self.format is None:
            return {"text": text, "finish_reason": finish_reason}
        try:
            return {**self.format.read(text), "finish_reason": "stop"}
        except RowError as error:
            if finish_reason == "length":
                raise RowError(f'The reply was cut off at "max_new_tokens". {error}') from None
            raise


def _choose_format(options: GenerationOptions) -> ChoiceFormat | SchemaFormat | None:
    has_stop_strings = bool((options.generation or {}).get("stop_strings"))
    if bool(options.choices) + bool(options.schema) + has_stop_strings > 1:
        raise UsageError('Give only one of "choices", "schema" and "stop_strings".')
    if options.choices:
        if len(set(options.choices)) < 2 or not all(map(str.strip, options.choices)):
            raise UsageError('"choices" needs two or more that are not blank. As a flag, it is --choices yes no.')
        return ChoiceFormat(options.choices)
    return SchemaFormat(json.loads(options.schema)) if options.schema else None
