"""Saves a pipeline or tokenizer object to a folder, and translates a pipeline's arguments into sparkhf's settings.

Once it is saved, a model from memory is broadcast and run like any other folder.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sparkhf import compat
from sparkhf.compat import quiet_transformers
from sparkhf.errors import UsageError
from sparkhf.models.files import edit_json
from sparkhf.models.sources import FolderSource

# The task that runs a pipeline object as it is.
PIPELINE_TASK = "pipeline"
# The pipeline classes of transformers that a task of sparkhf can replace.
TASK_BY_PIPELINE_CLASS = {
    "TextClassificationPipeline": "text-classification",
    "ZeroShotClassificationPipeline": "zero-shot-classification",
    "FeatureExtractionPipeline": "feature-extraction",
    "TokenClassificationPipeline": "token-classification",
    "QuestionAnsweringPipeline": "question-answering",
    "FillMaskPipeline": "fill-mask",
    "ImageClassificationPipeline": "image-classification",
    "ImageFeatureExtractionPipeline": "image-feature-extraction",
    "ObjectDetectionPipeline": "object-detection",
    "AutomaticSpeechRecognitionPipeline": "automatic-speech-recognition",
    "TextGenerationPipeline": "text-generation",
    "Text2TextGenerationPipeline": "text-generation",
    "SummarizationPipeline": "summarization",
    "TranslationPipeline": "translation",
}
GENERATION_TASKS = ("text-generation", "summarization", "translation")
# The task option of sparkhf that each argument of a pipeline becomes.
OPTION_BY_ARGUMENT = {
    "aggregation_strategy": "aggregation",
    "candidate_labels": "labels",
    "handle_impossible_answer": "allow_no_answer",
    "max_answer_len": "max_answer_tokens",
    "generate_kwargs": "generation",
    "hypothesis_template": "hypothesis_template",
    "multi_label": "multi_label",
    "threshold": "threshold",
}
# Pipeline arguments that no task has an option for: the name that the pipeline stores, and the one that a user writes.
UNSUPPORTED_ARGUMENTS = {
    "target_ids": "targets",
    "ignore_labels": "ignore_labels",
    "return_timestamps": "return_timestamps",
}
# The values, as text, at which those arguments change nothing.
NEUTRAL_VALUES = ("None", "False", "['O']")


def builtin_task_for(pipeline: Any) -> str | None:
    """Returns the name of the sparkhf task that can replace a pipeline object.

    Returns None if there is no such task, or if the class of the pipeline or of its model is the user's. Raises
    UsageError if the object is not a transformers pipeline.
    """
    from transformers import Pipeline

    if not isinstance(pipeline, Pipeline):
        raise UsageError(
            f"The model must be a hub id, a folder or a transformers pipeline, not a {type(pipeline).__name__}. "
            "Save it to a folder, or wrap it in transformers.pipeline."
        )
    pipeline_class = type(pipeline)
    is_stock_pipeline = pipeline_class.__module__.startswith("transformers.")
    # transformers imports a repository's remote code into the package transformers_modules.
    is_loadable_model = type(pipeline.model).__module__.startswith(("transformers.", "transformers_modules."))
    if is_stock_pipeline and is_loadable_model:
        return TASK_BY_PIPELINE_CLASS.get(pipeline_class.__name__)
    return None


def save_pipeline(pipeline: Any, folder: Path) -> FolderSource:
    """Saves a pipeline's model, processors and tokenizer. Its `function_to_apply` goes into config.json."""
    with quiet_transformers():
        pipeline.model.save_pretrained(folder)
        for processor in (getattr(pipeline, "image_processor", None), pipeline.feature_extractor):
            if processor is not None:
                processor.save_pretrained(folder)
    if pipeline.tokenizer is not None:
        save_tokenizer(pipeline.tokenizer, folder)
    if function := compat.pipeline_postprocess_arguments(pipeline).get("function_to_apply"):
        edit_json(folder / "config.json", sparkhf_function_to_apply=_unwrap_enum(function))
    return FolderSource(folder)


