"""Reads a transformers language model into a `Network`, the description that sparkhf's generation runs.

There is a function for each model family. The network calls the model's embeddings and norms as they are, and
rebuilds its linear layers at the chosen precision.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparkhf.engine.forward.families import why_long_texts_differ
from sparkhf.engine.forward.linear import Linear, LinearFactory
from sparkhf.engine.forward.padded import named_linears, weight_and_bias
from sparkhf.engine.forward.projections import ACTIVATIONS
from sparkhf.engine.generation.transformer import Attention, Layer, Network, Stack, TensorFunction


@dataclass
class _LinearBuilder:
    """Rebuilds a model's linear modules with `make_linear`, under the names that their int8 statistics have.

    Attributes:
        copies_weights: Whether modules are fused by joining their weights, which is quicker, or only their outputs.
    """

    make_linear: LinearFactory
    name_by_module: dict[Any, str]
    copies_weights: bool

    def __call__(self, *modules: Any, bias: Tensor | None = None) -> Linear:
        """Fuses modules that take the same input into a single linear layer, which is named after the first of them.

        If `bias` is given, it replaces the biases of the modules.
        """
        if len(modules) > 1 and not self.copies_weights:
            linears = list(map(self, modules))
            return lambda x: torch.cat([linear(x) for linear in linears], dim=1)
        weights, biases = zip(*map(weight_and_bias, modules), strict=True)
        weight = torch.cat(weights) if len(weights) > 1 else weights[0].contiguous()
        if bias is None:
            bias = torch.cat(biases)
        return self.make_linear(self.name_by_module[modules[0]], weight, bias)


def _read_gpt2(model: Any, build_linear: _LinearBuilder) -> Network:
    base = model.transformer
    config = model.config
    layers = [
        Layer(
            self_attention=Attention(
                norm=block.ln_1, in_proj=build_linear(block.attn.c_attn), out_proj=build_linear(block.attn.c_proj)
            ),
            mlp_norm=block.ln_2,
            up_proj=build_linear(block.mlp.c_fc),
            down_proj=build_linear(block.mlp.c_proj),
        )
        for block in base.h
    ]
    decoder = Stack(
        embed=lambda ids, positions: base.wte(ids) + base.wpe(positions),
        layers=layers,
        final_norm=base.ln_f,
        num_heads=config.n_head,
        num_kv_heads=config.n_head,
        head_dim=config.n_embd // config.n_head,
        activation=ACTIVATIONS[config.activation_function],
    )
    return Network(decoder, lm_head=build_linear(model.lm_head))


def _read_llama(model: Any, build_linear: _LinearBuilder) -> Network:
    """Reads Llama, or a model that is built like it, such as Mistral or Qwen."""
    base = model.model
    config = model.config
    layers = [_read_llama_layer(block, build_linear) for block in base.layers]
    last_attention = base.layers[-1].self_attn
    # Depending on the version of transformers, the rotary embedding belongs to the model or to each attention module.
    rotary_module = getattr(base, "rotary_emb", None) or last_attention.rotary_emb
    # The rotary module takes only the dtype and the device from its first argument.
    example_tensor = base.norm.weight

    def rotary_embedding(positions: Tensor) -> tuple[Tensor, Tensor]:
        cosines, sines = rotary_module(example_tensor, positions[None])
        return cosines[0, :, None], sines[0, :, None]

    decoder = Stack(
        embed=lambda ids, positions: base.embed_tokens(ids),
        layers=layers,
        final_norm=base.norm,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=last_attention.head_dim,
        activation=ACTIVATIONS[config.hidden_act],
        is_gated=True,
        rotary_embedding=rotary_embedding,
    )
    return Network(decoder, lm_head=build_linear(model.lm_head))


def _read_llama_layer(block: Any, build_linear: _LinearBuilder) -> Layer:
    attention = block.self_attn
    return Layer(
        self_attention=Attention(
            norm=block.input_layernorm,
            in_proj=build_linear(attention.q_proj, attention.k_proj, attention.v_proj),
            out_proj=build_linear(attention.o_proj),
            qk_norms=(attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else None,
        ),
        mlp_norm=block.post_attention_layernorm,
        up_proj=build_linear(block.mlp.gate_proj, block.mlp.up_proj),
        down_proj=build_linear(block.mlp.down_proj),
    )


def _read_t5(model: Any, build_linear: _LinearBuilder) -> Network:
    """Reads T5 or mT5."""
    config = model.config

    def read_stack(module: Any) -> Stack:
        return Stack(
            embed=lambda ids, positions: module.embed_tokens(ids),
            layers=[_read_t5_layer(block, config.is_gated_act, build_linear) for block in module.block],
            final_norm=module.final_layer_norm,
            num_heads=config.num_heads,
            num_kv_heads=config.num_heads,
            head_dim=config.d_kv,
            activation=ACTIVATIONS[config.dense_act_fn],
            is_gated=config.is_gated_act,
            scales_scores=False,
            # Only the first layer has a relative attention bias, and all layers use it.
            relative_bias=_read_t5_relative_bias(module.block[0].layer[0].SelfAttention),
        )

    lm_head = build_linear(model.lm_head)
    scales_outputs = getattr(config, "scale_decoder_outputs", config.tie_word_embeddings)
    output_scale = config.d_model**-0.5 if scales_outputs else 1
    return Network(
        decoder=read_stack(model.decoder),
        lm_head=lambda hidden: lm_head(hidden * output_scale),
        encoder=read_stack(model.encoder),
    )


def _read_t5_layer(block: Any, is_gated: bool, build_linear: _LinearBuilder) -> Layer:
    """Reads a T5 block, whose sublayers are self-attention, cross-attention in a decoder only, and feed-forward."""
    attention_sublayer, *cross_sublayers, mlp_sublayer = block.layer
    attention = attention_sublayer.SelfAttention
    mlp = mlp_sublayer.DenseReluDense
    layer = Layer(
        self_attention=Attention(
            norm=attention_sublayer.layer_norm,
            in_proj=build_linear(attention.q, attention.k, attention.v),
            out_proj=build_linear(attention.o),
        ),
        mlp_norm=mlp_sublayer.layer_norm,
        up_proj=build_linear(mlp.wi_0, mlp.wi_1) if is_gated else build_linear(mlp.wi),
        down_proj=build_linear(mlp.wo),
    )
    if cross_sublayers:
        cross_sublayer = cross_sublayers[-1]
        cross_attention = cross_sublayer.EncDecAttention
        layer.cross_attention = Attention(
            norm=cross_sublayer.layer_norm,
            in_proj=build_linear(cross_attention.q),
            out_proj=build_linear(cross_attention.o),
            encoder_kv_proj=build_linear(cross_attention.k, cross_attention.v),
        )
    return layer


def _read_t5_relative_bias(attention: Any) -> TensorFunction:
    """Returns a function that looks up each head's attention bias by how far a key lies after its query."""
    max_distance = attention.relative_attention_max_distance
    device = attention.q.weight.device
    # This has shape [heads, queries, keys]. Its last query sees every negative distance, and its first all the others.
    bias = attention.compute_bias(max_distance + 1, max_distance + 1, device)[0]
    bias_by_distance = torch.cat([bias[:, -1, :-1], bias[:, 0]], dim=1)
    # Beyond the greatest distance, the bias stays the same.
    return lambda distances: bias_by_distance[:, distances.clamp(-max_distance, max_distance) + max_distance]


