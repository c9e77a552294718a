"""Decides how each next token is chosen. It checks the arguments of `generate`, and applies them to one sequence."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from sparkhf.compat import quiet_transformers
from sparkhf.errors import UsageError, first_line
from sparkhf.tasks.generation.arguments import (
    BEAM_ARGUMENTS,
    LOGITS_PROCESSOR_ARGUMENTS,
    SPECIAL_TOKEN_ARGUMENTS,
    check_argument_names,
    drop_neutral_arguments,
    read_saved_arguments,
)
from sparkhf.tasks.generation.constraints import Choices, Grammar
from sparkhf.tasks.generation.detokenizer import Detokenizer
from sparkhf.tasks.generation.sampling import DEFAULT_SAMPLING_ARGUMENTS, WARPERS, Sampler
from sparkhf.tasks.parts import ModelParts

if TYPE_CHECKING:
    from torch import Tensor

DEFAULT_MAX_NEW_TOKENS = 256


@dataclass(frozen=True)
class Prompt:
    """The model input of a generation task: a prompt's token ids, and what to generate for it."""

    ids: list[int]
    max_new_tokens: int
    seeds: tuple[int, ...] = ()  # This holds a seed for each sequence to sample, and is empty without sampling.
    nbytes: ClassVar[int] = 0

    @property
    def size(self) -> int:
        return len(self.ids)


