"""BERT-family encoders with no padding: a batch is one matrix of tokens, and only attention knows where rows end."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sparkhf.engine.forward.attention import AttentionLayout
from sparkhf.engine.forward.linear import LinearFactory
from sparkhf.engine.forward.packed_weights import FAMILIES, Head
from sparkhf.engine.runtime.devices import to_device
from sparkhf.tasks.base import PER_TOKEN, Encoded, Reads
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


def activation_name(config: Any) -> str:
    return config.activation if config.model_type == "distilbert" else config.hidden_act


def why_not_packed(config: Any) -> str | None:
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
    """Each token's place in the embeddings of words, types and positions."""
    lengths = [len(row.ids) for row in batch]
    starts = np.cumsum([0, *lengths[:-1]])
    ids = np.fromiter(chain.from_iterable(row.ids for row in batch), np.int64)
    types = np.fromiter(chain.from_iterable(row.type_ids or [0] * len(row.ids) for row in batch), np.int64)
    if config.model_type in POSITIONS_AFTER_PADDING:
        # RoBERTa does not count a "<pad>" that stands in the text.
        counted = ids != config.pad_token_id
        so_far = counted.cumsum()
        positions = (so_far - (so_far - counted)[starts].repeat(lengths)) * counted + config.pad_token_id
    else:
        positions = np.arange(len(ids)) - starts.repeat(lengths)
    return {"words": ids, "types": types, "positions": positions}


class PackedEncoder:
    """Tokens pass between layers in `dtype`. What runs on one token a row costs little and decides much, so it stays
    in fp32."""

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
        self.heads = config.num_attention_heads
        self.depth = config.num_hidden_layers
        self.epsilon = getattr(config, "layer_norm_eps", 1e-12)
        self.activation = ACTIVATIONS[activation_name(config)]
        head = FAMILIES[config.model_type].heads.get(reads, Head())
        self.head_activation = ACTIVATIONS[head.activation or activation_name(config)]
        self.whole_layers = self.depth if reads in PER_TOKEN else self.depth - 1
        exact = ("head.", f"{self.whole_layers}.")
        self.weights = {
            name: weight.to(device, torch.float32 if name.startswith(exact) else dtype)
            for name, weight in weights.items()
        }
        names = [f"{layer}.{part}" for layer in range(self.whole_layers) for part in ("qkv", "out", "up", "down")]
        self.linears = {name: make_linear(name, *self._parameters(name)) for name in names} if make_linear else {}

    def run(self, batch: Sequence[Any]) -> Tensor:
        x, lengths, focus = self._embed(batch)
        layout = self.layout(lengths, self.device)
        for layer in range(self.whole_layers):
            qkv = self._linear(f"{layer}.qkv", self._before_attention(layer, x))
            x = self._feed_forward(layer, x, layout.attend(qkv.view(len(x), 3, self.heads, -1)).flatten(1))
        if self.whole_layers < self.depth:
            x = x.float()
            read = to_device(focus, self.device)
            seen = self._before_attention(self.depth - 1, x)
            x = self._feed_forward(self.depth - 1, x[read], self._attend_from_one(seen[read], seen, layout))
        return self._head(x.float())

    def _before_attention(self, layer: int, x: Tensor) -> Tensor:
        return x

    def _head(self, x: Tensor) -> Tensor:
        if "head.dense.weight" in self.weights:
            x = self.head_activation(self._linear("head.dense", x))
        if "head.norm.weight" in self.weights:
            x = self._norm("head.norm", x)
        return self._linear("head.out", x) if "head.out.weight" in self.weights else x

    def _embed(self, batch: Sequence[Encoded]) -> tuple[Tensor, list[int], np.ndarray]:
        """The tokens, how many each row has, and where the one is that each row is read at."""
        lengths = [len(row.ids) for row in batch]
        indices = {
            name: at for name, at in token_indices(batch, self.config).items() if f"{name}.weight" in self.weights
        }
        sent = zip(indices, to_device(np.stack(list(indices.values())), self.device), strict=True)
        x = reduce(Tensor.add_, (functional.embedding(at, self.weights[f"{name}.weight"]) for name, at in sent))
        x = self._norm("norm", x)
        x = self._linear("project", x) if "project.weight" in self.weights else x
        return x, lengths, np.cumsum([0, *lengths[:-1]]) + [row.focus for row in batch]

    def _attend_from_one(self, first: Tensor, x: Tensor, layout: AttentionLayout) -> Tensor:
        """The last layer's attention for one token a row, without keys or values for any token.

        With one query, q . (Wk x) = (Wk' q) . x and sum(p Wv x) = Wv sum(p x), so both projections are applied
        once a row instead of once a token. The key's bias moves all of a row's scores alike, and drops out.
        """
        width = x.shape[1]
        weight, bias = self._parameters(f"{self.depth - 1}.qkv")
        _, key_weight, value_weight = weight.view(3, self.heads, -1, width)
        query = functional.linear(first, weight[:width], bias[:width]).view(len(first), self.heads, -1)
        mixed = layout.mix(torch.einsum("rhd,hdw->rhw", query * query.shape[2] ** -0.5, key_weight), x)
        return torch.einsum("rhw,hdw->rhd", mixed, value_weight).reshape(-1, width) + bias[2 * width :]

    def _feed_forward(self, layer: int, x: Tensor, context: Tensor) -> Tensor:
        x = self._norm(f"{layer}.out_norm", self._linear(f"{layer}.out", context).to(x.dtype).add_(x))
        wide = self.activation(self._linear(f"{layer}.up", x))
        return self._norm(f"{layer}.down_norm", self._linear(f"{layer}.down", wide).to(x.dtype).add_(x))

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return self.linears[name](x) if name in self.linears else functional.linear(x, *self._parameters(name))

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[1:], *self._parameters(name), eps=self.epsilon)

    def _parameters(self, name: str) -> tuple[Tensor, Tensor]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
