"""The backend for static embedders, whose embedding of a text is the mean of its tokens' vectors."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sparkhf.engine.backends.base import Backend, Runner, asks_for_a_backend
from sparkhf.engine.fingerprints import EXACT_PRECISIONS
from sparkhf.engine.model import LocalModel
from sparkhf.engine.plan import BackendChoice
from sparkhf.errors import UsageError
from sparkhf.tasks.base import Encoded, Task
from sparkhf.tasks.builtin.feature_extraction import FeatureExtraction
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.sentence.static import TABLE_NAMES

if TYPE_CHECKING:
    from torch import Tensor

    from sparkhf.engine.forward.linear import LinearFactory
    from sparkhf.settings.model import ModelSettings

# A token takes no memory but its id, so a batch can be large.
BATCH_TOKENS = 1 << 18


class StaticBackend(Backend):
    """Looks the vectors up on the CPU, in fp32. The model has no layers for a GPU to run."""

    name = "static"
    precision = "fp32"

    def is_only_backend_for(self, task_class: type[Task], parts: ModelParts) -> bool:
        if parts.is_static and not issubclass(task_class, FeatureExtraction):
            raise UsageError(f"The model is a static embedder. It runs {FeatureExtraction.name}, and no other task.")
        return parts.is_static

    def check_settings(self, settings: ModelSettings) -> None:
        if (
            asks_for_a_backend(settings)
            or settings.device == "cuda"
            or settings.precision not in (*EXACT_PRECISIONS, "fast")
        ):
            raise UsageError(
                'A static embedder runs in fp32 on the CPU. Leave out "backend", "device" and "precision".'
            )

    def open(self, model: LocalModel, choice: BackendChoice, make_linear: LinearFactory | None = None) -> Runner:
        from sparkhf.engine.runner import BatchRunner

        return BatchRunner(model.task, _MeanOfVectors(model.parts.folder), BATCH_TOKENS)


class _MeanOfVectors:
    """The forward pass. A text without tokens gets a vector of zeros."""

    pads = False
    ragged = True

    def __init__(self, folder: Path) -> None:
        from safetensors.torch import load_file

        weights = load_file(folder / "model.safetensors")
        self.table = next(weights[name] for name in TABLE_NAMES if name in weights).float()
        # model2vec may let tokens share a vector, and give each token a weight.
        if "mapping" in weights:
            self.table = self.table[weights["mapping"].long()]
        if "weights" in weights:
            self.table = self.table * weights["weights"].float()[:, None]

    def run(self, batch: Sequence[Encoded]) -> Tensor:
        import torch

        ids = np.fromiter(chain.from_iterable(sequence.ids for sequence in batch), np.int64)
        starts = [0, *accumulate(sequence.size for sequence in batch[:-1])]
        return torch.nn.functional.embedding_bag(torch.from_numpy(ids), self.table, torch.tensor(starts), mode="mean")