def save_tokenizer(tokenizer: Any, folder: Path) -> FolderSource:
    """Saves a tokenizer object. Raises UsageError if it is not a transformers tokenizer."""
    from transformers import PreTrainedTokenizerBase

    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise UsageError(
            f"The tokenizer must be a hub id, a folder or a transformers tokenizer, not a {type(tokenizer).__name__}."
        )
    tokenizer.save_pretrained(folder)
    if tokenizer.is_fast:
        # The last call's padding and truncation are saved too, and would change the fingerprint from call to call.
        edit_json(folder / "tokenizer.json", padding=None, truncation=None)
    return FolderSource(folder)


def read_pipeline_settings(pipeline: Any) -> dict[str, Any]:
    """Returns the settings that a pipeline was built with, under sparkhf's names.

    Raises UsageError if the pipeline has an argument that changes its results, and that the task has no option for.
    """
    task = builtin_task_for(pipeline)
    arguments = {**compat.pipeline_preprocess_arguments(pipeline), **compat.pipeline_postprocess_arguments(pipeline)}
    if task == "automatic-speech-recognition":
        arguments["generate_kwargs"] = compat.pipeline_generate_arguments(pipeline) or None
    if task in GENERATION_TASKS:
        # A name such as translation_en_to_de also holds the languages.
        if str(pipeline.task).startswith("translation_"):
            task = pipeline.task
        return {"task": task, "options": _read_generation_options(pipeline)}
    for stored_name, public_name in UNSUPPORTED_ARGUMENTS.items():
        if str(arguments.get(stored_name)) not in NEUTRAL_VALUES:
            raise UsageError(
                f'The pipeline has "{public_name}", which {task} lacks. To run it as it is, set task="{PIPELINE_TASK}".'
            )
    return settings_from_arguments(task, {**arguments, **arguments.get("tokenize_kwargs", {})})


def _read_generation_options(pipeline: Any) -> dict[str, Any]:
    """Returns the task options with which sparkhf generates the same text as the pipeline.

    The model's generation config is not enough, because a pipeline adds defaults, such as sampling.
    """
    config = getattr(pipeline, "generation_config", None) or pipeline.model.generation_config
    defaults = {**compat.pipeline_generation_defaults(pipeline), **config.to_diff_dict()}
    arguments = compat.pipeline_generate_arguments(pipeline)
    arguments.pop("prefix_length", None)

    generation: dict[str, Any] = {"do_sample": False, "num_beams": 1}
    for name, value in {**defaults, **arguments}.items():
        if not name.startswith(("_", "transformers")):
            generation[name] = value
    if "max_length" in arguments and "max_new_tokens" not in arguments:
        # A default for max_new_tokens would override the max_length that the user gave.
        generation.pop("max_new_tokens", None)

    options: dict[str, Any] = {"generation": generation}
    prefix = compat.pipeline_preprocess_arguments(pipeline).get("prefix") or getattr(pipeline, "prefix", None)
    if prefix:
        options["prefix"] = prefix
    return options


def settings_from_arguments(task: str | None, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings "task", "max_length" and "options" that correspond to a pipeline's arguments."""
    option_by_argument = dict(OPTION_BY_ARGUMENT)
    # A classifier's `top_k` only shapes the pipeline's output, so it is not taken over.
    if task == "fill-mask":
        option_by_argument["top_k"] = "top_k"
    options = {
        option: _unwrap_enum(arguments[argument])
        for argument, option in option_by_argument.items()
        if arguments.get(argument) is not None
    }
    return {"task": task, "max_length": arguments.get("max_length"), "options": options}


def _unwrap_enum(value: Any) -> Any:
    """Returns the value of an enum member, and anything else unchanged."""
    return getattr(value, "value", value)
