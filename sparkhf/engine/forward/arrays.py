"""Runs any image or audio model through transformers, without padding, in scoring and in training."""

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
    """The forward pass of a model whose inputs are arrays, such as pixel values or audio samples.

    Only model inputs of the same shape run together, because padding would move a detector's boxes and a CTC model's
    letters.

    Args:
        model: The transformers model, already on its device.
        task: The task, whose `forward` calls the model and picks its outputs. For Whisper, that is a whole generation.
        autocast: The dtype to run in under `torch.autocast`, or None for no autocast.
    """

    # These tell the batcher that nothing is padded, and that a batch may mix sizes. `run` splits it by shape.
    pads = False
    ragged = True

    def __init__(self, model: Any, task: Task, autocast: torch.dtype | None = None) -> None:
        self.model = model
        self.task = task
        self.autocast = autocast

    def run(self, batch: Sequence[Arrays]) -> list[Tensor]:
        """Returns the outputs of each model input, in the order of `batch`."""
        indices_by_shape = defaultdict(list)
        for index, model_input in enumerate(batch):
            shapes = tuple(array.shape for array in model_input.inputs.values())
            indices_by_shape[shapes].append(index)

        output_by_index: dict[int, Tensor] = {}
        for indices in indices_by_shape.values():
            outputs = self._run_same_shape([batch[index] for index in indices])
            split_outputs = outputs if isinstance(outputs, list) else outputs.split(1)
            output_by_index.update(zip(indices, split_outputs, strict=True))
        return [output_by_index[index] for index in range(len(batch))]

    def _run_same_shape(self, batch: Sequence[Arrays]) -> Tensor | list[Tensor]:
        """Stacks model inputs that all have the same shape, and runs them in one call."""
        device = self.model.device
        inputs = {}
        for name in batch[0].inputs:
            stacked = np.stack([model_input.inputs[name] for model_input in batch])
            inputs[name] = to_device(stacked, device)
            if inputs[name].is_floating_point():
                inputs[name] = inputs[name].to(self.model.dtype)
        # cuDNN's TF32 is on by default, and is not exact.
        with (
            torch.autocast(device.type, self.autocast) if self.autocast else nullcontext(),
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        ):
            return self.task.forward(self.model, inputs)


def use_channels_last(model: Any) -> Any:
    """Switches the model's 2D convolutions to the channels-last memory format, in place, and returns the model.

    oneDNN then need not reorder every layer's input and output.
    """
    for module in model.modules():
        if type(module) is torch.nn.Conv2d:
            module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model


def is_mostly_linear(model: Any) -> bool:
    """Returns whether linear layers hold over half of the parameters.

    On a CPU, sparkhf lowers the precision of no other layers, so a model with few of them gains little.
    """
    linear_parameters = sum(module.weight.numel() for module in model.modules() if type(module) is torch.nn.Linear)
    all_parameters = sum(parameter.numel() for parameter in model.parameters())
    return 2 * linear_parameters > all_parameters
