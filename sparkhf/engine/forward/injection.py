"""DeepSpeed's fused layers in place of a model's own, and the adapter between them and transformers."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor, nn

from sparkhf.engine.forward.deepspeed_engine import import_deepspeed
from sparkhf.engine.forward.packed import activation_name, why_not_packed
from sparkhf.engine.forward.packed_weights import FAMILIES
from sparkhf.engine.forward.padded import PaddedModel, PaddingSide
from sparkhf.engine.model import LocalModel
from sparkhf.engine.runtime.node_cache import cache_root
from sparkhf.tasks.base import Encoded

ADAPTED = ("bert", "distilbert", "roberta")
# The kernels' workspace is taken once, for the most rows at the greatest length.
MOST_ROWS = 256
WORKSPACE_SHARE = 0.25
# What the kernels add to the score of a padded place. It is finite in fp16.
MASKED = -10_000.0


def why_not_injected(model: LocalModel) -> str | None:
    """What can be told without trying."""
    if model.device.gpu is None:
        return "DeepSpeed has these kernels only for GPUs, and the model runs on a CPU"
    return why_layers_differ(model.parts.config)


def why_layers_differ(config: Any) -> str | None:
    """DeepSpeed would replace these layers all the same, and its kernels would read past their weights."""
    if config.model_type not in ADAPTED:
        return None
    wide = config.hidden_dim if config.model_type == "distilbert" else config.intermediate_size
    if why_not_packed(config) or "gelu" not in activation_name(config) or wide != 4 * config.hidden_size:
        return "its kernels are for encoders with absolute positions, GELU, and feed-forward layers 4 times as wide"
    return None


class InjectedModel(PaddedModel):
    # The kernels take a row of one token for the next step of a generation.
    least_width = 2

    def __init__(self, model: LocalModel, side: PaddingSide, dtype: torch.dtype) -> None:
        self.source = model
        self.side = side
        self.dtype = dtype
        self._start()

    def _start(self) -> None:
        model = self.source
        config = self.source.parts.config
        super().__init__(model.load(), model.task.reads, self.side)
        deepspeed = import_deepspeed(model.device.kind)
        _load_kernels()
        adapter = _Adapter(self.model) if config.model_type in ADAPTED else None
        length = max(model.task.max_length, self.least_width)
        self.forward = deepspeed.init_inference(
            self.model, dtype=self.dtype, replace_with_kernel_inject=True, min_out_tokens=length, max_out_tokens=length
        )
        replaced = sum(isinstance(module, _fused_type()) for module in self.model.modules())
        if replaced != config.num_hidden_layers:
            raise ValueError(
                f"DeepSpeed replaced {replaced} of the {config.num_hidden_layers} layers of this {config.model_type}"
            )
        if adapter:
            adapter.attach(self.dtype)
        self.workspace = _fused_type().workspace
        self.most_rows = _rows_that_fit(model, self.dtype)
        # The first batch sizes the workspace, and nothing checks that later ones fit it.
        super().run([Encoded([0, 0], None)] * self.most_rows)

    def run(self, batch: Sequence[Encoded]) -> Tensor:
        # Any new engine frees the workspace of the one before it, so a model that has lost its own starts again.
        if _fused_type().workspace is not self.workspace:
            self._start()
        run = super().run
        most = self.most_rows
        return torch.cat([run(batch[first : first + most]) for first in range(0, len(batch), most)])


class _Adapter:
    """Made before the layers are replaced, to see what transformers expects back from one."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.layers = model.base_model.get_submodule(FAMILIES[model.config.model_type].layers)
        returned: list[Any] = []
        with self.layers[0].register_forward_hook(lambda layer, inputs, output: returned.append(output)):
            model(input_ids=torch.zeros(1, 2, dtype=torch.int64))
        self.wants_tuple = isinstance(returned[0], tuple)

    def attach(self, dtype: torch.dtype) -> None:
        def take_mask(model: Any, arguments: Any, keywords: dict[str, Tensor]) -> None:
            # The layers would get a boolean mask, a square one or none. The kernels add what they are given.
            self.mask = ((1 - keywords["attention_mask"]) * MASKED).to(dtype)[:, None, None].contiguous()

        self.model.register_forward_pre_hook(take_mask, with_kwargs=True)
        for number, fused in enumerate(self.layers):
            fused.config.pre_layer_norm = False  # DeepSpeed takes DistilBERT for a model that normalizes first
            self.layers[number] = _AdaptedLayer(fused, self)


class _AdaptedLayer(nn.Module):
    def __init__(self, fused: nn.Module, adapter: _Adapter) -> None:
        super().__init__()
        self.fused = fused
        self.adapter = adapter

    def forward(self, x: Tensor, *others: Any, **keywords: Any) -> Tensor | tuple[Tensor]:
        output = self.fused(x.contiguous(), self.adapter.mask)[0]
        return (output,) if self.adapter.wants_tuple else output


def _fused_type() -> Any:
    from deepspeed.model_implementations.transformers.ds_transformer import DeepSpeedTransformerInference

    return DeepSpeedTransformerInference


def _rows_that_fit(model: LocalModel, dtype: torch.dtype) -> int:
    config = model.parts.config
    gpu = model.device.gpu
    length = model.task.max_length
    # As DeepSpeed counts a token: ten widths of activations, attention's scores twice, and keys and values.
    values = (10 + 2 * config.num_hidden_layers) * config.hidden_size + 2 * config.num_attention_heads * length
    room = WORKSPACE_SHARE * model.device.share * (gpu.memory if gpu else 0)
    return int(min(max(room // (values * length * dtype.itemsize), 4), MOST_ROWS))


def _load_kernels() -> None:
    from deepspeed.ops.op_builder import InferenceBuilder
    from deepspeed.ops.transformer.inference.op_binding.base import BaseOp

    if BaseOp.inference_module is None:
        with sole_builder(InferenceBuilder.NAME):
            BaseOp.inference_module = InferenceBuilder().load(verbose=False)


@contextmanager
def sole_builder(name: str) -> Iterator[None]:
    """One worker compiles while the others wait. torch's own lock is a bare file, which a killed worker leaves."""
    folder = Path(os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(cache_root() / f"kernels-{torch.__version__}")))
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / f"{name}.lock"):
        (folder / name / "lock").unlink(missing_ok=True)
        yield
