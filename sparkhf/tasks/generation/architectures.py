"""Tells which models generate text from text, and which class of transformers loads each."""

from sparkhf.tasks.generation.languages import task_specific_params
from sparkhf.tasks.parts import ModelParts

TRANSLATION_MODEL_TYPES = ("marian", "m2m_100", "fsmt")
# These have a class for causal language modelling, which is only the decoder for a recording or an image.
CAPTIONING_MODEL_TYPES = ("whisper", "git", "trocr")


def can_generate(parts: ModelParts) -> bool:
    """Returns whether the model has a language modelling head, and can do with text alone."""
    if parts.config.is_encoder_decoder:
        return (
            parts.architecture.endswith(("ForConditionalGeneration", "MTModel", "LMHeadModel"))
            and not parts.has_processor
        )
    is_language_model = parts.architecture.endswith(("ForCausalLM", "LMHeadModel"))
    return (is_language_model and parts.config.model_type not in CAPTIONING_MODEL_TYPES) or _has_vision_half(parts)


def _has_vision_half(parts: ModelParts) -> bool:
    """Returns whether this is a language model that can also be shown images or audio, like Gemma 3."""
    has_text_part = parts.text_config is not parts.config
    # BLIP's models take their prompt only together with an image.
    needs_image = "blip" in parts.config.model_type
    return parts.architecture.endswith("ForConditionalGeneration") and has_text_part and not needs_image


def choose_auto_class(parts: ModelParts) -> str:
    import transformers

    if parts.config.is_encoder_decoder:
        return "AutoModelForSeq2SeqLM"
    is_builtin_multimodal = _has_vision_half(parts) and hasattr(transformers, parts.architecture)
    return parts.architecture if is_builtin_multimodal else "AutoModelForCausalLM"


def guess_task_name(parts: ModelParts) -> str:
    """Returns the task that sparkhf trained the model for, or else the one that its config suggests."""
    if trained_task := getattr(parts.config, "sparkhf_task", None):
        return trained_task
    if list(task_specific_params(parts)) == ["summarization"] or parts.config.model_type == "pegasus":
        return "summarization"
    return "translation" if parts.config.model_type in TRANSLATION_MODEL_TYPES else "text-generation"
