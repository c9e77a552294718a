"""The forward pass of a BERT-family model for training, on sequences that are packed end to end.

Only attention pads them, within groups of similar length. Unlike the engine's packed encoder, this pass calls the
model's own modules, so that LoRA adapters, simulated int8 and ZeRO-3's hooks all take part.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sparkhf.engine.forward.attention import PaddedGroupAttention
from sparkhf.engine.forward.families import FAMILIES, describe
from sparkhf.engine.forward.packed import token_indices
from sparkhf.engine.runtime.devices import to_device
from sparkhf.tasks.base import HEADLESS, PER_TOKEN, Encoded, Reads


class DropoutRates(NamedTuple):
    """The dropout of an encoder layer: of the attention weights, after attention, and after the feed-forward block."""

    attention: float = 0.0
    attention_output: float = 0.0
    feed_forward: float = 0.0


class PackedTrainingPass:
    """Runs a batch through a model, with gradients. Hidden states have the shape (tokens of the batch, hidden size).

    Args:
        model: A transformers model of a BERT-like family, with any head.
        reads: The output that the task reads, which tells whether it needs logits for each token or for each sequence.
    """

    # A batch may mix lengths, and is not padded as a whole, so training has no reason to split it into shorter ones.
    pads = False
    ragged = True

    def __init__(self, model: Any, reads: Reads) -> None:
        from transformers.activations import get_activation

        self.model = model
        self.per_token = reads in PER_TOKEN
        self.has_head = reads not in HEADLESS
        self.family = FAMILIES[model.config.model_type]
        self.activation = get_activation(describe(model.config).activation)
        self.dropout_rates = _dropout_rates(model.config)

    def run(self, batch: Sequence[Encoded]) -> Tensor:
        """Returns a vector of logits, or of hidden states, for each sequence or, for some tasks, for each token."""
        device = self.model.device
        layout = PaddedGroupAttention([sequence.size for sequence in batch], device)
        hidden = self._embed(batch)
        *layers, last_layer = self.model.base_model.get_submodule(self.family.layers)
        for layer in layers:
            hidden = self._run_layer(layer, hidden, layout, query_indices=None)
        # A sequence classifier reads only each sequence's first token, so the last layer computes no others.
        first_tokens = None if self.per_token else to_device(layout.borders[:-1], device)
        hidden = self._run_layer(last_layer, hidden, layout, query_indices=first_tokens)
        if not self.has_head:
            return hidden
        # The head sees either one sequence of all tokens, or sequences of one token each.
        return self._run_head(hidden[None] if self.per_token else hidden[:, None])

    def _embed(self, batch: Sequence[Encoded]) -> Tensor:
        base_model = self.model.base_model
        embeddings = base_model.embeddings
        cpu_indices = token_indices(batch, self.model.config)
        indices = {name: to_device(values, self.model.device) for name, values in cpu_indices.items()}
        hidden = embeddings.word_embeddings(indices["words"]) + embeddings.position_embeddings(indices["positions"])
        if hasattr(embeddings, "token_type_embeddings"):
            hidden = hidden + embeddings.token_type_embeddings(indices["types"])
        hidden = embeddings.dropout(embeddings.LayerNorm(hidden))
        # ELECTRA's embeddings may be narrower than its layers.
        return base_model.embeddings_project(hidden) if hasattr(base_model, "embeddings_project") else hidden

    def _run_layer(
        self, layer: Any, hidden: Tensor, layout: PaddedGroupAttention, query_indices: Tensor | None
    ) -> Tensor:
        """Returns an encoder layer's output for the tokens at `query_indices`, or for all tokens if that is None."""
        modules = {name: layer.get_submodule(path) for name, path in self.family.parts.items()}
        dropout = self.dropout_rates if self.model.training else DropoutRates()
        query_states = hidden if query_indices is None else hidden[query_indices]
        heads = self.model.config.num_attention_heads
        query, key, value = [
            layer.get_submodule(path)(states).unflatten(1, (heads, -1))
            for path, states in zip(self.family.qkv, (query_states, hidden, hidden), strict=True)
        ]
        context = layout.attend_for_training(query, key, value, dropout.attention).flatten(1)
        update = functional.dropout(modules["out"](context), dropout.attention_output)
        hidden = modules["out_norm"](update + query_states)

        update = self.activation(modules["up"](hidden))
        update = functional.dropout(modules["down"](update), dropout.feed_forward)
        return modules["down_norm"](update + hidden)

    def _run_head(self, hidden: Tensor) -> Tensor:
        """Returns the logits, by calling the whole model while its base model is made to return `hidden`.

        `hidden` has the shape (sequences, tokens, hidden size). Question answering gives a start logit and an end
        logit for each token.
        """
        from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions as BaseModelOutput

        base_model = self.model.base_model
        pooler = None if self.per_token else getattr(base_model, "pooler", None)
        pooled = None if pooler is None else pooler(hidden)
        with _stub_forward(base_model, BaseModelOutput(last_hidden_state=hidden, pooler_output=pooled)):
            output = self.model(input_ids=None, return_dict=True)
        if "start_logits" in output:
            return torch.stack([output.start_logits[0], output.end_logits[0]], dim=1)
        return output.logits[0] if self.per_token else output.logits


def _dropout_rates(config: Any) -> DropoutRates:
    if config.model_type == "distilbert":
        return DropoutRates(attention=config.attention_dropout, attention_output=0.0, feed_forward=config.dropout)
    return DropoutRates(
        attention=config.attention_probs_dropout_prob,
        attention_output=config.hidden_dropout_prob,
        feed_forward=config.hidden_dropout_prob,
    )


@contextmanager
def _stub_forward(module: torch.nn.Module, output: Any) -> Iterator[None]:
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
