"""Tiny teachers and students, and what a cascade of the two must give by plain transformers."""

import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.helpers.reference import plain_scores, singles
from tests.helpers.scripted_server import completion, prompt_of
from tests.helpers.tiny import WORDS
from tests.helpers.training import MOODS


def make_texts(count, seed=0):
    """Returns distinct texts. Each starts with [MASK] and its number, by which a witness knows it."""
    draw = random.Random(seed)
    return [f"[MASK] {number} {' '.join(draw.choices(WORDS, k=draw.randint(2, 9)))}" for number in range(count)]


def imitate(teacher, folder, noise=0.04):
    """Saves a copy of a tiny BERT with a noisy head, so that the two differ mostly where the copy is unsure."""
    shutil.copytree(teacher, folder)
    weights = load_file(folder / "model.safetensors")
    head = weights["classifier.weight"]
    weights["classifier.weight"] = head + noise * torch.randn(head.shape, generator=torch.Generator().manual_seed(0))
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def plain_cascade(teacher, student, threshold, texts):
    """Returns who answers each text, and that model's scores, the best first."""
    both = zip(plain_scores(teacher, singles(texts)), plain_scores(student, singles(texts)), strict=True)
    return [
        ("student", student_scores) if max(student_scores.values()) >= threshold else ("teacher", teacher_scores)
        for teacher_scores, student_scores in both
    ]


def assert_as_plain(results, expected):
    assert {who for who, _ in expected} == {"student", "teacher"}
    for result, (who, scores) in zip(results, expected, strict=True):
        assert (result["answered_by"], result["label"]) == (who, next(iter(scores)))
        assert result["scores"] == pytest.approx(scores, abs=1e-4)


def mood_of(text):
    """Returns the mood that a text names. A text that names none has one that no student can guess."""
    return next((word for word in text.split() if word in MOODS), None) or random.Random(text).choice(MOODS)


def answer_with_mood(body):
    """Scripts a language model that gives the mood of what stands between "Text:" and the end of that paragraph."""
    return completion(mood_of(prompt_of(body).partition("Text: ")[2].partition("\n\n")[0]))


def make_moody_texts(count, seed=0):
    """Returns distinct texts, of which one in four names no mood."""
    draw = random.Random(seed)
    texts = {}
    while len(texts) < count:
        words = draw.choices(WORDS[:6], k=draw.randint(5, 8)) + [draw.choice(MOODS)] * (draw.random() < 0.75)
        draw.shuffle(words)
        texts[" ".join(words)] = None
    return list(texts)
