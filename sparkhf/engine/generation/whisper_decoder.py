"""Whisper's decoder on a CPU, with a KV cache from which finished sequences are dropped."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparkhf import compat

# From this many rows on, oneDNN multiplies a decode step's thin matrices faster than torch's default, up to threefold.
MIN_ONEDNN_ROWS = 4


class WhisperDecoder:
    """Decodes one batch of clips with the weights of a transformers Whisper model.

    Cross-attention has no KV cache. Its key projection is applied to the query, and its value projection to the
    attended state, so all heads of all layers attend to the encoder's states themselves. That spares projecting 1,500
    states twice for each layer, and storing the results: about 490 MB for each clip in whisper-large.

    Args:
        model: The `WhisperForConditionalGeneration`.
        encoder_states: The encoder's output, [clips, frames, width]. `drop` reorders it in place.
        max_tokens: The greatest length that a sequence will reach.

    Attributes:
        clips: For each slot of the KV cache, the index in the batch of the clip that it holds.
        length: How many tokens of each sequence are in the KV cache.
    """

    def __init__(self, model: Any, encoder_states: Tensor, max_tokens: int) -> None:
        self.decoder = model.model.decoder
        self.lm_head = model.proj_out
        self.heads = model.config.decoder_attention_heads
        self.encoder_states = encoder_states
        clip_count, _, width = encoder_states.shape
        self.clips = torch.arange(clip_count)
        self.length = 0
        cache_shape = (clip_count, len(self.decoder.layers), self.heads, max_tokens, width // self.heads)
        self.keys = encoder_states.new_empty(cache_shape)
        self.values = encoder_states.new_empty(cache_shape)

    def next_logits(self, token_ids: Tensor) -> Tensor:
        """Appends tokens, [slots, tokens], and returns each slot's logits for the next one.

        The first call is the prefill, and may have several tokens. Each later call is a decode step, and has one.
        """
        end = self.length + token_ids.shape[1]
        hidden = self.decoder.embed_tokens(token_ids) + self.decoder.embed_positions.weight[self.length : end]
        for index, layer in enumerate(self.decoder.layers):
            hidden += self._attend_to_tokens(layer.self_attn, index, layer.self_attn_layer_norm(hidden))
            hidden += self._attend_to_audio(layer.encoder_attn, layer.encoder_attn_layer_norm(hidden))
            expanded = _apply_linear(layer.fc1, layer.final_layer_norm(hidden))
            hidden += _apply_linear(layer.fc2, layer.activation_fn(expanded))
        self.length = end
        return _apply_linear(self.lm_head, self.decoder.layer_norm(hidden[:, -1]))

    def drop(self, is_finished: Tensor) -> None:
        """Frees the slots that the mask marks. The last sequences move into them, so that the rest are not copied."""
        remaining = int((~is_finished).sum())
        holes = is_finished[:remaining].nonzero()[:, 0]
        moved = remaining + (~is_finished[remaining:]).nonzero()[:, 0]
        for cache in (self.keys, self.values):
            cache[holes, :, :, : self.length] = cache[moved, :, :, : self.length]
        self.encoder_states[holes] = self.encoder_states[moved]
        self.clips[holes] = self.clips[moved]
        self.keys = self.keys[:remaining]
        self.values = self.values[:remaining]
        self.encoder_states = self.encoder_states[:remaining]
        self.clips = self.clips[:remaining]

    def _attend_to_tokens(self, attention: Any, layer_index: int, hidden: Tensor) -> Tensor:
        end = self.length + hidden.shape[1]
        keys = self.keys[:, layer_index, :, :end]
        values = self.values[:, layer_index, :, :end]
        keys[:, :, self.length :] = self._project_to_heads(attention.k_proj, hidden)
        values[:, :, self.length :] = self._project_to_heads(attention.v_proj, hidden)
        queries = self._project_to_heads(attention.q_proj, hidden)
        attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=self.length == 0)
        return _apply_linear(attention.out_proj, attended.transpose(1, 2).flatten(2))

    def _attend_to_audio(self, attention: Any, hidden: Tensor) -> Tensor:
        """Runs cross-attention. The letters are for slot, head, token, head dimension and the model's width."""
        key_weight = attention.k_proj.weight.unflatten(0, (self.heads, -1))
        value_weight = attention.v_proj.weight.unflatten(0, (self.heads, -1))
        queries = self._project_to_heads(attention.q_proj, hidden)
        wide_queries = torch.einsum("shtd,hdw->shtw", queries, key_weight)
        # All heads go in as the queries of a single head, so that the states are read from memory only once.
        states = self.encoder_states[:, None]
        attended_states = functional.scaled_dot_product_attention(
            wide_queries.flatten(1, 2)[:, None].contiguous(), states, states, scale=queries.shape[-1] ** -0.5
        )
        attended = torch.einsum("shtw,hdw->sthd", attended_states.reshape(wide_queries.shape), value_weight)
        # The attention weights sum to one, so the values' bias can be added after them.
        return _apply_linear(attention.out_proj, attended.flatten(2) + attention.v_proj.bias)

    def _project_to_heads(self, linear: Any, hidden: Tensor) -> Tensor:
        """Returns the projection of [slots, tokens, width] as [slots, heads, tokens, head dimension]."""
        return _apply_linear(linear, hidden).unflatten(2, (self.heads, -1)).transpose(1, 2)


def _apply_linear(linear: Any, x: Tensor) -> Tensor:
    if x.shape[:-1].numel() >= MIN_ONEDNN_ROWS and torch.backends.mkldnn.is_available():
        return compat.onednn_linear()(x.contiguous(), linear.weight, linear.bias, "none", [], "")
    return functional.linear(x, linear.weight, linear.bias)
