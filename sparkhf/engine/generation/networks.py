"""The language models that sparkhf runs itself, each read from transformers' modules into one description."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparkhf.engine.forward.linear import Linear, LinearFactory
from sparkhf.engine.forward.packed import ACTIVATIONS
from sparkhf.engine.forward.padded import named_linears, weight_and_bias

Step = Callable[[Tensor], Tensor]
_silu = partial(functional.silu, inplace=True)
_ACTIVATIONS: dict[str, Step] = {**ACTIVATIONS, "silu": _silu, "swish": _silu}


@dataclass
class Attention:
    norm: Step
    into: Linear  # queries, keys and values; in cross-attention, queries alone
    out: Linear
    source: Linear | None = None  # cross-attention's keys and values
    head_norms: tuple[Step, Step] | None = None


@dataclass
class Layer:
    own: Attention
    norm: Step
    up: Linear  # where it is gated, the gate and then the value
    down: Linear
    cross: Attention | None = None


@dataclass
class Stack:
    embed: Callable[[Tensor, Tensor], Tensor]  # from ids and positions
    layers: list[Layer]
    last_norm: Step
    heads: int
    key_heads: int
    size: int  # of a head
    activation: Step
    gated: bool = False
    norms_first: bool = True
    scaled: bool = True  # whether scores are divided by the root of the size
    rotation: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None  # cosines and sines, from positions
    bias: Step | None = None  # for each head, from how far a key lies after its query


@dataclass
class Network:
    decoder: Stack
    head: Linear
    encoder: Stack | None = None


@dataclass
class _Reader:
    make: LinearFactory
    names: dict[Any, str]

    def linear(self, *modules: Any, bias: Tensor | None = None) -> Linear:
        """Several modules with one input become one product, under the first one's name."""
        weights, biases = zip(*map(weight_and_bias, modules), strict=True)
        weight = torch.cat(weights) if len(weights) > 1 else weights[0].contiguous()
        return self.make(self.names[modules[0]], weight, torch.cat(biases) if bias is None else bias)


