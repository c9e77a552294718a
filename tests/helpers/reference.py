"""Expected values from plain transformers, and the engine without Spark to hold against them."""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

from sparkhf.engine.runtime.devices import choose_device
from sparkhf.engine.runtime.node_cache import cache_root
from sparkhf.engine.scorer import Scorer
from sparkhf.engine.specify import build_spec
from sparkhf.models import resolve_model
from sparkhf.settings.model import ModelSettings
from sparkhf.tasks.options import split_settings

ROOT = Path(__file__).parents[2]
SST2_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def open_scorer(model, **values):
    """Returns the engine's scorer for a model and a user's settings, without Spark.

    It runs on the CPU. With TEST_DEVICE=cuda, the tests of every task check a GPU instead.
    """
    settings, options = split_settings(ModelSettings, {"model": model, **values})
    with resolve_model(settings) as resolved:
        spec, _ = build_spec(resolved, settings, options)
        folder = shutil.copytree(resolved.folder, tempfile.mkdtemp(dir=cache_root()), dirs_exist_ok=True)
    device = choose_device(os.environ.get("TEST_DEVICE", "cpu"), local_rank_and_size=(0, 1))
    return Scorer(Path(folder), spec, device)


def singles(texts):
    """Returns a row of one column for each text."""
    return [(text,) for text in texts]


def plain_scores(model, rows, **arguments):
    """Returns the pipeline's score of each label, the best first, for each row on its own."""
    from transformers import pipeline

    classify = model if callable(model) else pipeline("text-classification", str(model), device="cpu")
    inputs = [row[0] if len(row) == 1 else {"text": row[0], "text_pair": row[1]} for row in rows]
    results = classify(inputs, top_k=None, truncation=True, **arguments)
    return [{entry["label"]: entry["score"] for entry in result} for result in results]


def assert_same_scores(results, expected):
    assert len(results) == len(expected) > 0
    for result, scores in zip(results, expected, strict=True):
        assert result["label"] == next(iter(scores))
        assert result["score"] == pytest.approx(scores[result["label"]], abs=1e-4)
        assert result["scores"] == pytest.approx(scores, abs=1e-4)


def embeddings(results):
    """Returns the results' embeddings as one array."""
    return np.stack([result["embedding"] for result in results])


def shared_texts(dataset, split, column):
    """Returns a column of a public dataset, or skips the test if the dataset is absent."""
    import pandas as pd

    path = ROOT.parent / "shared" / "data" / dataset / f"{split}.parquet"
    if not path.exists():
        pytest.skip(f"needs the {dataset} dataset in ../shared/data")
    return pd.read_parquet(path)[column].tolist()


def spec_of(model, **values):
    """Returns the ModelSpec of a model and a user's settings."""
    settings, options = split_settings(ModelSettings, {"model": model, **values})
    with resolve_model(settings) as resolved:
        return build_spec(resolved, settings, options)[0]


def plain_label_scores(tokenizer, model, prompt, labels):
    """Returns the probability with which the model would answer with each label, if it could write nothing else."""
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    prompt_ids = tokenizer(prompt, add_special_tokens=not tokenizer.chat_template)["input_ids"]
    label_by_ids = {
        (*tokenizer(text, add_special_tokens=False)["input_ids"], model.generation_config.eos_token_id): label
        for label in labels
        for text in (label, label[0].upper() + label[1:])
    }
    scores = dict.fromkeys(labels, 0.0)
    for ids, label in label_by_ids.items():
        if model.config.is_encoder_decoder:
            logits = model(torch.tensor([prompt_ids]), labels=torch.tensor([ids])).logits[0]
        else:
            logits = model(torch.tensor([[*prompt_ids, *ids]])).logits[0, len(prompt_ids) - 1 :]
        probability = 1.0
        for step, token in enumerate(ids):
            allowed = sorted({other[step] for other in label_by_ids if other[:step] == ids[:step]})
            probability *= logits[step, allowed].softmax(0)[allowed.index(token)].item()
        scores[label] += probability
    return scores
