"""Any model for pictures or sound, through transformers' own forward pass. Nothing is padded."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparkhf.engine.runtime.devices import to_device
from sparkhf.tasks.base import Arrays, Task


class ArrayModel:
    """Only pieces of one shape run together: padding would move a detector's boxes and a CTC model's letters."""

    pads = False
    ragged = True

    def __init__(self, model: Any, task: Task, autocast: torch.dtype | None = None) -> None:
        self.model = model
        self.task = task
        self.autocast = autocast

    def run(self, batch: Sequence[Arrays]) -> list[Tensor]:
        groups = defaultdict(list)
        for place, model_input in enumerate(batch):
            groups[tuple(array.shape for array in model_input.inputs.values())].append(place)
        lines: dict[int, Tensor] = {}
        for places in groups.values():
            outputs = self._run([batch[place] for place in places])
            lines.update(zip(places, outputs if isinstance(outputs, list) else outputs.split(1), strict=True))
        return [lines[place] for place in range(len(batch))]

    def _run(self, equals: Sequence[Arrays]) -> Tensor | list[Tensor]:
        device = self.model.device
        inputs = {
            name: to_device(np.stack([model_input.inputs[name] for model_input in equals]), device)
            for name in equals[0].inputs
        }
        inputs = {name: x.to(self.model.dtype) if x.is_floating_point() else x for name, x in inputs.items()}
        # cuDNN's TF32 is on by default, and is not exact.
        with (
            torch.autocast(device.type, self.autocast) if self.autocast else nullcontext(),
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        ):
            return self.task.forward(self.model, inputs)


def use_channels_last(model: Any) -> Any:
    """With channels last, oneDNN need not reorder every layer's input and output."""
    for module in model.modules():
        if type(module) is torch.nn.Conv2d:
            module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model


def is_mostly_linear(model: Any) -> bool:
    """Whether a CPU's lower precisions, which are those of linear layers, reach most of the model."""
    linear = sum(module.weight.numel() for module in model.modules() if type(module) is torch.nn.Linear)
    return 2 * linear > sum(weight.numel() for weight in model.parameters())
