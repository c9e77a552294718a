"""Saves a pipeline or tokenizer object as it is in memory, so that it travels like any folder."""

from pathlib import Path
from typing import Any

from sparkhf.compat import quiet_transformers
from sparkhf.errors import UsageError
from sparkhf.models.files import edit_json
from sparkhf.models.sources import Folder


def save_pipeline(pipeline: Any, folder: Path) -> Folder:
    from transformers import Pipeline

    if not isinstance(pipeline, Pipeline):
        raise UsageError(
            f"The model must be a hub id, a folder or a transformers pipeline, not a {type(pipeline).__name__}. "
            "Save it to a folder, or wrap it in transformers.pipeline."
        )
    # Only weights travel, so behaviour that lives in a class of the user's own would be lost without a word.
    for part in (pipeline, pipeline.model):
        if not type(part).__module__.startswith(("transformers.", "transformers_modules.")):
            raise UsageError(
                f"{type(part).__name__} is a class of your own, and its code cannot reach the executors. Use "
                "transformers' own class, or save the model with its code and set trust_remote_code."
            )
    with quiet_transformers():
        pipeline.model.save_pretrained(folder)
    if pipeline.tokenizer is not None:
        save_tokenizer(pipeline.tokenizer, folder)
    if function := pipeline._postprocess_params.get("function_to_apply"):
        edit_json(folder / "config.json", sparkhf_function_to_apply=getattr(function, "value", function))
    return Folder(folder)


def pipeline_settings(pipeline: Any) -> dict[str, Any]:
    """The settings that a pipeline was built with, under sparkhf's names."""
    tokenizing = {**pipeline._preprocess_params, **pipeline._preprocess_params.get("tokenize_kwargs", {})}
    return {"task": pipeline.task or None, "max_length": tokenizing.get("max_length")}


def save_tokenizer(tokenizer: Any, folder: Path) -> Folder:
    from transformers import PreTrainedTokenizerBase

    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise UsageError(
            f"The tokenizer must be a hub id, a folder or a transformers tokenizer, not a {type(tokenizer).__name__}."
        )
    tokenizer.save_pretrained(folder)
    if tokenizer.is_fast:
        # The last call's padding and truncation are saved too, and would change the fingerprint from call to call.
        edit_json(folder / "tokenizer.json", padding=None, truncation=None)
    return Folder(folder)
