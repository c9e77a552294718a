"""The interface for taking an optimizer step and saving a checkpoint, and its implementation in plain torch."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from sparkhf.compat import has_fused_adamw, scale_in_place
from sparkhf.distributed.compression import CompressedExchange
from sparkhf.distributed.process_groups import ProcessGroup
from sparkhf.engine.forward.linear import HALF_DTYPES
from sparkhf.settings.training import LoopSettings
from sparkhf.training.learner import Learner

# One pass of gradient accumulation. It runs the given module on some rows, and returns their share of the loss.
# Over all passes and ranks, the shares add up to the step's loss.
AccumulationPass = Callable[[nn.Module], Tensor]

CHECKPOINT_FILE = "checkpoint.pt"


class Stepper(Protocol):
    """Owns the optimizer, and synchronizes gradients between ranks. All ranks must call each method together.

    Attributes:
        module: The module to call for validation. It takes model inputs and returns logits.
        precision: The precision that the steps run in.
    """

    module: nn.Module
    precision: str

    def step(self, passes: Sequence[AccumulationPass], rate_factor: float) -> dict[str, float]:
        """Accumulates the gradients of `passes`, and takes one step at `rate_factor` times the set learning rate.

        Returns this rank's share of the "loss", the "learning_rate" that was used and, if it is known, the
        "grad_norm" before clipping.
        """

    def weights(self) -> dict[str, Tensor]:
        """Returns the model's state dict in fp32. Only on rank 0 is it sure to be complete."""

    def save(self, folder: Path) -> None:
        """Saves this rank's part of a checkpoint, with all that the next step needs, in a folder that exists."""

    def load(self, folder: Path) -> None:
        """Restores a checkpoint that `save` wrote."""


class PlainStepper:
    """The `Stepper` for plain data parallelism, where every rank holds the whole model and optimizer.

    Attributes:
        scaler: Scales the loss in fp16, and does nothing in other precisions.
        exchange: Averages the gradients over the ranks, with compression if the setting "gcq" is on.
    """

    def __init__(self, learner: Learner, group: ProcessGroup, settings: LoopSettings, precision: str) -> None:
        self.module: nn.Module = learner
        self.model = learner.model
        self.group = group
        self.settings = settings
        self.precision = precision
        learner.autocast_dtype = HALF_DTYPES.get(precision)
        self.optimizer = torch.optim.AdamW(
            learner.parameter_groups(settings.weight_decay),
            lr=settings.learning_rate,
            fused=has_fused_adamw(group.device.type),
        )
        self.scaler = torch.amp.GradScaler(group.device.type, init_scale=2.0**12, enabled=precision == "fp16")
        compresses = settings.gcq and group.size > 1
        self.exchange = (
            CompressedExchange(learner, group, settings.gcq_quantile) if compresses else group.exchange(learner)
        )

    def step(self, passes: Sequence[AccumulationPass], rate_factor: float) -> dict[str, float]:
        losses = []
        for number, compute_loss in enumerate(passes, start=1):
            with self.exchange.backward_pass(last=number == len(passes)):
                loss = compute_loss(self.exchange.module)
                # The exchange averages over ranks, and the factor turns that average into the sum of their shares.
                self.scaler.scale(loss * self.group.size).backward()
            losses.append(loss.detach())
        self.scaler.unscale_(self.optimizer)
        grad_norm = self._clip_gradients()
        learning_rate = self.settings.learning_rate * rate_factor
        for parameter_group in self.optimizer.param_groups:
            parameter_group["lr"] = learning_rate
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return {"loss": float(sum(losses)), "learning_rate": learning_rate, "grad_norm": grad_norm}

    def _clip_gradients(self) -> float:
        """Scales the gradients down to "max_grad_norm", unless that is 0. Returns their norm before clipping."""
        gradients = [weight.grad for weight in self.model.parameters() if weight.grad is not None]
        squared_norms = [flat.dot(flat) for flat in map(torch.flatten, gradients)]
        norm = float(torch.stack(squared_norms).sum().sqrt())
        if 0 < self.settings.max_grad_norm < norm:
            scale_in_place(gradients, self.settings.max_grad_norm / (norm + 1e-6))
        return norm

    def weights(self) -> dict[str, Tensor]:
        return self.model.state_dict()

    def save(self, folder: Path) -> None:
        self.exchange.save(folder)
        if self.group.rank == 0:
            with (folder / CHECKPOINT_FILE).open("wb") as file:
                torch.save({key: part.state_dict() for key, part in self._stateful_parts().items()}, file)

    def load(self, folder: Path) -> None:
        parts = self._stateful_parts()
        for key, state_dict in torch.load(folder / CHECKPOINT_FILE, map_location="cpu", weights_only=True).items():
            parts[key].load_state_dict(state_dict)
        self.exchange.load(folder)

    def _stateful_parts(self) -> dict[str, Any]:
        """Returns the objects whose state is saved, by their keys in the checkpoint. The keys are a stored format."""
        return {"model": self.model, "optimizer": self.optimizer, "scaler": self.scaler}
