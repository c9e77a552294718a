"""The gradient exchange in 8 bits (GCQ).

Each rank averages one slice of the rows, which reaches it by an all-to-all and goes back by an all-gather. All ranks
decode the same bytes, and so stay identical. What a rank could not send is its residual, and joins its next gradient.
"""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from sparkhf.distributed import codec
from sparkhf.distributed.exchanges import GradientExchange
from sparkhf.distributed.process_groups import ProcessGroup

# Buckets go out one after another, while the backward pass makes the next. Part of a checkpoint's format.
BUCKET_ROWS = 8192


def _rows_of(weight: Tensor) -> int:
    return -(-weight.numel() // codec.ROW)


class _Bucket:
    """Each weight starts a new row, so that no scale spans two."""

    def __init__(self, weights: list[Tensor], ranks: int) -> None:
        self.weights = weights
        self.rows = sum(map(_rows_of, weights))
        self.residual = weights[0].new_zeros(-(-self.rows // ranks) * ranks, codec.ROW)

    def views(self, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for weight, own in zip(self.weights, rows[: self.rows].split(list(map(_rows_of, self.weights))), strict=True):
            yield weight, own.view(-1)[: weight.numel()].view_as(weight)


class CompressedExchange(GradientExchange):
    def __init__(self, module: nn.Module, group: ProcessGroup, quantile: float) -> None:
        super().__init__(module)
        self.group = group
        self.quantile = quantile
        weights: list[Tensor] = [weight for weight in module.parameters() if weight.requires_grad]
        group.broadcast(weights)
        groups: list[list[Tensor]] = [[]]
        for weight in reversed(weights):
            if sum(map(_rows_of, groups[-1])) >= BUCKET_ROWS:
                groups.append([])
            groups[-1].append(weight)
            weight.register_post_accumulate_grad_hook(self._note)
        self.buckets = [_Bucket(members, group.size) for members in groups]
        # One thread, so that all ranks make their calls in one order.
        self.sender = ThreadPoolExecutor(1, initializer=group.model_device.activate)
        self.ready: set[Tensor] | None = None
        self.sent: list[Future[None]] = []

    @contextmanager
    def backward_pass(self, last: bool) -> Iterator[None]:
        self.ready = set() if last else None
        self.sent = []
        yield
        if last:
            # Also those with a weight that this rank's rows did not reach.
            self.sent += [self.sender.submit(self._average, bucket) for bucket in self.buckets[len(self.sent) :]]
            for sending in self.sent:
                sending.result()

    def _note(self, weight: Tensor) -> None:
        if self.ready is not None:
            self.ready.add(weight)
            for bucket in self.buckets[len(self.sent) :]:
                if not self.ready.issuperset(bucket.weights):
                    break
                self.sent.append(self.sender.submit(self._average, bucket))

    def _average(self, bucket: _Bucket) -> None:
        group = self.group
        for weight, owed in bucket.views(bucket.residual):
            if weight.grad is not None:
                owed += weight.grad
                weight.grad = None
        mean, left = codec.average(group.all_to_all(codec.encode(bucket.residual, self.quantile)), group.size)
        # The next average divides it by the number of ranks again.
        bucket.residual.chunk(group.size)[group.rank].add_(left, alpha=group.size)
        for weight, gradient in bucket.views(codec.decode(group.all_gather(mean), torch.empty_like(bucket.residual))):
            weight.grad = gradient

    def save(self, folder: Path) -> None:
        with (folder / f"residual-{self.group.rank}.pt").open("wb") as file:
            torch.save([bucket.residual for bucket in self.buckets], file)

    def load(self, folder: Path) -> None:
        """After a change in the number of ranks, each takes the mean of all: only that reaches the weights."""
        files = sorted(folder.glob("residual-*.pt"))
        files = [folder / f"residual-{self.group.rank}.pt"] if len(files) == self.group.size else files
        for file in files:
            for bucket, saved in zip(self.buckets, torch.load(file, "cpu", weights_only=True), strict=True):
                bucket.residual[: bucket.rows] += saved[: bucket.rows].to(self.group.device) / len(files)
