"""Text generation on a GPU, against transformers' `generate` on each row alone."""

from collections import Counter

import numpy as np
import pytest

from sparkhf.engine import single_copy
from tests.helpers.bare_engine import open_engine
from tests.helpers.generating import GREEDY, PROMPTS, assert_as_alone, stored_in_bf16, writer
from tests.helpers.tiny import WORDS

ROWS = [(prompt,) for prompt in PROMPTS]
PREFIX = " ".join(WORDS) + " "


def generator(folder, device, generation=GREEDY, options=(), **settings):
    """Returns a scorer that generates text on the device."""
    return open_engine(folder, device, "text-generation", {"generation": generation, **dict(options)}, 36, **settings)


@pytest.mark.parametrize("backend", ["packed", "padded"])
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "t5", "bart"])
def test_exact_text_is_that_of_each_row_alone(tiny, device, architecture, backend):
    scorer = generator(folder := writer(tiny, architecture), device, options={"prefix": PREFIX}, backend=backend)
    assert_as_alone(scorer.score(ROWS), folder, [PREFIX + prompt for prompt in PROMPTS], **GREEDY)
    assert scorer.plan.backend == backend


@pytest.mark.parametrize("backend", ["packed", "padded"])
def test_half_precision_mostly_keeps_seeded_samples(tiny, device, backend):
    folder = writer(tiny, "llama")
    how = {**GREEDY, "do_sample": True}
    exact, half = (generator(folder, device, how, {"seed": 0}, backend=backend, precision=p) for p in ("exact", "fp16"))
    assert np.mean([one == other for one, other in zip(exact.score(ROWS), half.score(ROWS), strict=True)]) > 0.7


def test_row_that_overflows_is_generated_again_and_spares_the_next_row_in_its_kv_cache_slot(tiny, device):
    scorer = generator(folder := writer(tiny, "gpt2"), device, backend="packed", precision="fp16")
    unbroken = scorer.score(ROWS)
    decoder = scorer.runner.caches.network.decoder
    embed = decoder.embed
    scorer.runner.max_slots = 3
    poisoned_id = scorer.task.tokenizer.convert_tokens_to_ids("9")
    decoder.embed = lambda ids, at: embed(ids, at) / ((ids != poisoned_id) | (at > 0))[:, None]
    counts = Counter()
    broken = "9 " + "good " * 20
    first, *others = scorer.score([(broken,), *ROWS], counts)
    assert_as_alone([first], folder, [broken], **GREEDY)
    assert counts["rescored"] == 1 and np.mean([a == b for a, b in zip(others, unbroken, strict=True)]) > 0.8


@pytest.mark.parametrize("backend", ["packed", "padded"])
def test_large_model_runs_in_both_precisions_from_its_single_copy(tiny, device, backend, tmp_path, monkeypatch):
    monkeypatch.setattr(single_copy, "MIN_PARAMETERS", 0)
    folder = stored_in_bf16(tiny, tmp_path, "llama")
    exact, half = (generator(folder, device, backend=backend, precision=each) for each in ("exact", "fp16"))
    results = exact.score(ROWS)
    assert_as_alone(results, folder, PROMPTS, **GREEDY)
    assert np.mean([one == other for one, other in zip(results, half.score(ROWS), strict=True)]) > 0.3
    assert (half.plan.precision, half.plan.warnings, exact.plan.warnings) == ("fp16", [], [])
