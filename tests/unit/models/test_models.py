"""Model references, and what is refused on the driver."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, BertForSequenceClassification, pipeline

from sparkhf import UsageError
from sparkhf.models import resolve_model
from sparkhf.settings.model import ModelSettings
from tests.helpers.reference import assert_same_scores, open_scorer, plain_scores, singles, spec_of
from tests.helpers.tiny import TEXTS, edit_json, make_tokenizer

ROWS = singles(TEXTS)


def test_pipeline_runs_with_its_weights_and_settings_as_they_are_in_memory(tiny):
    classify = pipeline("sentiment-analysis", str(tiny.make()), function_to_apply="none", max_length=6, truncation=True)
    classify.model.classifier.bias.data += torch.tensor([0.0, 9.0, 0.0])
    expected = plain_scores(classify, ROWS)
    assert expected[0]["LABEL_1"] > 1
    assert_same_scores(open_scorer(classify).score(ROWS), expected)


def test_pipeline_keeps_its_fingerprint_when_it_is_called(tiny):
    classify = pipeline("text-classification", str(tiny.make()))
    before = spec_of(classify)
    classify(["good", "the film"], truncation=True, padding=True, batch_size=2)
    assert spec_of(classify) == before


def test_pipeline_around_a_class_of_the_users_own_runs_as_it_is(tiny):
    class Mine(BertForSequenceClassification):
        pass

    classify = pipeline("text-classification", str(tiny.make()))
    classify.model = Mine(classify.model.config)
    assert spec_of(classify).task == "pipeline"


@pytest.mark.parametrize("layout", ["pickle", "shards", "half"])
def test_weights_in_any_layout_travel_as_safetensors(tiny, tmp_path, layout):
    folder = tiny.copy(tmp_path / "model")
    model = AutoModelForSequenceClassification.from_pretrained(tiny.make())
    (folder / "model.safetensors").unlink()
    if layout == "pickle":
        torch.save(load_file(tiny.make() / "model.safetensors"), folder / "pytorch_model.bin")
    elif layout == "shards":
        model.save_pretrained(folder, max_shard_size="20KB")
    else:
        model.half().save_pretrained(folder)
    (folder / "optimizer.pt").write_text("not needed")
    with resolve_model(ModelSettings(model=folder)) as resolved:
        assert {name.rpartition(".")[2] for name in resolved.files} == {"json", "safetensors"}
    expected = plain_scores(pipeline("text-classification", model.float(), tokenizer=make_tokenizer()), ROWS)
    assert_same_scores(open_scorer(folder).score(ROWS), expected)


def test_fingerprint_follows_what_changes_results_and_nothing_else(tiny, tmp_path):
    moved = tiny.copy(tmp_path / "moved")
    (moved / "README.md").write_text("A new model card")
    edit_json(moved / "config.json", transformers_version="9.9.9")
    original = spec_of(tiny.make()).fingerprint
    assert spec_of(moved, backend="padded").fingerprint == original
    changed = [spec_of(moved, top_k=1), spec_of(moved, max_length=9), spec_of(moved, precision="fast")]
    changed.append(spec_of(tiny.make(initializer_range=0.2)))
    assert len({original, *(spec.fingerprint for spec in changed)}) == 5


def test_tokenizer_can_come_from_elsewhere(tiny, tmp_path):
    bare = tiny.copy(tmp_path / "bare")
    for file in bare.glob("*token*"):
        file.unlink()
    with pytest.raises(UsageError, match='setting "tokenizer"'):
        spec_of(bare)
    for tokenizer in (tiny.make(), make_tokenizer()):
        assert_same_scores(open_scorer(bare, tokenizer=tokenizer).score(ROWS), plain_scores(tiny.make(), ROWS))


def test_remote_code_is_neither_run_nor_shipped_without_trust(tiny, witness):
    with pytest.raises(UsageError, match='set "trust_remote_code"'):
        spec_of(witness.folder)
    with resolve_model(ModelSettings(model=witness.folder)) as resolved:
        assert "witness_model.py" not in resolved.files
    before = (witness.folder / "config.json").read_bytes()
    assert_same_scores(open_scorer(**witness.settings).score(ROWS), plain_scores(tiny.make(), ROWS))
    assert (witness.folder / "config.json").read_bytes() == before


def test_remote_code_that_lives_in_another_repository_comes_along(tiny, witness, tmp_path):
    code = tmp_path / "code"
    code.mkdir()
    shutil.move(witness.folder / "witness_model.py", code)
    classes = json.loads((witness.folder / "config.json").read_text())["auto_map"]
    edit_json(witness.folder / "config.json", auto_map={auto: f"{code}--{name}" for auto, name in classes.items()})
    assert_same_scores(open_scorer(**witness.settings).score(ROWS), plain_scores(tiny.make(), ROWS))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json of .* is not valid JSON"),
        (lambda folder: (folder / "config.json").write_text("[]"), "config.json of .* is not valid JSON"),
        (lambda folder: edit_json(folder / "config.json", model_type="nonesuch"), "nonesuch"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no weights"),
        (
            lambda folder: (folder / "model.safetensors").write_text("version git-lfs"),
            "safetensors of .* cannot be read",
        ),
        (lambda folder: (folder / "modules.json").write_text('[{"path": "../x"}]'), "outside its folder"),
        (
            lambda folder: edit_json(folder / "config.json", position_embedding_type="relative_key"),
            "Install transformers 4",
        ),
        (lambda folder: edit_json(folder / "config.json", vocab_size=20), "do not belong together"),
        (lambda folder: edit_json(folder / "config.json", num_hidden_layers=3), "lack 16 of the weights"),
        (lambda folder: edit_json(folder / "config.json", intermediate_size=8), "do not fit its config"),
    ],
)
def test_damaged_model_is_refused_with_the_cause(tiny, tmp_path, damage, message):
    folder = tiny.copy(tmp_path / "model")
    damage(folder)
    with pytest.raises(UsageError, match=message):
        open_scorer(folder)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model": "./no/such/folder"}, 'no folder "./no/such/folder"'),
        ({"model": 7}, "not a int"),
        ({"task": "text-clasification"}, 'Did you mean "text-classification"'),
        ({"max_lenght": 9}, 'no setting "max_lenght". Did you mean "max_length"'),
        ({"batch_size": 32}, "sized by tokens"),
        ({"topk": 1}, 'Did you mean "top_k"'),
        ({"pooling": "cls"}, '"pooling" does not apply to text-classification'),
        ({"threshold": 0.3}, "only to two-label and multi-label"),
        ({"top_k": 0}, '"top_k" cannot be 0'),
        ({"precision": "quick"}, "'exact', 'fast'"),
        ({"max_length": 51}, "at most 50 tokens"),
        ({"max_length": 2}, "no room for text"),
        ({"revision": "main"}, "is a folder"),
        ({"token": ["hf_secret"]}, '"token" cannot be as given'),
    ],
)
def test_wrong_setting_is_refused_with_the_cause(tiny, values, message):
    with pytest.raises(UsageError, match=message):
        spec_of(**{"model": tiny.make(), **values})


def test_model_that_does_not_suit_the_task_or_backend_is_refused(tiny):
    with pytest.raises(UsageError, match="no trained head for text-classification"):
        spec_of(tiny.make("bert", "AutoModelForMaskedLM"), task="text-classification")
    with pytest.raises(UsageError, match="this one is albert"):
        spec_of(tiny.make("albert"), backend="packed")
