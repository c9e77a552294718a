"""Translates the arguments of a transformers pipeline, in memory or logged in MLflow, into sparkhf's settings.

No argument is passed over. Each one is translated, is known to leave the results as they are, gets a warning, or is
refused by its name.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from sparkhf.errors import UsageError, quote_names

GENERATION_TASKS = ("text-generation", "text2text-generation", "summarization", "translation")
SPEECH_TASK = "automatic-speech-recognition"
# The task option of sparkhf that each argument becomes.
OPTION_BY_ARGUMENT = {
    "aggregation_strategy": "aggregation",
    "candidate_labels": "labels",
    "handle_impossible_answer": "allow_no_answer",
    "max_answer_len": "max_answer_tokens",
    **{name: name for name in ("hypothesis_template", "multi_label", "threshold")},
    **{name: name for name in ("prefix", "src_lang", "tgt_lang", "tools")},
}
# These arguments hold further ones.
NESTING_ARGUMENTS = ("tokenize_kwargs", "tokenizer_kwargs", "tokenizer_params", "image_processor_kwargs")
# These say how a pipeline runs or what shape its output has, and sparkhf's results have a fixed shape.
HARMLESS_ARGUMENTS = {
    *("batch_size", "num_workers", "device", "device_map", "timeout", "padding", "ignore_warning", "_legacy"),
    *("top_k", "topk", "return_all_scores", "return_tensors", "return_text", "return_type", "return_full_text"),
    *("include_prompt", "pool", "return_overflowing_tokens", "prefix_length"),
}
# These change nothing if they have one of these values.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "truncation": (True, False, "longest_first", "do_not_truncate"),
    "ignore_labels": (["O"],),
    "add_special_tokens": (True,),
    "align_to_words": (True,),
    "is_split_into_words": (False,),
    "continue_final_message": (False,),
    "return_timestamps": (False,),
    "return_language": (False,),
}
# These say how the pipeline cuts a long input into windows, which sparkhf does in a way of its own.
WINDOW_ARGUMENTS = {
    *("stride", "doc_stride", "max_question_len", "chunk_length_s", "stride_length_s", "handle_long_generation"),
}
# These say how generated tokens become text. Each has its value for when it is left out.
TEXT_ARGUMENTS = {"clean_up_tokenization_spaces": False, "skip_special_tokens": True, "collapse_whitespace": False}


@dataclass
class SavedSettings:
    """The settings that come with a pipeline or a logged model.

    Attributes:
        defaults: The values for the user's settings, such as "task" and "max_length", that the user leaves out.
        options: The same for the task's options.
        generation: The arguments of `generate`.
        config_entries: The entries for the model's config.json, for all that no option can say.
        warnings: What the user should know about arguments that sparkhf does not follow to the letter.
    """

    defaults: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    generation: dict[str, Any] = field(default_factory=dict)
    config_entries: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def generates_text(task: str | None) -> bool:
    """Returns whether a pipeline's task, such as "translation_en_to_de", writes text for a prompt."""
    return str(task).partition("_")[0] in GENERATION_TASKS


def translate_arguments(task: str | None, arguments: Mapping[str, Any], subject: str, cure: str) -> SavedSettings:
    """Returns the settings with which sparkhf's task gives the results of a pipeline that has these arguments.

    Raises UsageError for an argument that sparkhf cannot follow. Its message starts with `subject`, and ends in `cure`.
    """
    remaining = _flatten(arguments)
    settings = SavedSettings(defaults={"task": task})
    if generates_text(task) or task == SPEECH_TASK:
        settings.generation = _pop_generate_arguments(remaining)
    if generates_text(task):
        _pop_text_arguments(remaining, settings)
    _pop_options(task, remaining, settings)
    _settle_languages(settings)

    window_arguments = sorted(remaining.keys() & WINDOW_ARGUMENTS)
    if remaining.get("truncation") == "only_first":
        window_arguments.append("truncation")
    if window_arguments:
        settings.warnings.append(
            f"{subject} has {quote_names(window_arguments)}. sparkhf cuts a long input in its own way, so the results "
            "for those may differ from the pipeline's."
        )
    for name in sorted(remaining.keys() - HARMLESS_ARGUMENTS - set(window_arguments)):
        if remaining[name] not in NEUTRAL_VALUES.get(name, ()):
            public_name = "targets" if name == "target_ids" else name
            raise UsageError(f'{subject} has "{public_name}", which {task} lacks. {cure}')
    return settings


def _flatten(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments that are set, with nested ones brought to the top and enums as their values."""
    flat: dict[str, Any] = {}
    for name, value in arguments.items():
        if name in NESTING_ARGUMENTS:
            flat |= _flatten(value or {})
        elif value is not None:
            flat[name] = value.value if isinstance(value, Enum) else value
    return flat


def _pop_generate_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Removes the arguments that the pipeline would hand to `generate`, and returns them."""
    from transformers import GenerationConfig

    generation = {**arguments.pop("generation_config", {}), **arguments.pop("generate_kwargs", {})}
    whisper_names = {"language", "task"}
    for name in arguments.keys() & {*GenerationConfig().to_dict(), *whisper_names}:
        generation[name] = arguments.pop(name)
    if stop_sequence := arguments.pop("stop_sequence", None):
        generation["stop_strings"] = stop_sequence
    return generation


def _pop_text_arguments(arguments: dict[str, Any], settings: SavedSettings) -> None:
    given = {name: arguments.pop(name, default) for name, default in TEXT_ARGUMENTS.items()}
    if changed := {name: value for name, value in given.items() if value != TEXT_ARGUMENTS[name]}:
        settings.config_entries["sparkhf_text"] = changed
    if arguments.pop("add_special_tokens", True) is False:
        settings.config_entries["sparkhf_add_special_tokens"] = False
    if documents := arguments.pop("documents", None):
        settings.options["chat_template_kwargs"] = {"documents": documents}


def _settle_languages(settings: SavedSettings) -> None:
    """Leaves the languages in the task's name or in the options, and not in both. The options count, if they differ."""
    source = settings.options.get("src_lang")
    target = settings.options.get("tgt_lang")
    if settings.defaults["task"] == f"translation_{source}_to_{target}":
        del settings.options["src_lang"], settings.options["tgt_lang"]
    elif source and target:
        settings.defaults["task"] = "translation"


def _pop_options(task: str | None, arguments: dict[str, Any], settings: SavedSettings) -> None:
    option_by_argument = dict(OPTION_BY_ARGUMENT)
    # A classifier's `top_k` only shapes the pipeline's output, so it is not taken over.
    if task == "fill-mask":
        option_by_argument["top_k"] = "top_k"
    for name in arguments.keys() & option_by_argument:
        settings.options[option_by_argument[name]] = arguments.pop(name)

    # A pipeline takes these names in any letter case, and its labels also as one text with commas.
    if "aggregation" in settings.options:
        settings.options["aggregation"] = settings.options["aggregation"].lower()
    if function := arguments.pop("function_to_apply", None):
        settings.config_entries["sparkhf_function_to_apply"] = function.lower()
    if isinstance(labels := settings.options.get("labels"), str):
        settings.options["labels"] = [label.strip() for label in labels.split(",") if label.strip()]
    lengths = [arguments.pop(name, None) for name in ("max_length", "max_seq_len")]
    settings.defaults["max_length"] = next(filter(None, lengths), None)
