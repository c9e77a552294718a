"""Tells a translator its source and target language, in whichever way its family takes them."""

import re
from dataclasses import dataclass, field
from typing import Any

from sparkhf.errors import UsageError, did_you_mean, quote_names
from sparkhf.tasks.parts import ModelParts

# Multilingual Marian models, and MADLAD, read the target language from such a token at the start of the text.
TARGET_TOKENS = (">>{}<<", "<2{}>")
# These tokenizers' models start their output with the language. NLLB, M2M-100 and mBART-50 have it second.
LANGUAGE_FIRST_TOKENIZERS = ("MBartTokenizer", "PLBartTokenizer")


@dataclass(frozen=True)
class Languages:
    """How a model is told the languages. With every field at its default, it needs no telling.

    Attributes:
        prefix: The text before each input that names the languages, or None.
        generate_arguments: The arguments of `generate` that force the target language's token.
        sets_source: Whether the tokenizer was given another source language than it was saved with.
        warnings: What the user should know if the languages cannot be set, or checked.
    """

    prefix: str | None = None
    generate_arguments: dict[str, int] = field(default_factory=dict)
    sets_source: bool = False
    warnings: tuple[str, ...] = ()

    @property
    def has_effect(self) -> bool:
        return bool(self.prefix or self.generate_arguments or self.sets_source)


def task_specific_params(parts: ModelParts) -> dict[str, dict[str, Any]]:
    return getattr(parts.config, "task_specific_params", None) or {}


def prefix_for_direction(parts: ModelParts, task_name: str) -> str | None:
    """Returns the prefix that a model such as T5 has for "translation_en_to_de", or None if it lists no directions."""
    params_by_task = task_specific_params(parts)
    if task_name in params_by_task:
        return params_by_task[task_name].get("prefix", "")
    if any(name.startswith("translation_") for name in params_by_task):
        raise UsageError(
            f'The model has no task "{task_name}". It has {quote_names(params_by_task)}; for any other, use '
            '"translation" and "prefix".'
        )
    return None


def find_language_prefix(
    parts: ModelParts, source: str | None, target: str | None, user_prefix: str | None
) -> Languages:
    """Returns how to tell the languages to a model whose tokenizer has no setting for them.

    Raises UsageError if the model is known not to have them.
    """
    if not (source or target):
        return Languages()
    if user_prefix is not None:
        return Languages(
            warnings=('"prefix" takes the place of the languages, so it must name them if the model needs that.',)
        )
    if (prefix := prefix_for_direction(parts, f"translation_{source}_to_{target}")) is not None:
        return Languages(prefix)
    if target and (prefix := _find_target_token(parts.tokenizer, target)):
        return Languages(prefix)
    return _check_fixed_pair(parts, source, target)


def set_language_tokens(tokenizer: Any, source: str | None, target: str | None, forced_token: int | None) -> Languages:
    """Sets the languages of a multilingual translator's tokenizer. Raises UsageError for one that it lacks.

    `forced_token` is the first token that the arguments of `generate` already force, if they force one.
    """
    id_by_code = getattr(tokenizer, "lang_code_to_id", None) or {
        token.strip("_"): token_id
        for token, token_id in tokenizer.get_added_vocab().items()
        if re.fullmatch(r"[a-z]{2,3}_[A-Za-z]{2,4}|__\w+__", token)
    }
    for code in filter(None, (source, target)):
        if code not in id_by_code:
            raise UsageError(
                f'The model has no language "{code}".{did_you_mean(code, id_by_code)} It has {quote_names(id_by_code)}.'
            )
    sets_source = source not in (None, tokenizer.src_lang)
    if sets_source:
        tokenizer.src_lang = source

    starts_with_language = type(tokenizer).__name__.startswith(LANGUAGE_FIRST_TOKENIZERS)
    if not target and (forced_token is not None or starts_with_language):
        return Languages(sets_source=sets_source)
    target = target or tokenizer.tgt_lang
    if target not in id_by_code:
        warning = 'The model writes many languages, and is told none. Set "src_lang" and "tgt_lang".'
        return Languages(sets_source=sets_source, warnings=(warning,))
    tokenizer.tgt_lang = target
    if forced_token == id_by_code[target]:
        return Languages(sets_source=sets_source)
    argument = "decoder_start_token_id" if starts_with_language else "forced_bos_token_id"
    return Languages(generate_arguments={argument: id_by_code[target]}, sets_source=sets_source)


def _find_target_token(tokenizer: Any, target: str) -> str | None:
    """Returns the prefix that names the target language, if the vocabulary has tokens for languages."""
    vocabulary = tokenizer.get_vocab()
    for pattern in TARGET_TOKENS:
        start, end = pattern.split("{}")
        codes = [
            token[len(start) : -len(end)]
            for token in sorted(vocabulary)
            if re.fullmatch(pattern.format(r"[a-z]\w+"), token)
        ]
        if target in codes:
            return f"{pattern.format(target)} "
        if len(codes) > 1:
            raise UsageError(
                f'The model has no language "{target}".{did_you_mean(target, codes)} It has {quote_names(codes)}.'
            )
    return None


def _check_fixed_pair(parts: ModelParts, source: str | None, target: str | None) -> Languages:
    """Holds the languages against those of a model that translates in one direction."""
    tokenizer = parts.tokenizer
    saved_pair = getattr(parts.config, "langs", None) or [
        getattr(tokenizer, f"{side}_lang", None) for side in ("source", "target")
    ]
    requested = [(code, saved) for code, saved in zip((source, target), saved_pair, strict=False) if code]
    # Codes of two letters cannot be compared with those of three, or with the name of a group.
    if any(saved and len(saved) == len(code) and saved.lower() != code.lower() for code, saved in requested):
        raise UsageError(f"The model translates from {saved_pair[0]} to {saved_pair[1]}, and in no other direction.")
    if all(saved and saved.lower() == code.lower() for code, saved in requested):
        return Languages()
    codes = quote_names(code for code, _ in requested)
    return Languages(warnings=(f"The model has no setting for languages, so {codes} can be neither set nor checked.",))
