"""Saves a pipeline or tokenizer object as it is in memory, so that it travels like any folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sparkhf import compat
from sparkhf.compat import quiet_transformers
from sparkhf.errors import UsageError
from sparkhf.models.files import edit_json
from sparkhf.models.sources import FolderSource

PIPELINE_TASK = "pipeline"
# The classes of transformers that a task of sparkhf stands for.
TASK_OF_CLASS = {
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
OPTION_OF_ARGUMENT = {
    "aggregation_strategy": "aggregation",
    "candidate_labels": "labels",
    "handle_impossible_answer": "allow_no_answer",
    "max_answer_len": "max_answer_tokens",
    "generate_kwargs": "generation",
    **{name: name for name in ("hypothesis_template", "multi_label", "threshold")},
}
NO_OPTION_FOR = {"target_ids": "targets", "ignore_labels": "ignore_labels", "return_timestamps": "return_timestamps"}


def builtin_task_for(pipeline: Any) -> str | None:
    """None for a pipeline that no task stands for, or whose behaviour lives in a class of the user's."""
    from transformers import Pipeline

    if not isinstance(pipeline, Pipeline):
        raise UsageError(
            f"The model must be a hub id, a folder or a transformers pipeline, not a {type(pipeline).__name__}. "
            "Save it to a folder, or wrap it in transformers.pipeline."
        )
    kind = type(pipeline)
    model_module = type(pipeline.model).__module__
    if kind.__module__.startswith("transformers.") and model_module.startswith(
        ("transformers.", "transformers_modules.")
    ):
        return TASK_OF_CLASS.get(kind.__name__)
    return None


def save_pipeline(pipeline: Any, folder: Path) -> FolderSource:
    with quiet_transformers():
        pipeline.model.save_pretrained(folder)
        for processor in (getattr(pipeline, "image_processor", None), pipeline.feature_extractor):
            if processor is not None:
                processor.save_pretrained(folder)
    if pipeline.tokenizer is not None:
        save_tokenizer(pipeline.tokenizer, folder)
    if function := compat.pipeline_postprocess_arguments(pipeline).get("function_to_apply"):
        edit_json(folder / "config.json", sparkhf_function_to_apply=getattr(function, "value", function))
    return FolderSource(folder)


def pipeline_settings(pipeline: Any) -> dict[str, Any]:
    """The settings that a pipeline was built with, under sparkhf's names."""
    task = builtin_task_for(pipeline)
    arguments = {**compat.pipeline_preprocess_arguments(pipeline), **compat.pipeline_postprocess_arguments(pipeline)}
    if task == "automatic-speech-recognition":
        arguments["generate_kwargs"] = compat.pipeline_generate_arguments(pipeline) or None
    if task in GENERATION_TASKS:
        task = pipeline.task if str(pipeline.task).startswith("translation_") else task
        return _generating(task, pipeline)
    for kept_as, name in NO_OPTION_FOR.items():
        if str(arguments.get(kept_as)) not in ("None", "False", "['O']"):
            raise UsageError(
                f'The pipeline has "{name}", which {task} lacks. To run it as it is, set task="{PIPELINE_TASK}".'
            )
    return settings_from_arguments(task, {**arguments, **arguments.get("tokenize_kwargs", {})})


def _generating(task: str | None, pipeline: Any) -> dict[str, Any]:
    """A pipeline has defaults of its own, such as sampling, over the model's."""
    config = getattr(pipeline, "generation_config", None) or pipeline.model.generation_config
    own = {**compat.pipeline_generation_defaults(pipeline), **config.to_diff_dict()}
    given = compat.pipeline_generate_arguments(pipeline)
    given.pop("prefix_length", None)
    generation = {name: value for name, value in {**own, **given}.items() if not name.startswith(("_", "transformers"))}
    if "max_length" in given and "max_new_tokens" not in given:
        generation.pop("max_new_tokens", None)
    prefix = compat.pipeline_preprocess_arguments(pipeline).get("prefix") or getattr(pipeline, "prefix", None)
    generation = {"do_sample": False, "num_beams": 1, **generation}
    return {"task": task, "options": {"generation": generation, **({"prefix": prefix} if prefix else {})}}


def settings_from_arguments(task: str | None, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """From a pipeline's arguments. A classifier's `top_k` only shapes the pipeline's output, and is left behind."""
    names = {**OPTION_OF_ARGUMENT, **({"top_k": "top_k"} if task == "fill-mask" else {})}
    options = {name: arguments[theirs] for theirs, name in names.items() if arguments.get(theirs) is not None}
    options = {name: getattr(value, "value", value) for name, value in options.items()}
    return {"task": task, "max_length": arguments.get("max_length"), "options": options}


def save_tokenizer(tokenizer: Any, folder: Path) -> FolderSource:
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