class Decoding:
    """The decoding strategy of a generation task: the model's saved arguments for `generate`, overridden by the user's.

    The constructor raises UsageError for an argument that is unknown, is invalid or would have no effect.

    Args:
        requested: The arguments that the user gave, or that were saved when sparkhf trained the model.
        num_generations: How many sequences to generate for each prompt, if the user said so.

    Attributes:
        count: How many sequences are generated for each prompt.
        num_beams: The number of beams.
        samples: Whether tokens are sampled.
        sampler: What samples them.
        stop_strings: The stop strings.
        max_new_tokens: The limit on the new tokens, if there is one.
        max_total_tokens: The limit that `generate` calls "max_length", which counts a decoder-only model's prompt too.
        sampling_arguments: The value of each sampling argument, such as "temperature", or None where it has none.
        arguments: The remaining arguments for `generate`, including the ids of the special tokens.
        start: The token with which an encoder-decoder's decoder starts.
        constraint: What restricts the generated text, if anything does. The task sets it.
        detokenize: What turns the generated tokens into text.
    """

    constraint: Choices | Grammar | None = None

    def __init__(self, parts: ModelParts, requested: Mapping[str, Any], num_generations: int | None) -> None:
        check_argument_names(requested)
        self.detokenize = Detokenizer(parts)
        self.is_decoder_only = not parts.config.is_encoder_decoder
        # Each argument that becomes an attribute is popped, and the rest end up in `self.arguments`.
        arguments = drop_neutral_arguments({**read_saved_arguments(parts), **requested})

        self.default_count = arguments.pop("num_return_sequences", 1)
        self.count = num_generations or self.default_count
        self.num_beams = arguments.pop("num_beams", 1)
        implies_sampling = self._needs_sampling and "do_sample" not in requested
        self.samples = bool(arguments.pop("do_sample", False)) or implies_sampling
        self._check_combinations(requested)
        self.stop_strings = _parse_stop_strings(arguments.pop("stop_strings", []))

        self.max_new_tokens = arguments.pop("max_new_tokens", None)
        self.max_total_tokens = arguments.pop("max_length", None)
        self.is_max_length_requested = "max_length" in requested
        if self.is_max_length_requested and "max_new_tokens" not in requested:
            self.max_new_tokens = None
        elif self.is_decoder_only:
            # A model's saved "max_length" would leave a long prompt no answer.
            self.max_total_tokens = None
        _check_positive_integer("max_new_tokens", self.max_new_tokens)
        _check_positive_integer("max_length", self.max_total_tokens)
        _check_positive_integer("num_beams", self.num_beams)

        self.sampling_arguments = {name: arguments.pop(name, DEFAULT_SAMPLING_ARGUMENTS.get(name)) for name in WARPERS}
        if self.num_beams == 1:
            for name in BEAM_ARGUMENTS:
                arguments.pop(name, None)
        self.arguments = arguments
        eos_token_id = arguments.get("eos_token_id", [])
        self.eos_token_ids: list[int] = [eos_token_id] if isinstance(eos_token_id, int) else list(eos_token_id)
        self.start: Any = arguments.get("decoder_start_token_id", arguments.get("bos_token_id"))
        self._validate_with_transformers()

    def argument_defaults(self, parts: ModelParts, trained: Mapping[str, Any]) -> dict[str, Any]:
        """Returns what the commonest arguments are when the user leaves them out. `trained` was saved by training."""
        saved = {**read_saved_arguments(parts), **trained}
        defaults = {
            "num_beams": saved.get("num_beams") or 1,
            "do_sample": bool(saved.get("do_sample")) or self._needs_sampling,
        }
        # Beside a "max_length", spelling out "max_new_tokens" decides which of the two counts.
        if self.max_total_tokens is None and not self.is_max_length_requested:
            defaults["max_new_tokens"] = saved.get("max_new_tokens") or DEFAULT_MAX_NEW_TOKENS
        return defaults

    @property
    def _needs_sampling(self) -> bool:
        """Whether several sequences are wanted from one beam, which only sampling can give."""
        return self.count > 1 and self.num_beams == 1

    def _check_combinations(self, requested: Mapping[str, Any]) -> None:
        """Raises UsageError for arguments that do not fit the others, which `generate` would pass over in silence."""
        sampling_names = requested.keys() & WARPERS
        if sampling_names and not self.samples and "do_sample" not in requested:
            name = sampling_names.pop()
            raise UsageError(f'"{name}" has no effect without sampling. Add "do_sample: true" to "generation".')
        beam_names = requested.keys() & BEAM_ARGUMENTS
        if beam_names and self.num_beams == 1 and "num_beams" not in requested:
            name = beam_names.pop()
            raise UsageError(f'"{name}" has no effect with one beam. Add "num_beams" to "generation".')
        if isinstance(self.num_beams, int) and self.count > self.num_beams and not self.samples:
            raise UsageError(f'{self.count} texts for a prompt need "do_sample", or at least as many "num_beams".')

    def _validate_with_transformers(self) -> None:
        """Builds the warpers, a config and the logits processors, and raises UsageError if one refuses its value."""
        from transformers import GenerationConfig

        try:
            with quiet_transformers(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                GenerationConfig(**self.arguments, num_beams=self.num_beams)
            self.sampler = Sampler(self.sampling_arguments if self.samples else dict.fromkeys(WARPERS))
            self.build_logits_processors(Prompt([0], max_new_tokens=1), "cpu")
        except (ValueError, TypeError) as error:
            raise UsageError(f'"generation" has a value that generate refuses: {first_line(error)}') from error

    @property
    def transformers_only_arguments(self) -> list[str]:
        """The names of the arguments in use that only transformers' `generate` can apply."""
        names = sorted(self.arguments.keys() - {*LOGITS_PROCESSOR_ARGUMENTS, *SPECIAL_TOKEN_ARGUMENTS})
        return ["num_beams", *names] if self.num_beams > 1 else names

    @property
    def is_greedy(self) -> bool:
        """Whether each token is simply the likeliest, with no logits processor or constraint to apply."""
        if self.samples or self.constraint or self.num_beams > 1:
            return False
        return self.arguments.keys() <= set(SPECIAL_TOKEN_ARGUMENTS)

    @property
    def expected_new_tokens(self) -> int:
        """How many new tokens to allow for, as long as the prompt's length is not known."""
        if self.max_new_tokens:
            return self.max_new_tokens
        if self.max_total_tokens and self.max_total_tokens > 1:
            return self.max_total_tokens - 1
        return DEFAULT_MAX_NEW_TOKENS

    def max_new_tokens_for(self, prompt_tokens: int) -> int:
        """Returns how many new tokens the arguments allow after a prompt of that length. It can be 0 or less."""
        if self.max_new_tokens is None and self.max_total_tokens and self.is_decoder_only:
            return self.max_total_tokens - prompt_tokens
        return self.expected_new_tokens

    def decoder_input_ids(self, prompt: Prompt) -> list[int]:
        """Returns the tokens that the decoder has read when it chooses the first new token."""
        return prompt.ids if self.is_decoder_only else [self.start]

    def build_logits_processors(self, prompt: Prompt, device: Any) -> list[Callable[[Tensor, Tensor], Tensor]]:
        """Returns the logits processors that `generate` would set up for this prompt alone, in its order."""
        import torch
        import transformers

        arguments = self.arguments
        prompt_length = len(self.decoder_input_ids(prompt))
        eos_token_ids = torch.tensor(self.eos_token_ids, device=device)
        min_length = arguments.get("min_length")
        if "min_new_tokens" in arguments:
            min_length = prompt_length + arguments["min_new_tokens"]

        processors: list[Callable[[Any, Any], Tensor]] = []
        if "repetition_penalty" in arguments:
            processors.append(transformers.RepetitionPenaltyLogitsProcessor(float(arguments["repetition_penalty"])))
        if "no_repeat_ngram_size" in arguments:
            processors.append(transformers.NoRepeatNGramLogitsProcessor(arguments["no_repeat_ngram_size"]))
        if "bad_words_ids" in arguments:
            bad_words_ids = arguments["bad_words_ids"]
            processors.append(transformers.NoBadWordsLogitsProcessor(bad_words_ids, self.eos_token_ids or None))
        if min_length is not None and self.eos_token_ids:
            processors.append(transformers.MinLengthLogitsProcessor(min_length, eos_token_ids))
        if "forced_bos_token_id" in arguments:
            processors.append(transformers.ForcedBOSTokenLogitsProcessor(arguments["forced_bos_token_id"]))
        if "forced_eos_token_id" in arguments:
            max_length = prompt_length + prompt.max_new_tokens
            forced_ids = torch.tensor(arguments["forced_eos_token_id"], device=device).reshape(-1)
            processors.append(transformers.ForcedEOSTokenLogitsProcessor(max_length, forced_ids))
        if "suppress_tokens" in arguments:
            # Its constructor takes no device in transformers 4.41.
            suppression = transformers.SuppressTokensLogitsProcessor(arguments["suppress_tokens"])
            suppression.suppress_tokens = torch.tensor(arguments["suppress_tokens"], device=device)
            processors.append(suppression)
        return processors

    def has_stopped(self, ids: Sequence[int]) -> bool:
        """Returns whether the last token completes a stop string."""
        if not self.stop_strings:
            return False
        # A token holds at least one byte, so no stop string reaches further back than this.
        tail_tokens = max(len(stop.encode()) for stop in self.stop_strings) + 1
        tail = self.detokenize(ids[-tail_tokens:])
        return any(stop in tail for stop in self.stop_strings)


def restrict_logits(scores: Tensor, allowed: Sequence[int] | np.ndarray) -> Tensor:
    """Returns logits of the shape (1, vocabulary) in which all tokens but the `allowed` ones are ruled out.

    The allowed tokens get finite logits, since a constraint outranks a logits processor that would leave it no token.
    """
    import torch

    token_ids = torch.as_tensor(np.asarray(allowed), device=scores.device)
    return torch.full_like(scores, -torch.inf).index_copy_(1, token_ids, scores[:, token_ids].clamp(min=-1e8))


def _parse_stop_strings(stop_strings: Any) -> list[str]:
    """Returns one stop string, or several, as a list. Raises UsageError unless each is text that is not empty."""
    stops = [stop_strings] if isinstance(stop_strings, str) else list(stop_strings)
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise UsageError('"stop_strings" must be text, and none may be empty.')
    return stops


def _check_positive_integer(name: str, value: Any) -> None:
    """Raises UsageError unless the argument is None or an integer above 0. A bool does not count as an integer."""
    if value is not None and (type(value) is not int or value < 1):
        raise UsageError(f'"{name}" in "generation" must be a whole number above 0.')
