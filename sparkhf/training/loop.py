"""The training loop, which every rank runs in lockstep with the others."""

import hashlib
import math
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparkhf.distributed.network import bytes_sent
from sparkhf.distributed.process_groups import ProcessGroup
from sparkhf.distributed.shared_paths import local_copy, writing_folder
from sparkhf.errors import UsageError
from sparkhf.tasks.objectives.base import ValidationTotals
from sparkhf.tasks.objectives.metrics import Metrics, improvement
from sparkhf.training.deepspeed_config import is_zero3
from sparkhf.training.deepspeed_stepper import DeepSpeedStepper
from sparkhf.training.learner import Learner
from sparkhf.training.schedule import assign_rows, learning_rate_factor
from sparkhf.training.shards import Example
from sparkhf.training.spec import TrainingSpec
from sparkhf.training.steppers import AccumulationPass, PlainStepper, Stepper

# This applies unless the user sets "checkpoint_steps".
SECONDS_BETWEEN_CHECKPOINTS = 300
SECONDS_BETWEEN_PROGRESS_REPORTS = 1
# The training curve has at most this many points, each with the mean loss of the steps since the last.
MAX_CURVE_POINTS = 200
# Validation sorts the rows of this many batches by length together, so that it pads little.
VALIDATION_SORT_BATCHES = 16
# Quantization-aware training is calibrated on this many training rows.
CALIBRATION_ROWS = 64
# An attempt's first steps also allocate and compile, so the throughput leaves them out.
UNTIMED_STEPS = 2


class Throughput:
    """Measures the rows per second of an attempt's training steps, after the first UNTIMED_STEPS."""

    def __init__(self) -> None:
        self.steps = 0
        self.rows = 0
        self.seconds = 0.0

    def add_step(self, rows: int, seconds: float) -> float | None:
        """Counts one more step. Returns the rows per second so far, or None if no step has been timed yet."""
        self.steps += 1
        if self.steps <= UNTIMED_STEPS:
            return None
        self.rows += rows
        self.seconds += seconds
        return self.rows / self.seconds


