"""The packed encoder: sparkhf's forward pass for BERT-family models, without padding.

A batch is one matrix of shape [tokens, hidden_size], in which the sequences lie end to end. Only attention needs to
know where each sequence ends.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sparkhf.engine.forward.attention import AttentionLayout
from sparkhf.engine.forward.linear import Linear, LinearFactory
from sparkhf.engine.forward.packed_weights import FAMILIES, Head
from sparkhf.engine.runtime.devices import to_device
from sparkhf.tasks.base import PER_TOKEN, Encoded, Reads
from sparkhf.tasks.text import POSITIONS_AFTER_PADDING

_TANH_GELU = partial(torch.ops.aten.gelu_, approximate="tanh")
# These all work in place, so that the widest matrix of a layer is not allocated twice.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": torch.ops.aten.gelu_,
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "relu": torch.relu_,
    "tanh": torch.tanh_,
}


def activation_name(config: Any) -> str:
    """Returns the name of the activation function in the encoder's feed-forward layers."""
    return config.activation if config.model_type == "distilbert" else config.hidden_act


def why_not_packed(config: Any) -> str | None:
    """Returns why the packed encoder cannot run a model with this config, or None if it can."""
    if config.model_type not in FAMILIES:
        return f"it runs {', '.join(FAMILIES)} models, and this one is {config.model_type}"
    if getattr(config, "is_decoder", False):
        return "the model is set up as a decoder"
    if getattr(config, "position_embedding_type", None) not in (None, "absolute"):
        return "the model has relative positions"
    if activation_name(config) not in ACTIVATIONS:
        return f"it lacks the activation {activation_name(config)}"
    return None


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
    """The forward pass of a BERT-family encoder and its head, computed from a flat dict of weights.

    Many tasks read a single token of each sequence, its *focus token*, such as [CLS] or [MASK]. The last layer is then
    computed for that token alone. It costs little and decides much, so that layer stays in fp32, as the head does.

    Args:
        config: The model's transformers config.
        weights: The weights, under the names that `packed_weights` gives them.
        reads: Which of the model's outputs the task reads.
        layout: The class that computes attention on `device`.
        device: The device to move the weights to.
        dtype: The dtype of the weights of the full layers, and of the hidden states between them.
        make_linear: Builds the linear layers of the full layers, as for int8. By default they are torch's.

    Attributes:
        num_full_layers: How many layers are computed for every token: all of them, or all but the last.
    """

    # These tell the batcher that padding takes none of the token budget, and that a batch may mix lengths.
    pads = False
    ragged = True

    def __init__(
        self,
        config: Any,
        weights: dict[str, Tensor],
        reads: Reads,
        layout: type[AttentionLayout],
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        make_linear: LinearFactory | None = None,
    ) -> None:
        self.config = config
        self.reads = reads
        self.layout = layout
        self.device = device
        self.num_heads = config.num_attention_heads
        self.num_layers = config.num_hidden_layers
        self.layer_norm_eps = getattr(config, "layer_norm_eps", 1e-12)
        self.activation = ACTIVATIONS[activation_name(config)]
        head = FAMILIES[config.model_type].heads.get(reads, Head())
        self.head_activation = ACTIVATIONS[head.activation or activation_name(config)]
        self.num_full_layers = self.num_layers if reads in PER_TOKEN else self.num_layers - 1

        fp32_prefixes = ("head.", f"{self.num_full_layers}.")
        self.weights = {
            name: weight.to(device, torch.float32 if name.startswith(fp32_prefixes) else dtype)
            for name, weight in weights.items()
        }
        self.linears: dict[str, Linear] = {}
        if make_linear:
            for layer in range(self.num_full_layers):
                for projection in ("qkv", "out", "up", "down"):
                    name = f"{layer}.{projection}"
                    self.linears[name] = make_linear(name, *self._weight_and_bias(name))

    def run(self, batch: Sequence[Any]) -> Tensor:
        """Returns the fp32 logits or hidden states that the task reads: [tokens, width] or [sequences, width]."""
        hidden, lengths, focus_indices = self._embed(batch)
        layout = self.layout(lengths, self.device)
        for layer in range(self.num_full_layers):
            qkv = self._linear(f"{layer}.qkv", self._before_attention(layer, hidden))
            qkv = qkv.view(len(hidden), 3, self.num_heads, -1)
            hidden = self._after_attention(layer, hidden, context=layout.attend(qkv).flatten(1))
        if self.num_full_layers < self.num_layers:
            last_layer = self.num_layers - 1
            hidden = hidden.float()
            focus = to_device(focus_indices, self.device)
            attention_input = self._before_attention(last_layer, hidden)
            context = self._attend_from_focus(attention_input[focus], attention_input, layout)
            hidden = self._after_attention(last_layer, hidden[focus], context)
        return self._apply_head(hidden.float())

    def _embed(self, batch: Sequence[Encoded]) -> tuple[Tensor, list[int], np.ndarray]:
        """Returns the embeddings, [tokens, hidden_size], each sequence's length, and the index of its focus token."""
        lengths = [len(sequence.ids) for sequence in batch]
        ids_by_table = token_indices(batch, self.config)
        # DistilBERT has no table of token types.
        tables = [name for name in ids_by_table if f"{name}.weight" in self.weights]
        stacked_ids = to_device(np.stack([ids_by_table[name] for name in tables]), self.device)
        embeddings = (
            functional.embedding(ids, self.weights[f"{name}.weight"])
            for name, ids in zip(tables, stacked_ids, strict=True)
        )
        hidden = reduce(Tensor.add_, embeddings)
        hidden = self._norm("norm", hidden)
        if "project.weight" in self.weights:
            hidden = self._linear("project", hidden)
        starts = np.cumsum([0, *lengths[:-1]])
        focus_offsets = [sequence.focus for sequence in batch]
        return hidden, lengths, starts + focus_offsets

    def _before_attention(self, layer: int, hidden: Tensor) -> Tensor:
        """Returns the input of a layer's attention. A pre-norm model overrides this to normalize it."""
        return hidden

    def _attend_from_focus(self, focus_hidden: Tensor, hidden: Tensor, layout: AttentionLayout) -> Tensor:
        """Returns the last layer's attention output for the focus tokens, without computing any key or value.

        With a single query, q . (Wk x) = (Wk' q) . x and sum(p Wv x) = Wv sum(p x), so both projections are applied
        once a sequence instead of once a token. The key's bias moves all of a query's scores alike, and drops out.

        `hidden` has shape [tokens, hidden_size]. `focus_hidden` and the result have shape [sequences, hidden_size].
        """
        hidden_size = hidden.shape[1]
        weight, bias = self._weight_and_bias(f"{self.num_layers - 1}.qkv")
        _, key_weight, value_weight = weight.view(3, self.num_heads, -1, hidden_size)
        value_bias = bias[2 * hidden_size :]
        query = functional.linear(focus_hidden, weight[:hidden_size], bias[:hidden_size])
        query = query.view(len(focus_hidden), self.num_heads, -1)
        head_dim = query.shape[2]
        # The subscripts are r for the sequence, h for the head, d for head_dim and w for hidden_size.
        projected_query = torch.einsum("rhd,hdw->rhw", query * head_dim**-0.5, key_weight)
        pooled = layout.pool(projected_query, hidden)
        return torch.einsum("rhw,hdw->rhd", pooled, value_weight).reshape(-1, hidden_size) + value_bias

    def _after_attention(self, layer: int, hidden: Tensor, context: Tensor) -> Tensor:
        """Runs the rest of a layer: attention's output projection and the feed-forward block, each with its residual.

        `hidden` is the layer's input and `context` is its attention output. Both have shape [tokens, hidden_size].
        """
        hidden = self._linear(f"{layer}.out", context).to(hidden.dtype).add_(hidden)
        hidden = self._norm(f"{layer}.out_norm", hidden)
        intermediate = self.activation(self._linear(f"{layer}.up", hidden))
        hidden = self._linear(f"{layer}.down", intermediate).to(hidden.dtype).add_(hidden)
        return self._norm(f"{layer}.down_norm", hidden)

    def _apply_head(self, hidden: Tensor) -> Tensor:
        """Applies whichever parts of a head the model has. Without any, it returns the hidden states."""
        if "head.dense.weight" in self.weights:
            hidden = self.head_activation(self._linear("head.dense", hidden))
        if "head.norm.weight" in self.weights:
            hidden = self._norm("head.norm", hidden)
        return self._linear("head.out", hidden) if "head.out.weight" in self.weights else hidden

    def _linear(self, name: str, x: Tensor) -> Tensor:
        if name in self.linears:
            return self.linears[name](x)
        return functional.linear(x, *self._weight_and_bias(name))

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[1:], *self._weight_and_bias(name), eps=self.layer_norm_eps)

    def _weight_and_bias(self, name: str) -> tuple[Tensor, Tensor]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