def _gpt2(model: Any, read: _Reader) -> Network:
    body = model.transformer
    config = model.config
    layers = [
        Layer(
            Attention(block.ln_1, read.linear(block.attn.c_attn), read.linear(block.attn.c_proj)),
            *(block.ln_2, read.linear(block.mlp.c_fc), read.linear(block.mlp.c_proj)),
        )
        for block in body.h
    ]
    shape = (config.n_head, config.n_head, config.n_embd // config.n_head, _ACTIVATIONS[config.activation_function])
    return Network(
        Stack(lambda ids, at: body.wte(ids) + body.wpe(at), layers, body.ln_f, *shape), read.linear(model.lm_head)
    )


def _llama(model: Any, read: _Reader) -> Network:
    body = model.model
    config = model.config
    layers = []
    for block in body.layers:
        own = block.self_attn
        mlp = block.mlp
        attention = Attention(
            block.input_layernorm, read.linear(own.q_proj, own.k_proj, own.v_proj), read.linear(own.o_proj)
        )
        attention.head_norms = (own.q_norm, own.k_norm) if hasattr(own, "q_norm") else None
        up = read.linear(mlp.gate_proj, mlp.up_proj)
        down = read.linear(mlp.down_proj)
        layers.append(Layer(attention, block.post_attention_layernorm, up, down))
    rotary = getattr(body, "rotary_emb", None) or own.rotary_emb
    like = body.norm.weight

    def rotation(positions: Tensor) -> tuple[Tensor, Tensor]:
        cosines, sines = rotary(like, positions[None])
        return cosines[0, :, None], sines[0, :, None]

    shape = (config.num_attention_heads, config.num_key_value_heads, own.head_dim, _ACTIVATIONS[config.hidden_act])
    stack = Stack(lambda ids, _: body.embed_tokens(ids), layers, body.norm, *shape, gated=True, rotation=rotation)
    return Network(stack, read.linear(model.lm_head))


def _t5(model: Any, read: _Reader) -> Network:
    config = model.config

    def stack(part: Any) -> Stack:
        layers = []
        for first, *crossing, last in (block.layer for block in part.block):
            own = first.SelfAttention
            dense = last.DenseReluDense
            up = read.linear(dense.wi_0, dense.wi_1) if config.is_gated_act else read.linear(dense.wi)
            attention = Attention(first.layer_norm, read.linear(own.q, own.k, own.v), read.linear(own.o))
            layers.append(layer := Layer(attention, last.layer_norm, up, read.linear(dense.wo)))
            for one in crossing:
                cross = one.EncDecAttention
                layer.cross = Attention(
                    one.layer_norm, read.linear(cross.q), read.linear(cross.o), read.linear(cross.k, cross.v)
                )
        shape = (
            config.num_heads,
            config.num_heads,
            config.d_kv,
            _ACTIVATIONS[config.dense_act_fn],
            config.is_gated_act,
        )
        bias = _relative_bias(part.block[0].layer[0].SelfAttention)
        return Stack(
            lambda ids, _: part.embed_tokens(ids), layers, part.final_layer_norm, *shape, scaled=False, bias=bias
        )

    head = read.linear(model.lm_head)
    factor = config.d_model**-0.5 if getattr(config, "scale_decoder_outputs", config.tie_word_embeddings) else 1
    return Network(stack(model.decoder), lambda x: head(x * factor), stack(model.encoder))


def _relative_bias(attention: Any) -> Step:
    reach = attention.relative_attention_max_distance
    device = attention.q.weight.device
    whole = attention.compute_bias(reach + 1, reach + 1, device)[0]
    # Past its reach the bias stays the same.
    table = torch.cat([whole[:, -1, :-1], whole[:, 0]], dim=1)
    return lambda distances: table[:, distances.clamp(-reach, reach) + reach]


def _bart(model: Any, read: _Reader) -> Network:
    config = model.config

    def stack(part: Any, heads: int) -> Stack:
        layers = []
        for block in part.layers:
            own = block.self_attn
            into = read.linear(own.q_proj, own.k_proj, own.v_proj)
            attention = Attention(block.self_attn_layer_norm, into, read.linear(own.out_proj))
            layers.append(
                layer := Layer(attention, block.final_layer_norm, read.linear(block.fc1), read.linear(block.fc2))
            )
            if cross := getattr(block, "encoder_attn", None):
                into = read.linear(cross.q_proj)
                out = read.linear(cross.out_proj)
                source = read.linear(cross.k_proj, cross.v_proj)
                layer.cross = Attention(block.encoder_attn_layer_norm, into, out, source)
        places = part.embed_positions.weight[getattr(part.embed_positions, "offset", 0) :]
        norm = getattr(part, "layernorm_embedding", _same)
        factor = getattr(part, "embed_scale", 1)

        def embed(ids: Tensor, positions: Tensor) -> Tensor:
            return norm(part.embed_tokens(ids) * factor + places[positions])

        shape = (heads, heads, config.d_model // heads, _ACTIVATIONS[config.activation_function])
        return Stack(embed, layers, _same, *shape, norms_first=False)

    decoder = stack(model.model.decoder, config.decoder_attention_heads)
    head = read.linear(model.lm_head, bias=model.final_logits_bias[0])
    return Network(decoder, head, stack(model.model.encoder, config.encoder_attention_heads))


def _same(x: Tensor) -> Tensor:
    return x


FAMILIES = {
    "gpt2": _gpt2,
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _llama),
    **dict.fromkeys(("t5", "mt5"), _t5),
    **dict.fromkeys(("bart", "marian"), _bart),
}


def why_no_network(config: Any) -> str | None:
    """Also what the check at load would miss, since it shows only in long texts."""
    if config.model_type not in FAMILIES:
        return f"it generates with {', '.join(FAMILIES)} models, and this one is {config.model_type}"
    if getattr(config, "sliding_window", None) and getattr(config, "use_sliding_window", True):
        return "the model has a sliding window"
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    if rope.get("rope_type", rope.get("type")) in ("dynamic", "longrope"):
        return "the model's positions change with the text's length"
    return None


def read_network(model: Any, make: LinearFactory) -> Network:
    names = {module: name for name, module in named_linears(model, with_head=True).items()}
    return FAMILIES[model.config.model_type](model, _Reader(make, names))
