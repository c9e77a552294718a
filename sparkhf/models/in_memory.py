"""Saves a pipeline or tokenizer object to a folder, and translates a pipeline's arguments into sparkhf's settings.

Once it is saved, a model from memory is broadcast and run like any other folder.
"""

from pathlib import Path
from typing import Any

from sparkhf import compat
from sparkhf.compat import quiet_transformers
from sparkhf.errors import UsageError
from sparkhf.models.files import edit_json
from sparkhf.models.pipeline_arguments import SPEECH_TASK, SavedSettings, generates_text, translate_arguments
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
    """Saves a pipeline's model, processors and tokenizer."""
    with quiet_transformers():
        pipeline.model.save_pretrained(folder)
        for processor in (getattr(pipeline, "image_processor", None), pipeline.feature_extractor):
            if processor is not None:
                processor.save_pretrained(folder)
    if pipeline.tokenizer is not None:
        save_tokenizer(pipeline.tokenizer, folder)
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


def read_pipeline_settings(pipeline: Any) -> SavedSettings:
    """Returns the settings that a pipeline was built with, under sparkhf's names.

    Raises UsageError if the pipeline has an argument that changes its results, and that sparkhf cannot follow.
    """
    task = builtin_task_for(pipeline)
    arguments = {**compat.pipeline_preprocess_arguments(pipeline), **compat.pipeline_postprocess_arguments(pipeline)}
    cure = f'To run it as it is, set task="{PIPELINE_TASK}".'
    if getattr(pipeline, "type", None) == "ctc_with_lm":
        raise UsageError(f"The pipeline decodes with a language model, which {task} lacks. {cure}")
    # A name such as translation_en_to_de also holds the languages.
    if str(pipeline.task).startswith("translation_") and task == "translation":
        task = pipeline.task
    # A pipeline that generates keeps copies of `generate`'s arguments among those for preprocessing.
    generate_arguments = compat.pipeline_generate_arguments(pipeline)
    for name in generate_arguments.keys() - {"return_timestamps", "return_language"}:
        arguments.pop(name, None)
    # Older pipelines always have this argument. It matters only for plain text, and a tokenizer that adds any tokens.
    if generates_text(task) and (
        pipeline.tokenizer.chat_template or not pipeline.tokenizer.num_special_tokens_to_add()
    ):
        arguments.pop("add_special_tokens", None)
    settings = translate_arguments(task, arguments, "The pipeline", cure)
    if generates_text(task):
        settings.options["generation"] = _complete_generate_arguments(pipeline, generate_arguments)
        if prefix := settings.options.pop("prefix", None) or getattr(pipeline, "prefix", None):
            settings.options["prefix"] = prefix
    elif task == SPEECH_TASK and generate_arguments:
        settings.options["generation"] = generate_arguments
    return settings


def _complete_generate_arguments(pipeline: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments of `generate` with which sparkhf writes the same text as the pipeline.

    The model's generation config is not enough, because a pipeline adds defaults, such as sampling.
    """
    config = getattr(pipeline, "generation_config", None) or pipeline.model.generation_config
    defaults = {**compat.pipeline_generation_defaults(pipeline), **config.to_diff_dict()}
    generation: dict[str, Any] = {"do_sample": False, "num_beams": 1}
    for name, value in {**defaults, **arguments}.items():
        is_bookkeeping = name.startswith(("_", "transformers")) or name in ("prefix_length", "tokenizer")
        if not is_bookkeeping:
            generation[name] = value
    if "max_length" in arguments and "max_new_tokens" not in arguments:
        # A default for max_new_tokens would override the max_length that the user gave.
        generation.pop("max_new_tokens", None)
    return generation
