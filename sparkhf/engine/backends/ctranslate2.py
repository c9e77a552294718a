"""CTranslate2 as a backend for greedy generation. "auto" takes it where it is installed and is the fastest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from sparkhf.engine.backends.base import AUTO, PlannedBackend
from sparkhf.engine.model import LocalModel
from sparkhf.engine.plan import BackendChoice
from sparkhf.errors import first_line
from sparkhf.tasks.base import Task
from sparkhf.tasks.generation.task import GenerationTask
from sparkhf.tasks.parts import ModelParts

if TYPE_CHECKING:
    from sparkhf.engine.forward.linear import LinearFactory

# CTranslate2 copies the KV cache of a shared prefix for each row. With a template of this many tokens, that makes it
# three times as slow as a backend that keeps one copy.
LONG_TEMPLATE_TOKENS = 64
# What CTranslate2 raises where it cannot load, as without CUDA's libraries.
LOAD_ERRORS = (ImportError, RuntimeError, ValueError)


class CTranslate2Backend(PlannedBackend):
    """Generates from a copy of the model that each node converts once."""

    name = "ctranslate2"
    title = "CTranslate2"
    is_selectable = True

    def why_unsupported(self, task: Task, parts: ModelParts) -> str | None:
        from sparkhf.engine.generation.ctranslate import why_not_greedy

        if not isinstance(task, GenerationTask):
            return f"it generates text, and does not run {task.name}"
        return why_not_greedy(task)

    def needs_fp32_weights(self, task: Task) -> bool:
        return True

    def accelerates(self, model: LocalModel, current: PlannedBackend, precision: str) -> bool:
        from sparkhf.engine.generation.ctranslate import supported_precisions, why_ctranslate2_cannot_run

        task = model.task
        if model.spec.backend != AUTO:
            return model.spec.backend == self.name
        if not isinstance(task, GenerationTask) or model.half_type or why_ctranslate2_cannot_run(task):
            return False
        has_long_template = task.is_decoder_only and task.prompt_builder.template_tokens >= LONG_TEMPLATE_TOKENS
        # Quantization-aware training taught the model sparkhf's int8, and CTranslate2 quantizes differently.
        needs_our_int8 = precision == "int8" and bool(model.trained_statistics)
        if (has_long_template and current.shares_prefixes) or needs_our_int8:
            return False
        try:
            return precision in supported_precisions(model.device.device_type)
        except LOAD_ERRORS:
            return True  # Then `why_unavailable` tells the user.

    def why_unavailable(self, model: LocalModel) -> str | None:
        from sparkhf.engine.generation.ctranslate import supported_precisions, why_ctranslate2_cannot_run

        assert isinstance(model.task, GenerationTask)
        if reason := why_ctranslate2_cannot_run(model.task):
            return reason
        try:
            supported_precisions(model.device.device_type)
        except LOAD_ERRORS as error:
            return first_line(error).rstrip(".")
        return None

    def why_results_differ(self, model: LocalModel, model_inputs: Sequence[Any], reference: Any) -> str | None:
        """Compares a few generated tokens, since its search has start and end tokens that scoring does not show."""
        from sparkhf.engine.generation.base import CHECKED_TOKENS

        prompts = [
            replace(prompt, max_new_tokens=min(prompt.max_new_tokens, CHECKED_TOKENS)) for prompt in model_inputs
        ]
        generated = self.open(model, BackendChoice(self.name)).generate(prompts)
        return None if generated == reference.generate(prompts) else "it writes other text than the plain model"

    def filter_precisions(self, model: LocalModel, precisions: list[str]) -> list[str]:
        from sparkhf.engine.generation.ctranslate import supported_precisions

        if self.why_unavailable(model):
            return precisions  # The planner goes on to report that, and not a lack of some precision.
        supported = supported_precisions(model.device.device_type)
        return [precision for precision in precisions if precision in supported]

    def environment(self, model: LocalModel) -> list[Any]:
        if not (model.task.generates and find_spec("ctranslate2")):
            return []
        # A failure to load may pass, and the node must then plan again.
        return [version("ctranslate2"), self.why_unavailable(model)]

    def open(self, model: LocalModel, choice: BackendChoice, make_linear: LinearFactory | None = None) -> Any:
        from sparkhf.engine.generation.ctranslate import CTranslate2Generator

        assert isinstance(model.task, GenerationTask)
        return CTranslate2Generator(model, model.task, choice.precision, choice.on_cpu)
