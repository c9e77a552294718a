"""The packed encoder: sparkhf's forward pass for the families in `families.py`, without padding.

A batch is one matrix of shape [tokens, hidden_size], in which the sequences lie end to end. Only attention needs to
know where each sequence ends.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sparkhf.compat import classifier_stops_at_first_padding
from sparkhf.engine.forward.attention import AttentionLayout, AttentionPattern
from sparkhf.engine.forward.families import describe, head_activation
from sparkhf.engine.forward.linear import LinearFactory
from sparkhf.engine.forward.packed_layer import PackedBatch, PackedLayer, Weights
from sparkhf.engine.forward.projections import ACTIVATIONS, Fusion
from sparkhf.engine.runtime.devices import to_device
from sparkhf.tasks.base import PER_TOKEN, Encoded, Reads
from sparkhf.tasks.text import POSITIONS_AFTER_PADDING

# Takes the lengths of a batch's sequences and its device.
LayoutFactory = Callable[[Sequence[int], torch.device], AttentionLayout]


def token_indices(batch: Sequence[Encoded], config: Any) -> dict[str, np.ndarray]:
    """Returns the input ids ("words"), token type ids ("types") and position ids ("positions") of a packed batch.

    Each has shape [tokens].
    """
    lengths = [len(sequence.ids) for sequence in batch]
    starts = np.cumsum([0, *lengths[:-1]])
    ids = np.fromiter(chain.from_iterable(sequence.ids for sequence in batch), np.int64)
    type_ids_by_sequence = (sequence.type_ids or [0] * len(sequence.ids) for sequence in batch)
    type_ids = np.fromiter(chain.from_iterable(type_ids_by_sequence), np.int64)
    if config.model_type in POSITIONS_AFTER_PADDING:
        # RoBERTa's positions start after the padding id, and skip any "<pad>" that stands in the text.
        is_counted = ids != config.pad_token_id
        running_count = is_counted.cumsum()
        count_before_sequence = (running_count - is_counted)[starts].repeat(lengths)
        positions = (running_count - count_before_sequence) * is_counted + config.pad_token_id
    else:
        positions = np.arange(len(ids)) - starts.repeat(lengths)
    return {"words": ids, "types": type_ids, "positions": positions}


class PackedEncoder:
    """The forward pass of a model's layers and its head, computed from a flat dict of weights.

    Many tasks read a single token of each sequence, its *focus token*, such as [CLS] or [MASK]. The last layer is then
    computed for that token alone, and stays in fp32, as the head does.

    Args:
        config: The model's transformers config.
        tensors: The weights, under the names that `packed_weights` gives them.
        reads: Which of the model's outputs the task reads.
        make_layout: Makes what computes a batch's attention on `device`.
        device: The device to move the weights to.
        dtype: The dtype of the weights of the full layers, and of the hidden states between them.
        make_linear: Builds the linear layers of the full layers, as for int8. By default they are torch's.
    """

    # These tell the batcher that padding takes none of the token budget, and that a batch may mix lengths.
    pads = False
    ragged = True

    def __init__(
        self,
        config: Any,
        tensors: dict[str, Tensor],
        reads: Reads,
        make_layout: LayoutFactory,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        make_linear: LinearFactory | None = None,
    ) -> None:
        self.config = config
        self.reads = reads
        self.make_layout = make_layout
        self.device = device
        self.make_linear = make_linear
        self.architecture = describe(config)
        self.head_activation = ACTIVATIONS[head_activation(config, reads)]
        self.averages_tokens = reads == "logits" and self.architecture.pooling == "mean"
        self.has_focus = reads not in PER_TOKEN and not self.averages_tokens
        self.weights = Weights(self._move_to_device(tensors, dtype), self.architecture)
        self.layers = self._build_layers()

    def _move_to_device(self, tensors: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        if "head.out.bias" in tensors and "head.out.weight" not in tensors:
            tensors = {**tensors, "head.out.weight": tensors["words.weight"]}
        fp32_prefixes = ("head.", "final_norm.", *([self._last_layer_prefix()] if self.has_focus else []))
        return {
            name: tensor.to(self.device, torch.float32 if name.startswith(fp32_prefixes) or "rotary" in name else dtype)
            for name, tensor in tensors.items()
        }

    def _last_layer_prefix(self) -> str:
        return f"{len(self.architecture.windows) - 1}."

    def _build_layers(self) -> list[PackedLayer]:
        layers = []
        for index, window in enumerate(self.architecture.windows):
            weights = self.weights.within(f"{index}.")
            pattern = AttentionPattern(window, distance_bias=self.weights.get("distance_bias"))
            layers.append(PackedLayer(weights, pattern, self.make_linear, self._is_for_focus(weights)))
        return layers

    def _is_for_focus(self, layer_weights: Weights) -> bool:
        return self.has_focus and layer_weights.prefix == self._last_layer_prefix()

    def run(self, model_inputs: Sequence[Any]) -> Tensor:
        """Returns the fp32 logits or hidden states that the task reads: [tokens, width] or [sequences, width]."""
        hidden, lengths = self._embed(model_inputs)
        starts = np.cumsum([0, *lengths[:-1]])
        positions = np.arange(len(hidden)) - starts.repeat(lengths)
        focus = starts + list(map(self._find_focus, model_inputs))
        layout = self.make_layout(lengths, self.device)
        batch = PackedBatch(layout, to_device(positions, self.device), to_device(focus, self.device))

        hidden = self._run_layers(hidden, batch, model_inputs).float()
        if final_norm := self.weights.norm("final_norm"):
            hidden = final_norm(hidden)
        if self.averages_tokens:
            hidden = torch.stack([sequence.mean(dim=0) for sequence in hidden.split(lengths)])
        return self._apply_head(hidden)

    def _run_layers(self, hidden: Tensor, batch: PackedBatch, model_inputs: Sequence[Any]) -> Tensor:
        for layer in self.layers:
            hidden = layer(hidden, batch)
        return hidden

    def _embed(self, sequences: Sequence[Encoded]) -> tuple[Tensor, list[int]]:
        """Returns the embeddings, [tokens, hidden_size], and each sequence's length."""
        ids_by_table = token_indices(sequences, self.config)
        tables = [name for name in ids_by_table if self.weights.has(name)]
        stacked_ids = to_device(np.stack([ids_by_table[name] for name in tables]), self.device)
        embeddings = (
            functional.embedding(ids, self.weights[f"{name}.weight"])
            for name, ids in zip(tables, stacked_ids, strict=True)
        )
        hidden = reduce(Tensor.add_, embeddings)
        if norm := self.weights.norm("norm"):
            hidden = norm(hidden)
        if self.weights.has("project"):
            hidden = self.weights.projection("project", Fusion())(hidden)
        return hidden, [len(sequence.ids) for sequence in sequences]

    def _find_focus(self, sequence: Encoded) -> int:
        """Returns the position of the token that the task, or the model's own classifier, reads."""
        pooling = self.architecture.pooling if self.reads == "logits" else None
        ids = sequence.ids
        if pooling == "last_eos":
            return len(ids) - 1 - ids[::-1].index(self.config.eos_token_id)
        if pooling != "last_before_padding":
            return sequence.focus
        # A text may hold the padding token, which is often the same as the EOS token.
        padding = self.config.pad_token_id
        if padding in ids and classifier_stops_at_first_padding():
            return (ids.index(padding) - 1) % len(ids)
        return next((position for position in reversed(range(len(ids))) if ids[position] != padding), 0)

    def _apply_head(self, hidden: Tensor) -> Tensor:
        """Applies whichever parts of a head the model has. Without any, it returns the hidden states."""
        head = self.weights.within("head.")
        if head.has("dense"):
            hidden = self.head_activation(functional.linear(hidden, *head.weight_and_bias("dense")))
        if norm := head.norm("norm"):
            hidden = norm(hidden)
        return functional.linear(hidden, *head.weight_and_bias("out")) if head.has("out") else hidden
