"""Merges a PEFT adapter into its base model on the driver, so that it is broadcast and run like any other model."""

import shutil
from pathlib import Path
from typing import Any

from sparkhf.compat import load_weights, quiet_transformers
from sparkhf.errors import UsageError, first_line, require
from sparkhf.models.files import FileGatherer, read_json
from sparkhf.models.sources import ADAPTER_CONFIG, FolderSource, Source, open_source

ADAPTER_WEIGHTS = "adapter_model.safetensors"
# The transformers class that loads the base model, for each `task_type` of PEFT.
AUTO_CLASS_BY_TASK_TYPE = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
HEAD_WEIGHT_SUFFIXES = ("classifier.weight", "score.weight", "out_proj.weight")


def merge_adapter(source: Source, folder: Path, token: str | None, trust_remote_code: bool) -> Source:
    """Merges the adapter in `source` into its base model, and returns the merged model, which lies under `folder`.

    A source that holds no adapter, or that has a config.json beside it, is returned unchanged.
    """
    if source.fetch("config.json"):
        return source
    config_path = source.fetch(ADAPTER_CONFIG)
    if not config_path:
        return source
    require("peft", "An adapter", extra="generation")
    from peft import PeftModel

    adapter_config = read_json(config_path, source.name)
    base_name = adapter_config.get("base_model_name_or_path")
    if not base_name:
        raise UsageError(f'{ADAPTER_CONFIG} of {source.name} has no "base_model_name_or_path".')
    weights_path = source.fetch(ADAPTER_WEIGHTS)
    if not weights_path:
        raise UsageError(f"{source.name} has no {ADAPTER_WEIGHTS}.")

    base_folder = folder / "base"
    base_source = open_source(base_name, adapter_config.get("revision"), token)
    gatherer = FileGatherer(base_folder, token, trust_remote_code)
    gatherer.add_model(base_source)
    gatherer.add_tokenizer(source if source.fetch("tokenizer_config.json") else base_source)

    adapter_folder = folder / "adapter"
    adapter_folder.mkdir()
    shutil.copy(config_path, adapter_folder / ADAPTER_CONFIG)
    shutil.copy(weights_path, adapter_folder / ADAPTER_WEIGHTS)

    merged_folder = folder / "merged"
    base_config = read_json(base_folder / "config.json", base_name)
    config_changes = _config_changes_for_head(weights_path, base_config)
    auto_class = AUTO_CLASS_BY_TASK_TYPE.get(adapter_config.get("task_type")) or base_config["architectures"][0]
    try:
        model, _, _ = load_weights(auto_class, base_folder, trust_remote_code, **config_changes)
        with quiet_transformers():
            PeftModel.from_pretrained(model, adapter_folder).merge_and_unload().save_pretrained(merged_folder)
    except (ValueError, RuntimeError, AttributeError) as error:
        raise UsageError(f"{source.name} cannot be merged into {base_name}: {first_line(error)}") from error

    # The base folder supplies whatever the merged one lacks, and that must never be the unmerged weights.
    for file in base_folder.glob("model*.safetensors*"):
        file.unlink()
    return FolderSource(merged_folder, base_folder, name=source.name)


def _config_changes_for_head(weights_path: Path, base_config: dict[str, Any]) -> dict[str, Any]:
    """Returns the changes to the base model's config that make its classification head fit the adapter's.

    An adapter brings a classifier's head but not the number of its labels, so that is read from the head's shape.
    """
    from safetensors.torch import load_file

    output_sizes = [
        len(weight) for name, weight in load_file(weights_path).items() if name.endswith(HEAD_WEIGHT_SUFFIXES)
    ]
    if not output_sizes:
        return {}
    num_labels = min(output_sizes)
    # A config without id2label has transformers' default of two labels.
    base_num_labels = len(base_config.get("id2label", range(2)))
    return {} if num_labels == base_num_labels else {"num_labels": num_labels}
