"""Takes optimizer steps through DeepSpeed, which may shard the optimizer, gradients and weights over the ranks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from sparkhf.compat import has_fused_adamw
from sparkhf.distributed.process_groups import ProcessGroup
from sparkhf.engine.forward.deepspeed_engine import import_deepspeed
from sparkhf.engine.forward.linear import HALF_DTYPES
from sparkhf.errors import UsageError
from sparkhf.training.deepspeed_config import HALF_PRECISIONS, fill_auto_values, is_zero3
from sparkhf.training.learner import Learner
from sparkhf.training.spec import TrainingSpec
from sparkhf.training.steppers import AccumulationPass

# DeepSpeed saves a checkpoint in a subfolder of this name.
CHECKPOINT_TAG = "step"


class DeepSpeedStepper:
    """The `Stepper` for runs with the setting "deepspeed".

    Attributes:
        module: DeepSpeed's engine, which wraps the learner.
        precision: The precision that the config enables, which may differ from the one that was asked for.
    """

    def __init__(self, learner: Learner, group: ProcessGroup, spec: TrainingSpec, precision: str) -> None:
        group.init_torch_distributed()
        deepspeed = import_deepspeed(group.device.type)
        self.model = learner.model
        self.group = group
        self.settings = spec.settings
        config = fill_auto_values(
            spec.deepspeed or {}, self.settings, steps=spec.steps, workers=group.size, precision=precision
        )
        self.precision = next((name for name in HALF_PRECISIONS if config[name]["enabled"]), "fp32")
        if group.device.type == "cpu" and str(config.get("optimizer", {}).get("type")).lower() in ("adam", "adamw"):
            # Otherwise DeepSpeed spends minutes compiling its own Adam, and needs a compiler on every node.
            config["optimizer"].setdefault("params", {}).setdefault("torch_adam", True)

        parameter_groups = learner.parameter_groups(self.settings.weight_decay)
        # An offloaded optimizer steps on the CPU, wherever the model is.
        fused = has_fused_adamw("cpu")
        optimizer = None
        if "optimizer" not in config:
            optimizer = torch.optim.AdamW(parameter_groups, lr=self.settings.learning_rate, fused=fused)
        try:
            if is_zero3(config):
                self._partition_weights(learner, config)
            self.module, *_ = deepspeed.initialize(
                model=learner, optimizer=optimizer, model_parameters=parameter_groups, config=config
            )
        except (ValidationError, AssertionError, ValueError) as error:
            raise UsageError(f"DeepSpeed refuses its config: {' '.join(str(error).split())}") from error

    def _partition_weights(self, learner: Learner, config: dict[str, Any]) -> None:
        """Takes the weights from the CPU to the device one at a time, and keeps only this rank's share of each.

        Left to itself, `deepspeed.initialize` would first move the whole model to each GPU.
        """
        import deepspeed

        for weight in learner.parameters():
            weight.data = weight.data.to(HALF_DTYPES.get(self.precision, torch.float32))
        for module in learner.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(self.group.device))
        # Until DeepSpeed has joined the process group, it checks the config's batch size against a single rank.
        deepspeed.init_distributed(torch.distributed.get_backend(), verbose=False)
        deepspeed.zero.Init(module=learner, config_dict_or_path=config, mem_efficient_linear=False)

    def step(self, passes: Sequence[AccumulationPass], rate_factor: float) -> dict[str, float]:
        engine = self.module
        if engine.lr_scheduler is None:
            for parameter_group in engine.optimizer.param_groups:
                parameter_group["lr"] = self.settings.learning_rate * rate_factor
        learning_rate = engine.get_lr()[0]
        losses = []
        for compute_loss in passes:
            loss = compute_loss(engine)
            # The engine averages over ranks and passes, which the factors undo. It steps only after the last pass.
            engine.backward(loss * self.group.size * len(passes))
            engine.step()
            losses.append(loss.detach())
        grad_norm = engine.get_global_grad_norm()
        step_metrics = {"loss": float(sum(losses)), "learning_rate": learning_rate}
        if grad_norm is not None:
            step_metrics["grad_norm"] = float(grad_norm)
        return step_metrics

    def weights(self) -> dict[str, Tensor]:
        import deepspeed

        full_weights_by_id: dict[int, Tensor] = {}
        for weight in self.model.parameters():
            # The optimizer has the fp32 master copy of each weight that it trains.
            master = deepspeed.utils.safe_get_full_fp32_param(weight) if weight.requires_grad else None
            # Any other weight must be gathered, because ZeRO-3 leaves each rank only a slice of it.
            with deepspeed.zero.GatheredParameters([weight], enabled=master is None):
                if self.group.rank == 0:
                    full_weight = weight if master is None else master
                    full_weights_by_id[id(weight)] = full_weight.detach().to("cpu", torch.float32, copy=True)
        state_dict = self.model.state_dict(keep_vars=True)
        return {name: full_weights_by_id.get(id(tensor), tensor) for name, tensor in state_dict.items()}

    def save(self, folder: Path) -> None:
        self.module.save_checkpoint(str(folder), CHECKPOINT_TAG, save_latest=False)

    def load(self, folder: Path) -> None:
        loaded_path = self.module.load_checkpoint(str(folder), CHECKPOINT_TAG)[0]
        if loaded_path is None:
            raise FileNotFoundError(f"DeepSpeed found no checkpoint in {folder}.")
