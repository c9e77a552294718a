"""Averages gradients over the ranks in 8 bits, with error feedback. The setting "gcq" turns this on.

Gradients are laid out in the rows that `codec` quantizes. Each rank averages one slice of the rows, which reaches it
by an all-to-all and goes back by an all-gather. All ranks decode the same bytes, and so their weights stay identical.
What a rank could not send, for clipping and rounding, is its *residual*, and is added to its next gradient.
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

# A bucket is full at this many rows. It is sent while the backward pass computes the next one's gradients.
# Residuals are saved by bucket, so this number is part of a checkpoint's format.
BUCKET_ROWS = 8192


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _count_rows(weight: Tensor) -> int:
    return _divide_rounding_up(weight.numel(), codec.ROW_LENGTH)


class _Bucket:
    """Weights whose gradients are sent together. Each weight starts a new row, so that no scale spans two weights.

    Attributes:
        row_count: The number of rows that the weights fill.
        residual: What this rank has yet to send, of shape (rows, codec.ROW). Padding after the weights' rows lets the
            rows divide evenly among the ranks.
    """

    def __init__(self, weights: list[Tensor], ranks: int) -> None:
        self.weights = weights
        self.row_count = sum(map(_count_rows, weights))
        rows_per_rank = _divide_rounding_up(self.row_count, ranks)
        self.residual = weights[0].new_zeros(rows_per_rank * ranks, codec.ROW_LENGTH)

    def views(self, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each weight, and its part of `rows` as a view in the weight's shape."""
        row_counts = [_count_rows(weight) for weight in self.weights]
        for weight, weight_rows in zip(self.weights, rows[: self.row_count].split(row_counts), strict=True):
            yield weight, weight_rows.view(-1)[: weight.numel()].view_as(weight)


def _fill_buckets(weights: list[Tensor], ranks: int) -> list[_Bucket]:
    """Returns the buckets, with the last weights first, since the backward pass reaches those first."""
    weights_by_bucket: list[list[Tensor]] = [[]]
    for weight in reversed(weights):
        if sum(map(_count_rows, weights_by_bucket[-1])) >= BUCKET_ROWS:
            weights_by_bucket.append([])
        weights_by_bucket[-1].append(weight)
    return [_Bucket(bucket_weights, ranks) for bucket_weights in weights_by_bucket]


class CompressedExchange(GradientExchange):
    """Averages quantized gradients in a background thread, a bucket at a time, while the backward pass still runs.

    Attributes:
        quantile: The quantile of a row's magnitudes at which the row is clipped.
        ready_weights: The weights whose gradients are complete. It is None in a pass that only accumulates gradients.
        sent_buckets: A future for each bucket that has been handed to the sending thread in this pass.
    """

    def __init__(self, module: nn.Module, group: ProcessGroup, quantile: float) -> None:
        super().__init__(module)
        self.group = group
        self.quantile = quantile
        weights: list[Tensor] = [weight for weight in module.parameters() if weight.requires_grad]
        group.broadcast(weights)
        for weight in weights:
            weight.register_post_accumulate_grad_hook(self._on_gradient_ready)
        self.buckets = _fill_buckets(weights, group.size)
        # There is a single thread, so that all ranks make their collective calls in the same order.
        self.sender = ThreadPoolExecutor(max_workers=1, initializer=group.model_device.activate)
        self.ready_weights: set[Tensor] | None = None
        self.sent_buckets: list[Future[None]] = []

    @contextmanager
    def backward_pass(self, last: bool) -> Iterator[None]:
        self.ready_weights = set() if last else None
        self.sent_buckets = []
        yield
        if last:
            # A bucket is still unsent if it, or an earlier one, has a weight that this rank's batch did not reach.
            for bucket in self._unsent_buckets():
                self._send(bucket)
            for future in self.sent_buckets:
                future.result()

    def _on_gradient_ready(self, weight: Tensor) -> None:
        """Sends the next buckets in order, for as long as all of their gradients are complete."""
        if self.ready_weights is None:
            return
        self.ready_weights.add(weight)
        for bucket in self._unsent_buckets():
            if not self.ready_weights.issuperset(bucket.weights):
                break
            self._send(bucket)

    def _unsent_buckets(self) -> list[_Bucket]:
        return self.buckets[len(self.sent_buckets) :]

    def _send(self, bucket: _Bucket) -> None:
        self.sent_buckets.append(self.sender.submit(self._average_gradients, bucket))

    def _average_gradients(self, bucket: _Bucket) -> None:
        """Replaces the gradients of the bucket's weights by their means over the ranks."""
        for weight, residual in bucket.views(bucket.residual):
            if weight.grad is not None:
                residual += weight.grad
                weight.grad = None
        encoded_mean = self._reduce_scatter(bucket)
        means = codec.decode(self.group.all_gather(encoded_mean), into=torch.empty_like(bucket.residual))
        for weight, gradient in bucket.views(means):
            weight.grad = gradient

    def _reduce_scatter(self, bucket: _Bucket) -> Tensor:
        """Sends the bucket's residual, and returns the encoded mean of this rank's slice of the rows."""
        group = self.group
        received = group.all_to_all(codec.encode(bucket.residual, self.quantile))
        encoded_mean, rounding_error = codec.average(received, group.size)
        slice_residual = bucket.residual.chunk(group.size)[group.rank]
        # The error is multiplied by the number of ranks, because the next average divides it by that again.
        slice_residual.add_(rounding_error, alpha=group.size)
        return encoded_mean

    def save(self, folder: Path) -> None:
        with self._residual_path(folder).open("wb") as file:
            torch.save([bucket.residual for bucket in self.buckets], file)

    def load(self, folder: Path) -> None:
        """Restores this rank's residuals.

        If the number of ranks has changed, each rank takes the mean of all saved residuals, since only their mean ever
        reaches the weights.
        """
        paths = sorted(folder.glob("residual-*.pt"))
        if len(paths) == self.group.size:
            paths = [self._residual_path(folder)]
        for path in paths:
            for bucket, saved in zip(self.buckets, torch.load(path, "cpu", weights_only=True), strict=True):
                bucket.residual[: bucket.row_count] += saved[: bucket.row_count].to(self.group.device) / len(paths)

    def _residual_path(self, folder: Path) -> Path:
        return folder / f"residual-{self.group.rank}.pt"
