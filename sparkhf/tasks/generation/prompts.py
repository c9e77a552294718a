"""Builds a tokenized prompt from a row, with the template, the prefix and the chat template, and cuts it to fit."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sparkhf.errors import RowError, UsageError
from sparkhf.tasks.base import Row
from sparkhf.tasks.generation.chat import ChatTemplate
from sparkhf.tasks.generation.messages import Message, is_conversation, list_texts, read_messages, with_texts
from sparkhf.tasks.inputs.template import PLACEHOLDER, template_columns
from sparkhf.tasks.text import CHARACTERS_PER_TOKEN, TextEncoder, as_text

# A text is cut between words only if there is a space within this many characters of the limit.
MAX_WORD_CHARACTERS = 30
# These options go to the chat template.
CHAT_OPTIONS = ("system", "tools", "chat_template_kwargs")


class PromptBuilder:
    """Turns a row's texts, or its conversation, into a prompt of at most `encoder.max_length` tokens.

    The constructor raises UsageError if the options do not suit the model, or leave no room for a row's text.

    Args:
        options: The values of "prefix" and "chat", and of "template" and the CHAT_OPTIONS if they are set.
        logged_template: The texts around the row's text, as `ModelParts.prompt_template` gives them.

    Attributes:
        column_names: The columns that the template names, in the order in which they first appear.
        template_tokens: The length of a prompt without any of a row's text.
    """

    def __init__(
        self, encoder: TextEncoder, is_decoder_only: bool, options: Mapping[str, Any], logged_template: Sequence[str]
    ) -> None:
        self.encoder = encoder
        self.tokenizer = encoder.tokenizer
        self.is_decoder_only = is_decoder_only
        self.prefix = options["prefix"]
        self.template = options.get("template")
        self.logged_template = logged_template
        self.chat = options["chat"]
        self.column_names = () if self.template is None else template_columns(self.template)
        has_chat_template = bool(getattr(self.tokenizer, "chat_template", None))
        if self.chat and not has_chat_template:
            raise UsageError('"chat" needs a tokenizer with a chat template, and this one has none.')
        for name in CHAT_OPTIONS:
            if name in options and not self.chat:
                raise UsageError(f'"{name}" is for chat models. For any other, use "prefix" or "template".')
        self.chat_template = (
            ChatTemplate(self.tokenizer, *map(options.get, CHAT_OPTIONS)) if has_chat_template else None
        )
        empty_texts = [""] * max(len(self.column_names), 1)
        try:
            self.template_tokens = len(self._tokenize_texts(empty_texts))
        except RowError as error:
            raise UsageError(f'{error} Try it without "system" or "tools".') from error
        if self.template_tokens >= encoder.max_length:
            raise UsageError(
                f"The prompt takes {self.template_tokens} tokens without a row's text, and there is room for "
                f'{encoder.max_length}. Shorten it, or lower "max_new_tokens".'
            )

    def encode(self, cells: Row) -> tuple[list[int], bool]:
        """Returns the token ids of a row's prompt, and whether any text was left out."""
        if is_conversation(cells[0]):
            return self.encode_conversation(read_messages(cells[0]))
        texts = list(map(as_text, cells))
        is_plain_text = not (self.template or self.chat or any(self.logged_template))
        if is_plain_text and not self.is_decoder_only:
            (prepared,) = self.encoder.cut([(self.prefix + texts[0],)])
            return prepared.model_inputs[0].ids, prepared.truncated
        # A text that the model is to continue keeps its end.
        return self._truncate_to_fit(self._tokenize_texts, texts, keep_end=is_plain_text and not self.prefix)

    def encode_conversation(self, messages: list[Message]) -> tuple[list[int], bool]:
        """Returns the token ids of a conversation, and whether any text was left out.

        A conversation that is too long loses its oldest turns, and only then the ends of the remaining messages. A
        turn starts at a user's message. The system message and the last turn always stay.
        """
        chat_template = self.chat_template
        if chat_template is None or self.template or self.prefix:
            raise UsageError('A column of messages needs a chat model, and takes no "template" or "prefix".')
        system_messages = messages[:1] if messages[0]["role"] == "system" else []
        turn_starts = [index for index, message in enumerate(messages) if message["role"] == "user"]

        def keep_last_turns(count: int) -> list[Message]:
            if count >= len(turn_starts):
                return messages
            return system_messages + messages[turn_starts[-count] :]

        def can_keep(count: int) -> bool:
            return count <= 1 or self._fits(chat_template.tokenize(keep_last_turns(count)))

        total_turns = max(len(turn_starts), 1)
        kept_turns = _find_largest(can_keep, limit=total_turns, guess=8)
        kept_messages = keep_last_turns(kept_turns)

        def tokenize_contents(cut_contents: Sequence[str]) -> list[int]:
            return chat_template.tokenize(with_texts(kept_messages, cut_contents))

        ids, truncated = self._truncate_to_fit(tokenize_contents, list_texts(kept_messages), keep_end=False)
        return ids, truncated or kept_turns < total_turns

    def _fits(self, ids: list[int]) -> bool:
        return len(ids) <= self.encoder.max_length

    def _truncate_to_fit(
        self, tokenize: Callable[[Sequence[str]], list[int]], texts: Sequence[str], keep_end: bool
    ) -> tuple[list[int], bool]:
        """Returns the longest prompt that `tokenize` makes of the texts and that fits, and whether any text was cut.

        All the texts are cut to the same number of characters before they go into the prompt. So the longest ones lose
        the most, and the template around them stays whole.
        """
        ids_by_limit: dict[int, list[int]] = {}

        def fits_when_cut(max_characters: int) -> bool:
            ids_by_limit[max_characters] = tokenize([_cut_text(text, max_characters, keep_end) for text in texts])
            return self._fits(ids_by_limit[max_characters])

        longest = max(map(len, texts), default=0)
        max_characters = _find_largest(
            fits_when_cut, limit=longest, guess=CHARACTERS_PER_TOKEN * self.encoder.max_length
        )
        # The search can end at 0 without having tried it.
        if max_characters not in ids_by_limit and not fits_when_cut(max_characters):
            raise RowError("The conversation has more turns than the model has room for.")
        ids = ids_by_limit[max_characters]
        if not ids:
            # No model takes an empty sequence.
            bos_token_id = self.tokenizer.bos_token_id
            ids = [self.encoder.empty_id if bos_token_id is None else bos_token_id]
        return ids, max_characters < longest

    def _tokenize_texts(self, texts: Sequence[str]) -> list[int]:
        """Returns the token ids of the whole prompt for a row's texts, however long it is."""
        if self.template:
            text_by_column = dict(zip(self.column_names, texts, strict=False))
            body = PLACEHOLDER.sub(lambda match: text_by_column[match[1]], self.template)
        else:
            body = texts[0]
        prompt = self.prefix + body.join(self.logged_template)
        if self.chat and self.chat_template:
            return self.chat_template.tokenize([{"role": "user", "content": prompt}])
        return self.tokenizer(prompt, add_special_tokens=self.encoder.adds_special_tokens, verbose=False)["input_ids"]


def _cut_text(text: str, max_characters: int, keep_end: bool) -> str:
    """Returns at most that many characters of the text's start or end, cut between words if there is a space near."""
    if len(text) <= max_characters:
        return text
    if keep_end:
        # The extra character shows whether the limit falls between words.
        reversed_end = text[: -max_characters - 2 : -1]
        return _cut_text(reversed_end, max_characters, keep_end=False)[::-1]
    last_space = text.rfind(" ", max(max_characters - MAX_WORD_CHARACTERS, 0), max_characters + 1)
    return text[:max_characters] if last_space < 0 else text[:last_space]


def _find_largest(holds: Callable[[int], bool], limit: int, guess: int) -> int:
    """Returns the largest number up to `limit` for which `holds` is true, or 0 if there is none.

    It doubles `guess` and then bisects, so that nothing far past that number is tried.
    """
    low = 0
    high = min(guess, limit)
    while holds(high):
        if high == limit:
            return limit
        low = high
        high = min(2 * high, limit)
    while high - low > 1:
        middle = (low + high) // 2
        if holds(middle):
            low = middle
        else:
            high = middle
    return low
