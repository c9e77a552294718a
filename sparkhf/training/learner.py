"""Wraps the transformers model that is being trained in a module that takes model inputs and returns logits."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from sparkhf.compat import INT8_STATISTICS, LoadedWeights, load_weights, quiet_transformers
from sparkhf.engine.forward.arrays import ArrayModel
from sparkhf.engine.forward.families import why_not_bert_like
from sparkhf.engine.forward.linear import ActivationStatistics, measure_speedups
from sparkhf.engine.forward.padded import PaddedModel
from sparkhf.engine.generation.teacher_forcing import TeacherForcingPass
from sparkhf.engine.runner import ForwardPass
from sparkhf.errors import UsageError, first_line
from sparkhf.models.files import edit_json
from sparkhf.settings.training import LoopSettings
from sparkhf.tasks.base import HEADLESS, Prepared, Task
from sparkhf.tasks.builtin.text_ranking import TextRanking
from sparkhf.tasks.generation.task import GenerationTask
from sparkhf.tasks.sentence.pairs import PairEmbedding
from sparkhf.training import lora
from sparkhf.training.packed import PackedTrainingPass
from sparkhf.training.quantization_aware import simulate_int8
from sparkhf.training.schedule import micro_batches
from sparkhf.training.sentence_head import CHILD_NAME, SentenceHead
from sparkhf.training.spec import StartingModel

# On a CPU, the casts to and from bf16 cancel a smaller speedup of the bare matrix product than this.
MIN_BF16_SPEEDUP = 2.0
# In a narrower model than this, they cancel any speedup.
MIN_BF16_HIDDEN_SIZE = 256
# The cost of one more forward pass, in tokens. On a CPU a pass moves all weights, and on a GPU it launches kernels.
PASS_OVERHEAD_TOKENS = {"cpu": 96, "cuda": 4096}
# How the name of the attention keys' bias ends, in the models that can run packed.
KEY_BIAS_SUFFIXES = (".key.bias", ".k_lin.bias", ".k_proj.bias")


class Learner(nn.Module):
    """The model that is being trained, together with its task and the forward pass that suits it.

    Args:
        starting_model: The model to load.
        settings: The settings of the run, for the seed, the dropout and LoRA.
        device: The device to train on.
        may_split: Whether a call may split its batch into several forward passes. If not, each call is exactly one
            pass, whatever padding that takes.
        moves_weights: Whether to move the weights to the device. ZeRO-3 moves only each rank's share of them.

    Attributes:
        model: The transformers model.
        forward_pass: Runs a batch of model inputs through `model`.
        lora_rank: The rank of the LoRA adapters, or 0 for full fine-tuning.
        autocast_dtype: The half precision that training passes run in, if any. The stepper sets it.
        pass_overhead_tokens: A batch is split wherever that saves more tokens of padding than this.
        activation_statistics: What calibration measured, for quantization-aware training. Otherwise it is empty.
    """

    def __init__(
        self,
        starting_model: StartingModel,
        settings: LoopSettings,
        device: torch.device,
        may_split: bool = True,
        moves_weights: bool = True,
    ) -> None:
        super().__init__()
        self.task = starting_model.open_task()
        self.starting_model = starting_model
        self.dropout = settings.dropout
        self.lora_rank = settings.lora_rank if settings.lora else 0
        # A new head gets random weights, which must be the same on every rank.
        torch.manual_seed(settings.seed)
        self.model = self._load_checked_model()
        self.autocast_dtype: torch.dtype | None = None
        self.forward_pass = _choose_forward_pass(self.model.eval(), self.task)
        if isinstance(self.forward_pass, PaddedModel):
            self.forward_pass.may_split = may_split
        self.pass_overhead_tokens = (
            PASS_OVERHEAD_TOKENS[device.type] if may_split and self.forward_pass.pads else math.inf
        )
        self.activation_statistics: ActivationStatistics = {}
        if self.lora_rank:
            lora.add_adapters(self.model, self.lora_rank, trains_head=not self.task.generates)
        elif why_not_bert_like(self.model.config) is None:
            for name, weight in self.model.named_parameters():
                # Softmax cancels a key's bias. Its gradient is rounding noise, which Adam would blow up into steps.
                weight.requires_grad_(not name.endswith(KEY_BIAS_SUFFIXES))
        if self.task.reads in HEADLESS and getattr(self.model, "pooler", None):
            self.model.pooler.requires_grad_(False)  # Nothing reads its output.
        if isinstance(self.task, PairEmbedding | TextRanking):
            self.model.add_module(CHILD_NAME, SentenceHead(self.task, settings.dropout))
        self.device = device
        if moves_weights:
            self.to(device)

    @property
    def sentence_head(self) -> SentenceHead | None:
        """The modules that follow the transformer of an embedder or a reranker."""
        return getattr(self.model, CHILD_NAME, None)

    def _load_checked_model(self) -> Any:
        """Returns the starting model. Raises UsageError if it lacks any weights but those of its head or pooler."""
        try:
            model, missing, mismatched, _ = self._load_model()
        except ValueError as error:
            raise UsageError(f"transformers cannot load the model for {self.task.name}: {first_line(error)}") from error
        for name in (*missing, *mismatched):
            is_of_body = model.base_model is model or name.startswith(f"{model.base_model_prefix}.")
            if is_of_body and "pooler" not in name:
                raise UsageError(f"The model's weights do not fit its config.json: {name} is missing or misshapen.")
        return model

    def _load_model(self) -> LoadedWeights:
        """Returns a new copy of the starting model."""
        overrides = (
            {} if self.dropout is None else dict.fromkeys(self.starting_model.dropout_config_keys(), self.dropout)
        )
        return load_weights(
            self.task.auto_class, self.starting_model.folder, self.starting_model.trust_remote_code, **overrides
        )

    def enable_quantization_aware_training(self, model_inputs: Sequence[Any], at_once: int) -> None:
        """Makes the model simulate int8 from now on. It is calibrated on `model_inputs`, in batches of `at_once`."""
        if self.device.type == "cpu" and "int8" not in measure_speedups():
            raise UsageError('This CPU cannot run int8 with this torch, so "qat" cannot be measured on it.')
        self.eval()

        def run_calibration_rows() -> None:
            for starting_model in range(0, len(model_inputs), at_once):
                self(model_inputs[starting_model : starting_model + at_once])

        self.activation_statistics = simulate_int8(self.model, self.task, run_calibration_rows)

    def forward(self, model_inputs: Sequence[Any]) -> Tensor:
        """Returns the outputs in fp32, in order: a vector for each model input or, for some tasks, for each token."""
        if self.task.reads == "focus_logits":
            # A language model that reranks answers after its last token, and a shard does not store that position.
            model_inputs = [replace(sequence, focus=sequence.size - 1) for sequence in model_inputs]
        slices = micro_batches([model_input.size for model_input in model_inputs], overhead=self.pass_overhead_tokens)
        uses_autocast = self.training and self.autocast_dtype is not None
        with torch.autocast(self.device.type, self.autocast_dtype, enabled=uses_autocast):
            outputs = [self.forward_pass.run(model_inputs[micro_batch]) for micro_batch in slices]
        # A forward pass returns either one tensor, or a list with a tensor for each model input.
        tensors = [torch.cat(output) if isinstance(output, list) else output for output in outputs]
        head = self.sentence_head
        return torch.cat(tensors).float() if head is None else head(torch.cat(tensors), model_inputs)

    def parameter_groups(self, weight_decay: float) -> list[dict[str, Any]]:
        """Returns the optimizer's parameter groups. Vectors, such as biases and norms' weights, are not decayed."""
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        return [
            {"params": [weight for weight in weights if weight.dim() > 1], "weight_decay": weight_decay},
            {"params": [weight for weight in weights if weight.dim() <= 1], "weight_decay": 0.0},
        ]

    def fastest_precision(self) -> str:
        """Returns the precision that this model trains fastest in on this rank's device."""
        device = self.device
        if device.type == "cuda":
            supports_bf16 = torch.cuda.get_device_capability(device)[0] >= 8
            return "bf16" if supports_bf16 else "fp16"
        is_wide = getattr(self.model.config, "hidden_size", 0) >= MIN_BF16_HIDDEN_SIZE
        if is_wide and measure_speedups(against_torch_fp32=True).get("bf16", 0) >= MIN_BF16_SPEEDUP:
            return "bf16"
        return "fp32"

    def save(self, folder: Path, weights: dict[str, Tensor]) -> None:
        """Saves the config and `weights`, an fp32 state dict of `model`, with any LoRA adapters merged in."""
        if self.sentence_head is not None:
            weights = self.sentence_head.save(weights, self.starting_model.folder, folder)
        with quiet_transformers():
            if self.lora_rank:
                fresh_model = self._load_model().model
                fresh_model.generation_config = getattr(self.model, "generation_config", None)
                lora.merge_adapters(fresh_model, self.lora_rank, weights).save_pretrained(folder)
            else:
                self.model.save_pretrained(folder, state_dict=weights)
        if self.activation_statistics:
            save_file(self.activation_statistics, folder / INT8_STATISTICS)
        # The starting model's generation config is copied in later.
        (folder / "generation_config.json").unlink(missing_ok=True)
        # The config's dtype may be wrong: DeepSpeed may have cast the model itself, but the saved weights are fp32.
        edit_json(folder / "config.json", without=("dtype", "torch_dtype", "_name_or_path"))


