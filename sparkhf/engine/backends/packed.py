"""sparkhf's own forward passes, which spend no work on padding: the packed encoder, and continuous batching."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, ClassVar

from sparkhf.compat import variable_length_attention
from sparkhf.engine.backends.base import AUTO, PlannedBackend, Runner
from sparkhf.engine.forward.families import BERT_LIKE, why_not_packed
from sparkhf.engine.model import LocalModel
from sparkhf.engine.plan import BackendChoice
from sparkhf.tasks.base import Task
from sparkhf.tasks.generation.task import GenerationTask
from sparkhf.tasks.parts import ModelParts

if TYPE_CHECKING:
    from sparkhf.engine.forward.linear import LinearFactory


class PackedBackend(PlannedBackend):
    """Runs the common encoder and decoder families with sparkhf's own code."""

    name = "packed"
    title = "sparkhf's own forward pass"
    is_selectable = True
    shares_prefixes = True
    # Whether attention on a GPU is one call of FlashAttention, and not a call for each group of rows of like length.
    uses_flash_attention: ClassVar[bool] = False

    def why_unsupported(self, task: Task, parts: ModelParts) -> str | None:
        if task.reads == "features":
            return "the model has a pooling or a projection of its own"
        if not isinstance(task, GenerationTask):
            return why_not_packed(parts.config, task.reads)
        from sparkhf.engine.generation.networks import why_no_network

        if not task.label_tree and (arguments := task.decoding.transformers_only_arguments):
            return f"only transformers' generate has {', '.join(arguments)}"
        return why_no_network(parts.config)

    def is_candidate(self, model: LocalModel) -> bool:
        if model.spec.backend not in (AUTO, self.name) or self.why_unsupported(model.task, model.parts):
            return False
        if model.half_type and self.needs_fp32_weights(model.task):
            return False
        # On a GPU the other families run here only on request, since they have not been timed there.
        is_known_on_gpu = model.task.generates or model.parts.config.model_type in BERT_LIKE
        return is_known_on_gpu or model.device.gpu is None or model.spec.backend == self.name

    def needs_fp32_weights(self, task: Task) -> bool:
        return not task.generates

    def convert_weights(self, model: LocalModel) -> None:
        if not model.task.generates:
            _ = model.packed

    def open(self, model: LocalModel, choice: BackendChoice, make_linear: LinearFactory | None = None) -> Runner:
        if isinstance(model.task, GenerationTask):
            return _open_generator(model, model.task, choice, make_linear)
        return _open_encoder(model, choice, make_linear, self.uses_flash_attention)


class VariableLengthBackend(PackedBackend):
    """The packed encoder with FlashAttention's variable-length kernel, in half precision on an A100 or later."""

    name = "packed-varlen"
    title = "Variable-length attention"
    is_selectable = False
    rounds_like_replaced = True
    uses_flash_attention = True

    def is_candidate(self, model: LocalModel) -> bool:
        return False

    def accelerates(self, model: LocalModel, current: PlannedBackend, precision: str) -> bool:
        gpu = model.device.gpu
        is_packed_encoder = isinstance(current, PackedBackend) and not model.task.generates
        has_kernel = gpu is not None and gpu.capability >= 8 and precision != "fp32"
        return is_packed_encoder and has_kernel and variable_length_attention() is not None


def _open_encoder(
    model: LocalModel, choice: BackendChoice, make_linear: LinearFactory | None, uses_flash_attention: bool
) -> Runner:
    from sparkhf.engine.backends import opening
    from sparkhf.engine.forward.attention import EqualLengthAttention, PaddedGroupAttention, VarlenFlashAttention
    from sparkhf.engine.forward.packed import LayoutFactory, PackedEncoder
    from sparkhf.engine.forward.packed_bart import PackedBart
    from sparkhf.engine.forward.packed_deberta import PackedDeberta
    from sparkhf.engine.forward.packed_vit import PackedVit

    device = choice.device(model.device)
    config = model.parts.config
    reads = model.task.reads
    encoder_classes = {"vit": PackedVit, "bart": PackedBart, "deberta-v2": PackedDeberta}
    encoder_class = encoder_classes.get(config.model_type, PackedEncoder)
    layout: LayoutFactory
    if device.gpu:
        layout = VarlenFlashAttention if uses_flash_attention else PaddedGroupAttention
        encoder = encoder_class(config, model.packed, reads, layout, device.torch_device, opening.dtype_of(choice))
    else:
        layout = EqualLengthAttention
        if target := opening.kernel_target(model, choice):
            from sparkhf.engine.forward.compiled import CompiledAttention

            layout = partial(CompiledAttention, target)
        linears = opening.linears_for(model, choice, make_linear)
        encoder = encoder_class(config, model.packed, reads, layout, device.torch_device, make_linear=linears)
    return opening.batch_runner(model, choice, encoder)


def _open_generator(
    model: LocalModel, task: GenerationTask, choice: BackendChoice, make_linear: LinearFactory | None
) -> Runner:
    import torch

    from sparkhf.engine.backends import opening
    from sparkhf.engine.generation.continuous import ContinuousBatchingGenerator
    from sparkhf.engine.generation.networks import read_network

    device = choice.device(model.device)
    source = opening.transformers_model(model, choice, None) if device.gpu and not model.half_type else model.plain
    linears = opening.linears_for(model, choice, make_linear)
    assert linears is not None
    cache_dtype = opening.gpu_half_type(model, choice) or torch.float32
    network = read_network(source, linears, copies_weights=not (device.gpu or model.half_type))
    return ContinuousBatchingGenerator(task, network, device, cache_dtype)
