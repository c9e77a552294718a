"""Any architecture, through transformers' own forward pass, on batches padded to their longest row."""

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

# None is for models that padding disturbs on either side, such as FNet: only rows of equal length share a batch.
PaddingSide = Literal["right", "left"] | None


class PaddedModel:
    pads = True
    least_width = 1
    may_split = True  # a batch, into several passes through the model

    def __init__(self, model: Any, reads: Reads, side: PaddingSide, autocast: torch.dtype | None = None) -> None:
        self.model = model
        self.autocast = autocast
        self.forward = model  # or an engine around it
        self.reads = reads
        self.side = side
        self.ragged = side is not None
        self.takes = inspect.signature(model.forward).parameters

    def run(self, batch: Sequence[Encoded]) -> Tensor:
        config = self.model.config
        if self.reads != "logits" or not getattr(config, "is_encoder_decoder", False):
            return self._run(batch)
        # The classifiers of BART and T5 refuse a batch whose rows differ in their number of end marks.
        ends = [row.ids.count(config.eos_token_id) for row in batch]
        if not self.may_split and len(set(ends)) > 1:
            raise UsageError(
                "A text holds the model's end mark, </s>, and so needs a pass of its own, which would put ZeRO-3's "
                "ranks out of step. Remove the mark from the texts, or use ZeRO-2."
            )
        groups = {
            n: iter(self._run([row for row, own in zip(batch, ends, strict=True) if own == n])) for n in set(ends)
        }
        return torch.stack([next(groups[n]) for n in ends])

    def _run(self, batch: Sequence[Encoded]) -> Tensor:
        config = self.model.config
        own_id = getattr(config, "pad_token_id", None)
        if own_id is None or own_id < 0:
            # A decoder's classifier finds each row's end by the padding id. Lend it one that no row holds.
            used = {token for row in batch for token in row.ids}
            config.pad_token_id = next(token for token in count() if token not in used)
        real = self._real(batch)
        if self.reads in ("first_token", "focus_logits"):
            real = real & (real.cumsum(axis=1) == np.array([[row.focus + 1] for row in batch]))
        read = to_device(np.flatnonzero(real), self.model.device)
        try:
            with (
                torch.autocast(self.model.device.type, self.autocast) if self.autocast else nullcontext(),
                self._vocabulary_only_at(read) if self.reads == "focus_logits" else nullcontext(),
            ):
                output = self.forward(**self._inputs(batch, config.pad_token_id), return_dict=True)
        finally:
            config.pad_token_id = own_id
        if self.reads == "logits":
            return output.logits
        if "start_logits" in output:
            return torch.stack([output.start_logits, output.end_logits], dim=2).flatten(0, 1)[read]
        lines = (output[0] if self.reads in HEADLESS else output.logits).flatten(0, 1)
        return lines if len(lines) == len(read) else lines[read]

    @contextmanager
    def _vocabulary_only_at(self, places: Tensor) -> Iterator[None]:
        """A logit for every word at every place would take a third of the time, and most of the memory."""
        last = self.model.get_output_embeddings()
        with last.register_forward_pre_hook(lambda _, x: x[0].flatten(0, 1)[places, None]) if last else nullcontext():
            yield

    def _real(self, batch: Sequence[Encoded]) -> np.ndarray:
        """Which places of the padded batch hold a token."""
        lengths = np.array([len(row.ids) for row in batch])
        real = np.arange(max(lengths.max(), self.least_width)) < lengths[:, None]
        return real[:, ::-1] if self.side == "left" else real

    def _inputs(self, batch: Sequence[Encoded], padding_id: int) -> dict[str, Any]:
        real = self._real(batch)
        device = self.model.device

        def pad(rows: list[list[int]], filler: int) -> Tensor:
            padded = np.full(real.shape, filler, np.int64)
            padded[real] = np.fromiter(chain.from_iterable(rows), np.int64)
            return to_device(padded, device)

        inputs: dict[str, Any] = {"input_ids": pad([row.ids for row in batch], padding_id)}
        if "attention_mask" in self.takes:
            inputs["attention_mask"] = to_device(real.astype(np.int64, order="C"), device)
        if "token_type_ids" in self.takes and batch[0].type_ids is not None:
            inputs["token_type_ids"] = pad([row.type_ids or [] for row in batch], 0)
        if "use_cache" in self.takes:
            inputs["use_cache"] = False
        return inputs


def copy_to_device(model: Any, device: torch.device, dtype: torch.dtype | None) -> Any:
    """A twin of the model on `device`, with its linear layers in `dtype` so that autocast need not cast them."""
    from transformers.pytorch_utils import Conv1D

    linears = [module for module in model.modules() if type(module) in (torch.nn.Linear, Conv1D)]
    dtypes = {id(weight): dtype for module in linears for weight in module.parameters()}
    moved = {id(buffer): buffer.to(device) for buffer in model.buffers()}
    for weight in model.parameters():
        moved[id(weight)] = torch.nn.Parameter(weight.to(device, dtypes.get(id(weight))), requires_grad=False)
    return copy.deepcopy(model, memo=moved)


def named_linears(model: Any, with_head: bool = False) -> dict[str, Any]:
    """Those below the head, by the names that int8's statistics have them under."""
    from transformers.pytorch_utils import Conv1D

    body = {name: one for name, one in model.base_model.named_modules() if type(one) in (torch.nn.Linear, Conv1D)}
    head = model.get_output_embeddings() if with_head else None
    return body if head is None or head in body.values() else {**body, "head": head}


def weight_and_bias(linear: Any) -> tuple[Tensor, Tensor]:
    """As torch's Linear has them, also from GPT-2's Conv1D."""
    weight = linear.weight if isinstance(linear, torch.nn.Linear) else linear.weight.T
    return weight, weight.new_zeros(len(weight)) if linear.bias is None else linear.bias


def replace_linears(model: Any, make_linear: LinearFactory, with_head: bool = False) -> Any:
    """A twin of the model that shares its weights, with the linear layers made anew."""
    twin = copy.deepcopy(model, memo={id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
    for name, module in named_linears(twin, with_head).items():
        weight, bias = weight_and_bias(module)
        module.forward = _on_any_shape(make_linear(name, weight.contiguous(), bias))
    return twin


def _on_any_shape(linear: Linear) -> Linear:
    return lambda x: linear(x.reshape(-1, x.shape[-1])).float().unflatten(0, x.shape[:-1])
