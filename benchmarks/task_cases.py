"""For each task: a model, public rows, its peer, and the task's own metric."""

import io
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import pandas as pd

from benchmarks import DATA
from sparkhf.tasks.inputs.tags import entity_spans
from sparkhf.tasks.objectives.answers import Answers
from sparkhf.tasks.objectives.entities import Entities
from sparkhf.tasks.objectives.metrics import entity_metrics

MOODS = ["negative", "positive"]
CANDIDATES = 4


@dataclass(frozen=True)
class Case:
    model: str
    data: Callable  # gives the rows, and what is right for each
    timed_rows: int
    peer: Callable  # from the model's name, gives a function of rows and a batch size
    metric: Callable | None = None  # of results and what is right; without it, labels or vectors are compared
    options: dict = field(default_factory=dict)
    batch_sizes: tuple = (1, 4, 8, 32)


def sample(file, rows):
    return pd.read_parquet(DATA / f"{file}.parquet").sample(frac=1, random_state=0)[:rows]


def piped(task, read=lambda row: row[0], **arguments):
    def build(model):
        from transformers import pipeline

        run = pipeline(task, model, device="cpu")
        return lambda rows, batch_size: run([read(row) for row in rows], batch_size=batch_size, **arguments)

    return build


def cross_encoder(model):
    from sentence_transformers import CrossEncoder

    encoder = CrossEncoder(model, device="cpu")
    return lambda rows, batch_size: encoder.predict(rows, batch_size=batch_size)


def as_picture(row):
    from PIL import Image

    return Image.open(io.BytesIO(row[0]))


def as_samples(row):
    import soundfile
    import soxr

    samples, rate = soundfile.read(io.BytesIO(row[0]), dtype="float32")
    return soxr.resample(samples, rate, 16_000)


def tagged():
    table = sample("conll2003/validation", 1500)
    labels = []
    for words, tags in zip(table["tokens"], table["ner_tags"], strict=True):
        starts = [0, *accumulate(len(word) + 1 for word in words)]
        spans = [{"start": starts[a], "end": starts[b + 1] - 1, "label": name} for a, b, name in entity_spans(tags)]
        labels.append({"spans": spans, "words": starts})
    return [(" ".join(words),) for words in table["tokens"]], labels


def entity_f1(results, labels):
    return entity_metrics(sum(map(Entities([]).row_outcomes, results, labels), Counter()), [])["f1"]


def questions():
    table = sample("squad/validation", 1000)
    right = [[{"text": text} for text in answers["text"]] for answers in table["answers"]]
    return list(zip(table["question"], table["context"], strict=True)), right


def answer_f1(results, labels):
    return sum(map(Answers().row_outcomes, results, labels), Counter())["f1"] / len(results)


def reviews():
    table = sample("sst2/validation", 250)
    return [(text,) for text in table["sentence"]], [MOODS[label] for label in table["label"]]


def accuracy(results, labels):
    return np.mean([result["label"] == label for result, label in zip(results, labels, strict=True)])


def passages():
    """Each question with its own passage, and then others of the same article."""
    table = sample("squad/validation", 1000)
    chance = random.Random(0)
    rows = []
    for row in table[:300].itertuples():
        others = sorted(set(table["context"][table["title"] == row.title]) - {row.context})
        rows += [(row.question, text) for text in (row.context, *chance.choices(others, k=CANDIDATES - 1))]
    return rows, None


def reciprocal_rank(results, _):
    scores = np.reshape([result["score"] for result in results], (-1, CANDIDATES))
    return np.mean(1 / (scores >= scores[:, :1]).sum(axis=1))


def masked():
    chance = random.Random(0)
    rows = []
    right = []
    for words in sample("sst2/validation", 872)["sentence"].str.split():
        right.append(words[place := chance.randrange(len(words))])
        rows.append((" ".join([*words[:place], "[MASK]", *words[place + 1 :]]),))
    return rows, right


def words_restored(results, words):
    return np.mean([result["candidates"][0]["token"] == word for result, word in zip(results, words, strict=True)])


def flowers():
    return [(file,) for file in sample("flowers/validation", 100)["image"]], None


def speech():
    return [(file,) for name in ("librivox", "spoken_digits") for file in sample(f"{name}/test", 7)["audio"]], None


VIT = "google/vit-base-patch16-224"
RESNET = "microsoft/resnet-50"
CASES = {
    "entities": Case("dslim/bert-base-NER", tagged, 128, piped("ner", aggregation_strategy="first"), entity_f1),
    "answers": Case(
        "distilbert/distilbert-base-cased-distilled-squad",
        questions,
        48,
        piped("question-answering", lambda row: {"question": row[0], "context": row[1]}),
        answer_f1,
    ),
    "zero-shot": Case(
        "facebook/bart-large-mnli",
        reviews,
        16,
        piped("zero-shot-classification", candidate_labels=MOODS),
        accuracy,
        {"labels": MOODS},
        (2, 4, 8, 32),
    ),
    "ranking": Case("cross-encoder/ms-marco-MiniLM-L6-v2", passages, 128, cross_encoder, reciprocal_rank),
    "fill-mask": Case("distilbert/distilbert-base-uncased", masked, 192, piped("fill-mask"), words_restored),
    "vit": Case(VIT, flowers, 16, piped("image-classification", as_picture), batch_sizes=(1, 4, 16)),
    "vit-embeddings": Case(
        VIT,
        flowers,
        16,
        piped("image-feature-extraction", as_picture, return_tensors=True),
        options={"task": "image-feature-extraction"},
        batch_sizes=(1, 4, 16),
    ),
    "resnet": Case(RESNET, flowers, 48, piped("image-classification", as_picture)),
    # The pipeline cannot batch pictures of different shapes.
    "detr": Case("facebook/detr-resnet-50", flowers, 3, piped("object-detection", as_picture), batch_sizes=(1,)),
    "whisper": Case(
        "openai/whisper-tiny",
        speech,
        12,
        piped("automatic-speech-recognition", as_samples, generate_kwargs={"num_beams": 1}),
        batch_sizes=(1, 4, 12),
    ),
}
