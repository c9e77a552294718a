"""The training loop, which every rank runs in step with the others."""

import hashlib
import math
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparkhf.distributed.network import bytes_sent
from sparkhf.distributed.process_groups import ProcessGroup
from sparkhf.errors import UsageError
from sparkhf.tasks.objectives.base import ValidationTotals
from sparkhf.tasks.objectives.metrics import Metrics, improvement
from sparkhf.training.deepspeed_config import is_zero3
from sparkhf.training.deepspeed_stepper import DeepSpeedStepper
from sparkhf.training.learner import Learner
from sparkhf.training.schedule import assign_rows, learning_rate_factor
from sparkhf.training.shards import Example
from sparkhf.training.spec import TrainingSpec
from sparkhf.training.steppers import Pass, PlainStepper, Stepper

SECONDS_BETWEEN_CHECKPOINTS = 300
SECONDS_BETWEEN_NOTES = 1
CURVE_POINTS = 200
# Validation sorts this many steps' rows at once, so that it pads little.
VALIDATION_STEPS = 16
OBSERVED_ROWS = 64
# An attempt's first steps also allocate and compile.
UNTIMED_STEPS = 2


class Throughput:
    def __init__(self) -> None:
        self.steps = 0
        self.rows = 0
        self.seconds = 0.0

    def rows_per_second(self, rows: int, seconds: float) -> float | None:
        """After one more step."""
        self.steps += 1
        if self.steps <= UNTIMED_STEPS:
            return None
        self.rows = self.rows + rows
        self.seconds = self.seconds + seconds
        return self.rows / self.seconds


