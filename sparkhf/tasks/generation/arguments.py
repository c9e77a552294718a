"""Groups the arguments of transformers' `generate`, checks their names, and reads those that a model has saved."""

from collections.abc import Mapping
from typing import Any

from sparkhf.errors import UsageError, did_you_mean
from sparkhf.tasks.parts import ModelParts

BEAM_ARGUMENTS = ("length_penalty", "early_stopping")
SPECIAL_TOKEN_ARGUMENTS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
# `Decoding.build_logits_processors` applies these. An argument that sparkhf does not apply itself is left to
# transformers' `generate`.
LOGITS_PROCESSOR_ARGUMENTS = (
    "repetition_penalty",
    "no_repeat_ngram_size",
    "bad_words_ids",
    "min_length",
    "min_new_tokens",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "suppress_tokens",
    "renormalize_logits",
)
# A model's saved values of these change no text.
IGNORED_SAVED_ARGUMENTS = (
    "transformers_version",
    "_from_model_config",
    "use_cache",
    "cache_implementation",
    "num_return_sequences",
)
# These change the text, and are missing from some supported version of transformers.
LATER_ARGUMENTS = {"top_h", "token_healing"}
# These ask for outputs that a result has no field for.
EXTRA_OUTPUT_ARGUMENTS = (
    "return_dict_in_generate",
    "output_scores",
    "output_logits",
    "output_attentions",
    "output_hidden_states",
)
# With these values, the arguments have no effect.
NEUTRAL_VALUES = {
    "repetition_penalty": 1,
    "num_beam_groups": 1,
    "encoder_repetition_penalty": 1,
    "diversity_penalty": 0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "min_length": 0,
}


def check_argument_names(arguments: Mapping[str, Any]) -> None:
    """Raises UsageError for an argument that `generate` does not take, or whose output a result cannot hold."""
    known_names = _list_known_names()
    if unknown_names := arguments.keys() - known_names:
        name = unknown_names.pop()
        raise UsageError(f'"generation" has "{name}", which generate does not take.{did_you_mean(name, known_names)}')
    for name in EXTRA_OUTPUT_ARGUMENTS:
        if arguments.get(name):
            raise UsageError(f'"generation" has "{name}", and the result has no field for that.')


def read_saved_arguments(parts: ModelParts) -> dict[str, Any]:
    """Returns the arguments in the model's generation_config.json, or in its config.json if it lacks that file."""
    saved = parts.read_json("generation_config.json")
    if not saved:
        special_tokens = {name: _read_special_token(parts, name) for name in SPECIAL_TOKEN_ARGUMENTS}
        saved = {**parts.read_json("config.json"), **special_tokens}
    known_names = _list_known_names()
    for name in LATER_ARGUMENTS - known_names:
        if saved.get(name):
            raise UsageError(f'The model generates with "{name}", which this transformers lacks. Install a newer one.')
    relevant_names = known_names - {*IGNORED_SAVED_ARGUMENTS, *EXTRA_OUTPUT_ARGUMENTS}
    return {name: saved[name] for name in saved.keys() & relevant_names}


def _read_special_token(parts: ModelParts, name: str) -> Any:
    token_id = getattr(parts.config, name, None)
    return getattr(parts.text_config, name, None) if token_id is None else token_id


def drop_neutral_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments without those that are None or have a value with no effect."""
    return {name: value for name, value in arguments.items() if value is not None and NEUTRAL_VALUES.get(name) != value}


def _list_known_names() -> set[str]:
    from transformers import GenerationConfig

    return set(GenerationConfig().to_dict())