class TrainingLoop:
    """Trains a model on one rank, from the run's last checkpoint if it has one.

    Every rank reads the same batches, and takes its share of each. Rank 0 saves the best model and commits the state.

    Attributes:
        state: How far the run has come. Each rank keeps a copy.
        micro_batch_size: How many rows a rank takes, on average, in one pass of gradient accumulation.
        recent_losses: The loss of each step since the last point of the training curve.
    """

    def __init__(self, spec: TrainingSpec, group: ProcessGroup) -> None:
        self.spec = spec
        self.group = group
        self.settings = spec.settings
        self.objective = spec.objective
        # All ranks take the state that rank 0 reads, in case another node's view of the shared folder is stale.
        self.state = group.gather(spec.run.state())[0]
        # Under ZeRO-3 all ranks must make equally many forward passes, so no rank may split a batch.
        is_whole = not is_zero3(spec.deepspeed)
        self.learner = Learner(spec.model, self.settings, group.device, may_split=is_whole, moves_weights=is_whole)
        self.micro_batch_size = math.ceil(self.settings.batch_size / (group.size * self.settings.gradient_accumulation))
        if self.settings.qat:
            # Calibration uses the starting weights and not the checkpoint, so that a resumed run quantizes as before.
            rows = next(spec.training.batches(CALIBRATION_ROWS, self.settings.seed, epoch=0))
            self.learner.enable_quantization_aware_training(self._model_inputs(rows), at_once=self.micro_batch_size)
        precision = self.state.precision or self._agree_on_precision()
        self.stepper: Stepper
        if spec.deepspeed is None:
            self.stepper = PlainStepper(self.learner, group, self.settings, precision)
        else:
            self.stepper = DeepSpeedStepper(self.learner, group, spec, precision)
        self.state.precision = self.stepper.precision
        if self.state.checkpoint:
            self.stepper.load(local_copy(spec.run.path / self.state.checkpoint))
        self.recent_losses: list[float] = []
        self.throughput = Throughput()
        self.last_checkpoint_time = time.monotonic()
        self.last_report_time = self.last_checkpoint_time

    def run(self) -> None:
        """Trains until the last epoch has run, "patience" runs out, or a hyperparameter search stops this trial."""
        spec = self.spec
        state = self.state
        while not state.finished:
            epoch, steps_done = divmod(state.step, spec.epoch_steps)
            is_between_epochs = epoch > 0 and steps_done == 0
            if spec.is_trial and is_between_epochs and not spec.run.wait_for_verdict(epoch):
                return
            self._train_epoch(epoch, steps_done)
            state.epochs.append(self._validate())
            self._save_model_if_best()
            epochs_without_improvement = len(state.epochs) - state.best_epoch
            state.finished = state.step == spec.steps or epochs_without_improvement == self.settings.patience
            self._save_checkpoint()

    def _agree_on_precision(self) -> str:
        """Returns the setting "precision". For "auto", it is the fastest if that is the same on all ranks, or fp32."""
        if self.settings.precision != "auto":
            return self.settings.precision
        fastest = set(self.group.gather(self.learner.fastest_precision()))
        return fastest.pop() if len(fastest) == 1 else "fp32"

    def _train_epoch(self, epoch: int, steps_done: int) -> None:
        """Takes the steps of an epoch that come after the first `steps_done`."""
        self.stepper.module.train()
        for rows in self.spec.training.batches(self.settings.batch_size, self.settings.seed, epoch, skip=steps_done):
            started = time.monotonic()
            is_checkpoint_due = self._step(rows)
            self.state.rows_per_second = self.throughput.add_step(len(rows), time.monotonic() - started)
            # The checkpoint at the end of an epoch is saved only after validation.
            ends_epoch = self.state.step % self.spec.epoch_steps == 0
            if is_checkpoint_due and not ends_epoch:
                self._save_checkpoint()

    def _step(self, rows: list[Example]) -> bool:
        """Takes one optimizer step on a batch that all ranks share. Returns whether a checkpoint is due."""
        state = self.state
        settings = self.settings
        # Each step is seeded afresh, so that a resumed run draws the same dropout with no generator's state to save.
        digest = hashlib.sha256(f"{settings.seed} {state.step} {self.group.rank}".encode()).digest()
        torch.manual_seed(int.from_bytes(digest[:8], "big"))
        passes = self._accumulation_passes(rows)
        rate_factor = learning_rate_factor(state.step, self.spec.steps, settings.warmup_ratio, settings.schedule)
        step_metrics = self.stepper.step(passes, rate_factor)
        state.step += 1
        state.rows += len(rows)

        is_overdue = time.monotonic() - self.last_checkpoint_time > SECONDS_BETWEEN_CHECKPOINTS
        loss_by_rank, overdue_by_rank = zip(*self.group.gather((step_metrics["loss"], is_overdue)), strict=True)
        loss = sum(loss_by_rank)
        self._check_finite(loss, "loss")
        # In fp16, a step with an infinite gradient is merely skipped, and the loss scale is lowered.
        if state.precision != "fp16":
            self._check_finite(step_metrics.get("grad_norm", 0), "gradient")
        self._record_step({**step_metrics, "loss": loss})
        if self.spec.checkpoint_steps:
            return state.step % self.spec.checkpoint_steps == 0
        # Rank 0's clock decides, because all ranks must save at the same step.
        return overdue_by_rank[0]

    def _accumulation_passes(self, rows: list[Example]) -> list[AccumulationPass]:
        """Returns this rank's passes over a batch, scaled so that all ranks' losses add up to the batch's mean loss."""
        total_weight = sum(self.objective.loss_weight(row.label) for row in rows)
        loss_scale = 1 / (total_weight or 1)
        passes = []
        for pass_rows in self._rows_of_this_rank(rows, passes=self.settings.gradient_accumulation):
            if pass_rows:
                passes.append(self._make_pass(pass_rows, loss_scale))
            else:
                # A rank with no rows must still take part in the gradient exchange, with a row that counts for nothing.
                passes.append(self._make_pass(rows[:1], loss_scale=0))
        return passes

    def _make_pass(self, rows: list[Example], loss_scale: float) -> AccumulationPass:
        def compute_loss(module: nn.Module) -> Tensor:
            logits = module(self._model_inputs(rows))
            return self.objective.loss(logits, [row.label for row in rows], weighted=True) * loss_scale

        return compute_loss

    def _rows_of_this_rank(self, rows: Sequence[Example], passes: int) -> list[list[Example]]:
        """Returns this rank's share of a batch, as a list of rows for each pass. A list may be empty."""
        # The bytes of an image or of audio say nothing about the work that it takes.
        is_text = self.learner.task.columns.medium == "text"
        lengths = [row.input.size if is_text else 1 for row in rows]
        indices_by_pass = assign_rows(lengths, rank=self.group.rank, ranks=self.group.size, passes=passes)
        return [[rows[index] for index in indices] for indices in indices_by_pass]

    def _model_inputs(self, rows: list[Example]) -> list[Any]:
        """Returns the one model input of each training row."""
        return [row.prepare(self.learner.task).model_inputs[0] for row in rows]

    def _check_finite(self, value: float, description: str) -> None:
        if not math.isfinite(value):
            raise UsageError(
                f"The {description} is not finite ({value}) at step {self.state.step}, so the run stops and nothing is "
                'registered. Lower "learning_rate", scale very large labels down, or set "precision" to fp32.'
            )

    def _record_step(self, step_metrics: dict[str, float]) -> None:
        """Updates the state's loss and training curve, and now and then reports the state to the driver."""
        state = self.state
        self.recent_losses.append(step_metrics["loss"])
        mean_loss = sum(self.recent_losses) / len(self.recent_losses)
        state.loss = mean_loss
        steps_per_point = math.ceil(self.spec.steps / MAX_CURVE_POINTS)
        if state.step % steps_per_point == 0 or state.step == self.spec.steps:
            point = {**step_metrics, "loss": mean_loss, "step": state.step}
            state.curve.append({name: value for name, value in point.items() if math.isfinite(value)})
            self.recent_losses.clear()
        if self.group.rank == 0 and time.monotonic() - self.last_report_time > SECONDS_BETWEEN_PROGRESS_REPORTS:
            self.spec.run.report_progress(state)
            self.last_report_time = time.monotonic()

    @torch.no_grad()
    def _validate(self) -> Metrics:
        """Returns the loss and the other metrics of the validation rows. Each rank runs its share of them."""
        self.stepper.module.eval()
        validation = self.spec.validation
        task = self.learner.task
        rank_totals = ValidationTotals()
        for rows in validation.batches(self.settings.batch_size * VALIDATION_SORT_BATCHES, seed=0, epoch=0):
            (rank_rows,) = self._rows_of_this_rank(rows, passes=1)
            # A rank with no rows must still take part in the forward passes, with a row that it then ignores.
            prepared_rows = [row.prepare(task) for row in rank_rows or rows[:1]]
            model_inputs = [model_input for prepared in prepared_rows for model_input in prepared.model_inputs]
            outputs = self._forward_in_lockstep(model_inputs)
            if rank_rows:
                labels = [row.label for row in rank_rows]
                rank_totals += self.objective.validate(task, prepared_rows, torch.cat(outputs), labels)
        return self._epoch_metrics(sum(self.group.gather(rank_totals), ValidationTotals()))

    def _epoch_metrics(self, totals: ValidationTotals) -> Metrics:
        self._check_finite(totals.loss, "validation loss")
        return {
            "loss": totals.loss / (totals.weight or 1),
            **self.objective.validation_metrics(totals, len(self.spec.validation)),
        }

    def _forward_in_lockstep(self, model_inputs: list[Any]) -> list[Tensor]:
        """Returns the logits of each micro-batch of `model_inputs`.

        Under ZeRO-3 each forward pass gathers weights from all ranks, so all must make equally many passes. A rank
        that has run out of model inputs repeats its first one, and drops the result.
        """
        max_count = max(self.group.gather(len(model_inputs)))
        outputs = []
        for start in range(0, max_count, self.micro_batch_size):
            micro_batch = model_inputs[start : start + self.micro_batch_size]
            logits = self.stepper.module(micro_batch or model_inputs[:1])
            if micro_batch:
                outputs.append(logits)
        return outputs

    def _save_model_if_best(self) -> None:
        """Saves the model if the epoch that was just validated is the best so far."""
        state = self.state
        metric = state.epoch_metric(self.settings.metric)
        new_score = state.epochs[-1][metric]
        best_score = state.epochs[state.best_epoch - 1][metric]
        if state.best is None or improvement(metric, new_score, best_score) > 0:
            state.best = self.spec.run.saved_folder_name("model", state.step)
            state.best_epoch = len(state.epochs)
            # Every rank must make this call, because DeepSpeed gathers the weights from all of them.
            weights = self.stepper.weights()
            if self.group.rank == 0:
                with writing_folder(self.spec.run.path / state.best) as folder:
                    self.learner.save(folder, weights)

    def _save_checkpoint(self) -> None:
        """Commits the state. Unless the run is finished, it first saves the weights and the optimizer's state."""
        state = self.state
        run = self.spec.run
        state.checkpoint = None if state.finished else run.saved_folder_name("checkpoint", state.step)
        if state.checkpoint:
            with writing_folder(run.path / state.checkpoint) as folder:
                self.stepper.save(folder)
        # This is a barrier too: the state is committed only once every rank's files are in the shared folder.
        bytes_by_rank = self.group.gather(bytes_sent() if self.group.size > 1 else 0)
        state.bytes_sent = None if None in bytes_by_rank else sum(bytes_by_rank)
        if self.group.rank == 0:
            run.commit(state)
            run.report_progress(state)
        # This is a barrier: no rank may start the next checkpoint while rank 0 is deleting the old ones.
        self.group.gather(None)
        self.last_checkpoint_time = time.monotonic()
