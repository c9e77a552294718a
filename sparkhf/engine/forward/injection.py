"""DeepSpeed's kernel injection, which replaces a model's layers with fused ones, and its adapter to transformers."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor, nn

from sparkhf.engine.forward.deepspeed_engine import import_deepspeed
from sparkhf.engine.forward.families import FAMILIES, describe, why_not_bert_like
from sparkhf.engine.forward.padded import PaddedModel, PaddingSide
from sparkhf.engine.model import LocalModel
from sparkhf.engine.runtime.node_cache import cache_root
from sparkhf.tasks.base import Encoded

# The model types whose fused layers need `_EncoderAdapter`.
ADAPTED_MODEL_TYPES = ("bert", "distilbert", "roberta")
# The kernels' workspace is allocated once, for the largest batch at the greatest length. That batch is sized so that
# the workspace takes a share of the process's GPU memory, within these bounds.
WORKSPACE_SHARE = 0.25
MIN_BATCH_SIZE = 4
MAX_BATCH_SIZE = 256
# What the kernels add to the attention score of a padding token. It is finite in fp16.
MASK_VALUE = -10_000.0


def why_not_injected(model: LocalModel) -> str | None:
    """Returns why kernel injection cannot work, or None if that cannot be told without trying it."""
    if model.device.gpu is None:
        return "DeepSpeed has these kernels only for GPUs, and the model runs on a CPU"
    return _why_layers_differ(model.parts.config)


def _why_layers_differ(config: Any) -> str | None:
    """Returns why an encoder's layers do not fit DeepSpeed's kernels, or None.

    DeepSpeed would replace such layers all the same, and its kernels would read past the end of their weights.
    """
    if config.model_type not in ADAPTED_MODEL_TYPES:
        return None
    intermediate_size = config.hidden_dim if config.model_type == "distilbert" else config.intermediate_size
    has_gelu = "gelu" in describe(config).activation
    if why_not_bert_like(config) or not has_gelu or intermediate_size != 4 * config.hidden_size:
        return "its kernels are for encoders with absolute positions, GELU, and feed-forward layers 4 times as wide"
    return None


class InjectedModel(PaddedModel):
    """The forward pass of padded batches through DeepSpeed's fused transformer layers.

    Attributes:
        workspace: The scratch memory of DeepSpeed's kernels, as it was when this model was injected.
        max_batch_size: How many sequences the workspace was sized for. A larger batch runs in parts.
    """

    # The kernels take a sequence of a single token for a decode step.
    min_padded_length = 2

    def __init__(self, model: LocalModel, side: PaddingSide, dtype: torch.dtype) -> None:
        self.local_model = model
        self.side = side
        self.dtype = dtype
        self._inject()

    def _inject(self) -> None:
        """Loads the model afresh and injects the kernels. Raises ValueError unless all layers were replaced."""
        local_model = self.local_model
        config = local_model.parts.config
        super().__init__(local_model.load(), local_model.task.reads, self.side)
        deepspeed = import_deepspeed(local_model.device.device_type)
        _load_kernels()
        adapter = _EncoderAdapter(self.model) if config.model_type in ADAPTED_MODEL_TYPES else None
        length = max(local_model.task.max_length, self.min_padded_length)
        self.forward = deepspeed.init_inference(
            self.model, dtype=self.dtype, replace_with_kernel_inject=True, min_out_tokens=length, max_out_tokens=length
        )
        replaced = sum(isinstance(module, _fused_layer_class()) for module in self.model.modules())
        if replaced != config.num_hidden_layers:
            raise ValueError(
                f"DeepSpeed replaced {replaced} of the {config.num_hidden_layers} layers of this {config.model_type}"
            )
        if adapter:
            adapter.attach(self.dtype)
        self.workspace = _fused_layer_class().workspace
        self.max_batch_size = _max_batch_size(local_model, self.dtype)
        # The first batch sizes the workspace, and nothing checks that later ones fit it.
        super().run([Encoded(ids=[0, 0], type_ids=None)] * self.max_batch_size)

    def run(self, batch: Sequence[Encoded]) -> Tensor:
        # Each new DeepSpeed engine frees the workspace of the previous one, whose model must then be injected again.
        if _fused_layer_class().workspace is not self.workspace:
            self._inject()
        outputs = []
        for start in range(0, len(batch), self.max_batch_size):
            outputs.append(super().run(batch[start : start + self.max_batch_size]))
        return torch.cat(outputs)


class _EncoderAdapter:
    """Makes DeepSpeed's fused encoder layers callable as transformers calls the original ones.

    It must be built before the layers are replaced, to see what an original layer returns.

    Attributes:
        returns_tuple: Whether transformers expects a layer to return a tuple, and not a bare tensor.
        mask: The additive attention mask of the current batch, of shape [batch, 1, 1, length].
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.layers = model.base_model.get_submodule(FAMILIES[model.config.model_type].layers)
        layer_outputs: list[Any] = []
        with self.layers[0].register_forward_hook(lambda layer, inputs, output: layer_outputs.append(output)):
            model(input_ids=torch.zeros(1, 2, dtype=torch.int64))
        self.returns_tuple = isinstance(layer_outputs[0], tuple)

    def attach(self, dtype: torch.dtype) -> None:
        """Wraps each fused layer. It is called after DeepSpeed has replaced the layers."""

        def capture_mask(model: Any, args: Any, kwargs: dict[str, Tensor]) -> None:
            # transformers would pass the layers a boolean mask, a square one or none. The kernels need an additive one.
            is_padding = 1 - kwargs["attention_mask"]
            self.mask = (is_padding * MASK_VALUE).to(dtype)[:, None, None].contiguous()

        self.model.register_forward_pre_hook(capture_mask, with_kwargs=True)
        for index, fused_layer in enumerate(self.layers):
            # DeepSpeed mistakes DistilBERT for a pre-norm model.
            fused_layer.config.pre_layer_norm = False
            self.layers[index] = _AdaptedLayer(fused_layer, self)


