"""DeepSpeed's inference engine, which can shard a model over several ranks or replace its layers by fused kernels."""

from __future__ import annotations

from importlib.metadata import version
from importlib.util import find_spec
from shutil import which
from typing import TYPE_CHECKING, Any

from sparkhf.engine.backends.base import AUTO, PlannedBackend, Runner
from sparkhf.engine.model import LocalModel
from sparkhf.engine.plan import BackendChoice
from sparkhf.errors import UsageError
from sparkhf.tasks.base import Task
from sparkhf.tasks.generation.task import GenerationTask
from sparkhf.tasks.parts import ModelParts

if TYPE_CHECKING:
    from sparkhf.engine.forward.linear import LinearFactory
    from sparkhf.settings.model import ModelSettings


class DeepSpeedBackend(PlannedBackend):
    """Runs a model for text in DeepSpeed's engine. "kernel_inject" and "tensor_parallel" ask for it too."""

    name = "deepspeed"
    is_selectable = True
    packages = ("deepspeed",)
    needs_trial_load = True

    def is_requested(self, settings: ModelSettings) -> bool:
        return super().is_requested(settings) or bool(settings.kernel_inject) or settings.ranks_per_model > 1

    def check_settings(self, settings: ModelSettings) -> None:
        if settings.backend not in (AUTO, self.name):
            raise UsageError(
                f'"kernel_inject" and "tensor_parallel" need the backend "deepspeed", not "{settings.backend}".'
            )
        if settings.precision == "int8":
            raise UsageError('The backend "deepspeed" does not run int8. Try the precision "fast".')

    def why_unsupported(self, task: Task, parts: ModelParts) -> str | None:
        if task.reads == "features":
            return "the model has a pooling or a projection of its own"
        return None if task.columns.medium == "text" else f"it runs models for text, and not {task.name}"

    def accelerates(self, model: LocalModel, current: PlannedBackend, precision: str) -> bool:
        return model.spec.backend == self.name

    def needs_fp32_weights(self, task: Task) -> bool:
        return True

    def filter_precisions(self, model: LocalModel, precisions: list[str]) -> list[str]:
        return [precision for precision in precisions if precision != "int8"]

    def environment(self, model: LocalModel) -> list[Any]:
        if model.spec.backend != self.name:
            return []
        return [find_spec("deepspeed") and version("deepspeed"), which("nvcc")]

    def report_failure(self, model: LocalModel, choice: BackendChoice, problem: str) -> str | None:
        ranks = model.tensor_parallel.size
        if ranks > 1:
            raise UsageError(
                f'DeepSpeed cannot shard this model over {ranks} ranks, so leave out "tensor_parallel". In '
                f"{choice.precision}, {problem}."
            )
        raise UsageError(f"DeepSpeed cannot run this model in {choice.precision}: {problem}.")

    def open(self, model: LocalModel, choice: BackendChoice, make_linear: LinearFactory | None = None) -> Runner:
        from sparkhf.engine.backends import opening
        from sparkhf.engine.forward.deepspeed_engine import DeepSpeedModel
        from sparkhf.engine.generation.transformers_generate import TransformersGenerator

        engine = DeepSpeedModel(model, choice.side, opening.dtype_of(choice))
        # Ranks that share a model must run the same batches, so none may shrink its own when memory runs out.
        is_sharded = model.tensor_parallel.size > 1
        if isinstance(model.task, GenerationTask):
            pads = choice.side is not None
            return TransformersGenerator(model.task, engine.model, pads, None, may_shrink=not is_sharded)
        runner = opening.batch_runner(model, choice, engine)
        if is_sharded:
            runner.token_budget = min(model.tensor_parallel.gather(runner.token_budget))
            runner.may_shrink = False
        return runner


class InjectedDeepSpeedBackend(PlannedBackend):
    """DeepSpeed's engine with its fused CUDA kernels in place of the model's layers."""

    name = "deepspeed-injected"
    rounds_like_replaced = True

    def accelerates(self, model: LocalModel, current: PlannedBackend, precision: str) -> bool:
        is_allowed = model.spec.kernel_inject is not False and model.tensor_parallel.size == 1
        return isinstance(current, DeepSpeedBackend) and is_allowed

    def why_unavailable(self, model: LocalModel) -> str | None:
        from sparkhf.engine.forward.injection import why_not_injected

        return "sparkhf does not generate with its kernels" if model.task.generates else why_not_injected(model)

    def report_failure(self, model: LocalModel, choice: BackendChoice, problem: str) -> str | None:
        if model.spec.kernel_inject:
            raise UsageError(f'"kernel_inject" is true, but kernel injection cannot be used: {problem}.')
        return f"DeepSpeed runs the model without kernel injection: {problem}."

    def open(self, model: LocalModel, choice: BackendChoice, make_linear: LinearFactory | None = None) -> Runner:
        from sparkhf.engine.backends import opening
        from sparkhf.engine.forward.injection import InjectedModel

        return opening.batch_runner(model, choice, InjectedModel(model, choice.side, opening.dtype_of(choice)))
