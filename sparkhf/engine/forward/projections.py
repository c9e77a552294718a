"""A layer's projections, each with the work that surrounds it: a norm, an activation, a gate or a residual."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from sparkhf.engine.forward.linear import Linear

_TANH_GELU = partial(torch.ops.aten.gelu_, approximate="tanh")
_SILU = partial(functional.silu, inplace=True)
# These all work in place, so that the widest matrix of a layer is not allocated twice.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": torch.ops.aten.gelu_,
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "relu": torch.relu_,
    "tanh": torch.tanh_,
    "silu": _SILU,
    "swish": _SILU,
}


@dataclass(frozen=True)
class Norm:
    """A layer norm or an RMS norm, over the last dimension. An RMS norm's bias is zero."""

    weight: Tensor
    bias: Tensor
    eps: float
    is_rms: bool

    def __call__(self, x: Tensor) -> Tensor:
        if not self.is_rms:
            return functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scale = length.square_().div_(x.shape[-1]).add_(self.eps).rsqrt_()
        return (x * scale).mul_(self.weight).to(x.dtype)


@dataclass(frozen=True)
class Fusion:
    """The work around a linear layer, in the order in which it is done.

    Attributes:
        is_gated: Whether the activation takes the first half of the outputs, which is then multiplied by the second.
    """

    norm_before: Norm | None = None
    activation: str | None = None
    is_gated: bool = False
    adds_residual: bool = False
    norm_after: Norm | None = None


class Projection(Protocol):
    """A linear layer with its `Fusion`. It gets a residual only if it adds one."""

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Returns [tokens, width] for `x` of the shape [tokens, in_features]."""


@dataclass(frozen=True)
class TorchProjection:
    """A projection that does one step at a time, with torch's operators."""

    linear: Linear
    fusion: Fusion

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        fusion = self.fusion
        outputs = self.linear(fusion.norm_before(x) if fusion.norm_before else x)
        if fusion.activation and fusion.is_gated:
            gate, values = outputs.chunk(2, dim=1)
            outputs = ACTIVATIONS[fusion.activation](gate) * values
        elif fusion.activation:
            outputs = ACTIVATIONS[fusion.activation](outputs)
        if residual is not None:
            outputs = outputs.to(residual.dtype).add_(residual)
        return fusion.norm_after(outputs) if fusion.norm_after else outputs


def fuse(linear: Linear, fusion: Fusion) -> Projection:
    """Returns the projection in the linear layer's own fused form if it has one, and else in torch."""
    fused = linear.fuse(fusion) if hasattr(linear, "fuse") else None
    return fused or TorchProjection(linear, fusion)
