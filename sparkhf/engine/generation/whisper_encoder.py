"""Whisper's encoder on a CPU. It makes fewer passes over memory than transformers', and encodes no clip twice."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.modeling_outputs import BaseModelOutput

# An output of the convolutions sees five frames. With this many frames of padding, the last but one sees nothing else.
KEPT_PADDING_FRAMES = 8


class WhisperEncoder:
    """Takes the place of the `forward` of a transformers Whisper encoder, whose layers it calls.

    Attributes:
        states_by_clip: The hidden states of the previous call's clips, by the bytes of their input features. `generate`
            encodes a clip to detect its language, again to transcribe it, and once more for each fallback temperature.
    """

    def __init__(self, encoder: Any) -> None:
        self.encoder = encoder
        self.plain_forward = encoder.forward
        self.heads = encoder.config.encoder_attention_heads
        self.states_by_clip: dict[bytes, Tensor] = {}

    def forward(self, input_features: Tensor, attention_mask: Tensor | None = None, **arguments: Any) -> Any:
        """Returns a new copy of the clips' hidden states. Whisper's own encoder ignores the mask too."""
        if arguments.get("output_attentions") or arguments.get("output_hidden_states"):
            return self.plain_forward(input_features, **arguments)
        keys = [clip.numpy().tobytes() for clip in input_features]
        self.states_by_clip = {key: self.states_by_clip[key] for key in keys if key in self.states_by_clip}
        # A single clip has enough frames for the matrix products, and its activations stay in the CPU's cache.
        for key, clip in zip(keys, input_features, strict=True):
            if key not in self.states_by_clip:
                self.states_by_clip[key] = self._encode(clip)
        states: Any = torch.stack([self.states_by_clip[key] for key in keys])
        return BaseModelOutput(last_hidden_state=states)

    def _encode(self, clip: Tensor) -> Tensor:
        """Returns the hidden states, [frames, width], of one clip's input features."""
        hidden = self._convolve(clip)
        hidden += self.encoder.embed_positions.weight
        for layer in self.encoder.layers:
            hidden += self._attend(layer.self_attn, layer.self_attn_layer_norm(hidden))
            expanded = layer.fc1(layer.final_layer_norm(hidden))
            hidden += layer.fc2(layer.activation_fn(expanded))
        return self.encoder.layer_norm(hidden)

    def _convolve(self, clip: Tensor) -> Tensor:
        """Returns the output of the two convolutions, [frames, width]. The second one halves the number of frames.

        A short clip ends in padding, whose frames are all equal. Most of those are cut out, and one output is repeated.
        """
        frames = clip.shape[1]
        differs_from_last = (clip != clip[:, -1:]).any(dim=0)
        padding_frames = int((differs_from_last.flip(0).cumsum(dim=0) == 0).sum())
        skipped_outputs = max(0, padding_frames - KEPT_PADDING_FRAMES) // 2
        convolved = functional.gelu(self.encoder.conv1(clip[:, : frames - 2 * skipped_outputs]))
        convolved = functional.gelu(self.encoder.conv2(convolved))
        # The last output also sees the convolutions' own zero padding, so it is the one before it that is repeated.
        repeats = torch.ones(convolved.shape[1], dtype=torch.long)
        repeats[-2] += skipped_outputs
        return convolved.T.contiguous().repeat_interleave(repeats, dim=0)

    def _attend(self, attention: Any, hidden: Tensor) -> Tensor:
        queries, keys, values = (
            projection(hidden).view(1, len(hidden), self.heads, -1).transpose(1, 2)
            for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        # The kernel reads the keys and values once for each block of queries, so it pays to gather each head's.
        attended = functional.scaled_dot_product_attention(queries, keys.contiguous(), values.contiguous())
        return attention.out_proj(attended.transpose(1, 2).reshape(hidden.shape))
