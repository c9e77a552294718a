"""Tokenizes texts and pairs as sentence-transformers does: after a prompt, or through the tokenizer's chat template."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sparkhf.errors import UsageError
from sparkhf.tasks.base import Encoded, Prepared, Row
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.sentence.config import SentenceConfig
from sparkhf.tasks.text import TextEncoder

# The name in a fingerprint of the fix by which embedders and rerankers apply their chat template.
CHAT_CORRECTION = "chat-template"
# A template that works must put each of these texts into the prompt.
SAMPLE_TEXTS = ("first sample", "second sample")


class PromptedEncoder(TextEncoder):
    """Puts a prompt before each row's first text."""

    def __init__(self, parts: ModelParts, config: SentenceConfig, prompt: str, max_length: int | None) -> None:
        if config.lower_case:
            _enable_lower_casing(parts.tokenizer)
        super().__init__(parts, max_length, config.max_length)
        self.prompt = prompt

    def encode(self, rows: Sequence[Row], windowed: bool, which: int | None = 0) -> list[Prepared]:
        """Returns each row's model inputs. If `windowed`, the text at the index `which` is read in windows."""
        rows = [(self.prompt + first, *others) for first, *others in rows]
        if not windowed:
            return self.cut(rows)
        # Each window of a single text starts with the prompt. In a pair, the prompted text is repeated whole.
        head = len(self.tokenizer.tokenize(self.prompt.rstrip())) if len(rows[0]) == 1 else 0
        return self.windows(rows, which=which, head=head)

    def count_prompt_tokens(self) -> int:
        """Returns the length of the prompt with the special tokens before it. Pooling may leave that many out."""
        if not self.prompt:
            return 0
        (prepared,) = self.cut([(self.prompt,)])
        ids = prepared.model_inputs[0].ids
        ends_with_special_token = ids[-1] in self.tokenizer.all_special_ids
        return len(ids) - 1 if ends_with_special_token else len(ids)


class ChatEncoder(PromptedEncoder):
    """Renders each row with the chat template.

    The prompt is the system message. A text is the user's message, and a pair has the roles "query" and "document".
    """

    adds_special_tokens = False

    def __init__(self, parts: ModelParts, config: SentenceConfig, prompt: str, max_length: int | None) -> None:
        super().__init__(parts, config, prompt, max_length)
        self.template_arguments = dict(config.chat_template_kwargs)
        self.restores_suffix = self.template_arguments.pop("restore_suffix", True)
        self.is_structured = config.message_format == "structured"

    def find_message_format(self, text_count: int, may_change: bool) -> bool:
        """Returns whether the template shows rows of that many texts. If `may_change`, it also tries lists of parts."""
        if self._shows_every_text(text_count):
            return True
        self.is_structured |= may_change
        return self._shows_every_text(text_count)

    def _shows_every_text(self, text_count: int) -> bool:
        texts = SAMPLE_TEXTS[:text_count]
        try:
            rendered = self._render(texts)
        except Exception:  # noqa: BLE001 - A template is a program, and can raise any error.
            return False
        return all(text in rendered for text in texts)

    def encode(self, rows: Sequence[Row], windowed: bool, which: int | None = 0) -> list[Prepared]:
        if not windowed:
            return self._encode_whole(rows)
        return [self._encode_in_windows(row, which) for row in rows]

    def count_prompt_tokens(self) -> int:
        return 0  # sentence-transformers pools all tokens of a template.

    def _encode_whole(self, rows: Sequence[Row]) -> list[Prepared]:
        """Returns one model input for each row. A truncated one still ends with the template's last tokens."""
        prepared_rows = self.cut([(self._render(row),) for row in rows])
        suffix = self._find_suffix(len(rows[0]))[-self.max_length :] if self.restores_suffix else []

        def restore_suffix(sequence: Encoded) -> Encoded:
            return replace(sequence, ids=sequence.ids[: sequence.size - len(suffix)] + suffix)

        return [
            Prepared([restore_suffix(prepared.model_inputs[0])], truncated=True) if prepared.truncated else prepared
            for prepared in prepared_rows
        ]

    def _encode_in_windows(self, row: Row, which: int | None) -> Prepared:
        """Splits one text of the row so that each part fits into the template, and renders the row with each part."""
        if which is None:
            which = row.index(max(row, key=len))

        def with_text(text: str) -> Row:
            return (*row[:which], text, *row[which + 1 :])

        splitter = copy.copy(self)
        # Two tokens are spare, since a part's first and last word may be tokenized differently within the template.
        room = self.max_length - len(self._to_ids(with_text(""))) - 2
        splitter.max_length = max(room, self.max_length // 4, 1)
        windows = splitter.windows([(row[which],)])[0].context
        if len(windows.spans) == 1:
            return self._encode_whole([row])[0]
        parts = [row[which][slice(*windows.trimmed(start, stop - 1))] for start, stop in windows.spans]
        encoded_parts = self._encode_whole([with_text(part) for part in parts])
        truncated = any(part.truncated for part in encoded_parts)
        return Prepared([part.model_inputs[0] for part in encoded_parts], truncated)

    def _find_suffix(self, text_count: int) -> list[int]:
        """Returns the tokens that the template puts after a row's last text, which is what two rows end in alike."""
        short_ids = self._to_ids(("0",) * text_count)
        long_ids = self._to_ids(("1 2 3 4",) * text_count)
        suffix: list[int] = []
        for short_id, long_id in zip(reversed(short_ids), reversed(long_ids), strict=False):
            if short_id != long_id:
                return suffix[::-1]
            suffix.append(short_id)
        return []

    def _to_ids(self, row: Row) -> list[int]:
        return self.tokenizer(self._render(row), add_special_tokens=False, verbose=False)["input_ids"]

    def _render(self, row: Row) -> str:
        roles = ("user",) if len(row) == 1 else ("query", "document")
        turns = [("system", self.prompt)] if self.prompt else []
        turns += zip(roles, row, strict=True)
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self.is_structured else text}
            for role, text in turns
        ]
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **self.template_arguments)


