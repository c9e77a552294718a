"""A value that a task calls an option's default shares the fingerprint of leaving it out, so it must share results."""

import numpy as np
import pytest

from tests.helpers.generating import writer
from tests.helpers.media import make_image, saved
from tests.helpers.reference import open_scorer, spec_of
from tests.helpers.text_tasks import NLI, reader, tagger
from tests.helpers.tiny import WORDS

TEXTS = [("the [MASK] was good",), (" ".join(WORDS * 5) + " [MASK]",)]
PAIRS = [("was it ?", text) for (text,) in TEXTS]
IMAGES = [(saved(make_image()),)]
SHORT = {"generation": {"max_new_tokens": 5}, "backend": "packed"}
CASES = {
    "classification": (lambda tiny: tiny.make(), {}, TEXTS),
    "multi-label": (lambda tiny: tiny.make(problem_type="multi_label_classification"), {}, TEXTS),
    "zero-shot": (lambda tiny: tiny.make(id2label=NLI), {"labels": ["good", "bad"]}, TEXTS),
    "reranking": (lambda tiny: tiny.make(num_labels=1), {"task": "text-ranking"}, PAIRS),
    "embeddings": (lambda tiny: tiny.make("bert", "AutoModel"), {}, TEXTS),
    "entities": (tagger, {}, TEXTS),
    "answers": (reader, {}, PAIRS),
    "masks": (lambda tiny: tiny.make("bert", "AutoModelForMaskedLM"), {}, TEXTS),
    "image embeddings": (lambda tiny: tiny.make("vit", "AutoModel"), {}, IMAGES),
    "objects": (lambda tiny: tiny.make("yolos", "AutoModelForObjectDetection"), {}, IMAGES),
    "generation": (writer, SHORT, TEXTS[:1]),
    "translation": (lambda tiny: writer(tiny, "t5"), {"task": "translation", "backend": "packed"}, TEXTS[:1]),
}


@pytest.mark.parametrize("case", CASES)
def test_defaults_spelled_out_give_the_same_results(tiny, case):
    make, settings, rows = CASES[case]
    plain = open_scorer(make(tiny), **settings)
    spec = spec_of(make(tiny), **settings)
    defaults = spec.option_defaults
    spelled = {**defaults, **settings, "precision": "fp32"}
    if "generation" in defaults:
        spelled["generation"] = defaults["generation"] | settings.get("generation", {})
    spelled_out = open_scorer(make(tiny), **spelled)
    assert spec_of(make(tiny), **spelled).options != spec.options
    assert spec_of(make(tiny), **spelled).fingerprint == spec.fingerprint
    np.testing.assert_equal(spelled_out.score(rows), plain.score(rows))


def test_default_is_the_models_own(tiny, tmp_path):
    from sentence_transformers import SentenceTransformer, models

    modules = [models.Transformer(str(tiny.make("bert", "AutoModel"))), models.Pooling(32, "cls"), models.Normalize()]
    SentenceTransformer(modules=modules, device="cpu").save(str(tmp_path), create_model_card=False)

    def fingerprint(**options):
        return spec_of(tmp_path, **options).fingerprint

    assert fingerprint() == fingerprint(pooling="cls", normalize=True)
    assert len({fingerprint(), fingerprint(pooling="mean"), fingerprint(normalize=False)}) == 3
