"""All that sentence-transformers saves with a CrossEncoder is followed, or refused by name."""

import numpy as np
import pytest
import torch
from peft import LoraConfig
from sentence_transformers import CrossEncoder
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules

from sparkhf import UsageError
from tests.helpers.reference import open_scorer, spec_of
from tests.helpers.saved.sentence import (
    FLAT_TEMPLATE,
    PAIRS,
    PROMPTS,
    STRUCTURED_TEMPLATE,
    assert_equal_scores,
    save,
    with_template,
)
from tests.helpers.saved.tokenizers import save_with, tokenizer_of
from tests.helpers.tiny import VOCABULARY

USER_ONLY_TEMPLATE = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %} a"


def open_cross_encoder(tiny, folder, kind, **arguments):
    """Returns a tiny CrossEncoder whose score comes from a head, from a language model, or from further modules."""
    torch.manual_seed(0)
    if kind == "encoder":
        return CrossEncoder(str(tiny.make(num_labels=1)), **arguments)
    if kind == "decoder with a head":
        return CrossEncoder(
            str(with_template(tiny, folder, "AutoModelForSequenceClassification", num_labels=1)), **arguments
        )
    if kind == "pooled":
        score = modules.Dense(32, 1, activation_function=None, module_output_name="scores")
        chain = [
            modules.Transformer(str(tiny.make("bert", "AutoModel"))),
            modules.Pooling(32),
            modules.LayerNorm(32),
            score,
        ]
    else:
        template = STRUCTURED_TEMPLATE if kind == "structured language model" else FLAT_TEMPLATE
        plain = with_template(tiny, folder, "AutoModelForCausalLM", template)
        false_token_id = VOCABULARY.index("bad") if kind == "language model" else None
        score = LogitScore(VOCABULARY.index("good"), false_token_id)
        chain = [modules.Transformer(str(plain), transformer_task="text-generation"), score]
    return CrossEncoder(modules=chain, **arguments)


@pytest.mark.parametrize(
    "kind", ["encoder", "decoder with a head", "pooled", "language model", "structured language model"]
)
@pytest.mark.parametrize(
    ("saved", "options"),
    [
        ({}, {}),
        ({"default_prompt_name": "query", "activation_fn": torch.nn.Identity()}, {}),
        ({"default_prompt_name": "query", "activation_fn": torch.nn.Softplus()}, {"prompt_name": "document"}),
    ],
    ids=["plain", "default prompt", "named prompt"],
)
def test_scores_equal_cross_encoders(tiny, tmp_path, kind, saved, options):
    folder = save(
        open_cross_encoder(tiny, tmp_path / "plain", kind, prompts=dict(PROMPTS), **saved), tmp_path / "saved"
    )
    assert assert_equal_scores(folder, options, **options).task.name == "text-ranking"
    was_right_before = kind == "encoder" and not saved
    assert bool(spec_of(folder, **options).corrections) != was_right_before


def test_plain_language_model_is_asked_for_yes_or_no(tiny, tmp_path):
    tokenizer = tokenizer_of("wordpiece", ["yes", "no", "good", "bad", "?"])
    tokenizer.chat_template = FLAT_TEMPLATE
    folder = save_with(tiny, tmp_path / "model", tokenizer, "llama", "AutoModelForCausalLM")
    assert_equal_scores(folder, task="text-ranking")
    with pytest.raises(UsageError, match='"yes" and "no"'):
        spec_of(tiny.make("llama", "AutoModelForCausalLM"), task="text-ranking")
    tokenizer.chat_template = USER_ONLY_TEMPLATE
    tokenizer.save_pretrained(folder)
    with pytest.raises(UsageError, match='does not take messages of "query" and "document"'):
        spec_of(folder, task="text-ranking")


def test_classifier_whose_template_has_no_place_for_pairs_reads_them_plainly(tiny, tmp_path):
    arguments = ("AutoModelForSequenceClassification",)
    folder = with_template(tiny, tmp_path / "model", *arguments, USER_ONLY_TEMPLATE, num_labels=1)
    plain = open_scorer(tiny.make("llama", *arguments, num_labels=1), task="text-ranking")
    assert open_scorer(folder, task="text-ranking").score(PAIRS) == plain.score(PAIRS)


def test_long_document_gets_the_score_of_its_best_window(tiny, tmp_path):
    model = open_cross_encoder(tiny, tmp_path / "plain", "language model")
    scorer = open_scorer(save(model, tmp_path / "saved"), long_text="window")
    (result,) = scorer.score([("was it", "good " * 25 + "bad " * 25)])
    expected = model.predict([("was it", "good " * 25), ("was it", "bad " * 25)], batch_size=1)
    assert (result["score"], result["truncated"]) == (pytest.approx(expected.max(), abs=1e-4), False)


def test_adapter_of_a_cross_encoder(tiny, tmp_path):
    model = open_cross_encoder(tiny, tmp_path, "encoder", prompts=dict(PROMPTS), default_prompt_name="query")
    model.add_adapter(LoraConfig(init_lora_weights=False))
    assert_equal_scores(save(model, tmp_path))


@pytest.mark.parametrize("activation", [None, torch.nn.Sigmoid()])
def test_cross_encoder_with_several_labels_keeps_its_prompt_and_activation(tiny, tmp_path, activation):
    model = CrossEncoder(str(tiny.make()), prompts=dict(PROMPTS), default_prompt_name="query", activation_fn=activation)
    scorer = open_scorer(save(model, tmp_path))
    found = [[result["scores"][label] for label in scorer.task.labels] for result in scorer.score(PAIRS)]
    np.testing.assert_allclose(found, model.predict(PAIRS, apply_softmax=activation is None), atol=1e-4)
