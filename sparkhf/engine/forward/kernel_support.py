"""Finds out whether this node can compile and run sparkhf's kernels. Where it cannot, torch's operators run int8."""

from __future__ import annotations

import platform
import sys
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import torch

from sparkhf.engine.forward.linear import MAX_QUANTIZED_WEIGHT
from sparkhf.engine.runner import is_out_of_memory
from sparkhf.errors import first_line

if TYPE_CHECKING:
    from sparkhf.engine.kernels.builder import Target


class KernelSupport(NamedTuple):
    """The CPU to compile for, or else why kernels fail here. Both are None on a kind of machine that has no kernels."""

    target: Target | None = None
    problem: str | None = None


@cache
def kernel_support() -> KernelSupport:
    """Compiles a small layer, and checks its results."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return KernelSupport()
    try:
        from sparkhf.engine.forward.compiled import CompiledInt8Linear
        from sparkhf.engine.kernels.compiler import host_target

        target = host_target()
        if target is None:
            return KernelSupport()
        x, weight = torch.randn(2, 32, 32, generator=torch.Generator().manual_seed(0))
        outputs = CompiledInt8Linear(target, weight, torch.zeros(32), torch.ones(2, 32), MAX_QUANTIZED_WEIGHT)(x)
    except (ImportError, AttributeError, OSError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        return KernelSupport(problem=first_line(error))
    expected = x @ weight.T
    is_right = (outputs - expected).norm() < 0.05 * expected.norm()
    return KernelSupport(target) if is_right else KernelSupport(problem="a trial gave wrong results")
