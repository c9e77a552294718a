"""The inputs that a model is checked and measured on.

They are the same everywhere, and never the user's own: a choice made on the rows that happened to come first
would make a row's result depend on its neighbours.
"""

import random
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from sparkhf.tasks.base import Prepared, Row, Task

SENTENCES = files(__package__).joinpath("calibration.txt").read_text(encoding="utf-8").splitlines()
# A picture costs as much as this many sentences.
TEXTS_A_PICTURE = 8


def check_inputs(task: Task) -> list[Any]:
    """A few pieces of unequal length, two of them equal, and pairs if the task takes them."""
    texts = [SENTENCES[2], SENTENCES[5], SENTENCES[5], "", " ".join(SENTENCES[6:9])]
    pairs: list[Row] = [(SENTENCES[0], SENTENCES[3]), (SENTENCES[4], SENTENCES[1])]
    return _probes(task, texts) + (_pieces(task, pairs) if task.columns.most > 1 else [])


def typical_inputs(task: Task) -> list[Any]:
    return _probes(task, [*SENTENCES, " ".join(SENTENCES[:12])])


def ambiguous_inputs(task: Task) -> list[Any]:
    """Halves of different sentences, joined. A model is unsure of them, and rounding moves it most when unsure."""
    chance = random.Random(0)
    texts = []
    for pieces in [2] * 90 + [12] * 4:
        halves = []
        for number, sentence in enumerate(chance.sample(SENTENCES, pieces)):
            words = sentence.split()
            halves += words[len(words) // 2 :] if number % 2 else words[: len(words) // 2]
        texts.append(" ".join(halves))
    return _probes(task, texts)


def _probes(task: Task, texts: Sequence[str]) -> list[Any]:
    if task.columns.medium != "text":
        texts = texts[: len(texts) // TEXTS_A_PICTURE + 2]
    numbers = [sum(map(ord, text)) for text in texts]
    others = [SENTENCES[number % len(SENTENCES)] for number in numbers]
    return _pieces(task, list(map(task.probe, numbers, texts, others)))


def _pieces(task: Task, rows: list[Row]) -> list[Any]:
    """One for each row, however many labels or windows it has."""
    prepared = [one for one in task.prepare(rows) if isinstance(one, Prepared)]
    return [one.model_inputs[place % len(one.model_inputs)] for place, one in enumerate(prepared)]
