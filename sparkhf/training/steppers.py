"""What takes an optimizer step, and saves all that the next one needs."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor, nn

from sparkhf.compat import has_fused_adamw, scale_in_place
from sparkhf.distributed.compression import CompressedExchange
from sparkhf.distributed.process_groups import ProcessGroup
from sparkhf.engine.forward.linear import HALF_TYPES
from sparkhf.settings.training import LoopSettings
from sparkhf.training.learner import Learner

# Runs the module on some rows. Over all passes and ranks, the results add up to the step's loss.
Pass = Callable[[nn.Module], Tensor]


class Stepper(Protocol):
    """All ranks call each method together."""

    module: nn.Module  # for validation
    precision: str

    def step(self, passes: Sequence[Pass], rate_factor: float) -> dict[str, float]:
        """Returns this rank's part of the `loss`, the `learning_rate` used, and the `grad_norm` before clipping."""

    def weights(self) -> dict[str, Tensor]:
        """The whole model's, in fp32, at least on rank 0."""

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...


class PlainStepper:
    """Every rank holds the whole model and optimizer."""

    def __init__(self, learner: Learner, group: ProcessGroup, settings: LoopSettings, precision: str) -> None:
        self.module: nn.Module = learner
        self.model = learner.model
        self.group = group
        self.settings = settings
        self.precision = precision
        learner.autocast = HALF_TYPES.get(precision)
        groups = learner.groups(settings.weight_decay)
        fused = has_fused_adamw(group.device.type)
        self.optimizer = torch.optim.AdamW(groups, settings.learning_rate, fused=fused)
        self.scaler = torch.amp.GradScaler(group.device.type, init_scale=2.0**12, enabled=precision == "fp16")
        compresses = settings.gcq and group.size > 1
        self.exchange = (
            CompressedExchange(learner, group, settings.gcq_quantile) if compresses else group.exchange(learner)
        )

    def step(self, passes: Sequence[Pass], rate_factor: float) -> dict[str, float]:
        losses = []
        for number, run in enumerate(passes, 1):
            with self.exchange.backward_pass(last=number == len(passes)):
                loss = run(self.exchange.module)
                self.scaler.scale(loss * self.group.size).backward()
            losses.append(loss.detach())
        self.scaler.unscale_(self.optimizer)
        gradients = [weight.grad for weight in self.model.parameters() if weight.grad is not None]
        norm = float(torch.stack([flat.dot(flat) for flat in map(torch.flatten, gradients)]).sum().sqrt())
        if 0 < self.settings.max_grad_norm < norm:
            scale_in_place(gradients, self.settings.max_grad_norm / (norm + 1e-6))
        rate = self.settings.learning_rate * rate_factor
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return {"loss": float(sum(losses)), "learning_rate": rate, "grad_norm": norm}

    def weights(self) -> dict[str, Tensor]:
        return self.model.state_dict()

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self.exchange.save(folder)
        if self.group.rank == 0:
            with (folder / "checkpoint.pt").open("wb") as file:
                torch.save({name: getattr(self, name).state_dict() for name in ("model", "optimizer", "scaler")}, file)

    def load(self, folder: Path) -> None:
        for name, state in torch.load(folder / "checkpoint.pt", map_location="cpu", weights_only=True).items():
            getattr(self, name).load_state_dict(state)
        self.exchange.load(folder)
