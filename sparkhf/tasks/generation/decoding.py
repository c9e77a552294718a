"""How the next token is chosen: `generate`'s arguments, checked, and applied to one text at a time."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from sparkhf.compat import quiet_transformers
from sparkhf.errors import UsageError, did_you_mean, first_line
from sparkhf.tasks.embedding_config import read_optional_json
from sparkhf.tasks.generation.constraints import Choices, Grammar
from sparkhf.tasks.parts import ModelParts

if TYPE_CHECKING:
    from torch import Tensor

USUAL_NEW_TOKENS = 256
# transformers' classes, in the order in which `generate` applies them, and the value with which each does nothing.
WARPERS = {
    "temperature": ("TemperatureLogitsWarper", 1),
    "top_h": ("TopHLogitsWarper", None),
    "top_k": ("TopKLogitsWarper", 0),
    "top_p": ("TopPLogitsWarper", 1),
    "min_p": ("MinPLogitsWarper", None),
    "typical_p": ("TypicalLogitsWarper", 1),
    "epsilon_cutoff": ("EpsilonLogitsWarper", 0),
    "eta_cutoff": ("EtaLogitsWarper", 0),
}
BEAM_ARGUMENTS = ("length_penalty", "early_stopping")
SPECIAL_TOKEN_ARGUMENTS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
# What `Decoding.rules` applies. `generate` itself takes any argument that is not named in this file.
LOGITS_PROCESSOR_ARGUMENTS = (
    *("repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "min_length", "min_new_tokens"),
    *("forced_bos_token_id", "forced_eos_token_id", "suppress_tokens", "renormalize_logits"),
)
# A model's own values of these change no text.
INCIDENTAL = ("transformers_version", "_from_model_config", "use_cache", "cache_implementation", "num_return_sequences")
NO_FIELD_FOR = (
    "return_dict_in_generate",
    "output_scores",
    "output_logits",
    "output_attentions",
    "output_hidden_states",
)
IDLE = {"repetition_penalty": 1, "num_beam_groups": 1, "encoder_repetition_penalty": 1, "diversity_penalty": 0}
IDLE |= dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length"), 0)


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    max_new_tokens: int  # new tokens
    draws: tuple[int, ...] = ()  # for each text to be sampled, what decides it
    nbytes: ClassVar[int] = 0

    @property
    def size(self) -> int:
        return len(self.ids)


class Decoding:
    constraint: Choices | Grammar | None = None

    def __init__(self, parts: ModelParts, asked: Mapping[str, Any], count: int | None) -> None:
        _check_names(asked)
        self.tokenizer = parts.tokenizer
        self.is_decoder_only = not parts.config.is_encoder_decoder
        given = {**_models_own(parts), **asked}
        given = {name: value for name, value in given.items() if value is not None and IDLE.get(name, ...) != value}
        self.default_count = given.get("num_return_sequences", 1)
        self.count = count or self.default_count
        self.beams = given.pop("num_beams", 1)
        self.samples = bool(given.pop("do_sample", False))
        self.samples |= self.count > 1 and self.beams == 1 and "do_sample" not in asked
        self._check_uses(asked)
        stops = given.pop("stop_strings", [])
        self.stops = [stops] if isinstance(stops, str) else list(stops)
        if not all(isinstance(stop, str) and stop for stop in self.stops):
            raise UsageError('"stop_strings" must be text, and none may be empty.')
        self.most_new = given.pop("max_new_tokens", None)
        self.most_in_all = given.pop("max_length", None)
        self.is_given_max_length = "max_length" in asked
        if self.is_given_max_length and "max_new_tokens" not in asked:
            self.most_new = None
        elif self.is_decoder_only:
            self.most_in_all = None  # a model's own would leave a long prompt no answer
        for name, value in (
            ("max_new_tokens", self.most_new),
            ("max_length", self.most_in_all),
            ("num_beams", self.beams),
        ):
            if value is not None and (type(value) is not int or value < 1):
                raise UsageError(f'"{name}" in "generation" must be a whole number above 0.')
        self.warps = {name: given.pop(name, 50 if name == "top_k" else None) for name in WARPERS}
        unused = ("num_return_sequences", *(BEAM_ARGUMENTS if self.beams == 1 else ()))
        self.arguments = {name: value for name, value in given.items() if name not in unused}
        ends = given.get("eos_token_id", [])
        self.eos_token_ids: list[int] = [ends] if isinstance(ends, int) else list(ends)
        self.start: Any = given.get("decoder_start_token_id", given.get("bos_token_id"))
        self._check_values()

    def argument_defaults(self, parts: ModelParts, trained: Mapping[str, Any]) -> dict[str, Any]:
        """Returns what the commonest arguments are when the user leaves them out. `trained` was saved by training."""
        saved = {**_models_own(parts), **trained}
        must_sample = self.count > 1 and self.beams == 1
        defaults = {"num_beams": saved.get("num_beams") or 1, "do_sample": bool(saved.get("do_sample")) or must_sample}
        # Beside a "max_length", spelling out "max_new_tokens" decides which of the two counts.
        if self.most_in_all is None and not self.is_given_max_length:
            defaults["max_new_tokens"] = saved.get("max_new_tokens") or USUAL_NEW_TOKENS
        return defaults

    def _check_uses(self, asked: Mapping[str, Any]) -> None:
        """`generate` would pass over these in silence."""
        for name in asked.keys() & WARPERS if not (self.samples or "do_sample" in asked) else ():
            raise UsageError(f'"{name}" has no effect without sampling. Add "do_sample: true" to "generation".')
        for name in asked.keys() & BEAM_ARGUMENTS if self.beams == 1 and "num_beams" not in asked else ():
            raise UsageError(f'"{name}" has no effect with one beam. Add "num_beams" to "generation".')
        if isinstance(self.beams, int) and self.count > self.beams and not self.samples:
            raise UsageError(f'{self.count} texts for a prompt need "do_sample", or at least as many "num_beams".')

    def _check_values(self) -> None:
        from transformers import GenerationConfig

        try:
            with quiet_transformers(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                GenerationConfig(**self.arguments, num_beams=self.beams)
            self.warpers = self._warpers() if self.samples else []
            self.rules(Prompt([0], 1), "cpu")
        except (ValueError, TypeError) as error:
            raise UsageError(f'"generation" has a value that generate refuses: {first_line(error)}') from error

    @property
    def transformers_only_arguments(self) -> list[str]:
        return ["num_beams"] * (self.beams > 1) + sorted(
            self.arguments.keys() - {*LOGITS_PROCESSOR_ARGUMENTS, *SPECIAL_TOKEN_ARGUMENTS}
        )

    @property
    def is_greedy(self) -> bool:
        """Whether each token is simply the likeliest."""
        return not (
            self.samples or self.constraint or self.beams > 1 or self.arguments.keys() - set(SPECIAL_TOKEN_ARGUMENTS)
        )

    @property
    def expected_new(self) -> int:
        return self.most_new or (self.most_in_all and self.most_in_all - 1) or USUAL_NEW_TOKENS

    def allowance(self, prompt_tokens: int) -> int:
        """How many new tokens were asked for."""
        if self.most_new is None and self.most_in_all and self.is_decoder_only:
            return self.most_in_all - prompt_tokens
        return self.expected_new

    def before(self, prompt: Prompt) -> list[int]:
        """What the decoder has read when it chooses the first token."""
        return prompt.ids if self.is_decoder_only else [self.start]

    def rules(self, prompt: Prompt, device: Any) -> list[Callable[[Tensor, Tensor], Tensor]]:
        """As `generate` would set them up for this prompt alone."""
        import torch
        import transformers as hf

        get = self.arguments.get
        before = len(self.before(prompt))
        ends = torch.tensor(self.eos_token_ids, device=device)
        least = before + self.arguments["min_new_tokens"] if "min_new_tokens" in self.arguments else get("min_length")
        makers = (
            (get("repetition_penalty"), lambda value: hf.RepetitionPenaltyLogitsProcessor(float(value))),
            (get("no_repeat_ngram_size"), hf.NoRepeatNGramLogitsProcessor),
            (get("bad_words_ids"), lambda words: hf.NoBadWordsLogitsProcessor(words, self.eos_token_ids or None)),
            (least if self.eos_token_ids else None, lambda length: hf.MinLengthLogitsProcessor(length, ends)),
            (get("forced_bos_token_id"), hf.ForcedBOSTokenLogitsProcessor),
            (
                get("forced_eos_token_id"),
                lambda end: hf.ForcedEOSTokenLogitsProcessor(before + prompt.max_new_tokens, end),
            ),
            (get("suppress_tokens"), hf.SuppressTokensLogitsProcessor),
        )
        return [make(value) for value, make in makers if value is not None]

    def _warpers(self) -> list[Callable[[Tensor | None, Tensor], Tensor]]:
        import transformers

        return [
            getattr(transformers, kind)(value if name == "top_k" else float(value))
            for name, (kind, idle) in WARPERS.items()
            if (value := self.warps[name]) not in (None, idle)
        ]

    def sample(self, scores: Tensor, draw: int, step: int) -> int:
        """From one row of logits, by the Gumbel-max trick with noise that is a hash of the draw, step and token.

        So no generator's state depends on the batch. Unlike a point on the cumulative sum, the choice also all but
        never turns on rounding.
        """
        for warper in self.warpers:
            scores = warper(None, scores)
        logits = scores[0].cpu().numpy()
        tokens = np.flatnonzero(logits > -np.inf)
        bits = _scrambled(_scrambled(tokens.astype(np.uint64) + np.uint64(step << 32)) ^ np.uint64(draw))
        uniform = ((bits >> np.uint64(12)) + 0.5) / 2.0**52
        return int(tokens[np.argmax(logits[tokens] - np.log(-np.log(uniform)))]) if len(tokens) else 0

    def text(self, ids: Sequence[int]) -> str:
        exactly = {"clean_up_tokenization_spaces": False} if self.constraint else {}
        return self.tokenizer.decode(list(ids), skip_special_tokens=True, **exactly)

    def has_stopped(self, ids: Sequence[int]) -> bool:
        """Whether the last token completes a stop string. A token holds at least one byte."""
        reach = max(len(stop.encode()) for stop in self.stops) + 1 if self.stops else 0
        return bool(reach) and any(stop in self.text(ids[-reach:]) for stop in self.stops)


def restrict_logits(scores: Tensor, allowed: Sequence[int] | np.ndarray) -> Tensor:
    """One row of logits, with all other tokens ruled out. A constraint outranks a rule that would leave it none."""
    import torch

    places = torch.as_tensor(np.asarray(allowed), device=scores.device)
    return torch.full_like(scores, -torch.inf).index_copy_(1, places, scores[:, places].clamp(min=-1e8))


def _scrambled(x: np.ndarray) -> np.ndarray:
    """SplitMix64's mixing function."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return x ^ (x >> np.uint64(31))


def _known() -> set[str]:
    from transformers import GenerationConfig

    return set(GenerationConfig().to_dict())


def _check_names(asked: Mapping[str, Any]) -> None:
    for name in asked.keys() - _known():
        raise UsageError(f'"generation" has "{name}", which generate does not take.{did_you_mean(name, _known())}')
    for name in filter(asked.get, NO_FIELD_FOR):
        raise UsageError(f'"generation" has "{name}", and the result has no field for that.')


def _models_own(parts: ModelParts) -> dict[str, Any]:
    own = read_optional_json(parts.folder / "generation_config.json")
    if not own:
        own = {
            **read_optional_json(parts.folder / "config.json"),
            **{n: getattr(parts.config, n, None) for n in SPECIAL_TOKEN_ARGUMENTS},
        }
    return {name: own[name] for name in own.keys() & _known() - {*INCIDENTAL, *NO_FIELD_FOR}}
