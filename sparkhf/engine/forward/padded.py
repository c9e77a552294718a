"""Runs any text model through transformers' forward pass, on batches that are padded to their longest sequence.

It also has the functions that copy a transformers model to another device or give it other linear layers.
"""

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain, count
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from sparkhf.engine.forward.linear import Linear, LinearFactory
from sparkhf.engine.runtime.devices import to_device
from sparkhf.errors import UsageError
from sparkhf.tasks.base import HEADLESS, Encoded, Reads

# None is for models that padding disturbs on either side, such as FNet. Only sequences of equal length share a batch.
PaddingSide = Literal["right", "left"] | None


class PaddedModel:
    """The forward pass of a transformers model on padded batches. Its outputs leave the padding out.

    Args:
        model: The transformers model, already on its device.
        reads: Which of the model's outputs the task reads.
        side: The side to pad on.
        autocast: The dtype to run in under `torch.autocast`, or None for no autocast.

    Attributes:
        forward: What is called on a batch. It is the model, unless a subclass wraps that in an inference engine.
        pads: Whether every sequence is padded to the longest in its batch, which here it is.
        ragged: Whether a batch may hold sequences of different lengths.
        may_split: Whether a batch may be split into several passes through the model.
    """

    pads = True
    min_padded_length = 1
    may_split = True

    def __init__(self, model: Any, reads: Reads, side: PaddingSide, autocast: torch.dtype | None = None) -> None:
        self.model = model
        self.autocast = autocast
        self.forward = getattr(model, "get_text_features", model) if reads == "features" else model
        self.reads = reads
        self.side = side
        self.ragged = side is not None
        self.accepted_arguments = inspect.signature(model.forward if self.forward is model else self.forward).parameters

    def run(self, batch: Sequence[Encoded]) -> Tensor:
        """Returns the logits or hidden states that the task reads: [tokens, width] or [sequences, width]."""
        is_seq2seq_classifier = self.reads == "logits" and getattr(self.model.config, "is_encoder_decoder", False)
        return self._run_by_eos_count(batch) if is_seq2seq_classifier else self._run_once(batch)

    def _run_by_eos_count(self, batch: Sequence[Encoded]) -> Tensor:
        """Runs a pass for each count of EOS tokens, as BART's and T5's classifiers refuse a batch that mixes them."""
        eos_token_id = self.model.config.eos_token_id
        eos_counts = [sequence.ids.count(eos_token_id) for sequence in batch]
        if not self.may_split and len(set(eos_counts)) > 1:
            raise UsageError(
                "A text holds the model's EOS token, </s>, and so needs a forward pass of its own, "
                "which would put ZeRO-3's ranks out of step. Remove the token from the texts, or use ZeRO-2."
            )
        logits_by_count = {}
        for eos_count in set(eos_counts):
            group = [sequence for index, sequence in enumerate(batch) if eos_counts[index] == eos_count]
            logits_by_count[eos_count] = iter(self._run_once(group))
        return torch.stack([next(logits_by_count[eos_count]) for eos_count in eos_counts])

    def _run_once(self, batch: Sequence[Encoded]) -> Tensor:
        """Runs the whole batch in a single pass through the model."""
        config = self.model.config
        original_pad_id = getattr(config, "pad_token_id", None)
        if original_pad_id is None or original_pad_id < 0:
            # A decoder's classifier finds each sequence's end by the padding id, so it is lent an id that none holds.
            used_ids = {token for sequence in batch for token in sequence.ids}
            config.pad_token_id = next(token for token in count() if token not in used_ids)
        read_indices = self._read_indices(batch)
        try:
            with (
                torch.autocast(self.model.device.type, self.autocast) if self.autocast else nullcontext(),
                self._restrict_lm_head(read_indices) if self.reads == "focus_logits" else nullcontext(),
            ):
                inputs = self._make_inputs(batch, config.pad_token_id)
                if self.reads == "features":
                    return _select_features(self.forward(**inputs))
                output = self.forward(**inputs, return_dict=True)
        finally:
            config.pad_token_id = original_pad_id
        return self._select_outputs(output, read_indices)

    def _read_indices(self, batch: Sequence[Encoded]) -> Tensor:
        """Returns the indices, in the flattened padded batch, of the tokens whose outputs the task reads."""
        is_read = self._attention_mask(batch)
        if self.reads in ("first_token", "focus_logits"):
            tokens_up_to_focus = np.array([[sequence.focus + 1] for sequence in batch])
            is_read = is_read & (is_read.cumsum(axis=1) == tokens_up_to_focus)
        return to_device(np.flatnonzero(is_read), self.model.device)

    def _select_outputs(self, output: Any, read_indices: Tensor) -> Tensor:
        """Returns what the task reads of a transformers `ModelOutput`."""
        if self.reads == "logits":
            return output.logits
        if "start_logits" in output:
            return torch.stack([output.start_logits, output.end_logits], dim=2).flatten(0, 1)[read_indices]
        padded_outputs = output[0] if self.reads in HEADLESS else output.logits
        token_outputs = padded_outputs.flatten(0, 1)
        # The lengths are equal if there is no padding to drop, or if the LM head has run only on the tokens to read.
        return token_outputs if len(token_outputs) == len(read_indices) else token_outputs[read_indices]

    @contextmanager
    def _restrict_lm_head(self, indices: Tensor) -> Iterator[None]:
        """Makes the LM head compute logits only for the tokens at `indices`, while the block runs.

        Logits for the whole vocabulary at every token would take a third of the time, and most of the memory.
        """

        def select_tokens(module: Any, args: tuple[Tensor, ...]) -> Tensor:
            return args[0].flatten(0, 1)[indices, None]

        lm_head = self.model.get_output_embeddings()
        with lm_head.register_forward_pre_hook(select_tokens) if lm_head else nullcontext():
            yield

    def _attention_mask(self, batch: Sequence[Encoded]) -> np.ndarray:
        """Returns a boolean array of shape [sequences, padded_length] that is false at padding."""
        lengths = np.array([len(sequence.ids) for sequence in batch])
        padded_length = max(lengths.max(), self.min_padded_length)
        mask = np.arange(padded_length) < lengths[:, None]
        return mask[:, ::-1] if self.side == "left" else mask

    def _make_inputs(self, batch: Sequence[Encoded], pad_token_id: int) -> dict[str, Any]:
        """Returns the keyword arguments for the model's `forward`, without those that it does not accept."""
        mask = self._attention_mask(batch)
        device = self.model.device

        def pad(sequences: list[list[int]], fill_value: int) -> Tensor:
            padded = np.full(mask.shape, fill_value, np.int64)
            padded[mask] = np.fromiter(chain.from_iterable(sequences), np.int64)
            return to_device(padded, device)

        inputs: dict[str, Any] = {"input_ids": pad([sequence.ids for sequence in batch], fill_value=pad_token_id)}
        if "attention_mask" in self.accepted_arguments:
            inputs["attention_mask"] = to_device(mask.astype(np.int64, order="C"), device)
        if "token_type_ids" in self.accepted_arguments and batch[0].type_ids is not None:
            inputs["token_type_ids"] = pad([sequence.type_ids or [] for sequence in batch], fill_value=0)
        if "use_cache" in self.accepted_arguments:
            inputs["use_cache"] = False
        return inputs


