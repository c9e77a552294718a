"""The base class of the tasks that generate text for a prompt, with a decoder-only or an encoder-decoder model."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sparkhf.compat import takes_language_pair
from sparkhf.errors import RowError, UsageError
from sparkhf.tasks.base import ROW_KEY, Columns, Prepared, Result, Row, Task
from sparkhf.tasks.generation.architectures import can_generate, choose_auto_class, guess_task_name
from sparkhf.tasks.generation.arguments import read_saved_arguments
from sparkhf.tasks.generation.constraints import Choices, Grammar
from sparkhf.tasks.generation.decoding import Decoding, Prompt
from sparkhf.tasks.generation.label_tree import LabelTree
from sparkhf.tasks.generation.languages import (
    find_language_prefix,
    prefix_for_direction,
    set_language_tokens,
    task_specific_params,
)
from sparkhf.tasks.generation.options import PROMPT_OPTIONS, RESULT_FIELDS, GenerationOptions
from sparkhf.tasks.generation.prompts import PromptBuilder
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.schemas import json_schema
from sparkhf.tasks.schemas.result_schema import ResultSchema
from sparkhf.tasks.text import NO_LIMIT, TextEncoder

# The precision "fast" takes a lower precision that moves a token's log-probability by at most this, on average.
TOLERATED_NATS = 0.2
LANGUAGE_OPTIONS = ("src_lang", "tgt_lang")
# These entries of a config hold settings that MLflow logged, and a model that is trained from it keeps them.
LOGGED_ENTRIES = ("sparkhf_prompt_template", "sparkhf_text", "sparkhf_add_special_tokens")
# Training on plain text writes this entry, if the tokenizer drops a text's first space.
CONTINUES_ENTRY = "sparkhf_continues_text"


class GenerationTask(Task):
    """Builds each row's prompt, and turns the generated tokens into its result. The engine does the generating.

    Attributes:
        decoding: How each next token is chosen.
        languages: How a translator is told its languages.
        trained_config: What training writes into the model's config, so that it is prompted as it was taught.
        max_positions: How many positions the model has. In a decoder-only model, prompt and new tokens share them.
        max_length: The longest prompt, in tokens.
        max_training_length: The longest sequence in training and in measuring perplexity, in tokens.
    """

    Options = GenerationOptions
    reads = "logits"
    generates = True
    # A task that has this generates nothing. The backends give it the log-probabilities of its labels instead.
    label_tree: LabelTree | None = None
    deciding_files = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja")

    def __init__(self, parts: ModelParts, options: GenerationOptions, max_length: int | None) -> None:
        config = parts.config
        is_base_seq2seq = parts.architecture.endswith("Model") and config.is_encoder_decoder and not parts.has_processor
        if parts.architecture and not (is_base_seq2seq or can_generate(parts)):
            raise UsageError(f"{self.name} needs a language model for text, and a {parts.architecture} is none.")
        self.tokenizer = parts.tokenizer
        self.special_token_ids = set(self.tokenizer.all_special_ids)
        self.seed = options.seed
        self.is_decoder_only = not config.is_encoder_decoder
        self.auto_class = choose_auto_class(parts)
        self.given_prompt_options = {
            name: getattr(options, name) for name in PROMPT_OPTIONS if getattr(options, name) is not None
        }
        prompt_options = self._default_prompt_options(parts) | self.given_prompt_options
        generate_arguments = {**getattr(config, "sparkhf_generation", {}), **(options.generation or {})}
        self._set_languages(parts, prompt_options, generate_arguments)
        self.decoding = Decoding(parts, generate_arguments | self.languages.generate_arguments, options.num_generations)
        self.samples = self.decoding.samples
        self.repeats = not self.samples or options.seed is not None
        self.uses_tools = bool(prompt_options.get("tools"))
        self.fields = dict(RESULT_FIELDS)
        self.trained_config = {
            "sparkhf_task": self.name,
            "sparkhf_prompt": prompt_options,
            "sparkhf_generation": generate_arguments,
            **{name: getattr(config, name) for name in LOGGED_ENTRIES if hasattr(config, name)},
        }

        # A constraint can change the number of new tokens, on which the longest prompt depends.
        self._set_constraint(options, chat=bool(prompt_options["chat"]), vocab_size=parts.text_config.vocab_size)
        self._set_spacing(parts, chat=bool(prompt_options["chat"]))
        encoder = TextEncoder(parts, max_length)
        self._set_length_limits(parts, max_length)
        encoder.max_length = self.max_length
        encoder.adds_special_tokens = getattr(config, "sparkhf_add_special_tokens", True)
        self.vocab_size = encoder.vocabulary
        self.prompt_builder = PromptBuilder(encoder, self.is_decoder_only, prompt_options, self.texts_around(parts))
        self.corrections = self._list_corrections(parts)
        if names := self.prompt_builder.column_names:
            self.columns = Columns("text", least=len(names), most=len(names), usual=(names,), by_name=True)
        else:
            self.columns = Columns(usual=(("text",), ("prompt",), ("messages",)), takes_messages=True)

    @classmethod
    def recognizes(cls, parts: ModelParts) -> bool:
        return can_generate(parts) and guess_task_name(parts) == cls.name

    @classmethod
    def options_in(cls, name: str, parts: ModelParts) -> dict[str, Any]:
        if not name.startswith("translation_"):
            return {}
        if (prefix := prefix_for_direction(parts, name)) is not None:
            return {"prefix": prefix}
        source, _, target = name.removeprefix("translation_").partition("_to_")
        return {"src_lang": source, "tgt_lang": target}

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        trained_arguments = getattr(parts.config, "sparkhf_generation", {})
        defaults = {
            **self._default_prompt_options(parts),
            "generation": self.decoding.argument_defaults(parts, trained_arguments),
            "num_generations": self.decoding.default_count,
        }
        # The fingerprint would compare a mapping key by key, but the user's replaces the trained one whole.
        defaults.pop("chat_template_kwargs", None)
        if not self.languages.has_effect and not defaults.keys() & LANGUAGE_OPTIONS:
            defaults |= {name: value for name, value in self.given_prompt_options.items() if name in LANGUAGE_OPTIONS}
        if self.languages.prefix:
            del defaults["prefix"]
        return defaults

    def texts_around(self, parts: ModelParts) -> Sequence[str]:
        """Returns the texts that a row's text is put between, before any prefix and chat template."""
        return parts.prompt_template

    def _set_languages(self, parts: ModelParts, prompt_options: dict[str, Any], arguments: dict[str, Any]) -> None:
        """Sets `languages`, and changes the `prompt_options` to fit. `arguments` are those for `generate`."""
        has_language_tokens = takes_language_pair(self.tokenizer)
        if has_language_tokens:
            forced_token = {**read_saved_arguments(parts), **arguments}.get("forced_bos_token_id")
            source, target = map(prompt_options.get, LANGUAGE_OPTIONS)
            self.languages = set_language_tokens(self.tokenizer, source, target, forced_token)
        else:
            # Any other model takes its languages in its prefix if at all, and training saves that prefix.
            source, target = (prompt_options.pop(name, None) for name in LANGUAGE_OPTIONS)
            self.languages = find_language_prefix(parts, source, target, self.given_prompt_options.get("prefix"))
            prompt_options["prefix"] = self.languages.prefix or prompt_options["prefix"]
        self.warnings = self.languages.warnings

    def _set_spacing(self, parts: ModelParts, chat: bool) -> None:
        """Decides whether a text keeps its first space, as it must if it continues its prompt."""
        detokenize = self.decoding.detokenize
        is_constrained = self.decoding.constraint is not None
        detokenize.keeps_exact_spaces = is_constrained
        # A model that sparkhf trained on targets writes them as they were labelled, with no space before them.
        writes_targets = hasattr(parts.config, "sparkhf_task") and not hasattr(parts.config, CONTINUES_ENTRY)
        continues_prompt = self.is_decoder_only and not (chat or is_constrained or writes_targets)
        detokenize.keeps_first_space = continues_prompt and detokenize.drops_first_space()

    def _list_corrections(self, parts: ModelParts) -> list[str]:
        applies = {
            "first-space": self.decoding.detokenize.keeps_first_space,
            "target-language": self.languages.generate_arguments,
            **dict.fromkeys(parts.corrections, self.prompt_builder.chat),
        }
        return [name for name, is_needed in applies.items() if is_needed]

    def _default_prompt_options(self, parts: ModelParts) -> dict[str, Any]:
        """Returns the prompt options that the model was trained with, or else those that its files imply."""
        has_chat_template = bool(getattr(self.tokenizer, "chat_template", None))
        defaults = {"prefix": self._default_prefix(parts), "chat": has_chat_template}
        return defaults | getattr(parts.config, "sparkhf_prompt", {})

    def _default_prefix(self, parts: ModelParts) -> str:
        """Returns the model's prefix for this task. Of several translation directions, the first counts."""
        # transformers' pipeline chooses in the same manner.
        matching = [params for name, params in task_specific_params(parts).items() if name.startswith(self.name)]
        task_prefix = matching[0].get("prefix") if matching else None
        return task_prefix or getattr(parts.config, "prefix", None) or ""

    def _set_length_limits(self, parts: ModelParts, max_length: int | None) -> None:
        """Sets `max_positions`, `max_length` and `max_training_length`, given the user's "max_length" if any."""
        self.max_positions = getattr(parts.text_config, "max_position_embeddings", None) or NO_LIMIT
        model_limit = TextEncoder(parts, None).max_length
        if self.is_decoder_only:
            reserved_for_output = min(self.decoding.expected_new_tokens, self.max_positions // 2)
            default_prompt_limit = min(model_limit, self.max_positions - reserved_for_output)
            # At least one new token must fit.
            hard_prompt_limit = self.max_positions - 1
        else:
            default_prompt_limit = model_limit
            hard_prompt_limit = self.max_positions
        self.max_length = min(max_length, hard_prompt_limit) if max_length else default_prompt_limit
        # A sequence that is learned or scored in one pass needs no room for new tokens.
        self.max_training_length = max_length if max_length and max_length != default_prompt_limit else model_limit

    def _set_constraint(self, options: GenerationOptions, chat: bool, vocab_size: int) -> None:
        """Constrains decoding by the option "choices" or "schema", if one is given. Raises UsageError if it cannot."""
        self.choices: Choices | None = None
        self.schema: ResultSchema | None = None
        if not (options.choices or options.schema):
            return
        if (options.choices and options.schema) or self.decoding.stop_strings:
            raise UsageError('Give only one of "choices", "schema" and "stop_strings".')
        if not self.decoding.eos_token_ids:
            raise UsageError('The model has no end token to close its answer. Set "eos_token_id" in "generation".')
        if options.choices and len(set(options.choices)) < 2:
            raise UsageError('"choices" needs two or more: a list in Python, and as a flag, --choices yes no.')
        # A summarization model's saved minimum would not let a short answer end.
        self.decoding.arguments.pop("min_length", None)
        if options.choices:
            self._constrain_to_choices(options.choices, chat)
        else:
            self._constrain_to_schema(json.loads(str(options.schema)), vocab_size)

    def _constrain_to_choices(self, choices: list[str], chat: bool) -> None:
        # A model that continues plain text may put a space before its answer.
        leading_spaces = ("", " ") if self.is_decoder_only and not chat else ("",)
        self.choices = Choices(
            choices,
            tokenize=lambda choice: [self.tokenize(space + choice) for space in leading_spaces],
            eos_token_ids=self.decoding.eos_token_ids,
        )
        self.decoding.constraint = self.choices
        self.allowed_texts = list(dict.fromkeys(choices))
        # The two extra tokens are a forced start token and the end token.
        self.decoding.max_new_tokens = self.choices.max_tokens + 2

    def _constrain_to_schema(self, schema: Any, vocab_size: int) -> None:
        """Holds the output to a Spark type or a JSON Schema, and adds the result field "value" to hold it."""
        self.schema, enforced = json_schema.read_output_schema(schema)
        self.decoding.constraint = Grammar(enforced, self.tokenizer, vocab_size, self.decoding.eos_token_ids)
        self.fields |= self.schema.fields

    def tokenize(self, text: str) -> list[int]:
        """Returns the text's token ids, without special tokens."""
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def prepare(self, rows: Sequence[Row]) -> Iterator[Prepared | RowError]:
        """Yields one `Prompt` for each row. A last cell that starts with `ROW_KEY` gives the row seeds of its own."""
        for row in rows:
            has_key = isinstance(row[-1], bytes) and row[-1].startswith(ROW_KEY)
            cells = row[:-1] if has_key else row
            row_key = row[-1].removeprefix(ROW_KEY) if has_key else b""
            try:
                ids, truncated = self.prompt_builder.encode(cells)
                yield Prepared([self._make_prompt(ids, row_key)], truncated)
            except RowError as error:
                yield error

    def _make_prompt(self, ids: list[int], row_key: bytes) -> Prompt:
        """Returns the model input for a prompt's tokens. Raises RowError if the model cannot continue them."""
        if max(ids) >= self.vocab_size:
            raise RowError("The text holds a token that was added to the tokenizer but not to the model.")
        used_positions = len(ids) if self.is_decoder_only else 1
        max_new_tokens = min(self.decoding.max_new_tokens_for(len(ids)), self.max_positions - used_positions)
        if max_new_tokens < 1:
            raise RowError('The prompt leaves no room within "max_length" of "generation". Use "max_new_tokens".')
        if not self.samples:
            return Prompt(ids, max_new_tokens)
        entropy = os.urandom(16) if self.seed is None else json.dumps([self.seed, ids]).encode() + row_key
        digests = [hashlib.sha256(b"%d " % number + entropy).digest() for number in range(self.decoding.count)]
        seeds = tuple(int.from_bytes(digest[:8], "big") for digest in digests)
        return Prompt(ids, max_new_tokens, seeds)

    def probe(self, number: int, text: str, other: str) -> Row:
        other_cells = [other] * (self.columns.least - 1)
        return (text, *other_cells)

    def tolerates(self, exact: np.ndarray, rough: np.ndarray) -> bool:
        """Returns whether a lower precision keeps the log-probabilities of given tokens near the exact ones."""
        return bool(np.abs(exact - rough).mean() <= TOLERATED_NATS)

    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        """Returns each row's result. A row's values hold a list of new token ids for each of its sequences."""
        return [
            self._to_result(prepared.model_inputs[0], list(sequences))
            for prepared, sequences in zip(inputs, values, strict=True)
        ]

    def _to_result(self, prompt: Prompt, sequences: list[list[int]]) -> Result:
        """Returns a row's result, in which every field but "texts" describes the first sequence."""
        decoded = [self._decode_sequence(ids, prompt) for ids in sequences]
        first_text, finish_reason = decoded[0]
        result = {
            "text": first_text,
            "texts": [text for text, _ in decoded],
            "finish_reason": finish_reason,
            "input_tokens": prompt.size,
            "output_tokens": len(sequences[0]),
        }
        if self.schema and finish_reason == "stop":
            try:
                result |= self.schema.to_result({"value": json.loads(first_text)})
            except ValueError:
                return {"error": 'The model wrote a value that the types of "schema" cannot hold.'}
        return result

    def _decode_sequence(self, ids: list[int], prompt: Prompt) -> tuple[str, str]:
        """Returns the text of the new tokens, and why they end: "stop", or "length" if they reached their limit."""
        decoding = self.decoding
        has_eos = bool(ids) and ids[-1] in decoding.eos_token_ids
        text_ids = ids[:-1] if has_eos else ids
        if self.choices:
            if text_ids[:1] == [decoding.arguments.get("forced_bos_token_id")]:
                text_ids = text_ids[1:]
            choice = self.choices.choice_by_ids.get(tuple(text_ids), "")
            return choice, "stop" if has_eos else "length"
        text = decoding.detokenize(text_ids, follows_text=not self.special_token_ids.issuperset(prompt.ids))
        if stop_positions := [text.index(stop) for stop in decoding.stop_strings if stop in text]:
            return text[: min(stop_positions)], "stop"
        is_eos_forced = len(ids) == prompt.max_new_tokens and "forced_eos_token_id" in decoding.arguments
        return text, "stop" if has_eos and not is_eos_forced else "length"
