"""The rows that a model is checked and measured on.

They are the same everywhere, and never the user's own: a choice made on the rows that happened to come first
would make a row's result depend on its neighbours.
"""

import random
from importlib.resources import files

from sparkhf.tasks.base import Encoded, Row, Task

SENTENCES = files(__package__).joinpath("probes.txt").read_text(encoding="utf-8").splitlines()


def check_rows(task: Task) -> list[Encoded]:
    """A few rows of unequal length, two of them equal, and pairs if the task takes them."""
    singles: list[Row] = [(SENTENCES[2],), (SENTENCES[5],), (SENTENCES[5],), ("",), (" ".join(SENTENCES[6:9]),)]
    pairs: list[Row] = [(SENTENCES[0], SENTENCES[3]), (SENTENCES[4], SENTENCES[1])]
    return _encode(task, singles) + (_encode(task, pairs) if task.max_columns > 1 else [])


def typical_rows(task: Task) -> list[Encoded]:
    return _encode(task, [(text,) for text in (*SENTENCES, " ".join(SENTENCES[:12]))])


def muddled_rows(task: Task) -> list[Encoded]:
    """Halves of different sentences, joined. A model is unsure of them, and rounding moves it most when unsure."""
    chance = random.Random(0)
    texts = []
    for pieces in [2] * 90 + [12] * 4:
        halves = []
        for number, sentence in enumerate(chance.sample(SENTENCES, pieces)):
            words = sentence.split()
            halves += words[len(words) // 2 :] if number % 2 else words[: len(words) // 2]
        texts.append(" ".join(halves))
    return _encode(task, [(text,) for text in texts])


def _encode(task: Task, rows: list[Row]) -> list[Encoded]:
    return [row for row in task.encode(rows) if isinstance(row, Encoded)]
