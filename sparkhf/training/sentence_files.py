"""Makes the starting model of an embedder or a reranker one that sentence-transformers opens as it will be trained."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sparkhf.models.files import MODULES_FILE, edit_json
from sparkhf.tasks.builtin.feature_extraction import EmbeddingOptions, FeatureExtraction
from sparkhf.tasks.builtin.text_ranking import TextRanking
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.sentence.config import SentenceConfig, read_sentence_config, saved_model_type
from sparkhf.tasks.sentence.modules import POOLING_FLAGS, read_score_activation
from sparkhf.tasks.sentence.pairs import choose_role_prompts

MODEL_TYPE_BY_TASK = {FeatureExtraction.name: "SentenceTransformer", TextRanking.name: "CrossEncoder"}
MODEL_CONFIG_FILE = "config_sentence_transformers.json"
ENCODER_CONFIG_FILE = "sentence_bert_config.json"
POOLING_FOLDER = "1_Pooling"
SIGMOID = "torch.nn.modules.activation.Sigmoid"


def keeps_modules(original: ModelParts, task: str) -> bool:
    """Returns whether the model's sentence-transformers files are for the task that it is about to be trained for."""
    return task in MODEL_TYPE_BY_TASK and saved_model_type(original) == MODEL_TYPE_BY_TASK[task]


def write_sentence_files(
    folder: Path, original: ModelParts, task: str, max_length: int, prefixes: Mapping[str, str]
) -> None:
    """Completes the copy of the `original` model in `folder`. `prefixes` has "prefix" and "query_prefix"."""
    if keeps_modules(original, task):
        first_module, *later_modules = original.read_json(MODULES_FILE)
        # Wherever the original kept the transformer's files, they are at the top now.
        (folder / MODULES_FILE).write_text(json.dumps([{**first_module, "path": ""}, *later_modules]))
    elif task == FeatureExtraction.name:
        _write_pooling(folder, original)
    if task == TextRanking.name:
        _write_reranker_entries(folder, original)
    if (folder / MODULES_FILE).exists():
        encoder_config = _without_lengths(ModelParts(folder, False).read_json(ENCODER_CONFIG_FILE))
        (folder / ENCODER_CONFIG_FILE).write_text(json.dumps({**encoder_config, "max_seq_length": max_length}))
    if prefixes:
        _write_prompts(folder, read_sentence_config(original, "SentenceTransformer"), prefixes)


def _write_pooling(folder: Path, original: ModelParts) -> None:
    """Saves the pooling that a plain encoder is scored with, in the layout that all of the library's versions read."""
    (pooling,) = FeatureExtraction(original, EmbeddingOptions(), None).saved.modules
    flags: dict[str, Any] = {flag: mode in pooling.config["pooling_mode"] for flag, mode in POOLING_FLAGS.items()}
    (folder / POOLING_FOLDER).mkdir()
    edit_json(folder / POOLING_FOLDER / "config.json", word_embedding_dimension=original.config.hidden_size, **flags)
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate([("", "Transformer"), (POOLING_FOLDER, "Pooling")])
    ]
    (folder / MODULES_FILE).write_text(json.dumps(modules))


def _write_reranker_entries(folder: Path, original: ModelParts) -> None:
    """Keeps what marks the model as a reranker. A new head's score goes through a sigmoid, as its loss has it."""
    has_new_head = not (TextRanking.recognizes(original) or original.architecture.endswith("ForCausalLM"))
    activation = None if has_new_head else read_score_activation(original)
    entries: dict[str, Any] = {"sentence_transformers": {"activation_fn": activation or SIGMOID}}
    if not has_new_head:
        entries["architectures"] = original.config.architectures
    edit_json(folder / "config.json", **entries)


def _write_prompts(folder: Path, saved: SentenceConfig, prefixes: Mapping[str, str]) -> None:
    """Saves the user's prefixes as the prompts "query" and "document". A given "prefix" is also the default prompt."""
    prompts = choose_role_prompts(saved, **prefixes)
    default_name = "document" if "prefix" in prefixes else saved.default_prompt_name
    edit_json(
        folder / MODEL_CONFIG_FILE, prompts={**saved.prompts, **prompts._asdict()}, default_prompt_name=default_name
    )


def _without_lengths(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a config without the limits on tokens, at any depth, that would override the run's."""
    limits = ("max_length", "model_max_length", "query_length", "document_length")
    return {
        name: _without_lengths(value) if isinstance(value, Mapping) else value
        for name, value in entries.items()
        if name not in limits
    }
