"""Embedders and rerankers from a table to the registry, held against sentence-transformers and ranx."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sentence_transformers import CrossEncoder, SentenceTransformer

import sparkhf
from sparkhf import UsageError
from tests.helpers.pairs import graded, pairs, passage, reranking_reference, retrieval_reference, triplets
from tests.helpers.saved.sentence import PROMPTS, sentence_model
from tests.helpers.saved.sentence import save as save_model
from tests.helpers.scripted_server import scripted
from tests.helpers.spark.tables import read, save
from tests.helpers.training import base_model

QUICK = {"epochs": 2, "learning_rate": 3e-3}


@pytest.mark.usefixtures("rank_in_this_process")
def test_embedder_is_trained_on_pairs_and_opens_everywhere(spark, tiny, mlflow, tmp_path):
    start = save_model(SentenceTransformer(str(base_model(tiny)), device="cpu", prompts=PROMPTS), tmp_path / "start")
    held_out = [*pairs(40, seed=1), (pairs(40, seed=1)[0][0], passage("z")), pairs(40, seed=1)[1]]
    training, validation = (spark.createDataFrame(rows, ["question", "passage"]) for rows in (pairs(300), held_out))
    job = {
        "task": "feature-extraction",
        "column": ["question", "passage"],
        "register": "passages",
        "promote": "champion",
    }
    run = sparkhf.train(start, input=training, validation=validation, work_dir=tmp_path, **job, **QUICK)

    opened = mlflow.sentence_transformers.load_model("models:/passages@champion")
    assert opened.prompts == PROMPTS
    assert run.metrics == pytest.approx(retrieval_reference(opened, held_out))
    assert (
        run.metrics["mrr"] > 0.1 + retrieval_reference(SentenceTransformer(str(start), device="cpu"), held_out)["mrr"]
    )
    assert (run.promotion.metric, run.rows, run.validation_rows, run.warnings) == ("ndcg_at_10", 300, 42, [])
    texts = [text for _, text in held_out]
    embedded = validation.select(sparkhf.predict_udf(run.model_uri)("passage").embedding).collect()
    served = mlflow.pyfunc.load_model(run.model_uri).predict(pd.DataFrame({"text": texts}))
    for vectors in ([row[0] for row in embedded], served["embedding"].tolist()):
        np.testing.assert_allclose(vectors, opened.encode(texts), atol=1e-4)


def test_reranker_is_measured_on_each_querys_own_texts(spark, tiny, tmp_path):
    model = tiny.make(num_labels=1)
    rows = [*graded(20), (graded(20)[0][0], passage("z"), 3), graded(20)[2], ("a", "b", 0)]
    table = spark.createDataFrame(rows, ["query", "text", "label"]).selectExpr("*", "length(query) > 8 AS long")
    report = sparkhf.evaluate(model, task="text-ranking", input=table, by="long")
    reranker = CrossEncoder(str(model), device="cpu")
    assert report.metrics == pytest.approx(reranking_reference(reranker, rows))
    long_rows = [row for row in rows if len(row[0]) > 8]
    assert report.slices[True] == pytest.approx({**reranking_reference(reranker, long_rows), "rows": len(long_rows)})
    assert report.warnings == ["1 of 21 queries have no relevant text, and count as 0."]
    assert report.interval[0] < report.score < report.interval[1]


@pytest.mark.long
@pytest.mark.usefixtures("rank_in_this_process")
def test_reranker_is_trained_on_triplets_and_promoted_on_its_held_out_queries(spark, tiny, mlflow, tmp_path):
    rows = [(query, f"good {text}", f"bad {other}") for query, text, other in triplets(150)]
    save(spark.createDataFrame(rows, ["query", "positive", "negative"]), tmp_path / "triplets")
    job = {"task": "text-ranking", "input": tmp_path / "triplets", "register": "reranker", "validation_fraction": 0.3}
    weak = sparkhf.train(base_model(tiny), **job, epochs=1, learning_rate=1e-7, promote="champion")
    run = sparkhf.train(base_model(tiny), **job, **QUICK)
    assert run.metrics["mrr"] > 0.9 > weak.metrics["mrr"] and run.rows + run.validation_rows == 300
    promotion = sparkhf.promote("reranker")
    assert (promotion.promoted, promotion.holder_score) == (True, pytest.approx(weak.metrics["ndcg_at_10"]))

    folder = mlflow.artifacts.download_artifacts(run.model_uri, dst_path=str(tmp_path / "download"))
    expected = CrossEncoder(f"{folder}/model.sentence_transformer", device="cpu").predict(pairs(5))
    scored = spark.createDataFrame(pairs(5), ["q", "t"]).select(sparkhf.predict_udf(run.model_uri)("q", "t").score)
    np.testing.assert_allclose([row[0] for row in scored.collect()], expected, atol=1e-4)


@pytest.mark.long
def test_search_on_scored_pairs_and_an_estimator_on_plain_ones(spark, tiny, mlflow, tmp_path):
    rows = [(query, text, 4.5 * grade + len(query) / 100) for query, text, grade in graded(100)]
    table = spark.createDataFrame(rows, ["sentence1", "sentence2", "score"])
    job = {"task": "feature-extraction", "epochs": 2, "work_dir": str(tmp_path)}
    found = sparkhf.tune(base_model(tiny), input=table, validation=table, search={"learning_rate": [1e-7, 3e-3]}, **job)
    opened = mlflow.sentence_transformers.load_model(found.model_uri)
    first, second, scores = zip(*rows, strict=True)
    cosines = opened.similarity_pairwise(opened.encode(list(first)), opened.encode(list(second)))
    assert found.best == {"learning_rate": 3e-3}
    expected = {"pearson": stats.pearsonr(scores, cosines)[0], "spearman": stats.spearmanr(scores, cosines)[0]}
    assert found.metrics == pytest.approx(expected, abs=1e-3)

    registered = mlflow.register_model(found.model_uri, "mixed").name
    sparkhf.promote(registered)
    columns = {"column": ["sentence1", "sentence2"], "label": "score"}
    regression = sparkhf.train(
        base_model(tiny), input=table, **columns, epochs=1, register=registered, promote="champion"
    )
    assert "cannot be measured on labels for regression" in regression.warnings[-1]

    stage = sparkhf.Estimator(found.model_uri, inputCols=["sentence1", "sentence2"], **job).fit(table.drop("score"))
    assert stage.getInputCols() == ["sentence2"] and len(stage.transform(table).first().prediction.embedding) == 32


@pytest.mark.long
def test_triplets_with_prefixes_over_several_tasks_and_at_an_endpoint(spark, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("sparkhf.spark.udf.vector_search.MIN_INDEX_GROUP_ROWS", 5)
    model = sentence_model(tiny, tmp_path / "model")
    opened = SentenceTransformer(str(model), device="cpu", prompts=PROMPTS)
    rows = triplets(15)
    cells = [[text.encode() for text in row] for row in rows] + [[b"a", b"\xff", b"\xff"]]
    table = spark.createDataFrame(cells, "anchor binary, positive binary, negative binary")
    settings = {"input": table, "prefix": PROMPTS["document"], "query_prefix": PROMPTS["query"]}
    report = sparkhf.evaluate(model, rows_output=tmp_path / "ranks", **settings)
    assert (report.metrics, report.errors) == (pytest.approx(retrieval_reference(opened, rows)), 1)
    ranks = [row[0] for row in read(spark, tmp_path / "ranks").select("prediction.rank").dropna().collect()]
    assert np.mean(1 / np.array(ranks)) == pytest.approx(report.metrics["mrr"])

    def embed(body):
        return 200, {"data": [{"embedding": vector} for vector in opened.encode(body["input"]).tolist()]}

    with scripted(embed) as server:
        remote = sparkhf.evaluate("m", task="feature-extraction", endpoint=server.url, **settings)
    sent = [text for body in server.bodies for text in body["input"]]
    assert remote.metrics == pytest.approx(report.metrics) and len(sent) == len(set(sent))


def test_mistakes(spark, tiny, mlflow, tmp_path):
    table = spark.createDataFrame(triplets(20), ["query", "text", "other"]).selectExpr("*", "'x' AS topic", "2 AS two")
    embedder = {"task": "feature-extraction"}
    mistakes = {
        r"two columns \(query and then text\) or up to 32, and was given 1": {**embedder, "column": "text"},
        'Rows with negatives have no "label"': {**embedder, "column": ["query", "text", "other"], "label": "two"},
        '"template" does not apply': {**embedder, "template": "{text}"},
        'If the pairs have no scores, set "label" to ""': {**embedder, "label": "topic"},
        "All training pairs have the label 2": {**embedder, "label": "two", "validation": table},
        'no metric "f1" for pairs. Use "recall_at_10"': {**embedder, "metric": "f1", "validation": table},
        '"batch_size" must be 2 or more': {**embedder, "batch_size": 1},
        "needs texts that do not fit their query": {"task": "text-ranking"},
        'To train the model for feature-extraction, set "task"': {"column": ["query", "text"]},
    }
    model = sentence_model(tiny, tmp_path / "model")
    for message, settings in mistakes.items():
        with pytest.raises(UsageError, match=message):
            sparkhf.train(model, input=table, work_dir=tmp_path, **settings)
