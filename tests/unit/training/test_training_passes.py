"""Micro-batches, and quantization-aware training."""

import math

import numpy as np
import pytest
import torch

from sparkhf import UsageError
from sparkhf.compat import INT8_STATISTICS
from sparkhf.engine import calibration
from sparkhf.engine.generation.base import CHECKED_TOKENS
from sparkhf.settings.training import LoopSettings
from sparkhf.tasks.base import Encoded
from sparkhf.training import deepspeed_config
from sparkhf.training.learner import Learner
from sparkhf.training.packed import PackedTrainingPass
from sparkhf.training.quantization_aware import check_quantizable
from sparkhf.training.spec import StartingModel
from tests.helpers.generating import writer
from tests.helpers.rank_work import fit_until
from tests.helpers.reference import open_scorer, plain_scores, singles
from tests.helpers.tiny import BERT_FAMILY
from tests.helpers.training import (
    alone,
    assert_same_weights,
    base_model,
    best_weights,
    curve,
    elsewhere,
    examples,
    make_training_spec,
    single_process_group,
)

# Wide enough to have outlier channels.
WIDE = {"hidden_size": 128, "num_hidden_layers": 3, "initializer_range": 0.1}


def learner_of(folder, task="text-classification", **how):
    return Learner(StartingModel(folder, task, False), LoopSettings(dropout=0), torch.device("cpu"), **how)


@pytest.mark.parametrize("architecture", BERT_FAMILY)
def test_bert_family_trains_packed(tiny, architecture):
    assert isinstance(learner_of(tiny.make(architecture)).forward_pass, PackedTrainingPass)


def test_a_literal_end_token_is_refused_only_where_a_batch_must_be_one_pass(tiny):
    folder = tiny.make("t5", eos_token_id=3, decoder_start_token_id=1)
    plain = Encoded([2, 7, 8, 3], None)
    marked = Encoded([2, 7, 3, 8, 3], None)
    assert len(learner_of(folder)([plain, marked])) == 2
    sliced = learner_of(folder, may_split=False)
    assert len(sliced([plain, plain])) == 2
    with pytest.raises(UsageError, match="EOS token"):
        sliced([plain, marked])


@pytest.mark.parametrize("architecture", ["albert", "gpt2", "t5"])
def test_other_models_run_micro_batches_with_the_gradients_of_one(tiny, architecture):
    if architecture == "albert":
        learner = learner_of(tiny.make("albert", initializer_range=0.1))
    else:
        learner = learner_of(writer(tiny, architecture, initializer_factor=1.0), "text-generation")
    type_ids = [[0] * (n - 2) + [1, 1] for n in (44, 40, 9, 8, 7, 7, 6, 5)]
    model_inputs = [Encoded([5 + (at * len(types)) % 60 for at in range(len(types))], types) for types in type_ids]
    passes = []
    results = []
    learner.model.register_forward_hook(lambda *_: passes.append(learner.pass_overhead_tokens))
    for learner.pass_overhead_tokens in (96, math.inf):
        learner.zero_grad()
        (loss := learner(model_inputs).square().mean().sqrt()).backward()
        results.append(torch.cat([w.grad.flatten() for w in learner.parameters() if w.grad is not None]) / loss.item())
    assert passes == [96, 96, math.inf]
    assert (results[0] - results[1]).abs().max() < 1e-5


def qat_learner(tmp_path, folder, task, model_inputs_of):
    """Returns a learner with quantization-aware training turned on, after saving its model to `tmp_path`."""
    learner = learner_of(folder, task)
    learner.enable_quantization_aware_training(model_inputs_of(learner.task), at_once=8)
    learner.save(tmp_path, learner.model.state_dict())
    learner.starting_model.copy_supporting_files(tmp_path)
    return learner


def assert_quantized_alike(simulated, engine, exact):
    """Asserts that the simulated int8 outputs are far nearer to the engine's than the exact outputs are.

    An activation on the border between two quantized values may get either, so they are not equal.
    """
    assert np.median(np.abs(simulated - engine)) < np.median(np.abs(exact - engine)) / 3


