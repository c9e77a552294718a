"""Merges a PEFT adapter into its base model on the driver, so that it is broadcast and run like any other model."""

import json
import shutil
from pathlib import Path
from typing import Any

from sparkhf.compat import T5_FAMILY, LoadedWeights, load_weights, quiet_transformers
from sparkhf.errors import UsageError, first_line, require
from sparkhf.models.files import (
    SENTENCE_TRANSFORMERS_FILES,
    FileGatherer,
    convert_to_safetensors,
    read_json,
    read_modules,
    read_optional_json,
    transformer_source,
)
from sparkhf.models.sources import ADAPTER_CONFIG, MODULES_FILE, FolderSource, Source, open_source

ADAPTER_WEIGHTS = "adapter_model.safetensors"
MODEL_WEIGHTS = tuple(
    f"{file}{index}" for file in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")
)
# The transformers class that loads the base model, for each `task_type` of PEFT.
AUTO_CLASS_BY_TASK_TYPE = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
# The same, for each `transformer_task` of sentence-transformers.
AUTO_CLASS_BY_TRANSFORMER_TASK = {
    "feature-extraction": "AutoModel",
    "sequence-classification": "AutoModelForSequenceClassification",
    "text-generation": "AutoModelForCausalLM",
}
HEAD_WEIGHT_SUFFIXES = ("classifier.weight", "score.weight", "out_proj.weight")


class _MergedSource(FolderSource):
    """The folder of a merged model. It remembers the sources that the model was made from."""

    def __init__(self, folder: Path, base_folder: Path, origins: list[Source]) -> None:
        super().__init__(folder, base_folder, name=origins[0].name)
        self.origins = origins

    def unknown_files(self) -> set[str]:
        return set().union(*(origin.unknown_files() for origin in self.origins))


def merge_adapter(
    source: Source, folder: Path, token: str | None, trust_remote_code: bool, base: Source | None = None
) -> Source:
    """Merges the adapter in `source` into its base model, and returns the merged model, which lies under `folder`.

    The base model is `base` if that is given, else the weights beside the adapter, else the model that the adapter
    names. A source that holds no adapter is returned unchanged.
    """
    config_path = source.fetch(ADAPTER_CONFIG)
    if not config_path:
        return source
    require("peft", "An adapter", extra="generation")
    adapter_config = read_json(config_path, source.name)
    adapter_folder = _copy_adapter(source, config_path, folder / "adapter")
    base = base or _open_base(source, adapter_config, token)
    base_folder = folder / "base"
    _gather_base(FileGatherer(base_folder, token, trust_remote_code), base, source)

    merged_folder = folder / "merged"
    base_config = read_json(base_folder / "config.json", base.name)
    config_changes = _read_saved_head(source) or _config_changes_for_head(adapter_folder / ADAPTER_WEIGHTS, base_config)
    auto_class = _choose_auto_class(source, adapter_config, base_config)
    try:
        loaded = load_weights(auto_class, base_folder, trust_remote_code, **config_changes)
        with quiet_transformers():
            _apply_adapter(loaded, adapter_folder).save_pretrained(merged_folder)
    except (ValueError, RuntimeError, AttributeError, KeyError) as error:
        raise UsageError(f"{source.name} cannot be merged into {base.name}: {first_line(error)}") from error

    # The base folder supplies whatever the merged one lacks, and that must never be the unmerged weights.
    for file in base_folder.glob("model*.safetensors*"):
        file.unlink()
    if generation_config := source.fetch("generation_config.json"):
        shutil.copyfile(generation_config, merged_folder / "generation_config.json")
    _drop_subfolder_of_first_module(base_folder, source.name)
    return _MergedSource(merged_folder, base_folder, origins=[source, base])


def _copy_adapter(source: Source, config_path: Path, folder: Path) -> Path:
    folder.mkdir(parents=True)
    shutil.copy(config_path, folder / ADAPTER_CONFIG)
    if weights_path := source.fetch(ADAPTER_WEIGHTS):
        shutil.copy(weights_path, folder / ADAPTER_WEIGHTS)
    elif pickle_path := source.fetch("adapter_model.bin"):
        convert_to_safetensors(pickle_path, folder / ADAPTER_WEIGHTS)
    else:
        raise UsageError(f"{source.name} has no {ADAPTER_WEIGHTS}.")
    return folder