def _read_bart(model: Any, build_linear: _LinearBuilder) -> Network:
    """Reads BART or Marian."""
    config = model.config

    def read_stack(module: Any, num_heads: int) -> Stack:
        layers = [_read_bart_layer(block, build_linear) for block in module.layers]
        position_offset = getattr(module.embed_positions, "offset", 0)
        position_embeddings = module.embed_positions.weight[position_offset:]
        embedding_norm = getattr(module, "layernorm_embedding", _identity)
        embedding_scale = getattr(module, "embed_scale", 1)

        def embed(ids: Tensor, positions: Tensor) -> Tensor:
            return embedding_norm(module.embed_tokens(ids) * embedding_scale + position_embeddings[positions])

        return Stack(
            embed=embed,
            layers=layers,
            final_norm=_identity,
            num_heads=num_heads,
            num_kv_heads=num_heads,
            head_dim=config.d_model // num_heads,
            activation=ACTIVATIONS[config.activation_function],
            is_pre_norm=False,
        )

    return Network(
        decoder=read_stack(model.model.decoder, config.decoder_attention_heads),
        lm_head=build_linear(model.lm_head, bias=model.final_logits_bias[0]),
        encoder=read_stack(model.model.encoder, config.encoder_attention_heads),
    )


def _read_bart_layer(block: Any, build_linear: _LinearBuilder) -> Layer:
    attention = block.self_attn
    layer = Layer(
        self_attention=Attention(
            norm=block.self_attn_layer_norm,
            in_proj=build_linear(attention.q_proj, attention.k_proj, attention.v_proj),
            out_proj=build_linear(attention.out_proj),
        ),
        mlp_norm=block.final_layer_norm,
        up_proj=build_linear(block.fc1),
        down_proj=build_linear(block.fc2),
    )
    cross_attention = getattr(block, "encoder_attn", None)
    if cross_attention:
        layer.cross_attention = Attention(
            norm=block.encoder_attn_layer_norm,
            in_proj=build_linear(cross_attention.q_proj),
            out_proj=build_linear(cross_attention.out_proj),
            encoder_kv_proj=build_linear(cross_attention.k_proj, cross_attention.v_proj),
        )
    return layer


def _identity(hidden: Tensor) -> Tensor:
    return hidden


_READER_BY_MODEL_TYPE = {
    "gpt2": _read_gpt2,
    "llama": _read_llama,
    "mistral": _read_llama,
    "qwen2": _read_llama,
    "qwen3": _read_llama,
    "t5": _read_t5,
    "mt5": _read_t5,
    "bart": _read_bart,
    "marian": _read_bart,
}


def why_no_network(config: Any) -> str | None:
    """Returns why a model with this config cannot be run as a `Network`, or None if it can."""
    if config.model_type not in _READER_BY_MODEL_TYPE:
        return f"it generates with {', '.join(_READER_BY_MODEL_TYPE)} models, and this one is {config.model_type}"
    return why_long_texts_differ(config)


def read_network(model: Any, make_linear: LinearFactory, copies_weights: bool = True) -> Network:
    """Returns the `Network` of a transformers model, with its linear layers built by `make_linear`.

    The network keeps the model alive. Unless it `copies_weights`, it takes no memory besides.
    """
    name_by_module = {module: name for name, module in named_linears(model, with_head=True).items()}
    read_family = _READER_BY_MODEL_TYPE[model.config.model_type]
    return read_family(model, _LinearBuilder(make_linear, name_by_module, copies_weights))
