"""Steps through DeepSpeed's engine, which may spread the optimizer, gradients and weights over the ranks."""

from collections.abc import Sequence
from pathlib import Path

import torch
from pydantic import ValidationError
from torch import Tensor

from sparkhf.compat import has_fused_adamw
from sparkhf.distributed.process_groups import ProcessGroup
from sparkhf.engine.forward.deepspeed_engine import import_deepspeed
from sparkhf.errors import UsageError
from sparkhf.training.deepspeed_config import fill_auto_values
from sparkhf.training.learner import Learner
from sparkhf.training.spec import TrainingSpec
from sparkhf.training.steppers import Pass


class DeepSpeedStepper:
    def __init__(self, learner: Learner, group: ProcessGroup, spec: TrainingSpec, precision: str) -> None:
        group.start_process_group()
        deepspeed = import_deepspeed(group.device.type)
        self.model = learner.model
        self.group = group
        self.settings = spec.settings
        config = fill_auto_values(spec.deepspeed or {}, self.settings, spec.steps, group.size, precision)
        self.precision = next((half for half in ("bf16", "fp16") if config[half]["enabled"]), "fp32")
        if group.device.type == "cpu" and str(config.get("optimizer", {}).get("type")).lower() in ("adam", "adamw"):
            # Else it spends minutes compiling its own, and needs a compiler on every node.
            config["optimizer"].setdefault("params", {}).setdefault("torch_adam", True)
        groups = learner.groups(self.settings.weight_decay)
        # An offloaded optimizer steps on the CPU, wherever the model is.
        fused = has_fused_adamw("cpu")
        optimizer = (
            None if "optimizer" in config else torch.optim.AdamW(groups, self.settings.learning_rate, fused=fused)
        )
        try:
            self.module, *_ = deepspeed.initialize(
                model=learner, optimizer=optimizer, model_parameters=groups, config=config
            )
        except (ValidationError, AssertionError, ValueError) as error:
            raise UsageError(f"DeepSpeed refuses its config: {' '.join(str(error).split())}") from error

    def step(self, passes: Sequence[Pass], rate_factor: float) -> dict[str, float]:
        engine = self.module
        losses = []
        if engine.lr_scheduler is None:
            for group in engine.optimizer.param_groups:
                group["lr"] = self.settings.learning_rate * rate_factor
        rate = engine.get_lr()[0]
        for run in passes:
            loss = run(engine)
            # The engine averages over ranks and passes, and steps after the last pass.
            engine.backward(loss * self.group.size * len(passes))
            engine.step()
            losses.append(loss.detach())
        norm = engine.get_global_grad_norm()
        return {
            "loss": float(sum(losses)),
            "learning_rate": rate,
            **({} if norm is None else {"grad_norm": float(norm)}),
        }

    def weights(self) -> dict[str, Tensor]:
        import deepspeed

        whole: dict[int, Tensor] = {}
        for weight in self.model.parameters():
            # The optimizer has the fp32 original of a weight that it trains. ZeRO-3 leaves a rank a slice of any.
            value = deepspeed.utils.safe_get_full_fp32_param(weight) if weight.requires_grad else None
            with deepspeed.zero.GatheredParameters([weight], enabled=value is None):
                if self.group.rank == 0:
                    whole[id(weight)] = (
                        (weight if value is None else value).detach().to("cpu", torch.float32, copy=True)
                    )
        named = self.model.state_dict(keep_vars=True).items()
        return {name: whole.get(id(tensor), tensor) for name, tensor in named}

    def save(self, folder: Path) -> None:
        self.module.save_checkpoint(str(folder), "step", save_latest=False)

    def load(self, folder: Path) -> None:
        if self.module.load_checkpoint(str(folder), "step")[0] is None:
            raise FileNotFoundError(f"DeepSpeed found no checkpoint in {folder}.")
