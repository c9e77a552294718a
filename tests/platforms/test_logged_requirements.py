"""Each flavor that training logs loads and answers in a new environment that has only the model's own requirements."""

import io
import json
import shutil
import sys
from pathlib import Path

import pytest
import sentencepiece
import transformers

import sparkhf
from tests.helpers.generating import writer
from tests.helpers.images import CLASSIFIER
from tests.helpers.media import COLOURS, make_image, saved
from tests.helpers.reference import open_scorer, singles
from tests.helpers.spark.commands import BIN, install, run
from tests.helpers.tiny import WORDS, edit_json
from tests.helpers.training import examples

pytestmark = pytest.mark.usefixtures("rank_in_this_process")
TEXTS = ["the film is good", "a dull plot"]
PREDICT = """
import importlib.util, json, sys
import mlflow, pandas

assert not importlib.util.find_spec("sparkhf")
folder, cells, model_config = json.loads(sys.argv[1])
model = mlflow.pyfunc.load_model(folder, model_config=model_config)
(name,) = model.metadata.get_input_schema().input_names()
column = [bytes.fromhex(cell) for cell in cells] if name == "image" else cells
print(model.predict(pandas.DataFrame({name: column}) if isinstance(name, str) else column).to_json(orient="records"))
"""
OWN_CODE = """
import sacrebleu
import transformers


class OwnConfig(transformers.{family}Config):
    model_type = "own"


class Own{head}(transformers.{family}{head}):
    config_class = OwnConfig
    metric = sacrebleu.BLEU
"""


def with_own_code(folder, family, head, auto_class):
    """Turns the model in a folder into one with remote code, which imports a package that nothing else needs."""
    (folder / "own.py").write_text(OWN_CODE.format(family=family, head=head))
    auto_map = {"AutoConfig": "own.OwnConfig", auto_class: f"own.Own{head}"}
    edit_json(folder / "config.json", model_type="own", architectures=[f"Own{head}"], auto_map=auto_map)
    return folder


@pytest.fixture
def serve_alone(mlflow, tmp_path):
    """Returns a function that builds an environment for a logged model, and a function that predicts in that one."""

    def build(uri):
        folder = Path(mlflow.artifacts.download_artifacts(uri, dst_path=str(tmp_path / "logged")))
        run([BIN / "uv", "venv", "--python", sys.executable, tmp_path / "env"], tmp_path)
        python = tmp_path / "env/bin/python"
        install(python, "--requirement", folder / "requirements.txt")

        def predict(cells, model_config=None, expect=0):
            command = [python, "-I", "-c", PREDICT, json.dumps([str(folder), cells, model_config])]
            finished = run(command, tmp_path, expect, HF_HUB_OFFLINE="1")
            return finished.stderr if expect else json.loads(finished.stdout.splitlines()[-1])

        return predict

    yield build
    shutil.rmtree(tmp_path / "env", ignore_errors=True)


def train(spark, tmp_path, model, rows, schema="text string, label string", **settings):
    table = spark.createDataFrame(rows, schema)
    return sparkhf.train(
        model, input=table, validation=table, epochs=1, work_dir=tmp_path / "work", **settings
    ).model_uri


@pytest.mark.parametrize("has_own_code", [False, True])
def test_classifier_in_the_transformers_flavor(spark, tiny, tmp_path, serve_alone, has_own_code):
    folder = tiny.copy(tmp_path / "model")
    if has_own_code:
        with_own_code(folder, "Bert", "ForSequenceClassification", "AutoModelForSequenceClassification")
    uri = train(spark, tmp_path, folder, examples(20), trust_remote_code=has_own_code)
    expected = open_scorer(uri, trust_remote_code=has_own_code).score(singles(TEXTS))
    served = serve_alone(uri)(TEXTS)
    assert [row["score"] for row in served] == pytest.approx([result["score"] for result in expected], abs=1e-4)


def test_translator_whose_tokenizer_needs_sentencepiece(spark, tiny, tmp_path, serve_alone):
    options = {
        "model_writer": (file := io.BytesIO()),
        "model_type": "char",
        "minloglevel": 2,
        "hard_vocab_limit": False,
    }
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(WORDS), vocab_size=30, **options)
    (tmp_path / "spm").write_bytes(file.getvalue())
    pieces = ["<unk>", "<pad>", "▁", "</s>", *"abcdefghijklmnopqrstuvwxyz"]
    (tmp_path / "vocabulary").write_text(json.dumps({piece: index for index, piece in enumerate(pieces)}))
    folder = Path(
        shutil.copytree(
            writer(tiny, "marian", vocab_size=30, decoder_vocab_size=30),
            tmp_path / "model",
            ignore=shutil.ignore_patterns("token*"),
        )
    )
    transformers.MarianTokenizer(*(str(tmp_path / name) for name in ("spm", "spm", "vocabulary"))).save_pretrained(
        folder
    )
    settings = {"task": "translation", "label": "label", "generation": {"max_new_tokens": 5}}
    uri = train(spark, tmp_path, folder, examples(20), **settings)
    assert [row["text"] for row in serve_alone(uri)(TEXTS)] == [
        result["text"] for result in open_scorer(uri).score(singles(TEXTS))
    ]


def test_pyfunc_runs_a_models_own_code_unless_the_user_forbids_it(spark, tiny, tmp_path, serve_alone):
    folder = Path(shutil.copytree(writer(tiny, "llama"), tmp_path / "model"))
    with_own_code(folder, "Llama", "ForCausalLM", "AutoModelForCausalLM")
    settings = {"task": "text-generation", "label": "label", "generation": {"max_new_tokens": 5}}
    uri = train(spark, tmp_path, folder, examples(20), trust_remote_code=True, **settings)
    expected = [result["text"] for result in open_scorer(uri, trust_remote_code=True).score(singles(TEXTS))]
    predict = serve_alone(uri)
    assert [row["text"] for row in predict(TEXTS)] == expected
    assert 'set "trust_remote_code"' in predict(TEXTS, {"trust_remote_code": False}, expect=1)


def test_image_classifier(spark, tiny, tmp_path, serve_alone):
    rows = [(saved(make_image(seed, colour=colour)), colour) for seed in range(4) for colour in COLOURS]
    uri = train(spark, tmp_path, tiny.make("vit", CLASSIFIER), rows, "image binary, label string")
    files = [file for file, _ in rows[:2]]
    served = serve_alone(uri)([file.hex() for file in files])
    expected = open_scorer(uri).score(singles(files))
    assert [row["score"] for row in served] == pytest.approx([result["score"] for result in expected], abs=1e-4)
