"""Text embeddings, on tiny models against sentence-transformers."""

import json

import pytest
import torch
from sentence_transformers import SentenceTransformer, models

from sparkhf import UsageError
from tests.helpers.reference import open_scorer
from tests.helpers.saved.sentence import assert_equal_embeddings, sentence_model
from tests.helpers.tiny import BERT_FAMILY, TEXTS, edit_json

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.mark.parametrize("pooling", ["mean", "cls"])
@pytest.mark.parametrize("architecture", [*BERT_FAMILY, "mpnet", "deberta-v2", "modernbert"])
def test_embeddings_equal_sentence_transformers(tiny, tmp_path, architecture, pooling):
    scorer = assert_equal_embeddings(sentence_model(tiny, tmp_path, pooling, architecture=architecture))
    assert scorer.plan.backend == "packed"


@pytest.mark.parametrize("pooling", ["mean", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_with_a_default_prompt(tiny, tmp_path, pooling, include_prompt):
    prompts = {"prompts": {"query": "this is a "}, "default_prompt_name": "query"}
    assert_equal_embeddings(sentence_model(tiny, tmp_path, pooling, include_prompt=include_prompt, **prompts))


def test_dense_and_normalize_steps_and_shortened_embeddings(tiny, tmp_path):
    torch.manual_seed(0)
    after = [models.Dense(32, 12), models.Normalize()]
    assert_equal_embeddings(sentence_model(tiny, tmp_path, after=after, truncate_dim=8))


def test_files_in_the_older_layout(tiny, tmp_path):
    folder = sentence_model(tiny, tmp_path)
    flags = {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(flags))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 9, "do_lower_case": True}))
    assert assert_equal_embeddings(folder).task.max_length == 9


@pytest.mark.parametrize(
    ("architecture", "auto_class"),
    [
        ("bert", "AutoModelForMaskedLM"),
        ("distilbert", "AutoModelForSequenceClassification"),
        ("llama", "AutoModelForCausalLM"),
        ("t5", "AutoModelForTextEncoding"),
    ],
)
def test_plain_models_are_pooled_as_sentence_transformers_pools_them(tiny, architecture, auto_class):
    assert_equal_embeddings(tiny.make(architecture, auto_class), task="feature-extraction")


def test_options_beat_the_models_files(tiny, tmp_path):
    plain = SentenceTransformer(str(sentence_model(tiny, tmp_path / "cls", "cls")))
    expected = plain.encode(TEXTS, prompt="the plot : ", normalize_embeddings=True)
    folder = sentence_model(tiny, tmp_path / "mean")
    assert_equal_embeddings(folder, expected, pooling="cls", prefix="the plot : ", normalize=True)
    folder = sentence_model(tiny, tmp_path / "unit", "cls", [models.Normalize()])
    assert_equal_embeddings(folder, plain.encode(TEXTS), normalize=False)


def test_a_step_that_cannot_be_run_is_refused_and_not_skipped(tiny, tmp_path):
    with pytest.raises(UsageError, match="CNN step"):
        open_scorer(sentence_model(tiny, tmp_path, after=[models.CNN(32)]))


def test_model_of_no_stated_class_needs_its_task_named(tiny, tmp_path):
    folder = tiny.copy(tmp_path / "model", "bert", "AutoModel")
    edit_json(folder / "config.json", architectures=None)
    with pytest.raises(UsageError, match='Set "task"'):
        open_scorer(folder)
    with pytest.raises(UsageError, match=r"lack 2 of the weights .* classifier"):
        open_scorer(folder, task="text-classification")
