"""Converts a transformers model's weights for the packed encoder, which has the same names for every model family.

Each of these names is followed by ".weight" or ".bias". A module that has no bias gets zeros.

- "words", "positions", "types", "norm" and "project" are the embedding tables, their layer norm and their projection.
- "0.qkv" is the first layer's fused query, key and value projection, and "0.out" is its attention output projection.
  "0.up" and "0.down" are its feed-forward block. A norm is named after its projection: "0.qkv_norm" and "0.up_norm"
  come before theirs, and "0.out_norm" and "0.down_norm" come after the residual.
- "final_norm" follows the last layer, and "head.dense", "head.norm" and "head.out" are the parts of the task's head.
- BART's decoder has the same names after "decoder.".

The functions at the end add the bare tensors with which some families encode positions.
"""

from typing import Any

import torch
from torch import Tensor, nn

from sparkhf.engine.forward.families import WHOLE_SEQUENCE, Family, Head, describe, family_of
from sparkhf.tasks.base import Reads

# These share the word embeddings' weight in most models, and are then stored only once.
TIED_TO_WORDS = ("head.out.weight", "decoder.words.weight")
# MPNet's bias is the same for all keys that are farther from their query than this.
MPNET_MAX_DISTANCE = 128


def packed_weights(model: Any, reads: Reads) -> dict[str, Tensor]:
    """Returns the weights of the model's layers and of the head that gives `reads`, ready for safetensors."""
    family = family_of(model)
    base = model.base_model
    weights = _read_modules(base, family.outer, prefix="")
    weights |= _read_layers(base.get_submodule(family.layers), family, prefix="")
    if model.config.model_type == "bart":
        weights |= _read_layers(base.decoder.layers, family, prefix="decoder.")

    head = family.heads.get(reads, Head())
    out_path = "qa_outputs" if hasattr(model, "qa_outputs") else head.out
    head_paths = {"dense": head.dense, "norm": head.norm, "out": out_path}
    weights |= _read_modules(model, {name: path for name, path in head_paths.items() if path}, prefix="head.")
    if read_positions := _POSITION_READERS.get(model.config.model_type):
        weights |= read_positions(base)

    # safetensors refuses tensors that share memory.
    words = weights.get("words.weight")
    for name in TIED_TO_WORDS:
        if words is not None and name in weights and weights[name].data_ptr() == words.data_ptr():
            del weights[name]
    return {name: weight.detach().contiguous() for name, weight in weights.items()}


def _read_layers(layers: Any, family: Family, prefix: str) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for index, layer in enumerate(layers):
        weights |= _read_modules(layer, {"qkv": family.qkv, **family.parts}, prefix=f"{prefix}{index}.")
    return weights


def _read_modules(parent: Any, paths_by_name: dict[str, Any], prefix: str) -> dict[str, Tensor]:
    """Returns the weights and biases of those submodules that the parent has. Several paths are fused into one."""
    module_by_path = dict(parent.named_modules(remove_duplicate=False))
    weights = {}
    for name, paths in paths_by_name.items():
        modules: list[Any] = [module_by_path.get(path) for path in ([paths] if isinstance(paths, str) else paths)]
        if not hasattr(modules[0], "weight"):
            continue
        weights[f"{prefix}{name}.weight"] = _concatenate([module.weight for module in modules])
        if not isinstance(modules[0], nn.Embedding):
            weights[f"{prefix}{name}.bias"] = _concatenate(list(map(_bias_or_zeros, modules)))
    return weights


def _bias_or_zeros(module: Any) -> Tensor:
    bias = getattr(module, "bias", None)
    return module.weight.new_zeros(len(module.weight)) if bias is None else bias


def _concatenate(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]


def _read_vit_positions(base: Any) -> dict[str, Tensor]:
    """Returns the embedding of the [CLS] token, and that of each position."""
    return {"first": base.embeddings.cls_token, "positions": base.embeddings.position_embeddings}


def _read_mpnet_positions(base: Any) -> dict[str, Tensor]:
    """Returns each head's attention bias, for the distances from -MPNET_MAX_DISTANCE to MPNET_MAX_DISTANCE."""
    distances = torch.arange(-MPNET_MAX_DISTANCE, MPNET_MAX_DISTANCE + 1)
    buckets = base.encoder.relative_position_bucket(distances)
    return {"distance_bias": base.encoder.relative_attention_bias(buckets).T}


def _read_deberta_positions(base: Any) -> dict[str, Tensor]:
    """Returns each layer's keys and queries of the relative positions, which transformers projects for every batch."""
    embeddings = base.encoder.get_rel_embedding()
    weights: dict[str, Tensor] = {}
    if embeddings is None:
        return weights
    for index, layer in enumerate(base.encoder.layer):
        attention = layer.attention.self
        if "c2p" in attention.pos_att_type:
            project = attention.key_proj if attention.share_att_key else attention.pos_key_proj
            weights[f"{index}.position_keys"] = project(embeddings)
        if "p2c" in attention.pos_att_type:
            project = attention.query_proj if attention.share_att_key else attention.pos_query_proj
            weights[f"{index}.position_queries"] = project(embeddings)
    return weights


def _read_rotary_positions(base: Any) -> dict[str, Tensor]:
    """Returns each layer's rotary frequencies, and the factor for its cosines and sines."""
    weights = {}
    for index, (layer, window) in enumerate(zip(base.layers, describe(base.config).windows, strict=True)):
        # Depending on the version of transformers, the module belongs to the model or to each layer's attention.
        module = next(owner.rotary_emb for owner in (base, *layer.children()) if hasattr(owner, "rotary_emb"))
        layer_type = "full_attention" if window == WHOLE_SEQUENCE else "sliding_attention"
        prefix = "" if hasattr(module, "inv_freq") else f"{layer_type}_"
        weights[f"{index}.rotary_frequencies"] = getattr(module, f"{prefix}inv_freq").clone()
        weights[f"{index}.rotary_factor"] = torch.tensor(float(getattr(module, f"{prefix}attention_scaling", 1)))
    return weights


_POSITION_READERS = {
    "vit": _read_vit_positions,
    "mpnet": _read_mpnet_positions,
    "deberta-v2": _read_deberta_positions,
    **dict.fromkeys(("modernbert", "llama", "qwen2", "qwen3"), _read_rotary_positions),
}
