"""Lays a model's weights out for the packed encoder: one naming for all families, with Q, K and V fused."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparkhf.tasks.base import Reads


@dataclass(frozen=True)
class Head:
    """A dense layer and its activation, a norm, and the layer that gives the logits; any may be absent."""

    dense: str | None = None
    activation: str | None = None  # None is the encoder's own
    norm: str | None = None
    out: str | None = None


@dataclass(frozen=True)
class Family:
    """Where a family keeps its parts, as paths of submodules."""

    layers: str
    qkv: tuple[str, ...]
    parts: dict[str, str]
    heads: dict[Reads, Head]


def _bert_like(classifier: Head, masked: Head) -> Family:
    parts = {
        "out": "attention.output.dense",
        "out_norm": "attention.output.LayerNorm",
        "up": "intermediate.dense",
        "down": "output.dense",
        "down_norm": "output.LayerNorm",
    }
    qkv = tuple(f"attention.self.{name}" for name in ("query", "key", "value"))
    return Family("encoder.layer", qkv, parts, {"logits": classifier, "focus_logits": masked})


_ROBERTA = _bert_like(
    Head("classifier.dense", "tanh", out="classifier.out_proj"),
    Head("lm_head.dense", "gelu", "lm_head.layer_norm", "lm_head.decoder"),
)
_VIT_NORMS = {"qkv_norm": "layernorm_before", "up_norm": "layernorm_after"}
_VIT_HEADS: dict[Reads, Head] = {"logits": Head(out="classifier"), "first_token": Head("pooler.dense", "tanh")}
FAMILIES = {
    "bert": _bert_like(
        Head("bert.pooler.dense", "tanh", out="classifier"),
        Head("cls.predictions.transform.dense", None, "cls.predictions.transform.LayerNorm", "cls.predictions.decoder"),
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "electra": _bert_like(
        Head("classifier.dense", "gelu", out="classifier.out_proj"),
        Head("generator_predictions.dense", "gelu", "generator_predictions.LayerNorm", "generator_lm_head"),
    ),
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
        {
            "logits": Head("pre_classifier", "relu", out="classifier"),
            "focus_logits": Head("vocab_transform", None, "vocab_layer_norm", "vocab_projector"),
        },
    ),
    "vit": Family(
        "layers",
        tuple(f"attention.{name}_proj" for name in "qkv"),
        {"out": "attention.o_proj", "up": "mlp.fc1", "down": "mlp.fc2", **_VIT_NORMS},
        _VIT_HEADS,
    ),
}
_VIT_IN_TRANSFORMERS_4 = Family(
    "encoder.layer",
    tuple(f"attention.attention.{name}" for name in ("query", "key", "value")),
    {"out": "attention.output.dense", "up": "intermediate.dense", "down": "output.dense", **_VIT_NORMS},
    _VIT_HEADS,
)


def family_of(model: Any) -> Family:
    is_old_vit = model.config.model_type == "vit" and hasattr(model.base_model, "encoder")
    return _VIT_IN_TRANSFORMERS_4 if is_old_vit else FAMILIES[model.config.model_type]


def packed_weights(model: Any, reads: Reads) -> dict[str, Tensor]:
    family = family_of(model)
    base = model.base_model
    embeddings = model.base_model.embeddings
    weights = {}
    if model.config.model_type == "vit":
        weights = {"first": embeddings.cls_token.detach(), "positions": embeddings.position_embeddings.detach()}
        modules = {"patches": embeddings.patch_embeddings.projection, "head.first_norm": base.layernorm}
    else:
        modules = {
            "words": embeddings.word_embeddings,
            "positions": embeddings.position_embeddings,
            "types": getattr(embeddings, "token_type_embeddings", None),
            "norm": embeddings.LayerNorm,
            "project": getattr(base, "embeddings_project", None),
        }
    for number, layer in enumerate(base.get_submodule(family.layers)):
        modules.update({f"{number}.{name}": layer.get_submodule(path) for name, path in family.parts.items()})
        for kind in ("weight", "bias"):
            weights[f"{number}.qkv.{kind}"] = torch.cat([layer.get_parameter(f"{path}.{kind}") for path in family.qkv])
    head = family.heads.get(reads, Head())
    present = dict(model.named_modules())
    if reads == "token_logits":
        head = Head(out="qa_outputs" if "qa_outputs" in present else "classifier")
    modules.update({f"head.{name}": present.get(getattr(head, name)) for name in ("dense", "norm", "out")})
    for name, module in modules.items():
        for kind, weight in module.named_parameters() if module is not None else ():
            # A head may share the embeddings' matrix, which safetensors refuses.
            weights[f"{name}.{kind}"] = weight.detach().clone() if name == "head.out" else weight.detach().contiguous()
    return weights
