"""What lets a large model run in the worker, tried on tiny ones. benchmarks/llm measures a real size."""

import gc
from collections import Counter

import numpy as np
import pytest
import torch

from sparkhf.compat import true_fp32
from sparkhf.engine import single_copy
from sparkhf.engine.forward import widened
from sparkhf.engine.generation import kv_cache
from sparkhf.engine.generation.kv_cache import KVCache
from tests.helpers.generating import (
    GREEDY,
    PROMPTS,
    SAMPLED,
    assert_as_alone,
    frequent_ends,
    stored_in_bf16,
    writer,
)
from tests.helpers.reference import embeddings, open_scorer, singles

INSTRUCTION = "a good film and a bad film " * 3


@pytest.fixture
def all_models_are_large(monkeypatch):
    monkeypatch.setattr(single_copy, "MIN_PARAMETERS", 0)
    monkeypatch.setattr(widened, "BLOCK_WEIGHTS", {"cpu": 700, "cuda": 700})


def matrix_bytes():
    """Returns the bytes of all matrices that are alive, by dtype. Views of one storage count once."""
    gc.collect()
    matrices = [
        each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter) and each.dim() == 2
    ]
    by_address = {each.data_ptr(): each for each in matrices if not each.is_mkldnn}
    sizes = Counter()
    for each in [*by_address.values(), *(each for each in matrices if each.is_mkldnn)]:
        sizes[each.dtype] += each.numel() * each.element_size()
    return sizes


@pytest.mark.parametrize(
    ("architecture", "precision", "backend"),
    [("llama", "exact", "packed"), ("qwen3", "exact", "padded"), ("gpt2", "bf16", "packed"), ("t5", "fast", "packed")],
)
def test_large_model_is_held_once_in_its_stored_type(
    tiny, tmp_path, all_models_are_large, architecture, precision, backend
):
    folder = stored_in_bf16(tiny, tmp_path, architecture)
    before = matrix_bytes()
    scorer = open_scorer(folder, precision=precision, backend=backend, generation=GREEDY)
    results = scorer.score(singles(PROMPTS[:8]))
    grown = matrix_bytes() - before
    stored_bytes = (folder / "model.safetensors").stat().st_size
    # transformers keeps one matrix of each of T5's layers in fp32.
    assert 0.7 * stored_bytes < grown[torch.bfloat16] and grown.total() < stored_bytes * (
        1.3 if architecture == "t5" else 1.05
    )
    assert scorer.plan.backend == backend and all(result["output_tokens"] for result in results)
    if precision == "exact":
        assert_as_alone(results, folder, PROMPTS[:8], **GREEDY)


def test_large_embedder_gives_the_vectors_of_its_fp32_copy(tiny, tmp_path, monkeypatch):
    folder = stored_in_bf16(tiny, tmp_path, "qwen2")
    expected = embeddings(open_scorer(folder, task="feature-extraction").score(singles(PROMPTS)))
    monkeypatch.setattr(single_copy, "MIN_PARAMETERS", 0)
    scorer = open_scorer(folder, task="feature-extraction")
    assert scorer.runner.forward_pass.model.dtype == torch.bfloat16
    np.testing.assert_allclose(embeddings(scorer.score(singles(PROMPTS))), expected, atol=2e-5)


@pytest.mark.parametrize("fails", ["in the check", "on the rows"])
def test_failure_in_half_precision_falls_back_to_fp32(tiny, monkeypatch, fails):
    folder = writer(tiny, "qwen2")
    linear = torch.nn.functional.linear

    def lacks_kernel(x, weight, bias=None):
        if weight.dtype == torch.float16 and weight.shape[1] < 100:
            raise RuntimeError("No kernel for Half")
        return linear(x, weight, bias)

    how = {**GREEDY, "max_new_tokens": 5 + len(fails)}
    if fails == "in the check":
        monkeypatch.setattr(torch.nn.functional, "linear", lacks_kernel)
    scorer = open_scorer(folder, precision="fp16", backend="packed", generation=how)
    monkeypatch.setattr(torch.nn.functional, "linear", lacks_kernel)
    results = [result for ready in scorer.stream([singles(PROMPTS)], first_rows=4) for result in ready]
    assert_as_alone(results, folder, PROMPTS, **how)
    metrics = scorer.report(Counter(), with_tip=False)
    assert metrics.precisions == {"fp32"} and "No kernel for Half" in min(metrics.warnings)


@pytest.mark.parametrize("architecture", ["llama", "t5"])
def test_batch_stays_full_from_one_slice_to_the_next(tiny, monkeypatch, architecture):
    folder = writer(tiny, architecture)
    how = {**GREEDY, "eos_token_id": frequent_ends(folder)}
    scorer = open_scorer(folder, generation=how, prefix=INSTRUCTION, backend="packed")
    scorer.runner.max_slots = 6
    batch_sizes = []
    step = KVCache.decode_step
    monkeypatch.setattr(KVCache, "decode_step", lambda cache, ids: batch_sizes.append(len(ids)) or step(cache, ids))
    batches = [singles(PROMPTS[start : start + 8]) for start in range(0, 24, 8)]
    results = [result for ready in scorer.stream(batches) for result in ready]
    assert_as_alone(results, folder, [INSTRUCTION + prompt for prompt in PROMPTS], **how)
    assert min(batch_sizes[: -how["max_new_tokens"]]) > 2


def test_seeded_texts_owe_nothing_to_slices_or_blocks_and_a_mask_is_linear_in_the_prompt(tiny, monkeypatch):
    scorer = open_scorer(writer(tiny, "llama"), generation=SAMPLED, seed=1, num_generations=2)
    expected = scorer.score(singles(PROMPTS))
    monkeypatch.setattr(kv_cache, "PREFILL_BLOCK_TOKENS", 3)
    masks = []
    make_mask = KVCache._causal_mask
    monkeypatch.setattr(KVCache, "_causal_mask", lambda *given: masks.append(make_mask(*given)) or masks[-1])
    assert [result for ready in scorer.stream([singles(PROMPTS)], first_rows=1) for result in ready] == expected
    assert max(mask.shape[2] for mask in masks) == 3


@pytest.mark.parametrize("switch", ["old", "new"])
def test_tf32_that_is_switched_on_outside_is_off_while_the_model_runs(tiny, monkeypatch, switch):
    scorer = open_scorer(tiny.make())
    backends = torch.backends
    seen = []

    def read_switches():
        return [each.fp32_precision for each in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)]

    run = scorer.runner.forward_pass.run
    monkeypatch.setattr(scorer.runner.forward_pass, "run", lambda batch: seen.extend(read_switches()) or run(batch))
    with true_fp32():  # This puts the switches back for other tests.
        if switch == "old":
            torch.set_float32_matmul_precision("medium")
        else:
            backends.cuda.matmul.fp32_precision = backends.cudnn.conv.fp32_precision = "tf32"
        outside = read_switches()
        scorer.score([("a film",)])
        assert seen == ["ieee"] * 3 and outside[0] == "tf32" and read_switches() == outside
