"""Real models against plain transformers and sentence-transformers."""

from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

from sparkhf.engine import planner
from sparkhf.engine.forward.linear import WORTHWHILE_SPEEDUP, measure_speedups
from tests.helpers.reference import (
    MINILM,
    SST2_MODEL,
    assert_same_scores,
    embeddings,
    open_scorer,
    plain_scores,
    shared_texts,
    singles,
)
from tests.helpers.tiny import TEXTS

scorer_of = cache(open_scorer)
SAMPLES = {
    "own": lambda: [*TEXTS, "Nobody expected much, and it was lovely. " * 80],
    "sst2": lambda: shared_texts("sst2", "validation", "sentence"),
    "imdb": lambda: shared_texts("imdb", "test", "text")[:40],
}


def fast_scorer(model):
    """Returns the scorer with precision "fast", after checking that it did get a lower precision."""
    # On some CPUs no lower precision is quicker, and "fast" is fp32. int8's answers are checked on those too.
    speedups = measure_speedups()
    if max(speedups.values()) < WORTHWHILE_SPEEDUP:
        speedups = {"int8": WORTHWHILE_SPEEDUP}
    with patch.object(planner, "measure_speedups", return_value=speedups):
        scorer = scorer_of(model, precision="fast")
    assert (scorer.plan.backend, scorer.plan.warnings) == ("packed", [])
    assert scorer.plan.precision in ("int8", "bf16", "fp16")
    return scorer


@pytest.mark.parametrize("sample", SAMPLES)
def test_sentiment_exact_equals_the_pipeline_and_fast_keeps_its_labels(sample):
    rows = singles(SAMPLES[sample]())
    expected = plain_scores(SST2_MODEL, rows)
    assert scorer_of(SST2_MODEL).plan.backend == "packed"
    assert_same_scores(scorer_of(SST2_MODEL).score(rows), expected)
    fast = fast_scorer(SST2_MODEL).score(rows)
    assert [result["score"] for result in fast] != pytest.approx([max(row.values()) for row in expected], abs=1e-6)
    kept = [result["label"] == next(iter(scores)) for result, scores in zip(fast, expected, strict=True)]
    assert np.mean(kept) >= 0.999


@pytest.mark.parametrize("sample", SAMPLES)
def test_embeddings_exact_equal_sentence_transformers_and_fast_stay_near(sample):
    texts = SAMPLES[sample]()
    expected = SentenceTransformer(MINILM, device="cpu").encode(texts)
    np.testing.assert_allclose(embeddings(scorer_of(MINILM).score(singles(texts))), expected, atol=1e-4)
    fast = embeddings(fast_scorer(MINILM).score(singles(texts)))
    assert np.abs(fast - expected).max() > 1e-4
    assert (fast * expected).sum(axis=1).mean() >= 0.995


def test_model_logged_as_a_reference_to_the_hub(mlflow):
    from transformers import pipeline

    classify = pipeline("text-classification", SST2_MODEL, device="cpu")
    rows = singles(["Lovely.", "A dull film."])
    with mlflow.start_run():
        logged = mlflow.transformers.log_model(classify, save_pretrained=False, name="model", pip_requirements=[])
    assert_same_scores(open_scorer(logged.model_uri).score(rows), plain_scores(classify, rows))
