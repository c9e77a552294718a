"""The model in training: rows in, logits out."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from sparkhf.compat import INT8_STATISTICS, load_weights, quiet_transformers
from sparkhf.engine.forward.arrays import ArrayModel
from sparkhf.engine.forward.linear import ActivationStatistics, measure_speedups
from sparkhf.engine.forward.packed import why_not_packed
from sparkhf.engine.forward.padded import PaddedModel
from sparkhf.engine.generation.teacher_forcing import TeacherForced
from sparkhf.engine.runner import ForwardPass
from sparkhf.errors import UsageError, first_line
from sparkhf.models.files import edit_json
from sparkhf.settings.training import LoopSettings
from sparkhf.tasks.base import Prepared, Task
from sparkhf.tasks.generation.task import GenerationTask
from sparkhf.training import lora
from sparkhf.training.packed import PackedTrainingPass
from sparkhf.training.quantization_aware import quantize
from sparkhf.training.schedule import micro_batches
from sparkhf.training.spec import StartingModel

# On a CPU, casting eats a smaller gain on the bare product, and all of it in a narrower model.
WORTHWHILE_GAIN = 2.0
LEAST_WIDTH = 256
# What one more pass through the model costs, in tokens: on a CPU it moves all weights, and on a GPU it starts kernels.
PASS_TOKENS = {"cpu": 96, "cuda": 4096}


class Learner(nn.Module):
    def __init__(
        self, start: StartingModel, settings: LoopSettings, device: torch.device, may_split: bool = True
    ) -> None:
        """Unless it `may_split`, a call is one pass through the model, whatever padding that takes."""
        super().__init__()
        self.task = task = start.open_task()
        self.start = start
        self.dropout = settings.dropout
        self.lora_rank = lora_rank = settings.lora * settings.lora_rank
        torch.manual_seed(settings.seed)
        try:
            self.model, missing, mismatched = self._load()
        except ValueError as error:
            raise UsageError(f"transformers cannot load the model for {task.name}: {first_line(error)}") from error
        for name in (*missing, *mismatched):
            if name.startswith(f"{self.model.base_model_prefix}.") and "pooler" not in name:
                raise UsageError(f"The model's weights do not fit its config.json: {name} is missing or misshapen.")
        self.autocast: torch.dtype | None = None
        self.backend = _backend(self.model.eval(), task)
        if isinstance(self.backend, PaddedModel):
            self.backend.may_split = may_split
        self.pass_tokens = PASS_TOKENS[device.type] if may_split and self.backend.pads else math.inf
        self.statistics: ActivationStatistics = {}
        if lora_rank:
            lora.with_adapters(self.model, lora_rank, trains_head=not task.generates)
        elif why_not_packed(self.model.config) is None:
            for name, weight in self.model.named_parameters():
                # Softmax cancels a key's bias. Its gradient is rounding noise, which Adam would blow up into steps.
                weight.requires_grad_(not name.endswith((".key.bias", ".k_lin.bias", ".k_proj.bias")))
        self.to(device)

    def _load(self) -> tuple[Any, list[str], list[str]]:
        rates = {} if self.dropout is None else dict.fromkeys(self.start.dropout_rates(), self.dropout)
        return load_weights(self.task.auto_class, self.start.folder, self.start.trust_remote_code, **rates)

    def enable_quantization_aware_training(self, model_inputs: Sequence[Any], at_once: int) -> None:
        """The pieces show what the layers will see."""
        if self.model.device.type == "cpu" and "int8" not in measure_speedups():
            raise UsageError('This CPU cannot run int8 with this torch, so "qat" cannot be measured on it.')
        self.eval()
        parts = [model_inputs[at : at + at_once] for at in range(0, len(model_inputs), at_once)]
        self.statistics = quantize(self.model, self.task, lambda: list(map(self, parts)))

    def forward(self, model_inputs: Sequence[Any]) -> Tensor:
        parts = micro_batches([model_input.size for model_input in model_inputs], self.pass_tokens)
        with torch.autocast(self.model.device.type, self.autocast, enabled=self.training and bool(self.autocast)):
            outputs = [self.backend.run(model_inputs[part]) for part in parts]
        return torch.cat([torch.cat(lines) if isinstance(lines, list) else lines for lines in outputs]).float()

    def groups(self, weight_decay: float) -> list[dict[str, Any]]:
        """The optimizer's groups."""
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        return [
            {"params": [weight for weight in weights if weight.dim() > 1], "weight_decay": weight_decay},
            {"params": [weight for weight in weights if weight.dim() <= 1], "weight_decay": 0.0},
        ]

    def quickest_precision(self) -> str:
        device = self.model.device
        if device.type == "cuda":
            return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
        wide = getattr(self.model.config, "hidden_size", 0) >= LEAST_WIDTH
        return "bf16" if wide and measure_speedups(over_plain=True).get("bf16", 0) >= WORTHWHILE_GAIN else "fp32"

    def save(self, folder: Path, weights: dict[str, Tensor]) -> None:
        with quiet_transformers():
            if self.lora_rank:
                fresh = self._load()[0]
                fresh.generation_config = getattr(self.model, "generation_config", None)
                lora.merged(fresh, self.lora_rank, weights).save_pretrained(folder)
            else:
                self.model.save_pretrained(folder, state_dict=weights)
        if self.statistics:
            save_file(self.statistics, folder / INT8_STATISTICS)
        (folder / "generation_config.json").unlink(missing_ok=True)  # the starting model's own is copied in
        # DeepSpeed may have cast the model itself; the weights given are fp32.
        edit_json(folder / "config.json", without=("dtype", "torch_dtype", "_name_or_path"))


def _backend(model: Any, task: Task) -> ForwardPass:
    if isinstance(task, GenerationTask):
        from transformers import GenerationConfig

        model.generation_config = GenerationConfig()  # transformers refuses to save some that it loads
        return TeacherForced(model, task)
    return _for_text(model, task) if task.columns.medium == "text" else ArrayModel(model, task)


def _for_text(model: Any, task: Task) -> ForwardPass:
    """The first way to run a batch that leaves a row's logits as they are when it runs alone, as it will in scoring."""
    prepared = task.prepare([task.probe(0, text, "a") for text in ("a", "a b c d e f g")])
    rows = [one.model_inputs[0] for one in prepared if isinstance(one, Prepared)]
    ways: list[Any] = [PaddedModel(model, task.reads, "right"), PaddedModel(model, task.reads, "left")]
    # A user's own subclass may have a forward pass of its own.
    is_packed = why_not_packed(model.config) is None and type(model).__module__.startswith("transformers.")
    with torch.no_grad():
        alone = torch.cat([ways[0].run([row]) for row in rows])
        if not alone.isfinite().all():
            raise UsageError("The model gives NaN or infinity before any training. Some of its weights are broken.")
        for way in [PackedTrainingPass(model, task.reads), *ways] if is_packed else ways:
            if torch.allclose(way.run(rows), alone, rtol=1e-3, atol=1e-4):
                return way
    raise UsageError(f"Padding changes the answers of a {type(model).__name__}, so it cannot be trained in batches.")