@pytest.mark.parametrize(
    ("architecture", "head", "task"),
    [
        ("bert", "SequenceClassification", "text-classification"),
        ("distilbert", "TokenClassification", "token-classification"),
        ("gpt2", "SequenceClassification", "text-classification"),
        ("vit", "ImageClassification", "image-classification"),
    ],
)
@torch.no_grad()
def test_simulated_quantization_is_the_engines(tiny, tmp_path, architecture, head, task):
    # The kernels approximate GELU, and attention for heads of 32 channels or more. Either would move many activations
    # across the border between two quantized values, which hides whether the quantization itself is the same.
    exact_in_kernels = {"hidden_act": "relu", "activation": "relu", "num_attention_heads": 8}
    folder = tiny.make(architecture, f"AutoModelFor{head}", **WIDE, **exact_in_kernels)
    # Observed on other rows than the engine's calibration rows.
    learner = qat_learner(tmp_path, folder, task, calibration.ambiguous_inputs)
    rows = calibration.typical_inputs(learner.task)
    engine, exact = (open_scorer(tmp_path, precision=how).runner(rows) for how in ("int8", "exact"))
    assert_quantized_alike(learner(rows).numpy(), engine, exact)


@torch.no_grad()
def test_gpt2_generates_through_the_quantization_that_it_learned(tiny, tmp_path):
    def taught(prompts):
        wanted = [(prompt.ids * CHECKED_TOKENS)[prompt.size // 2 :][:CHECKED_TOKENS] for prompt in prompts]
        return [Encoded(p.ids + own, [0] * p.size + [1] * len(own)) for p, own in zip(prompts, wanted, strict=True)]

    def short(prompts):
        return [prompt for prompt in prompts if prompt.max_new_tokens >= CHECKED_TOKENS]

    folder = writer(tiny, "gpt2", **WIDE, n_positions=200)
    learner = qat_learner(
        tmp_path, folder, "text-generation", lambda task: taught(short(calibration.ambiguous_inputs(task)))
    )
    prompts = short(calibration.typical_inputs(learner.task))
    engine = open_scorer(tmp_path, precision="int8")
    exact = open_scorer(tmp_path, backend="packed")
    assert engine.plan.backend == "packed"
    losses = (-scorer.runner(prompts).sum(axis=1) for scorer in (engine, exact))
    assert_quantized_alike(learner(taught(prompts))[:, 0].numpy(), *losses)


def test_qat_learns_resumes_and_scores_in_int8_as_in_validation(tiny, tmp_path):
    spec = alone(
        make_training_spec(tmp_path / "whole", base_model(tiny), rows=64, epochs=3, qat=True, checkpoint_steps=3)
    )
    state = spec.run.state()
    (texts, labels) = zip(*examples(11, seed=1), strict=True)
    assert sum(curve(spec, "loss")[-8:]) < sum(curve(spec, "loss")[:8])
    spec.model.copy_supporting_files(folder := spec.run.path / state.best)
    int8_scores = [result["scores"] for result in open_scorer(folder, precision="int8").score(singles(texts))]
    int8, plain = (
        -np.log([own[label] for own, label in zip(scores, labels, strict=True)]).mean()
        for scores in (int8_scores, plain_scores(folder, singles(texts)))
    )
    validated = state.epochs[state.best_epoch - 1]["loss"]
    assert abs(int8 - validated) < abs(plain - validated) / 5 and plain == pytest.approx(validated, abs=0.02)

    fit_until(broken := elsewhere(spec, tmp_path / "broken"), single_process_group(), 11)
    assert_same_weights(best_weights(alone(broken)), best_weights(spec), within=0)
    again = alone(make_training_spec(tmp_path / "again", folder, epochs=1))
    again.model.copy_supporting_files(later := again.run.path / again.run.state().best)
    assert (folder / INT8_STATISTICS).exists() and not (later / INT8_STATISTICS).exists()


def test_what_cannot_be_compressed_or_quantized_is_refused_with_the_reason(tiny):
    zero3 = deepspeed_config.read_config("zero3")
    with pytest.raises(UsageError, match="exchanges the gradients itself"):
        deepspeed_config.merge_into_settings(zero3, LoopSettings(gcq=True), 2)
    with pytest.raises(UsageError, match="ZeRO-3 holds one at a time"):
        deepspeed_config.merge_into_settings(zero3, LoopSettings(qat=True), 2)
    with pytest.raises(UsageError, match="this one is albert"):
        check_quantizable(learner_of(tiny.make("albert")).model.config)
