"""Runs int8 linear layers and attention on the kernels in `engine/kernels`, which are compiled for each node's CPU."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sparkhf.engine.forward.attention import AttentionPattern, EqualLengthAttention
from sparkhf.engine.forward.linear import (
    MAX_QUANTIZED_WEIGHT,
    Linear,
    OneDnnInt8Product,
    QuantizedLayer,
    TorchLinears,
)
from sparkhf.engine.forward.projections import Fusion, Norm, Projection
from sparkhf.engine.kernels import attention, projection
from sparkhf.engine.kernels.activations import ACTIVATIONS
from sparkhf.engine.kernels.builder import Target
from sparkhf.engine.kernels.compiler import compile_kernel, run_in_parallel
from sparkhf.engine.kernels.product import ProductSpec, tile_rows

# VNNI and AMX add products in 32 bits, so weights may use all 8 of theirs.
MAX_QUANTIZED_WEIGHT_WITH_VNNI = 127
# A block of this many tokens stays in the L2 cache, and makes up for reading the weights from memory once.
TOKENS_PER_BLOCK = 240
# oneDNN compiles a kernel for each number of rows, so it is given only multiples of this number.
ONEDNN_ROW_MULTIPLE = 60
# The kernels take only layers whose sizes are multiples of this, as those of nearly all models are.
SIZE_MULTIPLE = 32


@dataclass(frozen=True)
class CompiledLinears:
    """A `LinearFactory` that builds int8 layers on the kernels, and leaves those that they cannot take to `others`.

    Attributes:
        keeps_7_bits: Whether the model was trained for 7-bit weights, and so must get those on every CPU.
    """

    target: Target
    others: TorchLinears
    keeps_7_bits: bool

    def __call__(self, name: str, weight: Tensor, bias: Tensor) -> Linear:
        if name not in self.others.statistics or any(size % SIZE_MULTIPLE for size in weight.shape):
            return self.others(name, weight, bias)
        has_8_bits = self.target.has_vnni and not self.keeps_7_bits
        max_weight = MAX_QUANTIZED_WEIGHT_WITH_VNNI if has_8_bits else MAX_QUANTIZED_WEIGHT
        return CompiledInt8Linear(self.target, weight, bias, self.others.statistics[name], max_weight)


class CompiledInt8Linear:
    """The same computation as `Int8Linear`, in one kernel. On a CPU with AMX, oneDNN does the integer product."""

    def __init__(self, target: Target, weight: Tensor, bias: Tensor, statistics: Tensor, max_weight: int) -> None:
        self.target = target
        self.out_features, self.in_features = weight.shape
        layer = QuantizedLayer.of(weight, bias, statistics, max_weight)
        self.outliers = layer.outliers
        self.activation_factors = layer.activation_factors
        self.fp32_weight = torch.cat([layer.fp32_weight, layer.weight_scales[None]])
        self.onednn_product = None
        if target.has_amx:
            self.onednn_product = OneDnnInt8Product(layer.weight, torch.ones(self.out_features))
        else:
            words = layer.weight.view(torch.int32)
            self.strips = words.unflatten(0, (-1, target.lanes)).transpose(1, 2).contiguous()
        self.unfused: Projection | None = None

    def __call__(self, x: Tensor) -> Tensor:
        self.unfused = self.unfused or _CompiledProjection(self, Fusion())
        return self.unfused(x)

    def fuse(self, fusion: Fusion) -> Projection | None:
        """Returns this layer with the work around it, or None if the kernels lack its activation."""
        return _CompiledProjection(self, fusion) if fusion.activation in (None, *ACTIVATIONS) else None


class _CompiledProjection:
    """Calls the kernel of a layer with its `Fusion`. Each thread gets an equal share of the tokens."""

    def __init__(self, layer: CompiledInt8Linear, fusion: Fusion) -> None:
        self.layer = layer
        self.product_spec = ProductSpec(
            layer.in_features,
            layer.out_features,
            len(layer.outliers),
            fusion.activation,
            fusion.is_gated,
            fusion.adds_residual,
            multiplies=layer.onednn_product is None,
        )
        self.constants = {
            "factors": layer.activation_factors,
            "outlier_channels": layer.outliers,
            "fp32_weight": layer.fp32_weight,
        }
        spec = projection.ProjectionSpec(
            self.product_spec,
            self._add_norm("norm_before", fusion.norm_before, layer.in_features),
            self._add_norm("norm_after", fusion.norm_after, self.product_spec.width),
        )
        if layer.onednn_product:
            self.row_multiple = ONEDNN_ROW_MULTIPLE
            self.quantize = compile_kernel(layer.target, projection.write_quantize, spec)
            self.finish = compile_kernel(layer.target, projection.write_finish, spec)
        else:
            self.row_multiple = tile_rows(layer.target)
            self.project = compile_kernel(layer.target, projection.write_projection, spec)

    def _add_norm(self, name: str, norm: Norm | None, width: int) -> projection.NormSpec | None:
        if norm is None:
            return None
        assert norm.weight.shape == norm.bias.shape == (width,)
        self.constants |= {f"{name}_weight": norm.weight, f"{name}_bias": norm.bias}
        return projection.NormSpec(norm.eps, norm.is_rms)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        tokens, in_features = x.shape
        outputs = torch.empty(tokens, self.product_spec.width, dtype=torch.float32)
        # The kernels check no index, so the shapes are checked here.
        assert in_features == self.layer.in_features
        assert (residual is not None and residual.shape == outputs.shape) == self.product_spec.adds_residual
        tensors = (x.float().contiguous(), outputs, outputs if residual is None else residual.float().contiguous())
        # oneDNN has threads of its own.
        threads = 1 if self.layer.onednn_product else torch.get_num_threads()
        if tokens:
            share = _round_up(math.ceil(tokens / threads), self.row_multiple)
            run_in_parallel(self._run, list(zip(*(tensor.split(share) for tensor in tensors), strict=True)))
        return outputs

    def _run(self, tensors: tuple[Tensor, ...]) -> None:
        inputs, outputs, residual = tensors
        layer = self.layer
        tokens = inputs.shape[0]
        blocks = math.ceil(tokens / TOKENS_PER_BLOCK)
        block_size = _round_up(math.ceil(tokens / blocks), self.row_multiple)
        arguments = self.constants | {
            "inputs": inputs,
            "outputs": outputs,
            "residual": residual,
            "normalized": torch.empty(layer.in_features, dtype=torch.float32),
            "quantized": torch.empty(block_size, layer.in_features, dtype=torch.uint8),
            "fp32_inputs": torch.empty(block_size, self.product_spec.outliers + 2, dtype=torch.float32),
        }
        if layer.onednn_product is None:
            self.project(**arguments, weight=layer.strips, tokens=tokens, block_size=block_size)
            return
        for first_token in range(0, tokens, block_size):
            block = {"first_token": first_token, "tokens": min(block_size, tokens - first_token)}
            self.quantize(**arguments, **block)
            self.finish(**arguments, **block, product=layer.onednn_product(arguments["quantized"]))


def _round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple


class CompiledAttention(EqualLengthAttention):
    """The attention layout that takes a whole batch in one call of a kernel. What that cannot do is left to torch."""

    def __init__(self, target: Target, lengths: Sequence[int], device: torch.device) -> None:
        super().__init__(lengths, device)
        # The kernel's loops run at least once.
        assert min(lengths) > 0
        self.target = target
        self.borders = torch.from_numpy(np.cumsum([0, *lengths]))
        self.max_length = max(lengths)

    def _can_take(self, *tensors: Tensor) -> bool:
        """Returns whether each tensor of the shape [tokens, heads, head_dim] is laid out as the kernels read it."""
        return all(
            tensor.dtype == torch.float32
            and tensor.shape[2] % SIZE_MULTIPLE == 0
            and tensor.stride()[1:] == (tensor.shape[2], 1)
            for tensor in tensors
        )

    def rotate(self, heads: Tensor, cosines: Tensor, sines: Tensor) -> None:
        tokens, count, head_dim = heads.shape
        if not self._can_take(heads):
            return super().rotate(heads, cosines, sines)
        assert cosines.shape == sines.shape == (tokens, head_dim // 2)
        kernel = compile_kernel(self.target, attention.write_rotate, count, head_dim)
        return kernel(heads=heads, stride=heads.stride(0), cosines=cosines, sines=sines, tokens=tokens)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, pattern: AttentionPattern) -> Tensor:
        if pattern.extra_scores or pattern.score_factor != 1 or not self._can_take(query, key, value):
            return super().attend(query, key, value, pattern)
        _, num_heads, head_dim = query.shape
        num_kv_heads = key.shape[1]
        window = pattern.window
        has_bias = pattern.distance_bias is not None
        spec = attention.AttentionSpec(num_heads, num_kv_heads, head_dim, window.left, window.right, has_bias)
        context = torch.empty(query.shape, dtype=torch.float32)
        kernel = partial(
            compile_kernel(self.target, attention.write_attention, spec),
            queries=query,
            keys=key,
            values=value,
            query_stride=query.stride(0),
            key_stride=key.stride(0),
            value_stride=value.stride(0),
            context=context,
            borders=self.borders,
            sequences=len(self.borders) - 1,
            max_length=self.max_length,
            **self._bias_arguments(pattern.distance_bias),
        )

        def attend_with(kv_heads: np.ndarray) -> None:
            scratch = torch.empty(attention.scratch_words(self.target, head_dim, self.max_length), dtype=torch.int32)
            kernel(scratch=scratch, first_kv_head=int(kv_heads[0]), end_kv_head=int(kv_heads[-1]) + 1)

        threads = min(torch.get_num_threads(), num_kv_heads)
        run_in_parallel(attend_with, np.array_split(np.arange(num_kv_heads), threads))
        return context

    def _bias_arguments(self, distance_bias: Tensor | None) -> dict[str, Tensor | int]:
        """Extends the table of biases to every distance that the kernel can look up."""
        if distance_bias is None:
            return {}
        margin = self.max_length + attention.keys_per_tile(self.target)
        extended = functional.pad(distance_bias, (margin, margin), mode="replicate")
        return {"bias": extended[0, extended.shape[1] // 2 :], "bias_stride": extended.stride(0)}
