"""From a row's cells to the tokens that a generating model goes on from: template, prefix, chat, and cutting."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from sparkhf.errors import RowError, UsageError, first_line
from sparkhf.tasks.base import MESSAGES, Row
from sparkhf.tasks.text import CHARACTERS_PER_TOKEN, TextEncoder, as_text

# Any other brace is text, so that a template can show JSON.
PLACEHOLDER = re.compile(r"\{([^\W\d][\w.]*(?: \w+)*)\}")
# One of Unicode's noncharacters. The tokenizer reads what is on either side of it apart.
BREAK = "\ufdd0"
LONGEST_WORD = 30

Message = tuple[str, str]  # role and content


def read_messages(cell: bytes) -> list[Message]:
    turns = [(one.get("role"), one.get("content")) for one in json.loads(as_text(cell.removeprefix(MESSAGES))) if one]
    if not turns or not all(isinstance(part, str) for turn in turns for part in turn):
        raise RowError("The conversation is empty, or a message has no role or no content.")
    return [(role.strip().lower(), content) for role, content in turns]


class PromptBuilder:
    def __init__(
        self, encoder: TextEncoder, continues: bool, prefix: str, template: str | None, system: str | None, chat: bool
    ) -> None:
        """A model that `is_decoder_only` its prompt has no encoder."""
        self.encoder = encoder
        self.tokenizer = encoder.tokenizer
        self.is_decoder_only = continues
        self.prefix = prefix
        self.template = template
        self.system = system
        self.chat = chat
        self.names = tuple(dict.fromkeys(PLACEHOLDER.findall(template or "")))
        if template is not None and not self.names:
            raise UsageError('"template" names no column. Put a name in braces, as in "Is this spam? {text}".')
        if chat and not getattr(self.tokenizer, "chat_template", None):
            raise UsageError('"chat" needs a tokenizer with a chat template, and this one has none.')
        if system is not None and not chat:
            raise UsageError('"system" is for chat models. For any other, use "prefix" or "template".')
        added = (token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special)
        self.marks = re.compile("|".join(f"(?={re.escape(mark)})." for mark in added if len(mark) > 1) or "(?!)")
        try:
            self.template_tokens = least = len(self._of_texts([""] * max(len(self.names), 1)))
        except RowError as error:
            raise UsageError(f'{error} Try it without "system".') from error
        if least >= encoder.max_length:
            raise UsageError(
                f"The prompt takes {least} tokens without a row's text, and there is room for {encoder.max_length}. "
                'Shorten it, or lower "max_new_tokens".'
            )

    def encode(self, cells: Row) -> tuple[list[int], bool]:
        """The tokens, and whether any text was left out."""
        if isinstance(cells[0], bytes) and cells[0].startswith(MESSAGES):
            return self.encode_turns(read_messages(cells[0]))
        texts = list(map(as_text, cells))
        bare = not (self.template or self.chat)
        if bare and not self.is_decoder_only:
            (cut,) = self.encoder.cut([(self.prefix + texts[0],)])
            return cut.model_inputs[0].ids, cut.truncated
        # What is to be continued keeps its end.
        return self._fitted(self._of_texts, texts, keeps_end=bare and not self.prefix)

    def encode_turns(self, turns: list[Message]) -> tuple[list[int], bool]:
        """A conversation that is too long loses its oldest turns, and only then the ends of the others."""
        if not self.chat or self.template or self.prefix:
            raise UsageError('A column of messages needs a chat model, and takes no "template" or "prefix".')
        own = turns[:1] if turns[0][0] == "system" else []
        asked = [at for at, (role, _) in enumerate(turns) if role == "user"]

        def kept(count: int) -> list[Message]:
            return turns if count >= len(asked) else own + turns[asked[-count] :]

        most = max(len(asked), 1)
        count = _greatest(lambda n: n <= 1 or self._fits(self._of_turns(kept(n))), most, guess=8)
        roles, texts = zip(*kept(count), strict=True)
        ids, cut = self._fitted(lambda parts: self._of_turns(list(zip(roles, parts, strict=True))), texts, False)
        return ids, cut or count < most

    def _fits(self, ids: list[int]) -> bool:
        return len(ids) <= self.encoder.max_length

    def _fitted(
        self, build: Callable[[Sequence[str]], list[int]], texts: Sequence[str], keeps_end: bool
    ) -> tuple[list[int], bool]:
        """Texts are cut to one number of characters before they go in, so the longest pay and the frame stays."""
        built: dict[int, list[int]] = {}

        def fits(size: int) -> bool:
            built[size] = build([_cut(text, size, keeps_end) for text in texts])
            return self._fits(built[size])

        longest = max(map(len, texts))
        size = _greatest(fits, longest, guess=CHARACTERS_PER_TOKEN * self.encoder.max_length)
        if size not in built and not fits(size):
            raise RowError("The conversation has more turns than the model has room for.")
        start = self.tokenizer.bos_token_id
        return built[size] or [self.encoder.empty_id if start is None else start], size < longest

    def _of_texts(self, texts: Sequence[str]) -> list[int]:
        values = dict(zip(self.names, texts, strict=False))
        text = self.prefix + (PLACEHOLDER.sub(lambda at: values[at[1]], self.template) if self.template else texts[0])
        return self._of_turns([("user", text)]) if self.chat else self.tokenizer(text, verbose=False)["input_ids"]

    def _of_turns(self, turns: list[Message]) -> list[int]:
        from jinja2 import TemplateError

        if self.system is not None and turns[0][0] != "system":
            turns = [("system", self.system), *turns]
        # A row that spells the template's own marks must not end its turn, or open one of the system's.
        messages = [{"role": self._as_text(role), "content": self._as_text(content)} for role, content in turns]
        try:
            text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except TemplateError as error:
            raise RowError(f"The model's chat template refuses the roles: {first_line(error)}.") from None
        parts = self.tokenizer(text.split(BREAK), add_special_tokens=False, verbose=False)["input_ids"]
        return [token for part in parts for token in part]

    def _as_text(self, text: str) -> str:
        return self.marks.sub(lambda first: first[0] + BREAK, text)


def _cut(text: str, size: int, keeps_end: bool) -> str:
    """Between words, where there is a space near."""
    if len(text) <= size:
        return text
    if keeps_end:
        return _cut(text[: -size - 2 : -1], size, False)[::-1]
    space = text.rfind(" ", max(size - LONGEST_WORD, 0), size + 1)
    return text[: size if space < 0 else space]


def _greatest(holds: Callable[[int], Any], most: int, guess: int) -> int:
    """The greatest number up to `most` for which it holds, or 0. Nothing far past that number is tried."""
    low = 0
    high = min(guess, most)
    while holds(high):
        if high == most:
            return most
        low = high
        high = min(2 * high, most)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low
