"""BERT-family encoders with no padding: a batch is one matrix of tokens, and only attention knows where rows end."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sparkhf.engine.linear import Linear, MakeLinear
from sparkhf.engine.packed_weights import FAMILIES
from sparkhf.tasks.base import Encoded, Reads
from sparkhf.tasks.text import POSITIONS_AFTER_PADDING

# All in place: the widest matrix of a layer is not allocated twice.
_TANH_GELU = partial(torch.ops.aten.gelu_, approximate="tanh")
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": torch.ops.aten.gelu_,
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "relu": torch.relu_,
    "tanh": torch.tanh_,
}


def _activation_name(config: Any) -> str:
    return config.activation if config.model_type == "distilbert" else config.hidden_act


def why_not_packed(config: Any) -> str | None:
    if config.model_type not in FAMILIES:
        return f"it runs {', '.join(FAMILIES)} models, and this one is {config.model_type}"
    if getattr(config, "is_decoder", False):
        return "the model is set up as a decoder"
    if getattr(config, "position_embedding_type", None) not in (None, "absolute"):
        return "the model has relative positions"
    if _activation_name(config) not in ACTIVATIONS:
        return f"it lacks the activation {_activation_name(config)}"
    return None


class PackedEncoder:
    pads, ragged = False, True

    def __init__(self, config: Any, weights: dict[str, Tensor], reads: Reads, make_linear: MakeLinear) -> None:
        self.weights, self.reads = weights, reads
        self.heads, self.depth = config.num_attention_heads, config.num_hidden_layers
        self.epsilon = getattr(config, "layer_norm_eps", 1e-12)
        self.padding_id = config.pad_token_id if config.model_type in POSITIONS_AFTER_PADDING else None
        self.activation = ACTIVATIONS[_activation_name(config)]
        self.head_activation = ACTIVATIONS[FAMILIES[config.model_type].head_activation]
        self.whole_layers = self.depth if reads == "tokens" else self.depth - 1
        names = [f"{layer}.{part}" for layer in range(self.whole_layers) for part in ("qkv", "out", "up", "down")]
        # What runs on one token a row costs little and decides much, so it stays in fp32.
        self.linears: dict[str, Linear] = {name: make_linear(name, *self._parameters(name)) for name in names}

    def run(self, batch: Sequence[Encoded]) -> Sequence[Tensor]:
        lengths = [len(row.ids) for row in batch]
        # Neighbours of equal length attend in one call, with no mask.
        runs = [(len(list(equals)), length) for length, equals in groupby(lengths)]
        x = self._embed(batch, lengths)
        for layer in range(self.whole_layers):
            x = self._feed_forward(layer, x, self._attend(self._linear(f"{layer}.qkv", x), runs))
        if self.reads == "tokens":
            return x.split(lengths)
        first = x[torch.from_numpy(np.cumsum([0, *lengths[:-1]]))]
        first = self._feed_forward(self.depth - 1, first, self._attend_from_first(first, x, runs))
        if self.reads == "first_token":
            return first.split(1)
        return self._linear("head.out", self.head_activation(self._linear("head.dense", first))).unbind()

    def _embed(self, batch: Sequence[Encoded], lengths: list[int]) -> Tensor:
        ids = np.fromiter(chain.from_iterable(row.ids for row in batch), np.int64)
        if self.padding_id is None:
            positions = np.concatenate([np.arange(length) for length in lengths])
        else:
            # RoBERTa does not count a "<pad>" that stands in the text.
            counted = np.split(ids != self.padding_id, np.cumsum(lengths[:-1], dtype=int))
            positions = np.concatenate([row.cumsum() * row for row in counted]) + self.padding_id
        x = functional.embedding(torch.from_numpy(ids), self.weights["words.weight"])
        if "types.weight" in self.weights:
            types = np.fromiter(chain.from_iterable(row.type_ids or [0] * len(row.ids) for row in batch), np.int64)
            x += functional.embedding(torch.from_numpy(types), self.weights["types.weight"])
        x += functional.embedding(torch.from_numpy(positions), self.weights["positions.weight"])
        x = self._norm("norm", x)
        return self._linear("project", x) if "project.weight" in self.weights else x

    def _attend(self, qkv: Tensor, runs: list[tuple[int, int]]) -> Tensor:
        context = qkv.new_empty(len(qkv), qkv.shape[1] // 3)
        sizes = [rows * length for rows, length in runs]
        for (rows, length), part, out in zip(runs, qkv.split(sizes), context.split(sizes), strict=True):
            query, key, value = part.view(rows, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(query, key, value)
            out.view(rows, length, self.heads, -1).copy_(attended.transpose(1, 2))
        return context

    def _attend_from_first(self, first: Tensor, x: Tensor, runs: list[tuple[int, int]]) -> Tensor:
        """The last layer's attention for each row's first token, without keys or values for any token.

        With one query, q . (Wk x) = (Wk' q) . x and sum(p Wv x) = Wv sum(p x), so both projections are applied
        once a row instead of once a token. The key's bias moves all of a row's scores alike, and drops out.
        """
        width = x.shape[1]
        weight, bias = self._parameters(f"{self.depth - 1}.qkv")
        _, key_weight, value_weight = weight.view(3, self.heads, -1, width)
        query = functional.linear(first, weight[:width], bias[:width]).view(len(first), self.heads, -1)
        probes = torch.einsum("rhd,hdw->rhw", query * query.shape[2] ** -0.5, key_weight)
        mixed = []
        parts = x.split([rows * length for rows, length in runs])
        for (rows, length), part, probe in zip(runs, parts, probes.split([rows for rows, _ in runs]), strict=True):
            tokens = part.view(rows, length, width)
            mixed.append((probe @ tokens.transpose(1, 2)).softmax(dim=2) @ tokens)
        return torch.einsum("rhw,hdw->rhd", torch.cat(mixed), value_weight).reshape(-1, width) + bias[2 * width :]

    def _feed_forward(self, layer: int, x: Tensor, context: Tensor) -> Tensor:
        x = self._norm(f"{layer}.out_norm", self._linear(f"{layer}.out", context).float().add_(x))
        wide = self.activation(self._linear(f"{layer}.up", x))
        return self._norm(f"{layer}.down_norm", self._linear(f"{layer}.down", wide).float().add_(x))

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return self.linears[name](x) if name in self.linears else functional.linear(x, *self._parameters(name))

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[1:], *self._parameters(name), eps=self.epsilon)

    def _parameters(self, name: str) -> tuple[Tensor, Tensor]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
