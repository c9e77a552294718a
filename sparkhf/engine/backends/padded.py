"""The backends that run any architecture through transformers' own forward pass, or through its `generate`.

They differ in how rows share a batch. The planner takes the first that leaves the model's answers as they are.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from sparkhf.engine.backends.base import PlannedBackend, Runner
from sparkhf.engine.model import LocalModel
from sparkhf.engine.plan import BackendChoice
from sparkhf.tasks.generation.task import GenerationTask

if TYPE_CHECKING:
    from sparkhf.engine.forward.linear import LinearFactory


class PaddedBackend(PlannedBackend):
    """Pads a batch of texts to its longest row: on the right, or on the left for a decoder that generates."""

    name = "padded"
    is_selectable = True

    def is_candidate(self, model: LocalModel) -> bool:
        return model.task.columns.medium == "text"

    def report_failure(self, model: LocalModel, choice: BackendChoice, problem: str) -> str | None:
        return None  # Many models allow only another way of batching, which is no news to the user.

    def open(self, model: LocalModel, choice: BackendChoice, make_linear: LinearFactory | None = None) -> Runner:
        from sparkhf.engine.backends import opening
        from sparkhf.engine.forward.padded import PaddedModel
        from sparkhf.engine.generation.transformers_generate import TransformersGenerator

        module = opening.transformers_model(model, choice, make_linear)
        autocast = opening.gpu_half_type(model, choice)
        if isinstance(model.task, GenerationTask):
            return TransformersGenerator(model.task, module, choice.side is not None, autocast)
        return opening.batch_runner(model, choice, PaddedModel(module, model.task.reads, choice.side, autocast))


class LeftPaddedBackend(PaddedBackend):
    """Pads on the left, for encoders such as XLNet that read a row's last position."""

    name = "padded-left"
    is_selectable = False
    side = "left"

    def is_candidate(self, model: LocalModel) -> bool:
        return super().is_candidate(model) and not model.task.generates


class EqualLengthsBackend(PaddedBackend):
    """Batches only rows of equal length, for models such as FNet that padding disturbs on either side."""

    name = "equal-lengths"
    is_selectable = False
    side = None


class EqualShapesBackend(PlannedBackend):
    """Batches images or audio of equal shape. It pads nothing, so there is nothing to check."""

    name = "equal-shapes"
    is_checked = False

    def is_candidate(self, model: LocalModel) -> bool:
        return model.task.columns.medium != "text"

    def open(self, model: LocalModel, choice: BackendChoice, make_linear: LinearFactory | None = None) -> Runner:
        from sparkhf.engine.backends import opening
        from sparkhf.engine.forward.arrays import ArrayModel, use_channels_last

        use_channels_last(model.plain)
        module = opening.transformers_model(model, choice, make_linear)
        return opening.batch_runner(model, choice, ArrayModel(module, model.task, opening.gpu_half_type(model, choice)))


def open_reference(model: LocalModel) -> Any:
    """Returns the runner that all backends are checked against: the plain model, one row at a time."""
    from sparkhf.engine.forward.arrays import ArrayModel
    from sparkhf.engine.forward.padded import PaddedModel
    from sparkhf.engine.generation.transformers_generate import TransformersGenerator
    from sparkhf.engine.runner import BatchRunner

    task = model.task
    if isinstance(task, GenerationTask):
        return TransformersGenerator(task, model.plain, False, None)
    is_text = task.columns.medium == "text"
    forward_pass = PaddedModel(model.plain, task.reads, None) if is_text else ArrayModel(model.plain, task)
    return BatchRunner(task, forward_pass, token_budget=1)
