"""The script of each guide runs, on a tiny model. tests/real_models runs them on their own models."""

import re
import shutil

import pytest

from sparkhf.models.files import edit_json
from tests.helpers.examples import SCRIPTS, run_example
from tests.helpers.generating import writer
from tests.helpers.reference import ROOT
from tests.helpers.text_tasks import tagger

pytestmark = pytest.mark.examples

# What each script prints, whatever the model's weights.
EXPECTED = {
    "add_predictions": ["|  3|   NULL|", "|LABEL_"],
    "change_a_model": ["They agree on 100% of 80 rows, and on at least 95% of all."],
    "enrich_a_table": ["{'sentiment': 2, 'people': 2}", "|LABEL_"],
    "evaluate_and_promote": ["On 24 rows", "Version 1 was promoted: True."],
    "fine_tune": ["models:/spam/1 {'loss'", "You have won prize number 0!|"],
    "fine_tune_an_embedder": ["models:/search/", " has an MRR of "],
    "generate_text": ["|Invoice|"],
    "keep_a_table_scored": ["Scored 2 rows, read from the table.", "Scored 1 row, read from the change feed."],
    "label_cheaply": ["and the agreement is at least 9", "Audited ", "|    student|"],
    "monitor_a_job": ["|0      |2     |98    |", "|unchanged|"],
    "prepare_data": ["{'train': 16, 'validation': 4} ['ham', 'spam']"],
    "rare_label": ["the f1 is", "{'escalate': "],
    "run_an_llm": ["Scored 2 rows, with ", "I was charged twice.|"],
    "run_on_a_cluster": ["2 inputs to score", "Scored 2 inputs on the"],
    "score_files": ["praise.txt   |LABEL_", "complaint.txt|LABEL_"],
    "search_documents": ["|How long is my vacation?|1   |"],
    "search_hyperparameters": ["{'learning_rate': 1e-06} ", "{'learning_rate': 0.0001} ", "The best trial had"],
    "tutorial": ["first run scored 2 of 3", "second run scored 1 of 4", "models:/topics/1 has", "not arrived.|"],
    "use_gpus": ["with the backend packed"],
    "use_spark_ml": ["|A wonderful film.|LABEL_"],
}


def test_no_two_examples_register_under_one_name():
    """A reader runs them in any order against one registry, and so do these tests."""
    sources = [(ROOT / "examples" / f"{name}.py").read_text() for name in SCRIPTS]
    registered = [name for source in sources for name in set(re.findall(r'register\W+([\w-]+)"', source))]
    assert "topics" in registered
    assert sorted(registered) == sorted(set(registered))


@pytest.mark.parametrize("name", SCRIPTS)
def test_example_runs(name, spark, mlflow, tiny, rank_in_this_process, tmp_path, monkeypatch, capsys):
    if name == "search_hyperparameters":  # Trials run side by side, so each needs a process of its own.
        monkeypatch.undo()
    model = tiny.make()
    if name in ("generate_text", "run_an_llm"):  # The tiny tokenizer spells the script's template letter by letter.
        model = shutil.copytree(writer(tiny, "llama"), tmp_path / "writer")
        edit_json(model / "tokenizer_config.json", model_max_length=512)
    if name == "label_cheaply":
        model = tiny.make(id2label=dict(enumerate(["contradiction", "neutral", "entailment"])))
    embedder = tiny.copy(tmp_path / "embedder", "bert", "AutoModel", max_position_embeddings=256)
    edit_json(embedder / "tokenizer_config.json", model_max_length=256)
    run_example(name, tmp_path, monkeypatch, model, tagger(tiny), embedder)
    printed = capsys.readouterr().out
    assert [text for text in EXPECTED[name] if text not in printed] == [], printed
