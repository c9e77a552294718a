"""One transformer layer of the packed encoder. Which of its parts exist follows from the weights that a model has."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparkhf.engine.forward.attention import AttentionLayout, AttentionPattern
from sparkhf.engine.forward.families import Architecture
from sparkhf.engine.forward.linear import LinearFactory
from sparkhf.engine.forward.projections import Fusion, Norm, Projection, fuse


@dataclass
class PackedBatch:
    """What all layers share about a batch.

    Attributes:
        layout: Computes attention within each sequence.
        positions: Each token's place in its sequence, [tokens].
        focus: The index of each sequence's focus token, [sequences].
        rotations: The cosines and sines of the positions, for each set of rotary frequencies that has been used.
        encoder_states: In a decoder, the encoder's last hidden states.
    """

    layout: AttentionLayout
    positions: Tensor
    focus: Tensor
    rotations: dict[Any, tuple[Tensor, Tensor]] = field(default_factory=dict)
    encoder_states: Tensor | None = None


@dataclass(frozen=True)
class Weights:
    """The packed weights whose names start with a prefix, and the modules that are made from them."""

    tensors: dict[str, Tensor]
    architecture: Architecture
    prefix: str = ""

    def within(self, prefix: str) -> "Weights":
        return Weights(self.tensors, self.architecture, self.prefix + prefix)

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[self.prefix + name]

    def get(self, name: str) -> Tensor | None:
        return self.tensors.get(self.prefix + name)

    def weight_and_bias(self, name: str) -> tuple[Tensor, Tensor]:
        return self[f"{name}.weight"], self[f"{name}.bias"]

    def has(self, name: str) -> bool:
        """Returns whether the model has the module of that name."""
        return self.get(f"{name}.weight") is not None

    def norm(self, name: str) -> Norm | None:
        """Returns the norm of that name, or None if the model lacks it."""
        if not self.has(name):
            return None
        return Norm(*self.weight_and_bias(name), self.architecture.norm_eps, self.architecture.is_rms_norm)

    def projection(self, name: str, fusion: Fusion, make_linear: LinearFactory | None = None) -> Projection:
        """Returns the linear layer of that name with the work around it. Without `make_linear` it is torch's."""
        weight, bias = self.weight_and_bias(name)
        if make_linear:
            return fuse(make_linear(self.prefix + name, weight, bias), fusion)
        return fuse(partial(functional.linear, weight=weight, bias=bias), fusion)


