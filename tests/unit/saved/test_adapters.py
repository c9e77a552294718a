"""An adapter is merged wherever transformers would load it, and never leaves a model half random."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, pipeline

from sparkhf import UsageError
from tests.helpers.reference import assert_same_scores, open_scorer, plain_scores, singles, spec_of
from tests.helpers.tiny import TEXTS, make_tokenizer

ROWS = singles(TEXTS)


def adapted(base, task_type="SEQ_CLS", **config):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(base, **config)
    return get_peft_model(model, LoraConfig(task_type=task_type, init_lora_weights=False)).eval()


def expected_scores(model):
    return plain_scores(pipeline("text-classification", model.merge_and_unload(), tokenizer=make_tokenizer()), ROWS)


def test_adapter_beside_whole_weights_is_applied(tiny, tmp_path):
    folder = tiny.copy(tmp_path / "model")
    (model := adapted(folder)).save_pretrained(folder)
    expected = expected_scores(model)
    assert expected != plain_scores(tiny.make(), ROWS)
    assert_same_scores(open_scorer(folder).score(ROWS), expected)


def test_labels_that_were_saved_beside_a_pickled_adapter_hold(tiny, tmp_path):
    model = adapted(tiny.make("bert", "AutoModel"), id2label={0: "no", 1: "yes"})
    model.save_pretrained(tmp_path, safe_serialization=False)
    model.config.save_pretrained(tmp_path)
    assert_same_scores(open_scorer(tmp_path).score(ROWS), expected_scores(model))


def test_adapter_without_its_head_or_for_other_layers_is_refused(tiny, tmp_path):
    adapted(tiny.make("bert", "AutoModel"), task_type=None).save_pretrained(tmp_path / "headless")
    with pytest.raises(UsageError, match=r"neither has the weight classifier\.bias"):
        spec_of(tmp_path / "headless")
    adapted(tiny.make()).save_pretrained(tmp_path / "renamed")
    file = tmp_path / "renamed/adapter_model.safetensors"
    save_file({name.replace(".bert.", ".other."): weight for name, weight in load_file(file).items()}, file)
    with pytest.raises(UsageError, match="has no place for its weight"):
        spec_of(tmp_path / "renamed")