def _select_features(output: Any) -> Tensor:
    """Returns the projected embeddings in a text encoder's output, whose form varies by class and version."""
    features = output if isinstance(output, Tensor) else output.get("text_embeds", output.get("pooler_output"))
    if features is None or features.dim() != 2:
        raise UsageError("The model's text encoder gives no single vector for a text.")
    return features


def is_linear(module: Any) -> bool:
    """Returns whether the module is exactly torch's Linear, or the Conv1D that GPT-2 has in its place."""
    from transformers.pytorch_utils import Conv1D

    return type(module) in (torch.nn.Linear, Conv1D)


def copy_to_device(model: Any, device: torch.device, dtype: torch.dtype | None) -> Any:
    """Returns a copy of the model on `device`, with its linear layers in `dtype` to spare autocast the casts."""
    linears = filter(is_linear, model.modules())
    dtype_by_id = {id(parameter): dtype for linear in linears for parameter in linear.parameters()}
    # `deepcopy` takes whatever its memo holds for an object's id as the copy of that object.
    memo = {id(buffer): buffer.to(device) for buffer in model.buffers()}
    for parameter in model.parameters():
        moved = parameter.to(device, dtype_by_id.get(id(parameter)))
        memo[id(parameter)] = torch.nn.Parameter(moved, requires_grad=False)
    return copy.deepcopy(model, memo=memo)


def named_linears(model: Any, with_head: bool = False) -> dict[str, Any]:
    """Returns the base model's linear layers, by the names under which int8's activation statistics are kept.

    If `with_head` is true and the model has an LM head outside its base model, that is included as "head".
    """
    linears = {name: module for name, module in model.base_model.named_modules() if is_linear(module)}
    head = model.get_output_embeddings() if with_head else None
    if head is not None and head not in linears.values():
        linears["head"] = head
    return linears


def weight_and_bias(linear: Any) -> tuple[Tensor, Tensor]:
    """Returns the weight, [out_features, in_features], and the bias of a Linear or a Conv1D. No bias gives zeros."""
    weight = linear.weight if isinstance(linear, torch.nn.Linear) else linear.weight.T
    bias = weight.new_zeros(len(weight)) if linear.bias is None else linear.bias
    return weight, bias


def replace_linears(model: Any, make_linear: LinearFactory, with_head: bool = False) -> Any:
    """Returns a copy of the model that shares its weights, and whose `named_linears` are built by `make_linear`."""
    shared_tensors = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
    model_copy = copy.deepcopy(model, memo=shared_tensors)
    for name, module in named_linears(model_copy, with_head).items():
        weight, bias = weight_and_bias(module)
        module.forward = allow_batch_dimensions(make_linear(name, weight.contiguous(), bias))
    return model_copy


def allow_batch_dimensions(linear: Linear) -> Linear:
    """Wraps a linear layer for matrices so that it takes inputs of shape [..., in_features], and returns fp32."""
    return lambda x: linear(x.reshape(-1, x.shape[-1])).float().unflatten(0, x.shape[:-1])
