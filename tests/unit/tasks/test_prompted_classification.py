"""zero-shot-classification with a language model, against plain transformers on each spelling of each label."""

import shutil

import pytest
import torch

from sparkhf.engine.generation.kv_cache import KVCache
from sparkhf.errors import UsageError
from sparkhf.tasks.label_prompt import texts_around
from tests.helpers.generating import PROMPTS, chatter, loaded, writer
from tests.helpers.reference import open_scorer, plain_label_scores, singles
from tests.helpers.tiny import edit_json

LABELS = {"good film": "a good one", "good": None, "good dull film": None, "bad": "no good", "dull": None}


def roomy(tiny, folder, architecture):
    """Returns a tiny model with room for the prompt, which its tokenizer spells letter by letter."""
    if architecture == "chat":
        chatter(tiny, folder)
    else:
        shutil.copytree(writer(tiny, architecture), folder)
    edit_json(folder / "tokenizer_config.json", model_max_length=512)
    edit_json(folder / "config.json", max_position_embeddings=512)
    return folder


@pytest.mark.parametrize(("architecture", "backend"), [("chat", "packed"), ("t5", "packed"), ("gpt_neox", "padded")])
def test_scores_are_the_probabilities_with_which_the_model_writes_each_label(tiny, tmp_path, architecture, backend):
    folder = roomy(tiny, tmp_path / "model", architecture)
    scorer = open_scorer(folder, labels=LABELS)
    scorer.runner.max_slots = 3
    results = scorer.score(singles(PROMPTS[:7]))
    assert (scorer.task.name, scorer.plan.backend, scorer.plan.warnings) == ("zero-shot-classification", backend, [])
    before, after = texts_around(list(LABELS), {label: text for label, text in LABELS.items() if text})
    assert "- bad: no good\n- dull\n" in before
    after += "\nLabel:" * (architecture == "gpt_neox")
    with torch.no_grad():
        expected = [plain_label_scores(*loaded(str(folder)), before + text + after, LABELS) for text in PROMPTS[:7]]
    for result, scores in zip(results, expected, strict=True):
        assert result["scores"] == pytest.approx(scores, abs=2e-4) and not result["truncated"]
        assert result["label"] == max(scores, key=scores.get) and result["score"] == result["scores"][result["label"]]


def test_each_prompt_is_read_once_and_distinct_labels_take_one_step(tiny, tmp_path, monkeypatch):
    scorer = open_scorer(roomy(tiny, tmp_path / "model", "chat"), labels=["good", "bad", "dull"])
    calls = []
    for name in ("prefill", "decode_step"):
        method = getattr(KVCache, name)
        monkeypatch.setattr(KVCache, name, lambda *given, do=method: calls.append(len(given[-1])) or do(*given))
    *_, long_result = scorer.score(singles([*PROMPTS, "film " * 1000]))
    # The shared prefix is the one prompt more.
    assert sum(calls) == 2 * (len(PROMPTS) + 1) + 1 and long_result["truncated"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": ["good"]}, "two or more"),
        ({"labels": ["\u4e2d", "\u6587"]}, "the same tokens"),
        ({"labels": ["good", "bad"], "hypothesis_template": "It is {}."}, "trained on entailment"),
        ({"labels": ["good", "bad"], "generation": {"do_sample": True}}, "generates nothing"),
        ({"labels": ["good", "bad"], "backend": "ctranslate2"}, "no probabilities"),
    ],
)
def test_option_that_a_language_model_cannot_follow_is_refused(tiny, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        open_scorer(roomy(tiny, tmp_path / "model", "chat"), **options)
