"""Averages gradients over the ranks, in fp32, while the backward pass still runs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn


class GradientExchange:
    """For a rank that is alone."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def backward_pass(self, last: bool) -> AbstractContextManager[Any]:
        """Surrounds a forward and backward pass. After a step's `last` one, the gradients are the averages."""
        return nullcontext()

    def save(self, folder: Path) -> None:
        """Adds to a checkpoint what this rank carries from one step to the next."""

    def load(self, folder: Path) -> None:
        pass


class DdpExchange(GradientExchange):
    def __init__(self, module: nn.Module) -> None:
        self.module = self.ddp = nn.parallel.DistributedDataParallel(
            module, find_unused_parameters=True, broadcast_buffers=False, gradient_as_bucket_view=True
        )

    def backward_pass(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last else self.ddp.no_sync()


class HorovodExchange(GradientExchange):
    """Sends each gradient as soon as the last backward pass has made it."""

    def __init__(self, module: nn.Module, hvd: Any) -> None:
        super().__init__(module)
        self.hvd = hvd
        self.sending = False
        self.names: dict[Tensor, str] = {
            weight: name for name, weight in module.named_parameters() if weight.requires_grad
        }
        self.handles: dict[Tensor, int] = {}
        for weight in self.names:
            weight.register_post_accumulate_grad_hook(self._send)

    def _send(self, weight: Tensor) -> None:
        if self.sending and weight not in self.handles:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.contiguous()
            self.handles[weight] = self.hvd.allreduce_async_(weight.grad, name=self.names[weight])

    @contextmanager
    def backward_pass(self, last: bool) -> Iterator[None]:
        self.sending = last
        yield
        # Weights that this rank's rows did not reach, and another's may have.
        for weight in self.names:
            self._send(weight)
        while self.handles:
            self.hvd.synchronize(self.handles.popitem()[1])
