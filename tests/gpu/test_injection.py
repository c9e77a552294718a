"""Without a GPU, DeepSpeed's injected layers run on its own Python versions of their kernels."""

from types import SimpleNamespace

import pytest
import torch

from sparkhf import UsageError
from sparkhf.engine.forward import injection
from tests.helpers.bare_engine import GpuOnCpu, open_engine, plain_probabilities, probabilities

SHAPES = {"bert": {"intermediate_size": 128}, "roberta": {"intermediate_size": 128}, "distilbert": {"hidden_dim": 128}}


@pytest.fixture
def python_kernels(monkeypatch, tmp_path):
    """Makes DeepSpeed's injected layers run on a CPU."""
    if torch.cuda.is_available():
        pytest.skip("DeepSpeed takes one kind of device in a process, and here that is the GPU")
    injection.import_deepspeed("cpu")
    from deepspeed.ops.transformer.inference.op_binding.base import BaseOp

    # The one operation for which DeepSpeed has no Python version.
    def linear(x, weight, bias, add_bias, flash, heads, transposed, theta):
        return torch.nn.functional.linear(x, weight if transposed else weight.T, bias if add_bias else None)

    monkeypatch.setattr(BaseOp, "inference_module", SimpleNamespace(linear_layer_fp32=linear))
    monkeypatch.setenv("SPARKHF_CACHE_DIR", str(tmp_path / "node"))


@pytest.mark.parametrize("architecture", SHAPES)
def test_adapter_gives_the_plain_models_answers_on_ragged_batches(tiny, python_kernels, architecture):
    folder = tiny.make(architecture, **SHAPES[architecture])
    scorer = open_engine(folder, GpuOnCpu(), backend="deepspeed", kernel_inject=True)
    assert scorer.plan.backend == "deepspeed-injected"
    assert probabilities(scorer) == pytest.approx(plain_probabilities(folder), abs=1e-4)


def test_two_injected_models_take_turns_in_one_process(tiny, python_kernels):
    folders = [tiny.make(name, **SHAPES[name]) for name in ("bert", "distilbert")]
    scorers = [open_engine(folder, GpuOnCpu(), backend="deepspeed", kernel_inject=True) for folder in folders]
    for scorer, folder in zip(scorers, folders, strict=True):
        assert probabilities(scorer) == pytest.approx(plain_probabilities(folder), abs=1e-4)


def test_injection_that_ignores_the_mask_is_caught_at_load(tiny, python_kernels, monkeypatch):
    monkeypatch.setattr(injection, "MASK_VALUE", 0.0)
    folder = tiny.make("bert", **SHAPES["bert"])
    with pytest.raises(UsageError, match="injection cannot be used: it differs from the plain model"):
        open_engine(folder, GpuOnCpu(), backend="deepspeed", kernel_inject=True)
    scorer = open_engine(folder, GpuOnCpu(), backend="deepspeed")
    assert scorer.plan.backend == "deepspeed"
    assert "without kernel injection: it differs" in scorer.plan.warnings[0]
    assert probabilities(scorer) == pytest.approx(plain_probabilities(folder), abs=1e-4)


@pytest.mark.parametrize(
    ("architecture", "reason"), [("electra", "replaced 0 of the 2 layers"), ("bert", "4 times as wide")]
)
def test_model_that_deepspeed_has_no_kernels_for_is_not_called_injected(tiny, python_kernels, architecture, reason):
    with pytest.raises(UsageError, match=reason):
        open_engine(tiny.make(architecture), GpuOnCpu(), backend="deepspeed", kernel_inject=True)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", SHAPES)
def test_real_kernels_are_injected_and_agree(tiny, gpu, architecture):
    pytest.importorskip("deepspeed")
    sizes = {"hidden_size": 256, "initializer_range": 0.05, **dict.fromkeys(SHAPES[architecture], 1024)}
    folder = tiny.make(architecture, **sizes)
    scorer = open_engine(folder, gpu, backend="deepspeed", kernel_inject=True, precision="fp16")
    assert scorer.plan.backend == "deepspeed-injected"
    assert probabilities(scorer) == pytest.approx(plain_probabilities(folder), abs=0.01)
