"""The loss of given text, for training and for perplexity."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sparkhf.engine.runtime.devices import to_device
from sparkhf.tasks.base import Encoded
from sparkhf.tasks.generation.task import GenerationTask


class TeacherForced:
    """A piece's type ids are 1 at its target, which ends it. Its line is the sum of the target's losses."""

    pads = ragged = True

    def __init__(self, model: Any, task: GenerationTask) -> None:
        self.model = model
        self.task = task

    def run(self, batch: Sequence[Encoded]) -> Tensor:
        counts = [sum(model_input.type_ids or ()) for model_input in batch]
        device = self.model.device
        targets = [model_input.ids[-count:] for model_input, count in zip(batch, counts, strict=True)]
        if self.task.is_decoder_only:
            ids, real = _padded([model_input.ids[:-1] for model_input in batch])
            inputs = {"input_ids": ids, "attention_mask": real}
            read = _padded([(p.type_ids or [])[1:] for p in batch])[0]
        else:
            ids, real = _padded([model_input.ids[:-count] for model_input, count in zip(batch, counts, strict=True)])
            shifted, read = _padded([[self.task.decoding.start, *target[:-1]] for target in targets])
            inputs = {"input_ids": ids, "attention_mask": real, "decoder_input_ids": shifted}
        places = to_device(np.flatnonzero(read), device)
        # The vocabulary's logits are most of the memory, and are made only where there is a target.
        with self.model.get_output_embeddings().register_forward_pre_hook(
            lambda _, x: x[0].flatten(0, 1)[None, places]
        ):
            logits = self.model(**{name: to_device(x, device) for name, x in inputs.items()}, use_cache=False).logits
        losses = functional.cross_entropy(
            logits[0].float(), to_device(np.concatenate(targets), device), reduction="none"
        )
        return torch.stack([own.sum() for own in losses.split(counts)])[:, None]


def _padded(rows: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """On the right, with 0, and the mask."""
    lengths = np.array(list(map(len, rows)))
    real = np.arange(lengths.max()) < lengths[:, None]
    padded = np.zeros(real.shape, np.int64)
    padded[real] = np.concatenate(rows)
    return padded, real.astype(np.int64)
