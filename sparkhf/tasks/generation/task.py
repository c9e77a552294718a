"""New text for a prompt, from a decoder or an encoder-decoder: answers, summaries and translations."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparkhf.errors import RowError, UsageError, quote_names
from sparkhf.tasks.base import ROW_KEY, Columns, Prepared, Result, Row, Task, option
from sparkhf.tasks.generation.constraints import Choices, Grammar
from sparkhf.tasks.generation.decoding import Decoding, Prompt
from sparkhf.tasks.generation.prompts import PromptBuilder
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.schemas import json_schema
from sparkhf.tasks.schemas.result_schema import ResultSchema
from sparkhf.tasks.text import NO_LIMIT, TextEncoder

MOST_GENERATIONS = 256
MOST_CHOICES = 10_000
# `fast` takes a precision that moves a token's log-probability by at most this, on average.
TOLERATED_NATS = 0.2
OF_THE_PROMPT = ("prefix", "template", "system", "chat")
TRANSLATORS = ("marian", "m2m_100", "fsmt")


@dataclass(frozen=True)
class GenerationOptions:
    generation: dict[str, Any] | None = option('arguments of transformers\' generate, as in "{max_new_tokens: 50}"')
    num_generations: int | None = option("how many texts for each prompt", gt=0, le=MOST_GENERATIONS)
    seed: int | None = option("makes each row's samples the same in every run")
    prefix: str | None = option("text put before every input; by default the model's own")
    template: str | None = option('a prompt with columns in braces, as in "Put {text} into {language}."')
    system: str | None = option("the system prompt of a chat model")
    chat: bool | None = option("use the tokenizer's chat template; by default if it has one")
    choices: list[str] | None = option("the only texts that the model may give", min_length=1, max_length=MOST_CHOICES)
    schema: str | None = option('what the model must write, as JSON Schema or as in "name string, age int"')


class GenerationTask(Task):
    """What text generation, summarization and translation share."""

    Options = GenerationOptions
    reads = "logits"
    generates = True

    def __init__(self, parts: ModelParts, options: GenerationOptions, max_length: int | None) -> None:
        is_bare = parts.architecture.endswith("Model") and parts.config.is_encoder_decoder and not parts.has_processor
        if parts.architecture and not (is_bare or _can_generate(parts)):
            raise UsageError(f"{self.name} needs a language model for text, and a {parts.architecture} is none.")
        config = parts.config
        self.tokenizer = parts.tokenizer
        self.seed = options.seed
        self.is_decoder_only = not config.is_encoder_decoder
        self.auto_class = "AutoModelForCausalLM" if self.is_decoder_only else "AutoModelForSeq2SeqLM"
        generation = {**getattr(config, "sparkhf_generation", {}), **(options.generation or {})}
        self.decoding = decoding = Decoding(parts, generation, options.num_generations)
        self.samples = decoding.samples
        self.repeats = not decoding.samples or options.seed is not None
        self.fields = {"text": "string", "texts": "array<string>", "finish_reason": "string"}
        self.fields |= {"input_tokens": "int", "output_tokens": "int"}

        prompt = self._default_prompt(parts)
        prompt |= {name: value for name in OF_THE_PROMPT if (value := getattr(options, name)) is not None}
        # What training writes into the config, so that the model is prompted as it was taught.
        self.trained_config = {"sparkhf_task": self.name, "sparkhf_prompt": prompt, "sparkhf_generation": generation}
        self.choices, self.schema = self._constrain(options, bool(prompt["chat"]), config.vocab_size)
        self.context = getattr(config, "max_position_embeddings", None) or NO_LIMIT
        encoder = TextEncoder(parts, max_length)
        whole = TextEncoder(parts, None).max_length
        usual = (
            min(whole, self.context - min(decoding.expected_new, self.context // 2)) if self.is_decoder_only else whole
        )
        # What is learned or judged at once needs no room for new tokens.
        self.window = max_length if max_length and max_length != usual else whole
        encoder.max_length = min(max_length, self.context - self.is_decoder_only) if max_length else usual
        self.prompt_builder = PromptBuilder(encoder, self.is_decoder_only, *map(prompt.get, OF_THE_PROMPT))  # type: ignore[arg-type]
        self.max_length = encoder.max_length
        self.vocabulary = encoder.vocabulary
        names = self.prompt_builder.names
        usual = (("text",), ("prompt",), ("messages",))
        self.columns = (
            Columns("text", len(names), len(names), (names,), by_name=True)
            if names
            else Columns(usual=usual, takes_messages=True)
        )

    @classmethod
    def recognizes(cls, parts: ModelParts) -> bool:
        return _can_generate(parts) and _meant_for(parts) == cls.name

    @classmethod
    def options_in(cls, name: str, parts: ModelParts) -> dict[str, Any]:
        if not name.startswith("translation_"):
            return {}
        if name not in (known := _task_settings(parts)) and any(each.startswith("translation_") for each in known):
            raise UsageError(
                f'The model has no task "{name}". It has {quote_names(known)}; for any other, use "translation" and "prefix".'
            )
        return {"prefix": known[name].get("prefix", "")} if name in known else {}

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        generation = self.decoding.argument_defaults(parts, getattr(parts.config, "sparkhf_generation", {}))
        defaults = {**self._default_prompt(parts), "generation": generation}
        return {**defaults, "num_generations": self.decoding.default_count}

    def _default_prompt(self, parts: ModelParts) -> dict[str, Any]:
        prompt = {"prefix": self._own_prefix(parts), "chat": bool(getattr(self.tokenizer, "chat_template", None))}
        return prompt | getattr(parts.config, "sparkhf_prompt", {})

    def _own_prefix(self, parts: ModelParts) -> str:
        """Of several directions of translation, the first, as in the pipeline."""
        own = next((each for name, each in _task_settings(parts).items() if name.startswith(self.name)), {})
        return own.get("prefix") or getattr(parts.config, "prefix", None) or ""

    def _constrain(
        self, options: GenerationOptions, chat: bool, vocabulary: int
    ) -> tuple[Choices | None, ResultSchema | None]:
        decoding = self.decoding
        if not (options.choices or options.schema):
            return None, None
        if (options.choices and options.schema) or decoding.stops:
            raise UsageError('Give only one of "choices", "schema" and "stop_strings".')
        if not decoding.eos_token_ids:
            raise UsageError('The model has no end token to close its answer. Set "eos_token_id" in "generation".')
        if options.choices and len(set(options.choices)) < 2:
            raise UsageError('"choices" needs two or more: a list in Python, and as a flag, --choices yes no.')
        # A summarizer's own would not let a short answer end.
        decoding.arguments.pop("min_length", None)
        if options.choices:
            leads = ("", " ") if self.is_decoder_only and not chat else ("",)
            decoding.constraint = choices = Choices(
                options.choices, lambda choice: [self.tokenize(lead + choice) for lead in leads], decoding.eos_token_ids
            )
            decoding.most_new = choices.longest + 2
            return choices, None
        given = json.loads(str(options.schema))
        kind = given if json_schema.is_spark_type(given) else json_schema.to_spark(given, given)
        schema = ResultSchema(json.dumps({"type": "struct", "fields": [{"name": "value", "type": kind}]}))
        enforced = json_schema.forbid_extra_properties(json_schema.from_spark(given) if kind is given else given)
        decoding.constraint = Grammar(enforced, self.tokenizer, vocabulary, decoding.eos_token_ids)
        self.fields |= schema.fields
        return None, schema

    def tokenize(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def prepare(self, rows: Sequence[Row]) -> Iterator[Prepared | RowError]:
        for row in rows:
            keyed = isinstance(row[-1], bytes) and row[-1].startswith(ROW_KEY)
            try:
                ids, truncated = self.prompt_builder.encode(row[:-1] if keyed else row)
                yield Prepared([self._prompt(ids, row[-1].removeprefix(ROW_KEY) if keyed else b"")], truncated)
            except RowError as error:
                yield error

    def _prompt(self, ids: list[int], key: bytes) -> Prompt:
        if max(ids) >= self.vocabulary:
            raise RowError("The text holds a token that was added to the tokenizer but not to the model.")
        most = min(self.decoding.allowance(len(ids)), self.context - (len(ids) if self.is_decoder_only else 1))
        if most < 1:
            raise RowError('The prompt leaves no room within "max_length" of "generation". Use "max_new_tokens".')
        if not self.samples:
            return Prompt(ids, most)
        source = os.urandom(16) if self.seed is None else json.dumps([self.seed, ids]).encode() + key
        digests = (hashlib.sha256(b"%d " % number + source).digest() for number in range(self.decoding.count))
        return Prompt(ids, most, tuple(int.from_bytes(digest[:8], "big") for digest in digests))

    def probe(self, number: int, text: str, other: str) -> Row:
        return (text, *[other] * (self.columns.least - 1))

    def tolerates(self, exact: np.ndarray, rough: np.ndarray) -> bool:
        """Returns whether a lower precision keeps the log-probabilities of given tokens near the exact ones."""
        return bool(np.abs(exact - rough).mean() <= TOLERATED_NATS)

    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        """An input's values are a list of new tokens for each of its texts."""
        return [self._result(one.model_inputs[0], list(lines)) for one, lines in zip(inputs, values, strict=True)]

    def _result(self, prompt: Prompt, generated: list[list[int]]) -> Result:
        texts, reasons = zip(*(self._text(ids, prompt.max_new_tokens) for ids in generated), strict=True)
        result = {"text": texts[0], "texts": list(texts), "finish_reason": reasons[0]}
        result |= {"input_tokens": prompt.size, "output_tokens": len(generated[0])}
        if self.schema and reasons[0] == "stop":
            try:
                result |= self.schema.fill({"value": json.loads(texts[0])})
            except ValueError:
                return {"error": 'The model wrote a value that the types of "schema" cannot hold.'}
        return result

    def _text(self, ids: list[int], most: int) -> tuple[str, str]:
        decoding = self.decoding
        forced = self.decoding.arguments.get("forced_bos_token_id")
        ended = bool(ids) and ids[-1] in decoding.eos_token_ids
        body = ids[: len(ids) - ended]
        if self.choices:
            body = body[1:] if body[:1] == [forced] else body
            return self.choices.named.get(tuple(body), ""), "stop" if ended else "length"
        text = decoding.text(body)
        if places := [place for stop in decoding.stops if (place := text.find(stop)) >= 0]:
            return text[: min(places)], "stop"
        had_to_end = len(ids) == most and "forced_eos_token_id" in decoding.arguments
        return text, "stop" if ended and not had_to_end else "length"


def _can_generate(parts: ModelParts) -> bool:
    ends = ("ForConditionalGeneration", "MTModel") if parts.config.is_encoder_decoder else ("ForCausalLM",)
    return parts.architecture.endswith((*ends, "LMHeadModel")) and not parts.has_processor


def _task_settings(parts: ModelParts) -> dict[str, dict[str, Any]]:
    return getattr(parts.config, "task_specific_params", None) or {}


def _meant_for(parts: ModelParts) -> str:
    if trained := getattr(parts.config, "sparkhf_task", None):
        return trained
    if list(_task_settings(parts)) == ["summarization"] or parts.config.model_type == "pegasus":
        return "summarization"
    return "translation" if parts.config.model_type in TRANSLATORS else "text-generation"