def open_encoder(
    parts: ModelParts, config: SentenceConfig, prompt: str, max_length: int | None, text_count: int
) -> PromptedEncoder:
    """Returns the encoder for rows of `text_count` texts. Raises UsageError if its chat template does not work."""
    has_template = bool(getattr(parts.tokenizer, "chat_template", None))
    if config.chat and not has_template:
        raise UsageError("The model is to read its text through a chat template, and its tokenizer has none.")
    if config.chat is False or not has_template:
        return PromptedEncoder(parts, config, prompt, max_length)
    encoder = ChatEncoder(parts, config, prompt, max_length)
    if encoder.find_message_format(text_count, may_change=config.message_format is None):
        return encoder
    # A classifier that was built on a chat model keeps a template which has no place for pairs, and never used it.
    if text_count == 2 and config.chat is None and "SequenceClassification" in parts.architecture:
        return PromptedEncoder(parts, config, prompt, max_length)
    roles = '"user"' if text_count == 1 else '"query" and "document"'
    with_prompt = ', after a "system" message with the prompt' if prompt else ""
    cure = 'Set "chat" to false to do without it.' if text_count == 1 else 'Name another with "tokenizer".'
    raise UsageError(f"The tokenizer's chat template does not take messages of {roles}{with_prompt}. {cure}")


def list_corrections(encoder: PromptedEncoder, config: SentenceConfig) -> list[str]:
    """Returns the `Task.corrections` of a task that runs a CrossEncoder. Release 0.1.0 ignored each of these parts."""
    applies = {
        CHAT_CORRECTION: isinstance(encoder, ChatEncoder),
        "default-prompt": config.choose_prompt(),
        "lower-case": config.lower_case,
        "sentence-modules": config.modules,
    }
    return [name for name, is_needed in applies.items() if is_needed]


def _enable_lower_casing(tokenizer: Any) -> None:
    """Makes the tokenizer lower-case its input. Lower-casing the text instead would split a "[SEP]" in it."""
    from tokenizers import normalizers

    if not tokenizer.is_fast:
        getattr(tokenizer, "basic_tokenizer", tokenizer).do_lower_case = True
        return
    backend = tokenizer.backend_tokenizer
    existing = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *existing])
