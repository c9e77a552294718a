"""Averages gradients over the ranks, in fp32, while the backward pass still runs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn


class GradientExchange:
    """How a rank averages its gradients with the other ranks'. This base class serves a single rank, and sends nothing.

    Attributes:
        module: The module to call for the forward pass. It is the given module, or a wrapper of it.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def backward_pass(self, last: bool) -> AbstractContextManager[Any]:
        """Returns a context for one forward and backward pass.

        Gradients accumulate locally until the `last` pass of an optimizer step. After that, they are the averages.
        """
        return nullcontext()

    def save(self, folder: Path) -> None:
        """Adds to a checkpoint's folder the state that this rank carries from one step to the next."""

    def load(self, folder: Path) -> None:
        """Restores the state that `save` wrote."""


class DdpExchange(GradientExchange):
    """Averages gradients with torch's DistributedDataParallel."""

    def __init__(self, module: nn.Module) -> None:
        self.ddp = nn.parallel.DistributedDataParallel(
            module, find_unused_parameters=True, broadcast_buffers=False, gradient_as_bucket_view=True
        )
        super().__init__(self.ddp)

    def backward_pass(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last else self.ddp.no_sync()


class HorovodExchange(GradientExchange):
    """Averages each gradient with Horovod's all-reduce, as soon as a step's last backward pass has computed it.

    Attributes:
        hvd: The module `horovod.torch`.
        weight_names: The name of each trainable weight. Horovod matches the ranks' tensors by name.
        handles: Horovod's handle for each all-reduce that is under way.
    """

    def __init__(self, module: nn.Module, hvd: Any) -> None:
        super().__init__(module)
        self.hvd = hvd
        self.is_last_pass = False
        self.weight_names: dict[Tensor, str] = {
            weight: name for name, weight in module.named_parameters() if weight.requires_grad
        }
        self.handles: dict[Tensor, int] = {}
        for weight in self.weight_names:
            weight.register_post_accumulate_grad_hook(self._start_all_reduce)

    def _start_all_reduce(self, weight: Tensor) -> None:
        """Starts averaging the weight's gradient, if this is a step's last pass and that has not started yet."""
        if self.is_last_pass and weight not in self.handles:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.contiguous()
            self.handles[weight] = self.hvd.allreduce_async_(weight.grad, name=self.weight_names[weight])

    @contextmanager
    def backward_pass(self, last: bool) -> Iterator[None]:
        self.is_last_pass = last
        yield
        # Another rank's batch may have reached weights that this rank's did not.
        for weight in self.weight_names:
            self._start_all_reduce(weight)
        while self.handles:
            _, handle = self.handles.popitem()
            self.hvd.synchronize(handle)
