"""Speeds up the `generate` of transformers' Whisper on a CPU, and leaves its transcripts as they are.

transformers still builds the prompt, applies its logits processors and stopping criteria, and moves through long audio.
The encoder is replaced by `WhisperEncoder`, and both language detection and greedy search use `WhisperDecoder`.
"""

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import Tensor
from transformers import SuppressTokensAtBeginLogitsProcessor, SuppressTokensLogitsProcessor

from sparkhf.engine.generation.whisper_decoder import WhisperDecoder
from sparkhf.engine.generation.whisper_encoder import WhisperEncoder

# From this version on, `generate` takes a function in place of its decoding loop, as `custom_generate`.
CUSTOM_LOOP_VERSION = Version("4.56")
# These settings of `generate` act only through the prompt, the logits processors or the stopping criteria, or not at
# all. With any other, such as a threshold for falling back to sampling, transformers' own loop decodes.
GREEDY_SETTINGS = frozenset(
    {
        "_from_model_config",
        "alignment_heads",
        "bad_words_ids",
        "begin_suppress_tokens",
        "bos_token_id",
        "decoder_start_token_id",
        "eos_token_id",
        "forced_decoder_ids",
        "is_multilingual",
        "lang_to_id",
        "language",
        "max_initial_timestamp_index",
        "max_length",
        "max_new_tokens",
        "min_length",
        "min_new_tokens",
        "no_repeat_ngram_size",
        "no_timestamps_token_id",
        "pad_token_id",
        "prev_sot_token_id",
        "repetition_penalty",
        "return_timestamps",
        "sequence_bias",
        "suppress_tokens",
        "task",
        "task_to_id",
        "transformers_version",
        "use_cache",
    }
)
# At these values, other settings leave the search greedy too.
GREEDY_VALUES = {"num_beams": 1, "num_return_sequences": 1, "temperature": 0}


def is_plain_greedy(model: Any, arguments: Mapping[str, Any]) -> bool:
    """Returns whether the model's saved settings and the `arguments` of its `generate` ask for greedy search alone."""
    settings = {**model.generation_config.to_diff_dict(), **arguments}
    return all(
        name in GREEDY_SETTINGS or value is None or value is False or value == GREEDY_VALUES.get(name)
        for name, value in settings.items()
    )


class AcceleratedWhisper:
    """Stands in for a Whisper model where only its `generate` is called.

    Args:
        model: A `WhisperForConditionalGeneration` on the CPU. Its methods are replaced, so it must not be shared.
        searches_greedily: Whether `is_plain_greedy` holds for the arguments that `generate` will get.
    """

    def __init__(self, model: Any, searches_greedily: bool) -> None:
        self.model = model
        self.device = model.device
        self.dtype = model.dtype
        self.generation_config = model.generation_config
        self.has_own_loop = searches_greedily and Version(transformers.__version__) >= CUSTOM_LOOP_VERSION
        self.encoder = WhisperEncoder(model.model.encoder)
        model.model.encoder.forward = self.encoder.forward
        model.detect_language = self._detect_language

    def generate(self, **arguments: Any) -> Any:
        """Returns what the model's own `generate` would."""
        if self.has_own_loop:
            arguments["custom_generate"] = _search_greedily
        try:
            return self.model.generate(**arguments)
        finally:
            self.encoder.states_by_clip.clear()

    def _detect_language(
        self, input_features: Tensor, generation_config: Any, num_segment_frames: int, **_: Any
    ) -> Tensor:
        """Returns the id of the language token that is likeliest to start each recording's transcript."""
        encoder_states = self.encoder.forward(input_features[:, :, :num_segment_frames]).last_hidden_state
        start_ids = torch.full((len(encoder_states), 1), generation_config.decoder_start_token_id)
        logits = WhisperDecoder(self.model, encoder_states, max_tokens=1).next_logits(start_ids)
        language_ids = torch.tensor(sorted(generation_config.lang_to_id.values()))
        return language_ids[logits[:, language_ids].argmax(dim=1)]


def _search_greedily(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> Tensor:
    """Returns the prompts, each followed by its generated tokens and by padding. It is `generate`'s decoding loop."""
    decoder = WhisperDecoder(model, model_kwargs["encoder_outputs"][0], max_tokens=model.config.max_target_positions)
    new_ids = input_ids
    while len(decoder.clips):
        slot_logits = decoder.next_logits(new_ids[decoder.clips])
        # A logits processor may keep state for each row, so it is given the whole batch, in its first order.
        logits = slot_logits.new_zeros(len(input_ids), slot_logits.shape[1])
        logits[decoder.clips] = slot_logits
        scores = _process_logits(logits_processor, input_ids, logits)
        new_ids = torch.full((len(input_ids), 1), generation_config.pad_token_id)
        # numpy's argmax is vectorized, and torch's is not.
        new_ids[decoder.clips, 0] = torch.from_numpy(scores.numpy().argmax(axis=1))[decoder.clips]
        input_ids = torch.cat([input_ids, new_ids], dim=1)
        is_finished = stopping_criteria(input_ids, None)[decoder.clips]
        if is_finished.any():
            decoder.drop(is_finished)
    return input_ids


def _process_logits(processors: Any, input_ids: Tensor, logits: Tensor) -> Tensor:
    """Applies the logits processors in their order, and may change `logits` in place.

    The two that suppress tokens would search the whole vocabulary for those tokens at every step.
    """
    for processor in processors:
        if type(processor) is SuppressTokensLogitsProcessor:
            suppressed_ids = processor.suppress_tokens
            is_in_vocabulary = (suppressed_ids >= 0) & (suppressed_ids < logits.shape[1])
            logits[:, suppressed_ids[is_in_vocabulary].long()] = -torch.inf
        elif type(processor) is not SuppressTokensAtBeginLogitsProcessor or input_ids.shape[1] == processor.begin_index:
            logits = processor(input_ids, logits)
    return logits
