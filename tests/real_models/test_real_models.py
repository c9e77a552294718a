"""Real models against plain transformers and sentence-transformers."""

from functools import cache

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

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


@pytest.mark.parametrize("sample", SAMPLES)
def test_sentiment_exact_equals_the_pipeline_and_fast_keeps_its_labels(sample):
    rows = singles(SAMPLES[sample]())
    expected = plain_scores(SST2_MODEL, rows)
    assert scorer_of(SST2_MODEL).plan.backend == "packed"
    assert_same_scores(scorer_of(SST2_MODEL).score(rows), expected)
    fast = scorer_of(SST2_MODEL, precision="fast").score(rows)
    kept = [result["label"] == next(iter(scores)) for result, scores in zip(fast, expected, strict=True)]
    assert np.mean(kept) >= 0.999


@pytest.mark.parametrize("sample", SAMPLES)
def test_embeddings_exact_equal_sentence_transformers_and_fast_stay_near(sample):
    texts = SAMPLES[sample]()
    expected = SentenceTransformer(MINILM, device="cpu").encode(texts)
    np.testing.assert_allclose(embeddings(scorer_of(MINILM).score(singles(texts))), expected, atol=1e-4)
    fast = embeddings(scorer_of(MINILM, precision="fast").score(singles(texts)))
    assert (fast * expected).sum(axis=1).mean() >= 0.995
