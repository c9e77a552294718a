"""Converts a transformers model's weights for the packed encoder, which has the same names for every model family.

Each name below is followed by ".weight" or ".bias":

- "words", "positions", "types", "norm" and "project" are the embedding tables, their layer norm and their projection.
- "0.qkv" is the first layer's fused query, key and value projection, and "0.out" is its attention output projection.
  "0.up" and "0.down" are its feed-forward block. A layer norm is named after its projection, as in "0.out_norm".
- "head.dense", "head.norm" and "head.out" are the parts of the task's head.

ViT has the patch embedding "patches" and the final layer norm "head.first_norm". Its [CLS] token and its position
embeddings are the bare tensors "first" and "positions".
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparkhf.tasks.base import Reads


@dataclass(frozen=True)
class Head:
    """The submodule paths of a task's head, in the order in which they run. Any part may be absent.

    Attributes:
        dense: A dense layer.
        activation: The name of the activation function after `dense`, or None for that of the encoder.
        norm: A layer norm.
        out: The layer that gives the logits.
    """

    dense: str | None = None
    activation: str | None = None
    norm: str | None = None
    out: str | None = None


@dataclass(frozen=True)
class Family:
    """The submodule paths at which a family of transformers models keeps its weights.

    Attributes:
        layers: The path of the list of layers, within the base model.
        qkv: The paths of the query, key and value projections, within a layer.
        parts: The paths of a layer's other modules, by the packed encoder's names for them.
        heads: The head for each output that a task can read. Its paths are within the whole model.
    """

    layers: str
    qkv: tuple[str, ...]
    parts: dict[str, str]
    heads: dict[Reads, Head]


def _make_bert_family(classifier: Head, masked_lm: Head) -> Family:
    """Returns a family that has BERT's layers and the given heads."""
    return Family(
        layers="encoder.layer",
        qkv=tuple(f"attention.self.{name}" for name in ("query", "key", "value")),
        parts={
            "out": "attention.output.dense",
            "out_norm": "attention.output.LayerNorm",
            "up": "intermediate.dense",
            "down": "output.dense",
            "down_norm": "output.LayerNorm",
        },
        heads={"logits": classifier, "focus_logits": masked_lm},
    )


_ROBERTA = _make_bert_family(
    classifier=Head(dense="classifier.dense", activation="tanh", out="classifier.out_proj"),
    masked_lm=Head(dense="lm_head.dense", activation="gelu", norm="lm_head.layer_norm", out="lm_head.decoder"),
)
_VIT_NORMS = {"qkv_norm": "layernorm_before", "up_norm": "layernorm_after"}
_VIT_HEADS: dict[Reads, Head] = {
    "logits": Head(out="classifier"),
    "first_token": Head(dense="pooler.dense", activation="tanh"),
}
# The model types that the packed encoder runs.
FAMILIES = {
    "bert": _make_bert_family(
        classifier=Head(dense="bert.pooler.dense", activation="tanh", out="classifier"),
        masked_lm=Head(
            dense="cls.predictions.transform.dense",
            norm="cls.predictions.transform.LayerNorm",
            out="cls.predictions.decoder",
        ),
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "electra": _make_bert_family(
        classifier=Head(dense="classifier.dense", activation="gelu", out="classifier.out_proj"),
        masked_lm=Head(
            dense="generator_predictions.dense",
            activation="gelu",
            norm="generator_predictions.LayerNorm",
            out="generator_lm_head",
        ),
    ),
    "distilbert": Family(
        layers="transformer.layer",
        qkv=tuple(f"attention.{name}_lin" for name in "qkv"),
        parts={
            "out": "attention.out_lin",
            "out_norm": "sa_layer_norm",
            "up": "ffn.lin1",
            "down": "ffn.lin2",
            "down_norm": "output_layer_norm",
        },
        heads={
            "logits": Head(dense="pre_classifier", activation="relu", out="classifier"),
            "focus_logits": Head(dense="vocab_transform", norm="vocab_layer_norm", out="vocab_projector"),
        },
    ),
    "vit": Family(
        layers="layers",
        qkv=tuple(f"attention.{name}_proj" for name in "qkv"),
        parts={"out": "attention.o_proj", "up": "mlp.fc1", "down": "mlp.fc2", **_VIT_NORMS},
        heads=_VIT_HEADS,
    ),
}
_VIT_IN_TRANSFORMERS_4 = Family(
    layers="encoder.layer",
    qkv=tuple(f"attention.attention.{name}" for name in ("query", "key", "value")),
    parts={"out": "attention.output.dense", "up": "intermediate.dense", "down": "output.dense", **_VIT_NORMS},
    heads=_VIT_HEADS,
)


def family_of(model: Any) -> Family:
    """Returns the submodule paths of a loaded model. Those of ViT depend on the version of transformers."""
    is_old_vit = model.config.model_type == "vit" and hasattr(model.base_model, "encoder")
    return _VIT_IN_TRANSFORMERS_4 if is_old_vit else FAMILIES[model.config.model_type]


def packed_weights(model: Any, reads: Reads) -> dict[str, Tensor]:
    """Returns the weights of the encoder and of the head that gives `reads`, ready to be saved as safetensors."""
    family = family_of(model)
    base = model.base_model
    embeddings = base.embeddings
    weights = {}
    if model.config.model_type == "vit":
        weights["first"] = embeddings.cls_token.detach()
        weights["positions"] = embeddings.position_embeddings.detach()
        modules = {"patches": embeddings.patch_embeddings.projection, "head.first_norm": base.layernorm}
    else:
        modules = {
            "words": embeddings.word_embeddings,
            "positions": embeddings.position_embeddings,
            "types": getattr(embeddings, "token_type_embeddings", None),
            "norm": embeddings.LayerNorm,
            "project": getattr(base, "embeddings_project", None),
        }

    for index, layer in enumerate(base.get_submodule(family.layers)):
        for name, path in family.parts.items():
            modules[f"{index}.{name}"] = layer.get_submodule(path)
        for suffix in ("weight", "bias"):
            qkv = [layer.get_parameter(f"{path}.{suffix}") for path in family.qkv]
            weights[f"{index}.qkv.{suffix}"] = torch.cat(qkv)
    modules.update(_find_head_modules(model, family, reads))

    for name, module in modules.items():
        if module is None:
            continue
        for suffix, parameter in module.named_parameters():
            weight = parameter.detach()
            # A head may be tied to the word embeddings, and safetensors refuses tensors that share memory.
            weights[f"{name}.{suffix}"] = weight.clone() if name == "head.out" else weight.contiguous()
    return weights


def _find_head_modules(model: Any, family: Family, reads: Reads) -> dict[str, Any]:
    """Returns the modules of the head by the packed encoder's names, with None for a part that the model lacks."""
    module_by_path = dict(model.named_modules())
    if reads == "token_logits":
        head = Head(out="qa_outputs" if "qa_outputs" in module_by_path else "classifier")
    else:
        head = family.heads.get(reads, Head())
    return {f"head.{part}": module_by_path.get(getattr(head, part)) for part in ("dense", "norm", "out")}
