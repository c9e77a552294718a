"""One pass through `evaluate` and `compare`, for the stacks and sessions that lack the usual references."""

import numpy as np
import pytest

import sparkhf
from tests.helpers.reference import embeddings, open_scorer, plain_scores, singles
from tests.helpers.training import MOODS, examples


def check_judging(spark, tiny, output):
    rows = list(dict(examples(40)).items())
    texts = [text for text, _ in rows]
    table = spark.createDataFrame(rows, "text string, label string")
    models = [tiny.make(architecture, id2label=dict(enumerate(MOODS))) for architecture in ("bert", "distilbert")]
    old, new = (np.array([next(iter(row)) for row in plain_scores(model, singles(texts))]) for model in models)
    true = np.array([label for _, label in rows])

    report = sparkhf.evaluate(models[0], input=table, by="label", rows_output=output)
    assert report.slices["good"]["accuracy"] == (old[true == "good"] == "good").mean()
    assert 0 < report.metrics["roc_auc"] < 1
    compared = sparkhf.compare(*models, input=table, label="label")
    assert (compared.agreement, compared.differences.count()) == ((old == new).mean(), (old != new).sum())
    assert compared.difference == pytest.approx((new == true).mean() - (old == true).mean())

    embedder = tiny.make("bert", "AutoModel")
    vectors = embeddings(open_scorer(embedder, normalize=True).score(singles([*texts, *MOODS])))
    similarities = vectors[:-3] @ vectors[-3:].T
    ranks = [(row >= row[MOODS.index(mood)]).sum() for row, mood in zip(similarities, true, strict=True)]
    pairs = {"input": table.toDF("query", "text"), "column": ["query", "text"]}
    same = sparkhf.compare(embedder, candidate_settings={"normalize": True}, **pairs)
    assert (same.agreement, same.metrics["candidate"]["mrr"]) == (1, pytest.approx(np.mean(1 / np.array(ranks))))
