"""Chooses how a node generates: as for any task, by trying each way against the plain model."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from sparkhf.engine import calibration
from sparkhf.engine.backends.encoders import BackendChoice
from sparkhf.engine.forward.linear import LinearFactory
from sparkhf.engine.generation.base import CHECKED_TOKENS, Generator
from sparkhf.engine.generation.ctranslate import supported_precisions, why_ctranslate2_cannot_run, why_not_greedy
from sparkhf.engine.generation.networks import why_no_network
from sparkhf.engine.generation.ways import SINGLY, make_generator
from sparkhf.engine.plan import HALF_TOLERANCE, TOLERANCE, Planner
from sparkhf.errors import UsageError, first_line
from sparkhf.tasks.generation.decoding import Prompt
from sparkhf.tasks.generation.task import GenerationTask

# `fast` takes a precision that moves a token's log-probability by at most this, on average.
TOLERATED_NATS = 0.2
# CTranslate2 copies an instruction's keys and values for each row, and is then three times as slow as our own decoder.
LONG_FRAME = 64


def why_not_packed(task: GenerationTask, config: object) -> str | None:
    if names := task.decoding.transformers_only_arguments:
        return f"only transformers' generate has {', '.join(names)}"
    return why_no_network(config)


def check_backend(name: str, task: GenerationTask, config: object) -> None:
    """On the driver, which need not have CTranslate2."""
    reason = {"packed": why_not_packed(task, config), "ctranslate2": why_not_greedy(task)}.get(name)
    if reason:
        raise UsageError(f'The backend "{name}" cannot be used: {reason}. Leave "backend" at "auto".')


class GenerationPlanner(Planner):
    task: GenerationTask

    def make(self, choice: BackendChoice, make_linear: LinearFactory | None) -> Generator:
        return make_generator(self.model, choice, make_linear)

    def plain_lines(self) -> np.ndarray:
        return self.make(SINGLY, None)(self.rows)

    def trial_rows(self) -> list[Prompt]:
        return calibration.typical_inputs(self.task)

    def tolerates(self, exact: np.ndarray, rough: np.ndarray) -> bool:
        return bool(np.abs(exact - rough).mean() <= TOLERATED_NATS)

    def exact_way(self) -> BackendChoice:
        asked = self.spec.backend
        ways = []
        if asked in ("auto", "packed") and not why_not_packed(self.task, self.model.parts.config):
            ways.append(BackendChoice("packed"))
        side = "left" if self.task.is_decoder_only else "right"
        ways += [BackendChoice("padded", side=side), BackendChoice("equal-lengths", side=None)]  # type: ignore[arg-type]
        for choice in (replace(choice, on_cpu=self.second_look_on_cpu) for choice in ways):
            if not (problem := self.problem(choice, TOLERANCE * self.scale)):
                return choice
            if asked == "packed":
                raise UsageError(f'The backend "packed" cannot be used: {problem}. Leave "backend" at "auto".')
            if choice.backend == "packed":
                self.warnings.append(f"sparkhf's own decoder is not used: {problem}.")
        raise UsageError(f"The model cannot generate: {problem}.")

    def best(self, exact: BackendChoice, precision: str) -> BackendChoice:
        choice = replace(exact, precision=precision, on_cpu=False)
        asked = self.spec.backend
        if asked == "deepspeed":
            return self.through_deepspeed(replace(choice, backend="deepspeed"), may_inject=False)
        has_long_frame = self.task.is_decoder_only and self.task.prompt_builder.template_tokens >= LONG_FRAME
        # CTranslate2 rounds in a way of its own.
        learned_our_rounding = precision == "int8" and self.model.trained_statistics
        if asked == "auto" and ((choice.backend == "packed" and has_long_frame) or learned_our_rounding):
            return choice
        if asked == "ctranslate2" or (asked == "auto" and precision in self._converted_precisions):
            converted = replace(choice, backend="ctranslate2")
            limit = (TOLERANCE if precision == "fp32" else HALF_TOLERANCE) * self.scale
            if not (
                problem := why_ctranslate2_cannot_run(self.task) or self.problem(converted, limit) or self._other_text
            ):
                return converted
            if asked == "ctranslate2":
                raise UsageError(f'The backend "ctranslate2" cannot be used: {problem}. Leave "backend" at "auto".')
            self.warnings.append(f"CTranslate2 is not used: {problem}.")
        return choice

    def precisions(self) -> tuple[list[str], list[str]]:
        possible, worthwhile = super().precisions()
        if self.spec.backend == "ctranslate2" and (own := self._converted_precisions):
            return [name for name in possible if name in own], [name for name in worthwhile if name in own]
        return possible, worthwhile

    @cached_property
    def _converted_precisions(self) -> list[str]:
        try:
            return [] if why_ctranslate2_cannot_run(self.task) else supported_precisions(self.model.device.kind)
        except (ImportError, RuntimeError, ValueError) as error:  # as where it lacks CUDA's libraries
            self.warnings.append(f"CTranslate2 is not used: {first_line(error)}")
            return []

    @cached_property
    def _other_text(self) -> str | None:
        """Its search has start and end tokens of its own, which scoring given text does not show."""
        short = [replace(prompt, max_new_tokens=min(prompt.max_new_tokens, CHECKED_TOKENS)) for prompt in self.rows]
        theirs, plain = (self.make(choice, None).generate(short) for choice in (BackendChoice("ctranslate2"), SINGLY))
        return None if theirs == plain else "it writes other text than the plain model"
