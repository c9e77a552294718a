"""The engine and the plain model, without the settings and model sources that need further packages."""

import hashlib
import random

import numpy as np
import torch
import transformers

from sparkhf.engine.runtime.devices import Device, Gpu
from sparkhf.engine.scorer import Scorer
from sparkhf.engine.spec import ModelSpec
from tests.helpers.tiny import MAX_LENGTH, TEXTS, WORDS

_chance = random.Random(0)
ROWS = [(text,) for text in TEXTS + [" ".join(_chance.choices(WORDS, k=_chance.randint(1, 40))) for _ in range(90)]]


def open_engine(folder, device, task="text-classification", options=(), max_length=MAX_LENGTH, **settings):
    """Returns a scorer for the model in a folder, on the given device."""
    files = hashlib.sha256(str(folder).encode()).hexdigest()
    return Scorer(folder, ModelSpec(files, task, dict(options), max_length, **settings), device)


def _plain(folder, auto_class, rows):
    """Returns the first output of the plain transformers model for each row alone."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = auto_class.from_pretrained(folder)
    with torch.no_grad():
        return [model(**tokenizer(*row, truncation=True, return_tensors="pt"))[0][0] for row in rows]


def plain_probabilities(folder, rows=ROWS):
    """Returns the plain transformers model's class probabilities, as an array of rows by labels."""
    return torch.stack(_plain(folder, transformers.AutoModelForSequenceClassification, rows)).softmax(1).numpy()


def plain_means(folder, rows=ROWS):
    """Returns the mean of the plain transformers model's hidden states for each row."""
    return np.stack([tokens.mean(0) for tokens in _plain(folder, transformers.AutoModel, rows)])


def probabilities(scorer, rows=ROWS, counts=None):
    """Returns the scorer's class probabilities, as an array of rows by labels."""
    return np.array([[row["scores"][label] for label in scorer.task.labels] for row in scorer.score(rows, counts)])


class GpuOnCpu(Device):
    """A device that takes every decision that a GPU would, by default a T4, and keeps its tensors on the CPU."""

    def __init__(self, capability=7, memory=16 << 30):
        super().__init__(None, Gpu("Rehearsal", "", capability, memory))
