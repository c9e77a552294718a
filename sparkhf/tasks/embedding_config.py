"""Reads how a model makes its sentence embedding from its sentence-transformers files, in old and new layouts."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sparkhf.errors import UsageError

# In the order in which sentence-transformers joins them.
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
    weights: Path
    activation: str  # a class of torch.nn


@dataclass
class EmbeddingConfig:
    pooling: list[str]
    pools_prefix: bool = True
    steps: list[Dense | None] = field(default_factory=list)  # what follows pooling; None scales to unit length
    prefix: str = ""
    lower_case: bool = False
    max_length: int | None = None
    dimensions: int | None = None


def read_embedding_config(folder: Path, architecture: str) -> EmbeddingConfig:
    if not (folder / "modules.json").exists():
        return EmbeddingConfig(["lasttoken" if architecture.endswith("ForCausalLM") else "mean"])
    whole = read_optional_json(folder / "config_sentence_transformers.json")
    encoder = read_optional_json(folder / "sentence_bert_config.json")
    config = EmbeddingConfig(
        pooling=["mean"],
        prefix=(whole.get("prompts") or {}).get(whole.get("default_prompt_name"), ""),
        lower_case=encoder.get("do_lower_case", False),
        max_length=encoder.get("max_seq_length"),
        dimensions=whole.get("truncate_dim"),
    )
    for module in read_optional_json(folder / "modules.json"):
        kind = module["type"].rpartition(".")[2] if module["type"].startswith("sentence_transformers.") else None
        settings = read_optional_json(folder / module["path"] / "config.json")
        activation = settings.get("activation_function", "torch.nn.Tanh")
        if kind == "Pooling":
            modes = settings.get("pooling_mode") or [mode for flag, mode in POOLING_FLAGS.items() if settings.get(flag)]
            config.pooling = [modes] if isinstance(modes, str) else modes or ["mean"]
            config.pools_prefix = settings.get("include_prompt", True)
        elif kind == "Normalize":
            config.steps.append(None)
        elif kind == "Dense" and activation.startswith("torch.nn.") and not settings.get("use_residual"):
            config.steps.append(Dense(folder / module["path"] / "model.safetensors", activation.rpartition(".")[2]))
        elif kind not in ("Transformer", "Dropout"):
            raise UsageError(
                f"The model's modules.json has a {module['type']} step that sparkhf cannot run. It runs Transformer, "
                "Pooling, plain Dense and Normalize steps."
            )
    return config


def read_optional_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}
