"""Tiny models saved by sentence-transformers, and comparisons with that library's own output."""

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.helpers.reference import embeddings, open_scorer, singles
from tests.helpers.tiny import TEXTS, make_tokenizer

PAIRS = [("was it good ?", text) for text in TEXTS] + [("bad " * 60, "a dull plot")]
PROMPTS = {"query": "this is a ", "document": "the film : "}
FLAT_TEMPLATE = (
    "{% for m in messages %}[CLS] {{ m.role[0] }} {{ m.content }} [SEP] {% endfor %}"
    "{% if add_generation_prompt %}[MASK] {% endif %}is it good ?"
)
STRUCTURED_TEMPLATE = FLAT_TEMPLATE.replace("m.content", "m.content[0].text")


def save(model, folder):
    model.save(str(folder), create_model_card=False)
    return folder


def sentence_model(tiny, folder, pooling="mean", after=(), architecture="bert", include_prompt=True, **arguments):
    """Saves a tiny sentence-transformers model, with the modules in `after` following its pooling."""
    encoder = modules.Transformer(str(tiny.make(architecture, "AutoModel")), max_seq_length=20)
    pool = modules.Pooling(32, pooling_mode=pooling, include_prompt=include_prompt)
    return save(SentenceTransformer(modules=[encoder, pool, *after], **arguments), folder)


def rich_embedder(tiny, folder):
    """Saves a model with prompts that pooling leaves out, and with modules that have weights."""
    torch.manual_seed(0)
    after = [modules.Dense(32, 16), modules.LayerNorm(16), modules.Normalize()]
    return sentence_model(tiny, folder, after=after, include_prompt=False, prompts=PROMPTS)


def with_template(tiny, folder, auto_class, template=FLAT_TEMPLATE, **config):
    """Saves a tiny Llama whose tokenizer has the chat template, without any sentence-transformers files."""
    tiny.copy(folder, "llama", auto_class, **config)
    tokenizer = make_tokenizer(type_ids=False)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def encoded(folder, **arguments):
    """Returns what sentence-transformers makes of each of TEXTS alone."""
    return SentenceTransformer(str(folder), device="cpu").encode(TEXTS, batch_size=1, **arguments)


def assert_equal_embeddings(folder, expected=None, **settings):
    scorer = open_scorer(folder, **settings)
    expected = encoded(folder) if expected is None else expected
    np.testing.assert_allclose(embeddings(scorer.score(singles(TEXTS))), expected, atol=1e-4)
    return scorer


def assert_equal_scores(folder, arguments=None, **settings):
    """Asserts that the scores of PAIRS are those that CrossEncoder's `predict` gives with the arguments."""
    expected = CrossEncoder(str(folder), device="cpu").predict(PAIRS, batch_size=1, **(arguments or {}))
    assert np.ptp(expected) > 1e-3
    scorer = open_scorer(folder, **settings)
    np.testing.assert_allclose([result["score"] for result in scorer.score(PAIRS)], expected, atol=1e-4)
    return scorer
