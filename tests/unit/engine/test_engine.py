"""Batching, the check at load, and lower precisions."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForSequenceClassification

from sparkhf import UsageError
from sparkhf.engine import calibration, planner, single_copy
from sparkhf.engine.batching import batches_by_tokens
from sparkhf.engine.forward import projections
from sparkhf.engine.forward.linear import Int8Linear, TorchLinears, measure_speedups
from tests.helpers.generating import GREEDY, PROMPTS, assert_as_alone, stored_in_bf16, writer
from tests.helpers.reference import assert_same_scores, embeddings, open_scorer, plain_scores, singles
from tests.helpers.text_tasks import NLI
from tests.helpers.tiny import TEXTS, WORDS, edit_json

_chance = random.Random(0)
MANY = singles(" ".join(_chance.choices(WORDS, k=_chance.randint(1, 30))) for _ in range(600))


@pytest.fixture
def new_node(tmp_path, monkeypatch):
    """Gives a test an empty node cache."""
    monkeypatch.setenv("SPARKHF_CACHE_DIR", str(tmp_path / "node"))


@pytest.fixture
def hardware(new_node, monkeypatch):
    """Sets which precisions are quick, so that a test does not depend on the CPU that runs it."""
    return lambda **gains: monkeypatch.setattr(planner, "measure_speedups", lambda: gains)


@given(st.lists(st.integers(1, 40), max_size=50), st.integers(1, 100), st.booleans(), st.booleans())
def test_batches_hold_every_row_once_within_the_budget(lengths, budget, pads, ragged):
    batches = list(batches_by_tokens(lengths, budget, pads, ragged))
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    for batch in batches:
        sizes = [lengths[index] for index in batch]
        assert len(batch) == 1 or (max(sizes) * len(sizes) if pads else sum(sizes)) <= budget
        assert ragged or len(set(sizes)) == 1


def test_batches_are_filled_with_rows_of_like_length():
    assert list(batches_by_tokens([2, 9, 3, 8, 2], 20, pads=True)) == [[1, 3], [2, 0, 4]]
    assert list(batches_by_tokens([2, 9, 3, 8, 2], 20, pads=False)) == [[1, 3, 2], [0, 4]]


def test_out_of_memory_gives_smaller_batches_and_the_same_results(tiny, witness):
    edit_json(witness.folder / "config.json", tokens_that_fit=100)
    scorer = open_scorer(**witness.settings)
    assert_same_scores(scorer.score(MANY[:40]), plain_scores(tiny.make(), MANY[:40]))
    assert scorer.exact_runner.token_budget < 200


def test_a_wrong_packed_encoder_warns_and_steps_aside(tiny, new_node, monkeypatch):
    monkeypatch.setitem(projections.ACTIVATIONS, "gelu", torch.relu_)
    scorer = open_scorer(tiny.make())
    assert scorer.plan.backend == "padded"
    assert "differs from the plain model" in scorer.plan.warnings[0]
    assert_same_scores(scorer.score(singles(TEXTS)), plain_scores(tiny.make(), singles(TEXTS)))
    with pytest.raises(UsageError, match="differs from the plain model"):
        open_scorer(tiny.make(), backend="packed")


@pytest.mark.parametrize(
    ("error", "later_backend"),
    [
        (OSError(28, "No space left on device"), "packed"),
        (RuntimeError("could not create a primitive"), "packed"),
        (AttributeError("the model has no such layer"), "padded"),
    ],
)
def test_node_keeps_only_a_failure_that_will_last(tiny, new_node, monkeypatch, error, later_backend):
    def fail(*arguments):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr("sparkhf.engine.forward.packed_weights.packed_weights", fail)
        first = open_scorer(tiny.make())
    assert (first.plan.backend, str(error) in first.plan.warnings[0]) == ("padded", True)
    assert open_scorer(tiny.make()).plan.backend == later_backend


def test_weights_that_the_model_has_no_place_for_get_a_warning(tiny, tmp_path):
    edit_json(tiny.copy(tmp_path / "model") / "config.json", num_hidden_layers=1)
    (warning,) = open_scorer(tmp_path / "model").plan.warnings
    assert "no place for 8 of the weights" in warning
    assert open_scorer(tiny.make(), task="feature-extraction").plan.warnings == []


def test_later_workers_on_a_node_do_not_build_the_plain_model(tiny, new_node, monkeypatch):
    first = open_scorer(tiny.make(), precision="int8")
    assert (first.plan.backend, first.plan.precision) == ("packed", "int8")
    monkeypatch.delattr("sparkhf.engine.model.load_weights")
    assert open_scorer(tiny.make(), precision="int8").score(MANY[:5]) == first.score(MANY[:5])


@given(st.integers(0, 1000), st.integers(1, 40), st.sampled_from([16, 300]))
def test_int8_layer_is_near_fp32_despite_an_outlier_channel_and_saturating_values(seed, tokens, width):
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(24, width, generator=generator)
    bias = torch.randn(24, generator=generator)
    weight[0] = 1
    weight[1] = -1
    weight[2] = 0
    x = torch.randn(tokens + 2, width, generator=generator)
    x[0] = 0
    x[1] = 2
    x[1, 0] = -2
    usual = x.norm(dim=1, keepdim=True) + 1e-3
    peak = torch.full((width,), 3.0)
    if width > 128:
        x[:, 7] = 500
        peak[7] = 500
    got = Int8Linear(weight, bias, torch.stack([peak, torch.zeros(width)]))(x)
    assert ((got - torch.nn.functional.linear(x, weight, bias)).abs() / usual).max() < 0.2


def test_measured_precisions_come_quickest_first():
    gains = measure_speedups()
    assert "bf16" in gains
    assert list(gains.values()) == sorted(gains.values(), reverse=True)


@pytest.mark.parametrize("precision", ["int8", "bf16", "fp16"])
@pytest.mark.parametrize("architecture", ["bert", "albert", "gpt2"])
def test_a_named_precision_is_used_and_stays_near(tiny, architecture, precision):
    scorer = open_scorer(tiny.make(architecture), precision=precision)
    counts = Counter()
    results = scorer.score(MANY[:30], counts)
    expected = plain_scores(tiny.make(architecture), MANY[:30])
    errors = [abs(got["scores"]["LABEL_0"] - scores["LABEL_0"]) for got, scores in zip(results, expected, strict=True)]
    assert (scorer.plan.precision, counts["rescored"]) == (precision, 0)
    assert 1e-5 < np.mean(errors) < 0.03


@pytest.fixture
def calibration_in_known_words(monkeypatch):
    """Calibrates on other sentences of the tiny models' few words, as a real model is calibrated in its own language.

    A tiny tokenizer spells English out letter by letter, and int8's error on such rows is far under its error on words.
    """
    chance = random.Random(1)
    sentences = [" ".join(chance.choices(WORDS, k=chance.randint(1, 30))) for _ in calibration.SENTENCES]
    monkeypatch.setattr(calibration, "SENTENCES", sentences)


def decisions(results):
    return [(result["label"], set(result.get("labels", []))) for result in results]


@pytest.mark.parametrize("problem_type", [None, "multi_label_classification"])
@pytest.mark.usefixtures("calibration_in_known_words")
def test_fast_keeps_the_labels_that_int8_alone_loses(tiny, hardware, problem_type):
    hardware(int8=2.0, bf16=1.5)
    folder = tiny.make(problem_type=problem_type, num_labels=6)
    counts = Counter()
    fast = open_scorer(folder, precision="fast")
    exact = decisions(open_scorer(folder).score(MANY))
    assert fast.plan.precision == "int8"
    assert decisions(fast.score(MANY, counts)) == exact
    assert decisions(open_scorer(folder, precision="int8").score(MANY)) != exact
    assert 0 < counts["rescored"] < counts["scored"]


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.usefixtures("calibration_in_known_words")
def test_zero_shot_keeps_its_labels_and_scores_only_the_contenders_again(tiny, hardware, monkeypatch, multi_label):
    hardware(int8=2.0)
    folder = tiny.make(id2label=NLI)
    how = {"labels": WORDS[:16], "multi_label": multi_label, "hypothesis_template": "it is {} ."}
    fast = open_scorer(folder, precision="fast", **how)
    rescored_pairs = []
    start = fast.exact_runner.start
    monkeypatch.setattr(fast.exact_runner, "start", lambda pairs: rescored_pairs.extend(pairs) or start(pairs))
    counts = Counter()

    exact = decisions(open_scorer(folder, **how).score(MANY[:200]))
    assert decisions(fast.score(MANY[:200], counts)) == exact
    assert decisions(open_scorer(folder, precision="int8", **how).score(MANY[:200])) != exact
    assert counts["rescored"] < len(rescored_pairs) < 0.75 * 16 * counts["rescored"]


def test_what_counts_as_close_follows_the_models_own_error(tiny, tmp_path, hardware):
    hardware(int8=2.0)
    loud = tiny.copy(tmp_path / "loud")
    model = AutoModelForSequenceClassification.from_pretrained(tiny.make())
    model.classifier.weight.data *= 8
    model.save_pretrained(loud)
    margins = [open_scorer(folder, precision="fast").plan.close_margin for folder in (tiny.make(), loud)]
    assert margins[1] == pytest.approx(8 * margins[0], rel=0.01)
    assert margins[0] > 0


@pytest.mark.parametrize(
    ("gains", "chosen"), [({"bf16": 5.0, "int8": 2.0}, "bf16"), ({"int8": 1.05, "bf16": 0.1}, "fp32")]
)
def test_fast_takes_what_is_quickest_on_the_hardware(tiny, hardware, gains, chosen):
    hardware(**gains)
    assert open_scorer(tiny.make(), precision="fast").plan.precision == chosen


def test_node_that_was_busy_when_it_timed_int8_takes_it_later(tiny, hardware):
    hardware(int8=0.9)
    assert open_scorer(tiny.make(), precision="fast").plan.precision == "fp32"
    hardware(int8=2.0)
    assert open_scorer(tiny.make(), precision="fast").plan.precision == "int8"


def test_fast_passes_over_a_precision_that_harms_the_model(tiny, hardware):
    hardware(int8=3.0, fp16=2.0)
    touchy = tiny.make("bert", "AutoModel", initializer_range=1.0, num_hidden_layers=3)
    chosen = open_scorer(touchy, precision="fast", pooling="cls").plan
    assert chosen.precision == "fp16"
    assert "does not use int8" in chosen.warnings[0]


def test_precision_that_the_hardware_lacks_is_an_error(tiny, hardware):
    hardware(bf16=0.1)
    with pytest.raises(UsageError, match="cannot run int8"):
        open_scorer(tiny.make(), precision="int8")


def test_rows_that_overflow_fp16_are_scored_again(tiny, tmp_path):
    folder = tiny.copy(tmp_path / "model")
    model = AutoModelForSequenceClassification.from_pretrained(tiny.make())
    model.bert.encoder.layer[0].intermediate.dense.bias.data[0] = 1e5
    model.save_pretrained(folder)
    assert_same_scores(open_scorer(folder, precision="fp16").score(MANY[:5]), plain_scores(folder, MANY[:5]))


@pytest.mark.parametrize("prepacks", [False, True])
@pytest.mark.parametrize("rows", [0, 1, 37])
def test_onednn_gives_torchs_own_product(monkeypatch, prepacks, rows):
    monkeypatch.setattr("sparkhf.engine.forward.linear.onednn_is_faster", lambda: True)
    layer = torch.nn.Linear(24, 40).requires_grad_(False)
    x = torch.randn(rows, 48)[:, ::2]
    torch.testing.assert_close(TorchLinears("fp32", {}, prepacks)("", layer.weight, layer.bias)(x), layer(x))


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_large_model_is_exact_on_every_version_of_transformers(tiny, tmp_path, monkeypatch, architecture):
    folder = stored_in_bf16(tiny, tmp_path, architecture)
    expected = embeddings(open_scorer(folder, task="feature-extraction").score(singles(PROMPTS)))
    monkeypatch.setattr(single_copy, "MIN_PARAMETERS", 0)
    found = embeddings(open_scorer(folder, task="feature-extraction").score(singles(PROMPTS)))
    np.testing.assert_allclose(found, expected, atol=2e-5)


def test_logits_processors_are_built_on_every_version_of_transformers(tiny):
    folder = writer(tiny, "llama")
    how = {**GREEDY, "suppress_tokens": list(range(5, 25)), "forced_eos_token_id": 3, "min_new_tokens": 2}
    assert_as_alone(open_scorer(folder, generation=how).score(singles(PROMPTS[:4])), folder, PROMPTS[:4], **how)