class TrainingLoop:
    def __init__(self, spec: TrainingSpec, group: ProcessGroup) -> None:
        self.spec = spec
        self.group = group
        self.settings = spec.settings
        self.objective = spec.objective
        # Rank 0's view, in case another node's is stale.
        self.state = state = group.gather(spec.run.state())[0]
        self.learner = Learner(spec.model, self.settings, group.device, not is_zero3(spec.deepspeed))
        self.at_once = -(-self.settings.batch_size // (group.size * self.settings.gradient_accumulation))
        if self.settings.qat:
            # From the starting weights, so that a resumed run rounds as before.
            rows = next(spec.training.batches(OBSERVED_ROWS, self.settings.seed, epoch=0))
            self.learner.enable_quantization_aware_training(self._pieces(rows), self.at_once)
        precision = state.precision or self._agreed_precision()
        self.stepper: Stepper
        if spec.deepspeed is None:
            self.stepper = PlainStepper(self.learner, group, self.settings, precision)
        else:
            self.stepper = DeepSpeedStepper(self.learner, group, spec, precision)
        state.precision = self.stepper.precision
        if state.checkpoint:
            self.stepper.load(spec.run.path / state.checkpoint)
        self.losses: list[float] = []
        self.pace = Throughput()
        self.saved_at = self.shown_at = time.monotonic()

    def run(self) -> None:
        spec = self.spec
        state = self.state
        settings = self.settings
        while not state.finished:
            epoch, steps_done = divmod(state.step, spec.epoch_steps)
            if spec.is_trial and epoch and not steps_done and not spec.run.wait_for_verdict(epoch):
                return
            self.stepper.module.train()
            for rows in spec.training.batches(settings.batch_size, settings.seed, epoch, skip=steps_done):
                began = time.monotonic()
                checkpoint_due = self._step(rows)
                state.rows_per_second = self.pace.rows_per_second(len(rows), time.monotonic() - began)
                if checkpoint_due and state.step % spec.epoch_steps:
                    self._checkpoint()
            state.epochs.append(self._validate())
            self._keep_if_best()
            stale = len(state.epochs) - state.best_epoch
            state.finished = state.step == spec.steps or stale == settings.patience
            self._checkpoint()

    def _agreed_precision(self) -> str:
        if self.settings.precision != "auto":
            return self.settings.precision
        wishes = set(self.group.gather(self.learner.quickest_precision()))
        return wishes.pop() if len(wishes) == 1 else "fp32"

    def _deal(self, rows: Sequence[Example], passes: int) -> list[list[Example]]:
        # A picture's bytes say nothing of its work.
        lengths = [row.input.size if self.learner.task.columns.medium == "text" else 1 for row in rows]
        parts = assign_rows(lengths, self.group.rank, self.group.size, passes)
        return [[rows[index] for index in part] for part in parts]

    def _step(self, rows: list[Example]) -> bool:
        """Returns whether a checkpoint is due."""
        state = self.state
        settings = self.settings
        every = self.spec.checkpoint_steps
        # Seeded afresh, so that a resumed run draws the same dropout with no generator's state to save.
        seed = hashlib.sha256(f"{settings.seed} {state.step} {self.group.rank}".encode()).digest()
        torch.manual_seed(int.from_bytes(seed[:8], "big"))
        scale = 1 / (sum(self.objective.loss_weight(row.label) for row in rows) or 1)
        # A rank with no rows still takes part in the exchange, with a row that counts for nothing.
        parts = self._deal(rows, settings.gradient_accumulation)
        passes = [self._pass(part or rows[:1], scale if part else 0) for part in parts]
        factor = learning_rate_factor(state.step, self.spec.steps, settings.warmup_ratio, settings.schedule)
        point = self.stepper.step(passes, factor)
        state.step = state.step + 1
        state.rows = state.rows + len(rows)

        late = time.monotonic() - self.saved_at > SECONDS_BETWEEN_CHECKPOINTS
        losses, lates = zip(*self.group.gather((point["loss"], late)), strict=True)
        self._check_finite(sum(losses), "loss")
        if state.precision != "fp16":  # where such a step is skipped, and the loss scale lowered
            self._check_finite(point.get("grad_norm", 0), "gradient")
        self._record({**point, "loss": sum(losses)})
        return state.step % every == 0 if every else lates[0]

    def _pieces(self, rows: list[Example]) -> list[Any]:
        return [row.prepared(self.learner.task).model_inputs[0] for row in rows]

    def _pass(self, rows: list[Example], scale: float) -> Pass:
        def run(module: nn.Module) -> Tensor:
            logits = module(self._pieces(rows))
            return self.objective.loss(logits, [row.label for row in rows], weighted=True) * scale

        return run

    def _check_finite(self, value: float, what: str) -> None:
        if not math.isfinite(value):
            raise UsageError(
                f"The {what} is not finite ({value}) at step {self.state.step}, so the run stops and nothing is "
                'registered. Lower "learning_rate", scale very large labels down, or set "precision" to fp32.'
            )

    def _record(self, point: dict[str, float]) -> None:
        self.losses.append(point["loss"])
        step = self.state.step
        steps = self.spec.steps
        mean = {**point, "loss": sum(self.losses) / len(self.losses), "step": step}
        self.state.loss = mean["loss"]
        if step % -(-steps // CURVE_POINTS) == 0 or step == steps:
            self.state.curve.append({name: value for name, value in mean.items() if math.isfinite(value)})
            self.losses.clear()
        if self.group.rank == 0 and time.monotonic() - self.shown_at > SECONDS_BETWEEN_NOTES:
            self.spec.run.report_progress(self.state)
            self.shown_at = time.monotonic()

    @torch.no_grad()
    def _validate(self) -> Metrics:
        self.stepper.module.eval()
        validation = self.spec.validation
        settings = self.settings
        task = self.learner.task
        judged = ValidationTotals()
        at_once = self.at_once
        for rows in validation.batches(settings.batch_size * VALIDATION_STEPS, seed=0, epoch=0):
            (own,) = self._deal(rows, 1)
            inputs = [row.prepared(task) for row in own or rows[:1]]
            model_inputs = [model_input for one in inputs for model_input in one.model_inputs]
            # Equally many passes on every rank: under ZeRO-3, each gathers the weights from all.
            parts = [
                model_inputs[at : at + at_once] for at in range(0, max(self.group.gather(len(model_inputs))), at_once)
            ]
            outputs = [self.stepper.module(part or model_inputs[:1]) for part in parts]
            if own:
                logits = torch.cat(outputs[: sum(map(bool, parts))])
                judged += self.objective.validate(task, inputs, logits, [row.label for row in own])
        judged = sum(self.group.gather(judged), ValidationTotals())
        self._check_finite(judged.loss, "validation loss")
        return {
            "loss": judged.loss / (judged.weight or 1),
            **self.objective.compute_metrics(judged.outcomes, len(validation)),
        }

    def _keep_if_best(self) -> None:
        state = self.state
        metric = state.epoch_metric(self.settings.metric)
        new = state.epochs[-1][metric]
        best = state.epochs[state.best_epoch - 1][metric]
        if state.best is None or improvement(metric, new, best) > 0:
            state.best = self.spec.run.name_for("model", state.step)
            state.best_epoch = len(state.epochs)
            weights = self.stepper.weights()
            if self.group.rank == 0:
                self.learner.save(self.spec.run.path / state.best, weights)

    def _checkpoint(self) -> None:
        state = self.state
        run = self.spec.run
        state.checkpoint = None if state.finished else run.name_for("checkpoint", state.step)
        if state.checkpoint:
            self.stepper.save(run.path / state.checkpoint)
        sent = self.group.gather(bytes_sent() if self.group.size > 1 else 0)
        state.bytes_sent = None if None in sent else sum(sent)
        if self.group.rank == 0:
            run.commit(state)
            run.report_progress(state)
        # No rank starts the next checkpoint while the old ones are being cleared away.
        self.group.gather(None)
        self.saved_at = time.monotonic()
