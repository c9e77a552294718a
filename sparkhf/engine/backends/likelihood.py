"""The backend by which evaluation gets a language model's loss on given text, in place of generating new text."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from sparkhf.engine.backends.base import Backend, Runner
from sparkhf.engine.model import LocalModel
from sparkhf.engine.plan import BackendChoice
from sparkhf.tasks.base import Task
from sparkhf.tasks.generation.likelihood import Likelihood
from sparkhf.tasks.generation.task import GenerationTask
from sparkhf.tasks.parts import ModelParts

if TYPE_CHECKING:
    from sparkhf.engine.forward.linear import LinearFactory


class LikelihoodBackend(Backend):
    """Runs the transformers model with teacher forcing: in fp32, or in int8 after quantization-aware training."""

    name = "likelihood"

    def open_task(self, task_class: type[Task], parts: ModelParts, options: Any, max_length: int | None) -> Task:
        task = super().open_task(task_class, parts, options, max_length)
        assert isinstance(task, GenerationTask)
        return Likelihood(task)

    def open(self, model: LocalModel, choice: BackendChoice, make_linear: LinearFactory | None = None) -> Runner:
        from sparkhf.engine.forward.linear import TorchLinears
        from sparkhf.engine.forward.padded import copy_to_device, replace_linears
        from sparkhf.engine.generation.teacher_forcing import TeacherForcingPass
        from sparkhf.engine.runner import TOKENS_PER_THREAD, BatchRunner

        assert isinstance(model.task, Likelihood)
        module = copy_to_device(model.plain, model.device.torch_device, None)
        if model.spec.precision == "int8" and model.trained_statistics and not model.device.gpu:
            module = replace_linears(module, TorchLinears("int8", model.trained_statistics), with_head=True)
        return BatchRunner(model.task, TeacherForcingPass(module, model.task.task), TOKENS_PER_THREAD)
