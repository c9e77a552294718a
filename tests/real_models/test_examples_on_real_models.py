"""The scripts in examples/ give sensible answers with the models that they name."""

import pytest

from tests.helpers.examples import SCRIPTS, run_example

EXPECTED = {
    "add_predictions": ["|  1|POSITIVE|", "|  2|NEGATIVE|"],
    "change_a_model": ["They agree on 100% of 80 rows"],
    "enrich_a_table": ["|POSITIVE|[PER] solved it at once.", "|NEGATIVE|Nobody"],
    "evaluate_and_promote": ["was promoted: True"],
    "fine_tune": ["number 0!|spam"],
    "fine_tune_an_embedder": ["has an MRR of 1.00"],
    "generate_text": ["|Invoice|"],
    "keep_a_table_scored": ["Worth every penny.|POSITIVE"],
    "label_cheaply": ["The student answers 100%", "The agreement is 1.0.", "| billing|    student|  6"],
    "monitor_a_job": ['"NEGATIVE" takes nearly all new rows', "|unchanged|"],
    "prepare_data": ["['ham', 'spam']"],
    "rare_label": ["the f1 is 1.00. Promoted: True."],
    "run_an_llm": ["Scored 2 rows, with ", "I was charged twice.|"],
    "run_on_a_cluster": ["Scored 2 inputs"],
    "score_files": ["praise.txt   |POSITIVE", "complaint.txt|NEGATIVE"],
    "search_documents": ["Everyone has 30 days"],
    "search_hyperparameters": ["The best trial had {'learning_rate': 0.0001}"],
    "tutorial": ["A wonderful film.|POSITIVE", "accuracy of 100%", "not arrived.|delivery"],
    "use_gpus": ["with the backend packed"],
    "use_spark_ml": ["A dull sequel.|NEGATIVE"],
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_example_gives_the_right_answers(name, spark, mlflow, tmp_path, monkeypatch, capsys):
    run_example(name, tmp_path, monkeypatch)
    printed = capsys.readouterr().out
    assert [text for text in EXPECTED[name] if text not in printed] == [], printed
