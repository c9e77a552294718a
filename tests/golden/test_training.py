"""Checkpoints, searches, logged models and Spark ML stages that release 0.1.0 saved."""

import json
import sys

import pytest
from pyspark.ml import Pipeline, PipelineModel

import sparkhf
from sparkhf.tracking.run_logger import read_record
from tests.golden import scenarios
from tests.helpers.reference import open_scorer, plain_scores, singles


def test_checkpoint_is_resumed_to_the_result_of_a_whole_run(spark, mlflow, stores, expected, rank_in_this_process):
    run = sparkhf.train(**scenarios.training_job(stores))
    assert run.resumed_from == 8 < run.steps
    assert {name: run.metrics[name] for name in expected["training"]} == pytest.approx(expected["training"], abs=1e-3)


def test_search_is_resumed_to_the_result_of_a_whole_one(spark, mlflow, stores, expected):
    found = sparkhf.tune(**scenarios.search_job(stores))
    # The first trial had run both its epochs, and the second one of them.
    assert found.resumed_from == found.steps * 3 // 2
    assert found.best == expected["search"]["best"]
    assert [trial.score for trial in found.trials] == pytest.approx(expected["search"]["scores"], abs=1e-3)


@pytest.fixture
def registered(mlflow, stores, monkeypatch):
    """Registers a logged model, and returns its URI."""
    # MLflow puts the copy of the release that a pyfunc model holds on the path.
    monkeypatch.setattr(sys, "path", list(sys.path))

    def register(flavor):
        client = mlflow.MlflowClient()
        name = client.create_registered_model(f"golden-{flavor}").name
        client.create_model_version(name, str(stores / "logged" / flavor))
        return f"models:/{name}/1"

    return register


def test_model_in_the_transformers_flavor_gives_its_answers(stores, expected, registered):
    uri = registered("transformers")
    answers = expected["served"]["transformers"]
    results = open_scorer(uri).score(singles(scenarios.SERVED_TEXTS))
    scored = {name: [result[name] for result in results] for name in answers}
    for found in (scored, scenarios.served(stores, "transformers")):
        assert found == {"label": answers["label"], "score": pytest.approx(answers["score"], abs=1e-4)}
    assert {"column": ["text"], "label": "label", "problem": "classification"}.items() <= read_record(uri).items()


def test_model_in_the_pyfunc_flavor_gives_its_answers(stores, expected, registered):
    uri = registered("pyfunc")
    answers = [json.loads(cell) for cell in expected["served"]["pyfunc"]["entities"]]
    scored = [result["entities"] for result in open_scorer(uri).score(singles(scenarios.SERVED_TEXTS))]
    served = [json.loads(cell) for cell in scenarios.served(stores, "pyfunc")["entities"]]
    assert answers[0]
    for found in (scored, served):
        assert found == [[pytest.approx(entity, abs=1e-4) for entity in entities] for entities in answers]


def test_saved_stages_keep_their_settings_and_score(spark, stores, monkeypatch):
    (trainer,) = Pipeline.load(str(stores / "stages/plan")).getStages()
    assert isinstance(trainer, sparkhf.Estimator)
    assert (trainer.getInputCols(), trainer.getLabelCol(), trainer.getOutputCol()) == (["a", "b"], "mood", "guess")
    assert (trainer.getOrDefault("model"), trainer.getOrDefault("settings")) == ("./models/encoder", {"epochs": 2})

    fitted = PipelineModel.load(str(stores / "stages/fitted"))
    monkeypatch.chdir(stores)
    result = fitted.transform(spark.sql("SELECT 'a great film' AS text")).first().mood
    (scores,) = plain_scores(stores / "models/classifier", [("a great film",)])
    assert result.scores == pytest.approx(dict(list(scores.items())[:2]), abs=1e-4)