def _choose_forward_pass(model: Any, task: Task) -> ForwardPass:
    """Returns the forward pass to train this model with."""
    if isinstance(task, GenerationTask):
        from transformers import GenerationConfig

        # transformers refuses to save some generation configs that it loads.
        model.generation_config = GenerationConfig()
        return TeacherForcingPass(model, task)
    if task.columns.medium == "text":
        return _choose_text_forward_pass(model, task)
    return ArrayModel(model, task)


def _choose_text_forward_pass(model: Any, task: Task) -> ForwardPass:
    """Returns the first forward pass that gives a sequence the same logits in a batch as it gets alone, as in scoring.

    The order of preference is packed, padded on the right, and padded on the left.
    """
    prepared_rows = task.prepare([task.probe(0, text, "a") for text in ("a", "a b c d e f g")])
    sequences = [prepared.model_inputs[0] for prepared in prepared_rows if isinstance(prepared, Prepared)]
    right_padded = PaddedModel(model, task.reads, "right")
    candidates: list[Any] = [right_padded, PaddedModel(model, task.reads, "left")]
    # A user's subclass may override the forward pass, which packing would skip.
    can_pack = why_not_bert_like(model.config) is None and type(model).__module__.startswith("transformers.")
    with torch.no_grad():
        unbatched_logits = torch.cat([right_padded.run([sequence]) for sequence in sequences])
        if not unbatched_logits.isfinite().all():
            raise UsageError("The model gives NaN or infinity before any training. Some of its weights are broken.")
        if can_pack:
            candidates.insert(0, PackedTrainingPass(model, task.reads))
        for forward_pass in candidates:
            if torch.allclose(forward_pass.run(sequences), unbatched_logits, rtol=1e-3, atol=1e-4):
                return forward_pass
    raise UsageError(f"Padding changes the answers of a {type(model).__name__}, so it cannot be trained in batches.")