class _AdaptedLayer(nn.Module):
    """A fused layer that ignores transformers' other arguments, and takes its attention mask from the adapter."""

    def __init__(self, fused: nn.Module, adapter: _EncoderAdapter) -> None:
        super().__init__()
        self.fused = fused
        self.adapter = adapter

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor | tuple[Tensor]:
        output = self.fused(hidden_states.contiguous(), self.adapter.mask)[0]
        return (output,) if self.adapter.returns_tuple else output


def _fused_layer_class() -> Any:
    """Returns the base class of DeepSpeed's fused layers, which holds the workspace that they all share."""
    from deepspeed.model_implementations.transformers.ds_transformer import DeepSpeedTransformerInference

    return DeepSpeedTransformerInference


def _max_batch_size(model: LocalModel, dtype: torch.dtype) -> int:
    """Returns how many sequences of the task's greatest length to size the kernels' workspace for."""
    config = model.parts.config
    gpu = model.device.gpu
    length = model.task.max_length
    # For each token, DeepSpeed reserves ten hidden states, each layer's key and value, and the attention scores twice.
    state_values = (10 + 2 * config.num_hidden_layers) * config.hidden_size
    score_values = 2 * config.num_attention_heads * length
    sequence_bytes = (state_values + score_values) * length * dtype.itemsize
    workspace_bytes = WORKSPACE_SHARE * model.device.share * (gpu.memory if gpu else 0)
    return int(min(max(workspace_bytes // sequence_bytes, MIN_BATCH_SIZE), MAX_BATCH_SIZE))


def _load_kernels() -> None:
    """Loads DeepSpeed's inference kernels into this process, and compiles them first if the node lacks them."""
    from deepspeed.ops.op_builder import InferenceBuilder
    from deepspeed.ops.transformer.inference.op_binding.base import BaseOp

    if BaseOp.inference_module is None:
        with extension_build_lock(InferenceBuilder.NAME):
            BaseOp.inference_module = InferenceBuilder().load(verbose=False)


@contextmanager
def extension_build_lock(name: str) -> Iterator[None]:
    """Holds the node's lock for building the torch extension `name`, so that one worker compiles while others wait.

    torch's lock is a bare file that a killed worker leaves behind, so any such file is removed.
    """
    default_folder = cache_root() / f"kernels-{torch.__version__}"
    folder = Path(os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(default_folder)))
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / f"{name}.lock"):
        (folder / name / "lock").unlink(missing_ok=True)
        yield
