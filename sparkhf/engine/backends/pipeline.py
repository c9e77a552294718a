"""The backend for a transformers pipeline object that runs as it is. Its inputs are cells, and not tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sparkhf.engine.backends.base import Backend, Runner, asks_for_a_backend
from sparkhf.engine.model import LocalModel
from sparkhf.engine.plan import BackendChoice
from sparkhf.errors import UsageError
from sparkhf.tasks.base import Task
from sparkhf.tasks.builtin.any_pipeline import AnyPipeline
from sparkhf.tasks.parts import ModelParts

if TYPE_CHECKING:
    from sparkhf.engine.forward.linear import LinearFactory
    from sparkhf.settings.model import ModelSettings


class PipelineBackend(Backend):
    """Calls the user's pipeline object once for each row."""

    name = "pipeline"

    def is_only_backend_for(self, task_class: type[Task], parts: ModelParts) -> bool:
        return issubclass(task_class, AnyPipeline)

    def check_settings(self, settings: ModelSettings) -> None:
        if asks_for_a_backend(settings) or settings.precision != "exact":
            raise UsageError('A pipeline that runs as it is takes no "backend" and no "precision".')

    def open(self, model: LocalModel, choice: BackendChoice, make_linear: LinearFactory | None = None) -> Runner:
        from sparkhf.engine.forward.pipelines import PipelineRunner

        return PipelineRunner(model)
