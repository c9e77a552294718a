"""Any architecture, through transformers' own forward pass, on batches padded to their longest row."""

import copy
import inspect
from collections.abc import Sequence
from itertools import count
from typing import Any, Literal

import torch
from torch import Tensor

from sparkhf.engine.linear import Linear, MakeLinear
from sparkhf.tasks.base import Encoded, Reads

# None is for models that padding disturbs on either side, such as FNet: only rows of equal length share a batch.
Side = Literal["right", "left"] | None


class PaddedModel:
    pads = True

    def __init__(self, model: Any, reads: Reads, side: Side, make_linear: MakeLinear | None = None) -> None:
        self.model = _with_linears(model, make_linear) if make_linear else model
        self.reads, self.side, self.ragged = reads, side, side is not None
        self.takes = inspect.signature(model.forward).parameters

    def run(self, batch: Sequence[Encoded]) -> Sequence[Tensor]:
        config = self.model.config
        if self.reads != "logits" or not getattr(config, "is_encoder_decoder", False):
            return self._run(batch)
        # The classifiers of BART and T5 refuse a batch whose rows differ in their number of end marks.
        ends = [row.ids.count(config.eos_token_id) for row in batch]
        groups = {
            n: iter(self._run([row for row, own in zip(batch, ends, strict=True) if own == n])) for n in set(ends)
        }
        return [next(groups[n]) for n in ends]

    def _run(self, batch: Sequence[Encoded]) -> Sequence[Tensor]:
        config = self.model.config
        own_id = getattr(config, "pad_token_id", None)
        if own_id is None or own_id < 0:
            # A decoder's classifier finds each row's end by the padding id. Lend it one that no row holds.
            used = {token for row in batch for token in row.ids}
            config.pad_token_id = next(token for token in count() if token not in used)
        try:
            output = self.model(**self._inputs(batch, config.pad_token_id), return_dict=True)
        finally:
            config.pad_token_id = own_id
        if self.reads == "logits":
            return output.logits.unbind()
        rows = zip(output[0], (len(row.ids) for row in batch), strict=True)
        return [tokens[-length:] if self.side == "left" else tokens[:length] for tokens, length in rows]

    def _inputs(self, batch: Sequence[Encoded], padding_id: int) -> dict[str, Any]:
        width, device = max(len(row.ids) for row in batch), self.model.device

        def pad(rows: list[list[int]], filler: int) -> Tensor:
            if self.side == "left":
                return torch.tensor([[filler] * (width - len(row)) + row for row in rows], device=device)
            return torch.tensor([row + [filler] * (width - len(row)) for row in rows], device=device)

        inputs: dict[str, Any] = {"input_ids": pad([row.ids for row in batch], padding_id)}
        if "attention_mask" in self.takes:
            inputs["attention_mask"] = pad([[1] * len(row.ids) for row in batch], 0)
        if "token_type_ids" in self.takes and batch[0].type_ids is not None:
            inputs["token_type_ids"] = pad([row.type_ids or [] for row in batch], 0)
        if "use_cache" in self.takes:
            inputs["use_cache"] = False
        return inputs


def _with_linears(model: Any, make_linear: MakeLinear) -> Any:
    """A twin of the model that shares its weights, with the linear layers below the head made anew."""
    from transformers.pytorch_utils import Conv1D

    twin = copy.deepcopy(model, memo={id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
    for name, module in twin.base_model.named_modules():
        if type(module) in (torch.nn.Linear, Conv1D):
            weight = module.weight.T.contiguous() if type(module) is Conv1D else module.weight
            bias = weight.new_zeros(len(weight)) if module.bias is None else module.bias
            module.forward = _on_any_shape(make_linear(name, weight, bias))
    return twin


def _on_any_shape(linear: Linear) -> Linear:
    return lambda x: linear(x.reshape(-1, x.shape[-1])).float().unflatten(0, x.shape[:-1])
