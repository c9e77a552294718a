"""Runs BART on the packed encoder, as its classifier does: the decoder reads the same text, one token later."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional

from sparkhf.engine.forward.attention import PLAIN_ATTENTION, AttentionPattern
from sparkhf.engine.forward.families import CAUSAL
from sparkhf.engine.forward.linear import LinearFactory
from sparkhf.engine.forward.packed import PackedEncoder, token_indices
from sparkhf.engine.forward.packed_layer import PackedBatch, PackedLayer, Weights
from sparkhf.engine.forward.projections import Fusion
from sparkhf.engine.runtime.devices import to_device
from sparkhf.tasks.base import Encoded

# BART's table of positions starts with this many unused rows.
POSITION_OFFSET = 2


class DecoderLayer(PackedLayer):
    """A causal layer that also attends to the encoder's states. A sequence is equally long on both sides."""

    def __init__(self, weights: Weights, make_linear: LinearFactory | None, is_for_focus: bool) -> None:
        super().__init__(weights, AttentionPattern(CAUSAL), make_linear, is_for_focus)
        self.cross_query = weights.projection("cross_query", Fusion(), self.make_output_linear)
        self.cross_key_value = weights.projection("cross_key_value", Fusion(), self.make_output_linear)
        self.cross_out = self._residual_projection("cross_out")

    def __call__(self, hidden: Tensor, batch: PackedBatch) -> Tensor:
        hidden = self._self_attention(hidden, batch)
        hidden = self.cross_out(self._attend_to_encoder(hidden, batch), hidden)
        return self.down(self.up(hidden), hidden)

    def _attend_to_encoder(self, hidden: Tensor, batch: PackedBatch) -> Tensor:
        assert batch.encoder_states is not None
        query = self.cross_query(hidden)
        if self.is_for_focus:
            weight, bias = self.weights.weight_and_bias("cross_key_value")
            return self._pool(query, batch.encoder_states.float(), weight, bias, batch)
        heads = (self.num_heads, self.head_dim)
        key, value = self.cross_key_value(batch.encoder_states).unflatten(1, (2, *heads)).unbind(1)
        return batch.layout.attend(query.unflatten(1, heads), key, value, PLAIN_ATTENTION).flatten(1)


class PackedBart(PackedEncoder):
    """The packed encoder followed by BART's decoder, whose last layer has the focus."""

    def _last_layer_prefix(self) -> str:
        return f"decoder.{self.config.decoder_layers - 1}."

    def _build_layers(self) -> list[PackedLayer]:
        architecture = replace(self.architecture, num_heads=self.config.decoder_attention_heads)
        decoder = Weights(self.weights.tensors, architecture, prefix="decoder.")
        layer_weights = [decoder.within(f"{index}.") for index in range(self.config.decoder_layers)]
        self.decoder_layers = [
            DecoderLayer(weights, self.make_linear, self._is_for_focus(weights)) for weights in layer_weights
        ]
        return super()._build_layers()

    def _embed(self, sequences: Sequence[Encoded]) -> tuple[Tensor, list[int]]:
        return self._embed_with(self.weights, sequences), [sequence.size for sequence in sequences]

    def _embed_with(self, weights: Weights, sequences: Sequence[Encoded]) -> Tensor:
        """Returns the encoder's or the decoder's embeddings."""
        indices = token_indices(sequences, self.config)
        ids, positions = to_device(np.stack([indices["words"], indices["positions"] + POSITION_OFFSET]), self.device)
        words = (weights if weights.has("words") else self.weights)["words.weight"]
        norm = weights.norm("norm")
        assert norm
        hidden = functional.embedding(ids, words)
        if self.config.scale_embedding:
            hidden *= self.config.d_model**0.5
        return norm(hidden.add_(functional.embedding(positions, weights["positions.weight"])))

    def _run_layers(self, hidden: Tensor, batch: PackedBatch, model_inputs: Sequence[Any]) -> Tensor:
        batch.encoder_states = super()._run_layers(hidden, batch, model_inputs)
        start_token = self.config.decoder_start_token_id
        shifted = [Encoded([start_token, *sequence.ids[:-1]], None) for sequence in model_inputs]
        hidden = self._embed_with(self.weights.within("decoder."), shifted)
        for layer in self.decoder_layers:
            hidden = layer(hidden, batch)
        return hidden
