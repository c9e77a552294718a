"""Computes in fp32 from weights that stay in 16 bits, so that a large model needs no second copy.

Every bf16 and fp16 value is an fp32 value too. So a layer that converts a block of its weights at a time gives the
results of the fp32 model, and one copy serves the check, the lower precision and the fallback from it.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.parametrize import register_parametrization

from sparkhf.compat import modules_kept_in_fp32
from sparkhf.engine.forward.linear import Linear, TorchLinears
from sparkhf.engine.forward.padded import allow_batch_dimensions, is_linear, weight_and_bias

# A layer converts this many weights at a time. On a CPU they stay in its cache, and on a GPU few kernels are launched.
BLOCK_WEIGHTS = {"cpu": 1 << 20, "cuda": 1 << 25}
# A parameter with more dimensions holds the experts of a layer, or the like, and is converted only while it is used.
MAX_CONVERTED_DIMENSIONS = 2


@dataclass(frozen=True)
class SharedLinears:
    """A `LinearFactory` whose layers use the weights that they are given as they are.

    Attributes:
        runs_half: Whether a layer multiplies in the type of its weights. If not, it multiplies in fp32.
    """

    runs_half: bool

    def __call__(self, name: str, weight: Tensor, bias: Tensor) -> Linear:
        if self.runs_half:
            half_bias = bias.to(weight.dtype)
            return lambda x: functional.linear(x.to(weight.dtype), weight, half_bias)
        return partial(_multiply_in_blocks, weight=weight, bias=bias.float())


def _multiply_in_blocks(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Returns a linear layer's output in fp32, [tokens, out_features]."""
    x = x.float()
    make_linear = TorchLinears("fp32", {})
    block_rows = max(1, BLOCK_WEIGHTS[weight.device.type] // weight.shape[1])
    output = x.new_empty(len(x), len(weight))
    # With a new tensor for each block, the heap would fragment until it is as large as the whole layer in fp32.
    buffer = x.new_empty(weight[:block_rows].shape)
    for start in range(0, len(weight), block_rows):
        rows = slice(start, start + block_rows)
        block = weight[rows]
        output[:, rows] = make_linear("", buffer[: len(block)].copy_(block), bias[rows])(x)
    return output


class _ToFp32(torch.nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def widen(model: Any) -> Any:
    """Changes a transformers model that was loaded in 16 bits to compute in fp32, and returns it.

    The weights of its linear layers and its embeddings stay as they are. They are nearly all of its size.
    """
    fp32_names = modules_kept_in_fp32(model)
    for name, module in list(model.named_modules()):
        if name.rpartition(".")[2] in fp32_names:
            # The model's code rounds such a module's input to the type of its weight.
            _widen_own_tensors(module)
        if is_linear(module):
            if not isinstance(module, torch.nn.Linear):
                # A Conv1D has its weight transposed. This lays it out so that no backend need copy it.
                module.weight.data = module.weight.T.contiguous().T
            module.forward = allow_batch_dimensions(SharedLinears(runs_half=False)("", *weight_and_bias(module)))
        elif isinstance(module, torch.nn.Embedding):
            module.register_forward_hook(_output_to_fp32)
        else:
            _widen_own_tensors(module)
    return model


def _output_to_fp32(module: Any, inputs: Any, output: Tensor) -> Tensor:
    return output.float()


def _widen_own_tensors(module: Any) -> None:
    for name, parameter in list(module.named_parameters(recurse=False)):
        if parameter.dim() > MAX_CONVERTED_DIMENSIONS:
            register_parametrization(module, name, _ToFp32(), unsafe=True)
        elif parameter.is_floating_point():
            parameter.data = parameter.float()
    for name, buffer in list(module.named_buffers(recurse=False)):
        if buffer.is_floating_point():
            setattr(module, name, buffer.float())
