"""The compiled int8 kernels, held against torch in fp32, for each kind of CPU whose code this one can run."""

import platform
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from transformers.activations import get_activation

if (sys.platform, platform.machine()) != ("linux", "x86_64"):
    pytest.skip("the kernels are for Linux on x86", allow_module_level=True)

from sparkhf.engine.forward.attention import AttentionPattern
from sparkhf.engine.forward.compiled import CompiledAttention, CompiledInt8Linear, CompiledLinears
from sparkhf.engine.forward.families import CAUSAL, WHOLE_SEQUENCE, Window
from sparkhf.engine.forward.kernel_support import KernelSupport, kernel_support
from sparkhf.engine.forward.linear import Int8Linear, TorchLinears
from sparkhf.engine.forward.projections import Fusion, Norm
from sparkhf.engine.kernels import activations, compiler
from tests.helpers.bare_engine import ROWS, plain_probabilities, probabilities
from tests.helpers.reference import open_scorer
from tests.helpers.tiny import BART_CLASSIFIER

HOST = compiler.host_target()
TARGETS = {}
if HOST:
    TARGETS["host"] = replace(HOST, has_amx=False)
    TARGETS["avx2"] = replace(HOST, cpu="haswell", features="", lanes=8, has_vnni=False, has_amx=False)
    TARGETS["onednn"] = replace(HOST, has_amx=True)
if HOST and HOST.lanes == 16:
    TARGETS["avx512"] = replace(TARGETS["avx2"], cpu="skylake-avx512", lanes=16)
if HOST and HOST.lanes == 16 and HOST.has_vnni:
    TARGETS["narrow-vnni"] = replace(TARGETS["host"], lanes=8)
pytestmark = pytest.mark.skipif(HOST is None, reason="the kernels are for x86 CPUs with AVX2")
for_each_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
# The attention kernel needs heads of at least this size.
WIDE_HEADS = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 96, "initializer_range": 0.1}


def random_tensors(seed, *shapes):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def compiled_layer(target, weight, bias, peak=None, keeps_7_bits=False):
    peak = torch.full((weight.shape[1],), 3.0) if peak is None else peak
    others = TorchLinears("int8", {"layer": torch.stack([peak, torch.zeros_like(peak)])})
    return CompiledLinears(target, others, keeps_7_bits)("layer", weight, bias)


def relative_error(actual, expected):
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())


@pytest.fixture
def three_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(threads)


@for_each_target
@settings(max_examples=10)
@given(seed=st.integers(0, 1000), tokens=st.integers(1, 500))
def test_7_bit_layer_equals_torchs_despite_an_outlier_and_saturating_values(target, seed, tokens):
    x, weight, bias = random_tensors(seed, (tokens + 2, 256), (96, 256), (96,))
    weight[:3] = torch.tensor([[1], [-1], [0]])
    x[:2] = torch.tensor([[0], [2]])
    x[1, 0] = -2
    x[:, 7] = 500
    peak = torch.full((256,), 3.0).index_fill(0, torch.tensor(7), 500)
    outputs = compiled_layer(target, weight, bias, peak, keeps_7_bits=True)(x)
    # A value that lies halfway between two quantized ones may round either way, which moves a sum by one step.
    in_torch = Int8Linear(weight, bias, torch.stack([peak, torch.zeros(256)]))(x)
    assert (outputs - in_torch).abs().median() < 1e-3
    assert (outputs - functional.linear(x, weight, bias)).abs().max() < 3


@for_each_target
def test_weights_get_all_8_bits_only_where_no_sum_can_saturate(target):
    x, weight = random_tensors(0, (50, 128), (64, 128))
    weight[0] = 1
    x[0] = 2
    x[0, 0] = -2
    errors = [
        (compiled_layer(target, weight, torch.zeros(64), keeps_7_bits=keeps)(x) - x @ weight.T).abs()
        for keeps in (False, True)
    ]
    assert errors[0].max() < 2
    assert (errors[0].mean() < 0.9 * errors[1].mean()) == target.has_vnni


