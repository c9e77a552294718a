"""Entities, images and language models, each trained on two ranks."""

import json

import pandas as pd
import pytest

import sparkhf
from tests.helpers.entities import SPANS, WORD_TAGS, encoder, tagged
from tests.helpers.generating import student
from tests.helpers.media import COLOURS, make_image, saved
from tests.helpers.tiny import WORDS

QUICK = {"learning_rate": 5e-3, "dropout": 0, "precision": "fp32"}


def test_entities_are_learned_on_two_ranks_under_zero3_registered_and_promoted(spark, tiny, mlflow, tmp_path):
    spark.createDataFrame(tagged(400) + tagged(20, max_phrases=90), WORD_TAGS).write.parquet(str(tmp_path / "raw"))
    tables = sparkhf.prepare(tmp_path / "raw", output=tmp_path / "tables").tables
    job = {"input": tables["train"], "validation": tables["validation"], "register": "tagger", "promote": "champion"}
    run = sparkhf.train(encoder(tiny), task="ner", workers=2, deepspeed="zero3", **job, **QUICK)
    assert run.metrics["f1"] > 0.95 and (run.labels, run.truncated, run.promotion.metric) == (
        ["person", "work"],
        0,
        "f1",
    )
    assert mlflow.get_run(run.run_id).data.metrics["validation_f1"] > 0.95

    text = "it was zq , and a dull plot"
    spans = spark.createDataFrame([(text, [(7, 9, "person"), (18, 27, "work")])], f"text string, entities {SPANS}")
    assert sparkhf.evaluate("models:/tagger@champion", input=spans).metrics["f1"] == 1
    served = mlflow.pyfunc.load_model(run.model_uri).predict(pd.DataFrame({"text": [text]}))
    assert [entity["text"] for entity in json.loads(served["entities"][0])] == ["zq", "dull plot"]

    worse = sparkhf.train(encoder(tiny), task="ner", input=tables["train"], register="tagger", epochs=1, workers=1)
    promotion = sparkhf.promote("tagger")
    assert (promotion.promoted, promotion.score) == (False, worse.metrics["f1"]) and promotion.holder_score > 0.9


@pytest.mark.long
def test_images_are_learned_from_bytes_on_two_ranks_and_evaluated_from_paths(spark, tiny, mlflow, tmp_path):
    rows = [(saved(make_image(seed, colour=colour)), colour) for seed in range(50) for colour in COLOURS]
    table = spark.createDataFrame([*rows, (b"broken", "red")], "image binary, label string")
    run = sparkhf.train(tiny.make("vit", "AutoModel", initializer_range=0.02), input=table, workers=2, **QUICK)
    assert (run.metrics["accuracy"], run.errors, run.labels) == (1, 1, sorted(COLOURS))
    for colour in COLOURS:
        make_image(99, colour=colour).save(tmp_path / f"{colour}.jpg")
    paths = spark.createDataFrame([(str(tmp_path / f"{name}.jpg"), name) for name in COLOURS], ["path", "label"])
    assert sparkhf.evaluate(run.model_uri, input=paths).metrics["accuracy"] == 1
    served = mlflow.pyfunc.load_model(run.model_uri).predict(pd.DataFrame({"image": [rows[0][0]]}))
    assert served["label"].tolist() == [rows[0][1]]


@pytest.mark.long
def test_gpt2_learns_whole_texts_on_two_ranks_under_deepspeed(spark, tiny, mlflow):
    texts = [(" ".join((WORDS * 5)[start % 19 :][: 3 + start % 60]),) for start in range(200)]
    table = spark.createDataFrame([*texts, (" ",)], ["text"]).coalesce(1)
    settings = {**QUICK, "learning_rate": 1e-2, "epochs": 4, "workers": 2, "deepspeed": "zero3"}
    run = sparkhf.train(student(tiny, "gpt2"), task="text-generation", input=table, **settings)
    assert run.metrics["perplexity"] < 1.5 and (run.unlabelled, run.truncated) == (1, 0)
    assert mlflow.get_run(run.run_id).data.metrics["validation_perplexity"] < 1.5
    served = mlflow.pyfunc.load_model(run.model_uri).predict(pd.DataFrame({"text": ["the a film"]}))
    assert served["text"][0].startswith("was is not")
