"""The engine on a GPU: half precisions, rescoring in fp32, overlapped tokenizing, attention and lack of memory."""

from collections import Counter

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from sparkhf import UsageError
from sparkhf.compat import variable_length_attention
from sparkhf.engine.forward.attention import PaddedGroupAttention
from tests.helpers.bare_engine import ROWS, GpuOnCpu, open_engine, plain_means, plain_probabilities, probabilities


@pytest.mark.parametrize("architecture", ["bert", "distilbert", "roberta", "albert", "llama", "xlnet"])
def test_exact_gives_the_plain_models_answers(tiny, device, architecture):
    scorer = open_engine(tiny.make(architecture), device)
    assert scorer.plan.warnings == []
    assert scorer.report(Counter()).devices == {device.gpu.name}
    assert probabilities(scorer) == pytest.approx(plain_probabilities(tiny.make(architecture)), abs=1e-4)


@pytest.mark.parametrize(("precision", "error"), [("exact", 1e-4), ("fp16", 0.05)])
@pytest.mark.parametrize("backend", ["packed", "padded"])
def test_embeddings(tiny, device, backend, precision, error):
    folder = tiny.make("bert", "AutoModel")
    scorer = open_engine(folder, device, "feature-extraction", backend=backend, precision=precision)
    assert np.stack([row["embedding"] for row in scorer.score(ROWS)]) == pytest.approx(plain_means(folder), abs=error)


@pytest.mark.parametrize("architecture", ["bert", "llama"])
def test_fast_is_half_precision_and_keeps_every_label(tiny, device, architecture):
    scorer = open_engine(tiny.make(architecture), device, precision="fast")
    expected = plain_probabilities(tiny.make(architecture))
    got = probabilities(scorer)
    assert scorer.plan.precision in device.half_precisions
    assert (got.argmax(1) == expected.argmax(1)).all()
    assert 1e-6 < np.abs(got - expected).mean() < 0.02


@pytest.mark.parametrize(("capability", "precision"), [(7, "fp16"), (8, "bf16"), (9, "bf16")])
def test_fast_is_bf16_where_the_gpu_has_it(tiny, capability, precision):
    scorer = open_engine(tiny.make(), GpuOnCpu(capability), precision="fast", backend="padded")
    assert scorer.plan.precision == precision


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_precision_that_the_gpu_lacks_is_an_error(tiny, precision):
    with pytest.raises(UsageError, match=f"Rehearsal cannot run {precision}"):
        open_engine(tiny.make(), GpuOnCpu(), precision=precision)


def test_only_the_rows_that_overflow_are_scored_again(tiny, device, tmp_path):
    folder = tiny.copy(tmp_path / "model")
    counts = Counter()
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    model.bert.embeddings.word_embeddings.weight.data[4, 0] = 1e5
    model.save_pretrained(folder)
    rows = [*ROWS[:20], ("a [MASK] film",)]
    got = probabilities(open_engine(folder, device, precision="fp16"), rows, counts)
    assert counts["rescored"] == 1
    assert got[-1] == pytest.approx(plain_probabilities(folder, rows[-1:])[0], abs=1e-4)


def test_rescoring_in_fp32_moves_to_the_cpu_when_the_gpu_cannot_hold_both(tiny):
    small, large = (open_engine(tiny.make(), GpuOnCpu(memory=size), precision="fp16") for size in (100_000, 1 << 30))
    assert (small.plan.exact.on_cpu, small.plan.choice.on_cpu, large.plan.exact.on_cpu) == (True, False, False)


def test_next_slice_is_tokenized_before_the_last_is_fetched(tiny, device):
    scorer = open_engine(tiny.make(), device)
    events = []
    encode = scorer.task.encode
    start = scorer.runner.start

    def starting(rows):
        fetch = start(rows)
        events.append("start")
        return lambda: events.append("fetch") or fetch()

    scorer.task.encode = lambda rows: events.append("tokenize") or encode(rows)
    scorer.runner.start = starting
    results = []
    for part in scorer.stream([ROWS[:30], [(None,)], ROWS[30:]]):
        events.append("pass on")
        results += part
    assert events[:4] == ["tokenize", "start", "fetch", "pass on"]  # the null row has nothing to tokenize or start
    assert events[4:] == ["tokenize", "start", "pass on", "fetch", "pass on"]
    assert results.pop(30) == {}
    assert [row["score"] for row in results] == pytest.approx(plain_probabilities(tiny.make()).max(1), abs=1e-4)
    events.clear()
    list(scorer.stream([ROWS[:30], ROWS[30:]]))
    assert events == ["tokenize", "start", "tokenize", "fetch", "start", "fetch"]


def test_variable_length_attention_that_fails_steps_aside_for_sdpa(tiny):
    # It has no kernel for a CPU.
    scorer = open_engine(tiny.make(), GpuOnCpu(capability=8), precision="bf16")
    assert (scorer.plan.backend, scorer.runner.forward_pass.make_layout) == ("packed", PaddedGroupAttention)
    assert len(scorer.plan.warnings) == bool(variable_length_attention())


@pytest.mark.gpu
def test_variable_length_attention_runs_where_torch_and_the_gpu_have_it(tiny, gpu):
    folder = tiny.make(hidden_size=128, num_attention_heads=2, initializer_range=0.1)
    scorer = open_engine(folder, gpu, precision="fp16")
    assert scorer.plan.backend == (
        "packed-varlen" if gpu.gpu.capability >= 8 and variable_length_attention() else "packed"
    )
    assert probabilities(scorer) == pytest.approx(plain_probabilities(folder), abs=0.02)


@pytest.mark.gpu
def test_real_lack_of_memory_halves_the_budget(tiny, gpu):
    folder = tiny.make(intermediate_size=1 << 16, initializer_range=0.05)
    scorer = open_engine(folder, gpu)
    budget = scorer.runner.token_budget
    torch.cuda.empty_cache()
    # The rows' widest matrix takes over 500 MB.
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (150 << 20)) / gpu.gpu.memory)
    try:
        got = probabilities(scorer)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert scorer.runner.token_budget < min(budget, 1000)
    assert got == pytest.approx(plain_probabilities(folder), abs=1e-3)


@pytest.mark.gpu
def test_training_takes_mixed_precision_and_learns(tiny, tmp_path):
    for package in ("pydantic", "pyarrow", "psutil"):
        pytest.importorskip(package)
    from tests.helpers.training import alone, base_model, make_training_spec

    spec = alone(make_training_spec(tmp_path, base_model(tiny), rows=128, epochs=6, precision="auto"))
    assert spec.run.state().precision in ("bf16", "fp16")
    assert spec.run.state().epochs[-1]["accuracy"] > 0.8
