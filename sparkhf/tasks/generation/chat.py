"""Applies a tokenizer's chat template, with the system prompt, the tools and the template's own arguments."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from sparkhf.errors import RowError, UsageError, first_line
from sparkhf.tasks.generation.messages import Message, map_strings

# The text on either side of this Unicode noncharacter is tokenized separately, so no token can span it.
TOKEN_BREAK = "\ufdd0"
# These are arguments of `apply_chat_template` itself, and never reach the template as they are.
RESERVED_ARGUMENTS = {
    *("conversation", "messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("tokenize", "padding", "truncation", "max_length", "return_tensors", "return_dict", "tokenizer_kwargs"),
}


class ChatTemplate:
    """Turns a conversation into token ids. The constructor raises UsageError for an argument that the template ignores.

    Args:
        system: The system prompt, for a conversation that brings none.
        tools: The JSON Schemas of the functions that the model may call.
        arguments: Further variables for the template, such as "enable_thinking".
    """

    def __init__(
        self, tokenizer: Any, system: str | None, tools: Sequence[Any] | None, arguments: Mapping[str, Any] | None
    ) -> None:
        self.tokenizer = tokenizer
        self.system = system
        self.arguments = dict(arguments or {})
        if reserved_names := sorted(self.arguments.keys() & RESERVED_ARGUMENTS):
            raise UsageError(f'"chat_template_kwargs" cannot set "{reserved_names[0]}", which sparkhf sets itself.')
        if tools:
            self.arguments["tools"] = list(tools)
        source = tokenizer.chat_template
        if isinstance(source, dict):
            # Older versions of transformers do not choose the template for tools by themselves.
            source = source.get("tool_use" if tools and "tool_use" in source else "default")
        if not source:
            raise UsageError('The tokenizer has several chat templates, and none of them is named "default".')
        self.source = source
        for name in self.arguments:
            if not re.search(rf"\b{re.escape(name)}\b", source):
                raise UsageError(f'The model\'s chat template makes no use of "{name}". Leave it out.')
        self.special_token_start = _compile_special_token_start(tokenizer)

    def tokenize(self, messages: Sequence[Message]) -> list[int]:
        """Returns the conversation's token ids, up to where the assistant's answer starts."""
        from jinja2 import TemplateError

        if self.system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system}, *messages]
        conversation = map_strings(list(messages), self._escape_special_tokens)
        try:
            text = self.tokenizer.apply_chat_template(
                conversation, chat_template=self.source, tokenize=False, add_generation_prompt=True, **self.arguments
            )
        except (TemplateError, TypeError) as error:
            raise RowError(f"The model's chat template refuses the roles or a field: {first_line(error)}.") from None
        segments = self.tokenizer(text.split(TOKEN_BREAK), add_special_tokens=False, verbose=False)["input_ids"]
        return [token for segment in segments for token in segment]

    def _escape_special_tokens(self, text: str) -> str:
        """Puts a `TOKEN_BREAK` into each special token that the text spells, so that it is tokenized as plain text.

        A row that spells the chat template's special tokens must not end its turn, or open a system message.
        """
        return self.special_token_start.sub(lambda match: match[0] + TOKEN_BREAK, text)


def _compile_special_token_start(tokenizer: Any) -> re.Pattern[str]:
    """Returns a pattern that matches the first character of each special token that has more than one."""
    special_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    alternatives = [f"(?={re.escape(token)})." for token in special_tokens if len(token) > 1]
    never_matches = "(?!)"
    return re.compile("|".join(alternatives) or never_matches)
