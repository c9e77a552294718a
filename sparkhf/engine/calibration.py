"""Makes the calibration inputs, on which a model's backends and precisions are checked and measured.

They are the same everywhere, and never the user's rows. A choice that was made on the rows that happened to come first
would make a row's result depend on its neighbours.
"""

import random
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from sparkhf.tasks.base import Prepared, Row, Task

SENTENCES = files(__package__).joinpath("calibration.txt").read_text(encoding="utf-8").splitlines()
# An image costs as much to run as this many sentences, so image and audio tasks get fewer calibration rows.
TEXTS_PER_IMAGE = 8


def correctness_inputs(task: Task) -> list[Any]:
    """Returns a few model inputs on which to check that a backend is correct.

    They differ in length, but two are equal. They include pairs of texts if the task takes those.
    """
    texts = [SENTENCES[2], SENTENCES[5], SENTENCES[5], "", " ".join(SENTENCES[6:9])]
    model_inputs = _inputs_from_texts(task, texts)
    if task.columns.most > 1:
        pairs: list[Row] = [(SENTENCES[0], SENTENCES[3]), (SENTENCES[4], SENTENCES[1])]
        model_inputs += _inputs_from_rows(task, pairs)
    return model_inputs


def typical_inputs(task: Task) -> list[Any]:
    """Returns model inputs that are made from ordinary sentences, and from a long text."""
    long_text = " ".join(SENTENCES[:12])
    return _inputs_from_texts(task, [*SENTENCES, long_text])


def ambiguous_inputs(task: Task) -> list[Any]:
    """Returns model inputs that are made by joining halves of different sentences.

    A model is unsure of such texts, and a lower precision changes its outputs most where it is unsure.
    """
    generator = random.Random(0)
    short_texts = [_join_halves(generator.sample(SENTENCES, 2)) for _ in range(90)]
    long_texts = [_join_halves(generator.sample(SENTENCES, 12)) for _ in range(4)]
    return _inputs_from_texts(task, short_texts + long_texts)


def _join_halves(sentences: Sequence[str]) -> str:
    """Joins the first half of the first sentence, the second half of the next, and so on in alternation."""
    joined_words = []
    for index, sentence in enumerate(sentences):
        words = sentence.split()
        middle = len(words) // 2
        joined_words += words[middle:] if index % 2 else words[:middle]
    return " ".join(joined_words)


def _inputs_from_texts(task: Task, texts: Sequence[str]) -> list[Any]:
    """Has the task make a calibration row from each text, and returns their model inputs.

    The task also gets a seed and a second text, both derived from the text, so that it can make an image or a pair.
    """
    if task.columns.medium != "text":
        texts = texts[: len(texts) // TEXTS_PER_IMAGE + 2]
    rows = []
    for text in texts:
        seed = sum(map(ord, text))
        second_text = SENTENCES[seed % len(SENTENCES)]
        rows.append(task.probe(seed, text, second_text))
    return _inputs_from_rows(task, rows)


def _inputs_from_rows(task: Task, rows: list[Row]) -> list[Any]:
    """Returns a single model input for each row that the task can prepare.

    A row has several if it has several windows or candidate labels. Successive rows then give different positions.
    """
    prepared_rows = [prepared for prepared in task.prepare(rows) if isinstance(prepared, Prepared)]
    return [prepared.model_inputs[index % len(prepared.model_inputs)] for index, prepared in enumerate(prepared_rows)]
