"""Lays a BERT-family model's weights out for the packed encoder: one naming for all families, with Q, K and V fused."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Family:
    """Where a family keeps its parts, as paths of submodules."""

    layers: str
    qkv: tuple[str, ...]
    parts: dict[str, str]
    head: tuple[str, str]
    head_activation: str


def _bert_like(head: tuple[str, str], head_activation: str) -> Family:
    parts = {
        "out": "attention.output.dense",
        "out_norm": "attention.output.LayerNorm",
        "up": "intermediate.dense",
        "down": "output.dense",
        "down_norm": "output.LayerNorm",
    }
    qkv = tuple(f"attention.self.{name}" for name in ("query", "key", "value"))
    return Family("encoder.layer", qkv, parts, head, head_activation)


_ROBERTA = _bert_like(("classifier.dense", "classifier.out_proj"), "tanh")
FAMILIES = {
    "bert": _bert_like(("bert.pooler.dense", "classifier"), "tanh"),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "electra": _bert_like(_ROBERTA.head, "gelu"),
    "distilbert": Family(
        "transformer.layer",
        tuple(f"attention.{name}_lin" for name in "qkv"),
        {
            "out": "attention.out_lin",
            "out_norm": "sa_layer_norm",
            "up": "ffn.lin1",
            "down": "ffn.lin2",
            "down_norm": "output_layer_norm",
        },
        ("pre_classifier", "classifier"),
        "relu",
    ),
}


def packed_weights(model: Any, with_head: bool) -> dict[str, Tensor]:
    family, base = FAMILIES[model.config.model_type], model.base_model
    modules = {
        "words": base.embeddings.word_embeddings,
        "positions": base.embeddings.position_embeddings,
        "types": getattr(base.embeddings, "token_type_embeddings", None),
        "norm": base.embeddings.LayerNorm,
        "project": getattr(base, "embeddings_project", None),
    }
    weights = {}
    for number, layer in enumerate(base.get_submodule(family.layers)):
        modules.update({f"{number}.{name}": layer.get_submodule(path) for name, path in family.parts.items()})
        for kind in ("weight", "bias"):
            weights[f"{number}.qkv.{kind}"] = torch.cat([layer.get_parameter(f"{path}.{kind}") for path in family.qkv])
    if with_head:
        modules["head.dense"], modules["head.out"] = map(model.get_submodule, family.head)
    for name, module in modules.items():
        if module is not None:
            weights.update({f"{name}.{kind}": weight.detach() for kind, weight in module.named_parameters()})
    return weights