@for_each_target
@pytest.mark.parametrize(("width", "is_gated", "is_rms"), [(64, False, False), (96, True, True)])
def test_fused_norms_gate_and_residual(target, width, is_gated, is_rms, three_threads):
    rows = 2 * width if is_gated else width
    x, weight, bias, residual = random_tensors(1, (301, 32), (rows, 32), (rows,), (301, width))
    before = Norm(*random_tensors(2, (32,), (32,)), 1e-5, is_rms)
    after = Norm(*random_tensors(3, (width,), (width,)), 1e-5, is_rms=False)
    fused = compiled_layer(target, weight, bias).fuse(Fusion(before, "silu", is_gated, True, after))

    centred = x if is_rms else x - x.mean(dim=1, keepdim=True)
    normalized = centred / (centred.square().mean(dim=1, keepdim=True) + 1e-5).sqrt() * before.weight + before.bias
    product = functional.linear(normalized, weight, bias)
    activated = functional.silu(product[:, :width]) * (product[:, width:] if is_gated else 1)
    expected = functional.layer_norm(activated + residual, (width,), after.weight, after.bias)
    assert relative_error(fused(x, residual), expected) < 0.05
    assert fused(x[:0], residual[:0]).shape == (0, width)


def write_activation(builder, name):
    values = builder.array("values")
    with builder.loop(0, builder.integer("count"), builder.lanes) as index:
        values[index] = activations.ACTIVATIONS[name](values.vector(index))


@pytest.mark.parametrize("name", activations.ACTIVATIONS)
def test_activations_are_near_those_of_transformers_over_the_whole_range(name):
    x = torch.cat([torch.linspace(-8, 8, 1584), -(4.0 ** torch.arange(1, 9)), 4.0 ** torch.arange(1, 9)])
    values = x.clone()
    compiler.compile_kernel(HOST, write_activation, name)(values=values, count=len(x))
    torch.testing.assert_close(values, get_activation(name)(x), atol=4e-4, rtol=2e-4)


def plain_attention(query, key, value, window, bias):
    """Returns the attention output of one sequence, by the textbook's formula."""
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    distances = torch.arange(len(query)) - torch.arange(len(query))[:, None]
    scores = torch.einsum("qhd,khd->hqk", query, key) / query.shape[2] ** 0.5
    if bias is not None:
        scores += bias[:, distances.clamp(-5, 5) + 5]
    if window.left is not None:
        scores[:, distances < -window.left] = -torch.inf
    if window.right is not None:
        scores[:, distances > window.right] = -torch.inf
    return torch.einsum("hqk,khd->qhd", scores.softmax(dim=2), value)


@pytest.mark.parametrize("target", [name for name in TARGETS if name != "onednn"])
@pytest.mark.parametrize(
    ("window", "kv_heads", "head_dim", "has_bias"),
    [(WHOLE_SEQUENCE, 4, 32, True), (CAUSAL, 2, 96, False), (Window(9, 9), 4, 64, False)],
)
@settings(max_examples=15)
@given(seed=st.integers(0, 1000), lengths=st.lists(st.integers(1, 100), min_size=1, max_size=4))
def test_attention_stays_within_each_sequence_and_window(target, window, kv_heads, head_dim, has_bias, seed, lengths):
    qkv, bias = random_tensors(seed, (sum(lengths), 4 + 2 * kv_heads, head_dim), (4, 11))
    tensors = qkv.split([4, kv_heads, kv_heads], dim=1)
    pattern = AttentionPattern(window, bias if has_bias else None)
    context = CompiledAttention(TARGETS[target], lengths, qkv.device).attend(*tensors, pattern)
    sequences = zip(*(tensor.split(lengths) for tensor in tensors), strict=True)
    expected = torch.cat([plain_attention(*sequence, window, pattern.distance_bias) for sequence in sequences])
    assert 0 < (context - expected).abs().max() < 0.01


