"""One description of a transformer language model that covers all families, and the forward pass through its layers.

`networks.py` fills the description in from a transformers model. Hidden states are packed: they have shape
[tokens, hidden_size], with no padding. Attention itself is left to the caller, which holds the KV cache.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sparkhf.engine.forward.linear import Linear

TensorFunction = Callable[[Tensor], Tensor]
# Takes a layer's index and its queries, keys and values, each of shape [tokens, heads, head_dim]. Returns the attention
# output, of shape [tokens, heads * head_dim], or None to end the forward pass there.
SelfAttend = Callable[[int, Tensor, Tensor, Tensor], Tensor | None]
# Takes a layer's index and its queries, and returns the output of attention over the encoder's tokens.
CrossAttend = Callable[[int, Tensor], Tensor]


@dataclass
class Attention:
    """The weights of a self-attention or cross-attention block.

    Attributes:
        norm: The block's layer norm.
        in_proj: The fused projection to queries, keys and values. In cross-attention, it gives only the queries.
        out_proj: The projection of the attention output.
        encoder_kv_proj: In cross-attention, the fused projection of the encoder's output to keys and values.
        qk_norms: The norms of each head's query and key, in a model that has them, such as Qwen 3.
    """

    norm: TensorFunction
    in_proj: Linear
    out_proj: Linear
    encoder_kv_proj: Linear | None = None
    qk_norms: tuple[TensorFunction, TensorFunction] | None = None


@dataclass
class Layer:
    """The weights of a transformer layer.

    Attributes:
        mlp_norm: The layer norm of the feed-forward block.
        up_proj: The first projection of the feed-forward block. If that is gated, it gives the gate, then the value.
        cross_attention: The block that attends to the encoder's output, in the decoder of an encoder-decoder model.
    """

    self_attention: Attention
    mlp_norm: TensorFunction
    up_proj: Linear
    down_proj: Linear
    cross_attention: Attention | None = None


@dataclass
class Stack:
    """An encoder or a decoder: its embeddings, its layers, and the options in which model families differ.

    Attributes:
        embed: Takes token ids and positions, both of shape [tokens], and returns [tokens, hidden_size].
        final_norm: The norm after the last layer. `run` does not apply it.
        num_kv_heads: The number of key and value heads, which is below `num_heads` in grouped-query attention.
        is_gated: Whether the feed-forward blocks are gated, as in SwiGLU.
        is_pre_norm: Whether a block's norm is applied to its input, and not after its residual connection.
        scales_scores: Whether attention scores are divided by the square root of `head_dim`.
        rotary_embedding: Takes positions, and returns their cosines and sines, both of shape [tokens, 1, head_dim].
        relative_bias: Takes how far each key lies after its query, in any shape, and returns what is added to the
            attention scores, with a leading dimension for the heads.
    """

    embed: Callable[[Tensor, Tensor], Tensor]
    layers: list[Layer]
    final_norm: TensorFunction
    num_heads: int
    num_kv_heads: int
    head_dim: int
    activation: TensorFunction
    is_gated: bool = False
    is_pre_norm: bool = True
    scales_scores: bool = True
    rotary_embedding: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None
    relative_bias: TensorFunction | None = None

    def run(
        self,
        ids: Tensor,
        positions: Tensor,
        attention_dtype: torch.dtype,
        self_attend: SelfAttend,
        cross_attend: CrossAttend | None = None,
    ) -> Tensor:
        """Returns the hidden states before the final norm, [tokens, hidden_size], for `ids` of shape [tokens].

        Queries, keys and values are cast to `attention_dtype` before `self_attend` or `cross_attend` gets them.
        """
        hidden = self.embed(ids, positions)
        rotary = self.rotary_embedding(positions) if self.rotary_embedding else None
        for index, layer in enumerate(self.layers):
            block = layer.self_attention
            query, key, value = self._project_qkv(block, hidden, rotary)
            context = self_attend(index, query.to(attention_dtype), key.to(attention_dtype), value.to(attention_dtype))
            if context is None:
                break
            hidden = self._add_residual(block.norm, hidden, block.out_proj(context))

            if cross_attend and layer.cross_attention:
                block = layer.cross_attention
                query = self._project_to_heads(block, hidden)
                context = cross_attend(index, query.to(attention_dtype))
                hidden = self._add_residual(block.norm, hidden, block.out_proj(context))

            hidden = self._add_residual(layer.mlp_norm, hidden, self._feed_forward(layer, hidden))
        return hidden

    def _project_to_heads(self, block: Attention, hidden: Tensor) -> Tensor:
        """Returns the output of the block's `in_proj`, in shape [tokens, heads, head_dim]."""
        return block.in_proj(self._block_input(block.norm, hidden)).view(len(hidden), -1, self.head_dim)

    def _project_qkv(
        self, block: Attention, hidden: Tensor, rotary: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns self-attention's queries, keys and values, with any QK norms and rotary embeddings applied."""
        qkv = self._project_to_heads(block, hidden)
        query, key, value = qkv.split([self.num_heads, self.num_kv_heads, self.num_kv_heads], dim=1)
        if block.qk_norms:
            query_norm, key_norm = block.qk_norms
            query = query_norm(query)
            key = key_norm(key)
        if rotary:
            query = _apply_rotary_embedding(query, *rotary)
            key = _apply_rotary_embedding(key, *rotary)
        return query, key, value

    def _feed_forward(self, layer: Layer, hidden: Tensor) -> Tensor:
        """Returns the output of the layer's feed-forward block, before the residual connection."""
        intermediate = layer.up_proj(self._block_input(layer.mlp_norm, hidden))
        if not self.is_gated:
            return layer.down_proj(self.activation(intermediate))
        gate, value = intermediate.chunk(2, dim=1)
        return layer.down_proj(self.activation(gate) * value)

    def _block_input(self, norm: TensorFunction, hidden: Tensor) -> Tensor:
        """Returns the hidden states, normalized if this is a pre-norm model."""
        return norm(hidden) if self.is_pre_norm else hidden

    def _add_residual(self, norm: TensorFunction, hidden: Tensor, block_output: Tensor) -> Tensor:
        """Returns the sum of the hidden states and a block's output, normalized if this is a post-norm model."""
        return hidden + block_output if self.is_pre_norm else norm(hidden + block_output)


@dataclass
class Network:
    """A whole language model. Its `lm_head` turns the decoder's final hidden states into logits."""

    decoder: Stack
    lm_head: Linear
    encoder: Stack | None = None


def _apply_rotary_embedding(states: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    """Rotates queries or keys of shape [tokens, heads, head_dim], pairing the two halves of each head as Llama does."""
    first_half, second_half = states.chunk(2, dim=2)
    return torch.addcmul(states * cosines, torch.cat([-second_half, first_half], dim=2), sines)
