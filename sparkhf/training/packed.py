"""A BERT-family model's forward pass with no padding, for training.

Unlike the engine's packed encoder, it calls the model's own modules, so that adapters, simulated int8 and ZeRO-3's
hooks all take part. It needs only torch and transformers.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparkhf.engine.forward.attention import PaddedGroups
from sparkhf.engine.forward.packed import activation_name, token_indices
from sparkhf.engine.forward.packed_weights import FAMILIES
from sparkhf.engine.runtime.devices import to_device
from sparkhf.tasks.base import PER_TOKEN, Encoded, Reads


class PackedTrainingPass:
    pads = False
    ragged = True

    def __init__(self, model: Any, reads: Reads) -> None:
        from transformers.activations import get_activation

        self.model = model
        self.per_token = reads in PER_TOKEN
        config = model.config
        self.family = FAMILIES[config.model_type]
        self.activation = get_activation(activation_name(config))
        if config.model_type == "distilbert":
            self.rates = {"attention": config.attention_dropout, "out": 0.0, "down": config.dropout}
        else:
            hidden = config.hidden_dropout_prob
            self.rates = {"attention": config.attention_probs_dropout_prob, "out": hidden, "down": hidden}

    def run(self, batch: Sequence[Encoded]) -> Tensor:
        device = self.model.device
        layout = PaddedGroups([row.size for row in batch], device)
        x = self._embed(batch)
        *layers, last = self.model.base_model.get_submodule(self.family.layers)
        for layer in layers:
            x = self._layer(layer, x, layout, None)
        # A classifier reads each row's first token, so the last layer makes no other.
        x = self._layer(last, x, layout, None if self.per_token else to_device(layout.borders[:-1], device))
        return self._head(x[None] if self.per_token else x[:, None])

    def _embed(self, batch: Sequence[Encoded]) -> Tensor:
        base = self.model.base_model
        indices = token_indices(batch, self.model.config)
        own = base.embeddings
        places = {name: to_device(at, self.model.device) for name, at in indices.items()}
        x = own.word_embeddings(places["words"]) + own.position_embeddings(places["positions"])
        if hasattr(own, "token_type_embeddings"):
            x = x + own.token_type_embeddings(places["types"])
        x = own.dropout(own.LayerNorm(x))
        return base.embeddings_project(x) if hasattr(base, "embeddings_project") else x

    def _layer(self, layer: Any, x: Tensor, layout: PaddedGroups, firsts: Tensor | None) -> Tensor:
        part = {name: layer.get_submodule(path) for name, path in self.family.parts.items()}
        rates = self.rates if self.model.training else dict.fromkeys(self.rates, 0.0)
        asking = x if firsts is None else x[firsts]
        query, key, value = [
            layer.get_submodule(path)(seen).unflatten(1, (self.model.config.num_attention_heads, -1))
            for path, seen in zip(self.family.qkv, (asking, x, x), strict=True)
        ]
        context = layout.attend_for_training(query, key, value, rates["attention"]).flatten(1)
        x = part["out_norm"](functional.dropout(part["out"](context), rates["out"]) + asking)
        return part["down_norm"](functional.dropout(part["down"](self.activation(part["up"](x))), rates["down"]) + x)

    def _head(self, hidden: Tensor) -> Tensor:
        """The model's own forward pass, with its body's result given."""
        from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions as BodyOutput

        base = self.model.base_model
        pooler = None if self.per_token else getattr(base, "pooler", None)
        given = BodyOutput(last_hidden_state=hidden, pooler_output=pooler and pooler(hidden))
        with _answering_with(base, given):
            output = self.model(input_ids=None, return_dict=True)
        if "start_logits" in output:
            return torch.stack([output.start_logits[0], output.end_logits[0]], dim=1)
        return output.logits[0] if self.per_token else output.logits


@contextmanager
def _answering_with(module: torch.nn.Module, output: Any) -> Iterator[None]:
    """Makes the module return `output` from every call while the block runs, without computing anything."""
    instance_forward = vars(module).get("forward")
    module.forward = lambda *_, **__: output
    try:
        yield
    finally:
        if instance_forward is None:
            del module.forward
        else:
            module.forward = instance_forward