@pytest.mark.parametrize("length", [1, 300, 8192])
def test_attention_does_not_overflow_when_every_value_is_at_its_peak(length, three_threads):
    query = torch.full((length, 2, 32), 7.0)
    context = CompiledAttention(HOST, [length], query.device).attend(query, query, -query, AttentionPattern())
    torch.testing.assert_close(context, -query, rtol=0.01, atol=0)


def test_result_of_a_sequence_does_not_depend_on_its_neighbours():
    (qkv,) = random_tensors(0, (60, 3, 2, 32))
    qkv[:20] *= 1000
    qkv[45:] = torch.nan
    together = CompiledAttention(HOST, [20, 25, 15], qkv.device).attend(*qkv.unbind(1), AttentionPattern())
    alone = CompiledAttention(HOST, [25], qkv.device).attend(*qkv[20:45].unbind(1), AttentionPattern())
    assert torch.equal(together[20:45], alone)


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        *((name, WIDE_HEADS) for name in ("bert", "mpnet", "modernbert")),
        ("albert", {**WIDE_HEADS, "embedding_size": 32}),
        ("deberta-v2", {**WIDE_HEADS, "pooler_hidden_size": 64}),
        ("qwen3", {**WIDE_HEADS, "num_key_value_heads": 1, "head_dim": 64}),
        ("bart", {"d_model": 128, "init_std": 0.05, **BART_CLASSIFIER}),
    ],
)
def test_int8_models_run_on_the_kernels_as_accurately_as_in_torch(tiny, monkeypatch, architecture, config):
    folder = tiny.make(architecture, **config)
    expected = plain_probabilities(folder)
    scorer = open_scorer(folder, precision="int8")
    with monkeypatch.context() as patch:
        patch.setattr("sparkhf.engine.backends.opening.kernel_support", KernelSupport)
        error_in_torch = np.abs(probabilities(open_scorer(folder, precision="int8")) - expected).mean()
    monkeypatch.delattr(Int8Linear, "__call__")
    assert scorer.plan.warnings == []
    assert 1e-6 < np.abs(probabilities(scorer) - expected).mean() < 1.25 * error_in_torch


@pytest.fixture
def new_worker(tmp_path, monkeypatch):
    """Gives a test an empty node cache, and a function after which the process has compiled nothing."""

    def forget():
        kernel_support.cache_clear()
        compiler.compile_kernel.cache_clear()

    monkeypatch.setenv("SPARKHF_CACHE_DIR", str(tmp_path / "node"))
    forget()
    yield forget
    forget()


def test_later_workers_take_the_machine_code_from_the_node_cache(tiny, new_worker, monkeypatch):
    first = open_scorer(tiny.make(), precision="int8").score(ROWS)
    new_worker()
    monkeypatch.delattr(compiler.binding.TargetMachine, "emit_object")
    assert open_scorer(tiny.make(), precision="int8").score(ROWS) == first
    assert kernel_support().target == HOST


@pytest.mark.parametrize("cause", ["no llvmlite", "forbidden", "wrong results", "another kind of CPU"])
def test_int8_runs_in_torch_where_no_kernel_can(tiny, new_worker, monkeypatch, cause):
    def forbid():
        raise OSError(13, "cannot allocate executable memory")

    if cause == "no llvmlite":
        monkeypatch.setitem(sys.modules, "sparkhf.engine.kernels.compiler", None)
    elif cause == "forbidden":
        monkeypatch.setattr(compiler.binding, "check_jit_execution", forbid)
    elif cause == "wrong results":
        monkeypatch.setattr(CompiledInt8Linear, "__call__", lambda layer, x: x)
    else:
        monkeypatch.setattr(compiler, "host_target", lambda: None)
    scorer = open_scorer(tiny.make(), precision="int8")
    assert 1e-5 < np.abs(probabilities(scorer) - plain_probabilities(tiny.make())).mean() < 0.03
    assert ["kernels" in warning for warning in scorer.plan.warnings] == ([] if "CPU" in cause else [True])