class PackedLayer:
    """A layer of attention and a feed-forward block, for hidden states of the shape [tokens, hidden_size].

    Args:
        weights: The layer's weights.
        pattern: What its attention does besides the plain computation.
        make_linear: Builds its linear layers, as for int8. By default they are torch's.
        is_for_focus: Whether its output is needed only for the focus tokens. That costs little and decides much, so
            the projections that see those tokens alone stay in fp32.
    """

    def __init__(
        self, weights: Weights, pattern: AttentionPattern, make_linear: LinearFactory | None, is_for_focus: bool
    ) -> None:
        architecture = weights.architecture
        self.weights = weights
        self.pattern = pattern
        self.is_for_focus = is_for_focus
        self.num_heads = architecture.num_heads
        self.num_kv_heads = architecture.num_kv_heads or architecture.num_heads
        self.head_dim = weights.weight_and_bias("out")[0].shape[1] // self.num_heads
        self.head_norms = (weights.norm("query_norm"), weights.norm("key_norm"))
        self.rotary_frequencies = weights.get("rotary_frequencies")
        self.pools_hidden_states = is_for_focus and pattern.is_plain and self.rotary_frequencies is None

        if not self.pools_hidden_states:
            self.qkv = weights.projection("qkv", Fusion(norm_before=weights.norm("qkv_norm")), make_linear)
        self.make_output_linear = None if is_for_focus else make_linear
        self.out = self._residual_projection("out")
        up_fusion = Fusion(weights.norm("up_norm"), architecture.activation, architecture.is_gated)
        self.up = weights.projection("up", up_fusion, self.make_output_linear)
        self.down = self._residual_projection("down")

    def _residual_projection(self, name: str) -> Projection:
        fusion = Fusion(adds_residual=True, norm_after=self.weights.norm(f"{name}_norm"))
        return self.weights.projection(name, fusion, self.make_output_linear)

    def __call__(self, hidden: Tensor, batch: PackedBatch) -> Tensor:
        """Returns the layer's output for all tokens or, if `is_for_focus`, for the focus tokens."""
        hidden = self._self_attention(hidden, batch)
        return self.down(self.up(hidden), hidden)

    def _self_attention(self, hidden: Tensor, batch: PackedBatch) -> Tensor:
        if not self.is_for_focus:
            return self.out(self._attend(hidden, batch), hidden)
        hidden = hidden.float()
        if self.pools_hidden_states:
            context = self._attend_from_focus(hidden, batch)
        else:
            context = self._attend(hidden, batch)[batch.focus].float()
        return self.out(context, hidden[batch.focus])

    def _attend(self, hidden: Tensor, batch: PackedBatch) -> Tensor:
        """Returns the attention output of every token, [tokens, heads * head_dim]."""
        qkv = self.qkv(hidden).view(len(hidden), -1, self.head_dim)
        query, key, value = qkv.split([self.num_heads, self.num_kv_heads, self.num_kv_heads], dim=1)
        for heads, norm in zip((query, key), self.head_norms, strict=True):
            if norm:
                heads.copy_(norm(heads))
        if self.rotary_frequencies is not None:
            queries_and_keys = qkv[:, : self.num_heads + self.num_kv_heads]
            batch.layout.rotate(queries_and_keys, *self._rotation(self.rotary_frequencies, batch))
        return batch.layout.attend(query, key, value, self.pattern).flatten(1)

    def _rotation(self, frequencies: Tensor, batch: PackedBatch) -> tuple[Tensor, Tensor]:
        """Returns the cosines and sines of each token's angles, both [tokens, head_dim / 2]."""
        # Layers with the same window have the same frequencies.
        window = self.pattern.window
        if window not in batch.rotations:
            angles = batch.positions[:, None] * frequencies
            factor = self.weights["rotary_factor"]
            batch.rotations[window] = (angles.cos() * factor, angles.sin() * factor)
        return batch.rotations[window]

    def _attend_from_focus(self, hidden: Tensor, batch: PackedBatch) -> Tensor:
        """Returns the attention output of the focus tokens, [sequences, hidden_size]."""
        if norm := self.weights.norm("qkv_norm"):
            hidden = norm(hidden)
        weight, bias = self.weights.weight_and_bias("qkv")
        width = self.num_heads * self.head_dim
        query = functional.linear(hidden[batch.focus], weight[:width], bias[:width])
        return self._pool(query, hidden, weight[width:], bias[width:], batch)

    def _pool(self, query: Tensor, states: Tensor, weight: Tensor, bias: Tensor, batch: PackedBatch) -> Tensor:
        """Attends from one query for each sequence to all of its `states`, without computing any key or value.

        With a single query, q . (Wk x) = (Wk' q) . x and sum(p Wv x) = Wv sum(p x), so both projections are applied
        once a sequence instead of once a token. The key's bias moves all of a query's scores alike, and drops out.
        `weight` and `bias` are those of the fused key and value projection.
        """
        key_weight, value_weight = weight.view(2, self.num_heads, self.head_dim, -1)
        _, value_bias = bias.chunk(2)
        query = query.view(len(query), self.num_heads, self.head_dim)
        # The subscripts are r for the sequence, h for the head, d for head_dim and w for hidden_size.
        projected_query = torch.einsum("rhd,hdw->rhw", query * self.head_dim**-0.5, key_weight)
        pooled = batch.layout.pool(projected_query, states)
        return torch.einsum("rhw,hdw->rhd", pooled, value_weight).flatten(1) + value_bias