def _open_base(source: Source, adapter_config: dict[str, Any], token: str | None) -> Source:
    if source.fetch("config.json") and any(map(source.fetch, MODEL_WEIGHTS)):
        return source
    base_name = adapter_config.get("base_model_name_or_path")
    if not base_name:
        raise UsageError(f'{ADAPTER_CONFIG} of {source.name} has no "base_model_name_or_path".')
    return open_source(base_name, adapter_config.get("revision"), token)


def _gather_base(gatherer: FileGatherer, base: Source, adapter: Source) -> None:
    """Gathers the base model's files. Whatever was saved with the adapter takes the place of the base model's."""
    gatherer.add_model(base)
    gatherer.add_tokenizer(adapter if adapter.fetch("tokenizer_config.json") else transformer_source(base))
    gatherer.add_processor(adapter)
    if read_modules(adapter):
        for file in SENTENCE_TRANSFORMERS_FILES:
            (gatherer.folder / file).unlink(missing_ok=True)
        gatherer.add_modules(adapter)


def _drop_subfolder_of_first_module(folder: Path, model_name: str) -> None:
    """Makes the list of modules say that the transformer lies at the top of the folder, where it was gathered."""
    modules = read_modules(FolderSource(folder, name=model_name))
    if modules and modules[0]["path"]:
        (folder / MODULES_FILE).unlink()
        (folder / MODULES_FILE).write_text(json.dumps([{**modules[0], "path": ""}, *modules[1:]]))


def _choose_auto_class(source: Source, adapter_config: dict[str, Any], base_config: dict[str, Any]) -> str:
    """Returns the name of the class that the adapter was trained in, on which the names of its weights depend."""
    if read_modules(source):
        encoder_config = read_optional_json(source, "sentence_bert_config.json")
        transformer_task = encoder_config.get("transformer_task", "feature-extraction")
        auto_class = AUTO_CLASS_BY_TRANSFORMER_TASK.get(transformer_task, "AutoModel")
        is_t5_encoder = auto_class == "AutoModel" and base_config.get("model_type") in T5_FAMILY
        return "AutoModelForTextEncoding" if is_t5_encoder else auto_class
    stated_class = AUTO_CLASS_BY_TASK_TYPE.get(adapter_config.get("task_type", ""))
    recorded_class = (adapter_config.get("auto_mapping") or {}).get("base_model_class")
    return stated_class or recorded_class or base_config["architectures"][0]


def _apply_adapter(loaded: LoadedWeights, adapter_folder: Path) -> Any:
    """Returns the model with the adapter merged in. Raises ValueError if the two do not make a whole model."""
    from peft import PeftModel
    from safetensors import safe_open

    model = loaded.model
    with safe_open(adapter_folder / ADAPTER_WEIGHTS, "numpy") as weights:
        saved_names = set(weights.keys())
    for name in (*loaded.missing, *loaded.mismatched):
        if name.startswith("pooler.") and model.base_model is model:
            # No embedding reads the pooler, but random weights in it would give every run another fingerprint.
            model.get_parameter(name).data.zero_()
        elif not any(saved_name.replace(".base_layer", "").endswith(f".{name}") for saved_name in saved_names):
            raise ValueError(f"neither has the weight {name}, so the answers would be random")

    adapted = PeftModel.from_pretrained(model, adapter_folder)
    # PEFT only warns of weights whose names fit no module. The loaded names also hold the adapter's own name.
    loaded_names = {name.replace(".default", "") for name in adapted.state_dict()}
    lora_names = {name for name in saved_names if ".lora_A." in name}
    if lora_names and lora_names.isdisjoint(loaded_names):
        raise ValueError(f"a {type(model).__name__} has no place for its weight {min(lora_names)}")
    return adapted.merge_and_unload()


def _read_saved_head(source: Source) -> dict[str, Any]:
    """Returns the labels and the problem type from a config.json that was saved beside the adapter."""
    config = read_optional_json(source, "config.json")
    head = {name: config[name] for name in ("id2label", "label2id", "problem_type") if config.get(name)}
    if "id2label" in head:
        head["id2label"] = {int(label_id): label for label_id, label in head["id2label"].items()}
    return head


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
