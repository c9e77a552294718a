"""Runs DeBERTa-v2 and v3 on the packed encoder. Their attention also matches each token with relative positions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparkhf.engine.forward.attention import AttentionPattern
from sparkhf.engine.forward.packed import PackedEncoder
from sparkhf.engine.forward.packed_layer import PackedBatch, PackedLayer, Weights
from sparkhf.engine.forward.projections import ACTIVATIONS


class RelativePositions:
    """Tells which row of the relative position embeddings belongs to each query and key."""

    def __init__(self, config: Any) -> None:
        self.max_distance = getattr(config, "max_relative_positions", -1)
        if self.max_distance < 1:
            self.max_distance = config.max_position_embeddings
        self.buckets = getattr(config, "position_buckets", -1)
        self.span = self.buckets if self.buckets > 0 else self.max_distance
        self.rows = torch.empty(0, 0, dtype=torch.int64)

    def rows_for(self, length: int, device: torch.device) -> tuple[slice, Tensor]:
        """Returns the rows that a sequence of that length uses, and the one of them for each query and key."""
        if len(self.rows) < length:
            positions = torch.arange(length)
            distances = self._bucket(positions[:, None] - positions)
            self.rows = (distances + self.span).clamp(0, 2 * self.span - 1)
        first_row = int(self.rows[0, length - 1])
        last_row = int(self.rows[length - 1, 0])
        return slice(first_row, last_row + 1), (self.rows[:length, :length] - first_row).to(device)

    def _bucket(self, distances: Tensor) -> Tensor:
        """Keeps short distances as they are, and puts longer ones into buckets that grow exponentially."""
        if self.buckets <= 0:
            return distances
        exact = self.buckets // 2
        # Both logarithms are in fp32, so that a distance at a bucket's edge falls where transformers puts it.
        share = torch.log(distances.abs().clamp(min=1) / exact) / torch.tensor((self.max_distance - 1) / exact).log()
        buckets = torch.ceil(share * (exact - 1)).long() + exact
        return torch.where(distances.abs() <= exact, distances, buckets * distances.sign())


@dataclass(frozen=True)
class DisentangledScores:
    """The content-to-position and position-to-content terms of one layer's attention scores.

    Attributes:
        position_keys: The keys of the relative positions, [heads, head_dim, rows], if the model has that term.
        position_queries: Their queries, likewise.
    """

    positions: RelativePositions
    position_keys: Tensor | None
    position_queries: Tensor | None

    def __call__(self, query: Tensor, key: Tensor) -> Tensor:
        """Returns [sequences, heads, length, length], unscaled, for two of [sequences, heads, length, head_dim]."""
        sequences, heads, length, _ = query.shape
        used_rows, rows = self.positions.rows_for(length, query.device)
        terms = []
        if self.position_keys is not None:
            products = _multiply_by_head(query, self.position_keys[..., used_rows])
            terms.append(products.gather(3, rows.expand(sequences, heads, -1, -1)))
        if self.position_queries is not None:
            products = _multiply_by_head(key, self.position_queries[..., used_rows])
            terms.append(products.gather(3, rows.T.expand(sequences, heads, -1, -1)).transpose(2, 3))
        return terms[0].add_(terms[1]) if len(terms) > 1 else terms[0]


def _multiply_by_head(states: Tensor, positions: Tensor) -> Tensor:
    """Returns [sequences, heads, length, rows], without copying the positions for each sequence."""
    return torch.einsum("shld,hdr->shlr", states, positions.to(states.dtype))


class PackedDeberta(PackedEncoder):
    """The packed encoder with disentangled attention, and with the convolution that v2 adds to its first layer."""

    def _build_layers(self) -> list[PackedLayer]:
        positions = RelativePositions(self.config)
        # The scores are scaled as if each of their terms had a head_dim of its own.
        terms = 1 + len({"c2p", "p2c"} & set(self.config.pos_att_type or []))
        layers = []
        for index in range(self.config.num_hidden_layers):
            weights = self.weights.within(f"{index}.")
            keys, queries = (self._split_heads(weights, name) for name in ("position_keys", "position_queries"))
            scores = None if keys is None and queries is None else DisentangledScores(positions, keys, queries)
            pattern = AttentionPattern(extra_scores=scores, score_factor=1 / math.sqrt(terms))
            layers.append(PackedLayer(weights, pattern, self.make_linear, self._is_for_focus(weights)))
        return layers

    def _split_heads(self, weights: Weights, name: str) -> Tensor | None:
        positions = weights.get(name)
        return None if positions is None else positions.unflatten(1, (self.architecture.num_heads, -1)).permute(1, 2, 0)

    def _run_layers(self, hidden: Tensor, batch: PackedBatch, model_inputs: Sequence[Any]) -> Tensor:
        first_layer, *later_layers = self.layers
        embeddings = hidden
        hidden = first_layer(embeddings, batch)
        if norm := self.weights.norm("convolution_norm"):
            convolved = self._convolve(embeddings, [sequence.size for sequence in model_inputs])
            hidden = norm(hidden + (convolved[batch.focus] if first_layer.is_for_focus else convolved))
        for layer in later_layers:
            hidden = layer(hidden, batch)
        return hidden

    def _convolve(self, embeddings: Tensor, lengths: list[int]) -> Tensor:
        """Convolves each sequence. They are laid end to end with zeros between them, so that one call does all."""
        weight, bias = self.weights.weight_and_bias("convolution")
        gap = (weight.shape[2] - 1) // 2
        sequence_of_token = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
        places = (torch.arange(len(embeddings)) + gap * sequence_of_token).to(self.device)
        spaced = embeddings.new_zeros(len(embeddings) + gap * len(lengths), embeddings.shape[1])
        spaced[places] = embeddings
        groups = getattr(self.config, "conv_groups", 1)
        # cuDNN's TF32 is on by default, and is not exact.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            convolved = functional.conv1d(spaced.T, weight, bias, padding=gap, groups=groups)
        return ACTIVATIONS[getattr(self.config, "conv_act", "tanh")](convolved.T[places])
