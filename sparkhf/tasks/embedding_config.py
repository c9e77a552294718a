"""Reads how a model makes its sentence embedding from its sentence-transformers files, in old and new layouts."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sparkhf.errors import UsageError

# The old layout has a flag for each pooling mode. sentence-transformers concatenates the modes in this order.
POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class Dense:
    """A Dense module of sentence-transformers: a linear layer and an activation, applied to the pooled embedding.

    Attributes:
        weights: The layer's safetensors file.
        activation: The name of a class in torch.nn.
    """

    weights: Path
    activation: str


@dataclass
class EmbeddingConfig:
    """How a model turns a text into one embedding.

    Attributes:
        pooling: The pooling modes. If there are several, their results are concatenated.
        pools_prefix: Whether the tokens of the prefix count in pooling.
        steps: The modules that follow pooling, in order. None stands for normalizing to unit length.
        prefix: The default prompt, which is put before every text.
        lower_case: Whether the text is lower-cased.
        max_length: The model's `max_seq_length` in tokens, if it states one.
        dimensions: How many of the embedding's first dimensions are kept, or None for all.
    """

    pooling: list[str]
    pools_prefix: bool = True
    steps: list[Dense | None] = field(default_factory=list)
    prefix: str = ""
    lower_case: bool = False
    max_length: int | None = None
    dimensions: int | None = None


def read_embedding_config(folder: Path, architecture: str) -> EmbeddingConfig:
    """Returns the embedding config of the model in `folder`, whose class is named `architecture`.

    Without sentence-transformers files, a causal language model is pooled by its last token and any other by the mean.
    Raises UsageError if the model has a module that sparkhf cannot run.
    """
    if not (folder / "modules.json").exists():
        return EmbeddingConfig(pooling=["lasttoken" if architecture.endswith("ForCausalLM") else "mean"])
    model_config = read_optional_json(folder / "config_sentence_transformers.json")
    encoder_config = read_optional_json(folder / "sentence_bert_config.json")
    prompts = model_config.get("prompts") or {}
    config = EmbeddingConfig(
        pooling=["mean"],
        prefix=prompts.get(model_config.get("default_prompt_name"), ""),
        lower_case=encoder_config.get("do_lower_case", False),
        max_length=encoder_config.get("max_seq_length"),
        dimensions=model_config.get("truncate_dim"),
    )
    for module in read_optional_json(folder / "modules.json"):
        _add_module(config, module["type"], folder / module["path"])
    return config


def _add_module(config: EmbeddingConfig, module_type: str, module_folder: Path) -> None:
    """Adds one entry of modules.json to the config. `module_type` is the full name of the module's class."""
    class_name = module_type.rpartition(".")[2] if module_type.startswith("sentence_transformers.") else None
    module_config = read_optional_json(module_folder / "config.json")
    activation = module_config.get("activation_function", "torch.nn.Tanh")
    if class_name == "Pooling":
        config.pooling = _read_pooling_modes(module_config)
        config.pools_prefix = module_config.get("include_prompt", True)
    elif class_name == "Normalize":
        config.steps.append(None)
    elif class_name == "Dense" and activation.startswith("torch.nn.") and not module_config.get("use_residual"):
        config.steps.append(Dense(module_folder / "model.safetensors", activation.rpartition(".")[2]))
    elif class_name not in ("Transformer", "Dropout"):
        raise UsageError(
            f"The model's modules.json has a {module_type} step that sparkhf cannot run. It runs Transformer, "
            "Pooling, plain Dense and Normalize steps."
        )


def _read_pooling_modes(module_config: dict[str, Any]) -> list[str]:
    """Returns the modes of a Pooling module, whose config has one name, a list of names, or the old layout's flags."""
    modes = module_config.get("pooling_mode")
    if not modes:
        modes = [mode for flag, mode in POOLING_FLAGS.items() if module_config.get(flag)]
    if isinstance(modes, str):
        return [modes]
    return modes or ["mean"]


def read_optional_json(path: Path) -> Any:
    """Returns the content of a JSON file, or an empty dict if there is no such file."""
    return json.loads(path.read_bytes()) if path.exists() else {}
