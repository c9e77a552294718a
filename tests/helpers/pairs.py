"""Queries with their texts, and runs that train an embedder or a reranker on them without Spark."""

import random

import pyarrow as pa

from sparkhf.models import resolve_model
from sparkhf.settings.model import ModelChoice
from sparkhf.settings.training import LoopSettings
from sparkhf.tasks.objectives.embedders import EmbedderObjective
from sparkhf.training.checkpoints import RunFolder
from sparkhf.training.shards import Shards, ShardWriter
from sparkhf.training.spec import StartingModel, TrainingSpec
from tests.helpers.metrics import ranking_reference
from tests.helpers.tiny import WORDS

TOPICS = "bcdefghjklmnopqrstuvwxyz"
MAX_LENGTH = 20


def passage(topic):
    return " ".join([topic, *random.Random(topic).choices(WORDS, k=2 + ord(topic) % 11), topic])


def triplets(count, seed=0):
    """Returns distinct queries, each with the passage that has its letter and with another. Passages repeat."""
    draw = random.Random(seed)
    rows = {}
    while len(rows) < count:
        topic, other = draw.sample(TOPICS, 2)
        rows[" ".join([*draw.choices(WORDS, k=draw.randint(1, 3)), topic])] = (passage(topic), passage(other))
    return [(query, *texts) for query, texts in rows.items()]


def pairs(count, seed=0):
    return [row[:2] for row in triplets(count, seed)]


def graded(count, seed=0):
    """Returns two rows for each query: its passage with the grade 1, and another with 0."""
    return [
        (query, text, grade)
        for query, *texts in triplets(count, seed)
        for text, grade in zip(texts, (1, 0), strict=True)
    ]


def retrieval_reference(embedder, rows):
    """Returns ranx's metrics of a SentenceTransformer that ranks all texts of the rows for each query."""
    queries = sorted({row[0] for row in rows})
    texts = sorted({text for row in rows for text in row[1:]})
    similarities = embedder.similarity(embedder.encode_query(queries), embedder.encode_document(texts)).tolist()
    grades = {query: {row[1]: 1 for row in rows if row[0] == query} for query in queries}
    scores = {query: dict(zip(texts, row, strict=True)) for query, row in zip(queries, similarities, strict=True)}
    return ranking_reference(grades, scores)


def reranking_reference(reranker, rows):
    """Returns ranx's metrics of a CrossEncoder that ranks each query's own texts."""
    grades, scores = {}, {}
    for (query, text, grade), score in zip(rows, reranker.predict([row[:2] for row in rows]).tolist(), strict=True):
        grades.setdefault(query, {})[text] = grade
        scores.setdefault(query, {})[text] = score
    return ranking_reference(grades, scores)


def make_pair_spec(folder, model, objective, rows, validation=None, prefixes=None, **settings):
    """Returns the spec to train on rows of texts. A row may end in a number, which is its label."""
    run = RunFolder(folder, folder / "attempt-1")
    run.attempt.mkdir(parents=True)
    defaults = {"epochs": 1, "batch_size": 8, "learning_rate": 2e-3, "dropout": 0, "precision": "fp32"}
    loop = LoopSettings(**{**defaults, "metric": objective.default_metric, **settings})
    task_name = "feature-extraction" if isinstance(objective, EmbedderObjective) else "text-ranking"
    start = StartingModel(run.attempt / "model", task_name, False, prefixes=prefixes or {})
    with resolve_model(ModelChoice(model=model)) as resolved:
        start.write(resolved, objective, MAX_LENGTH)
    shards = []
    for part in (rows, validation or rows):
        texts = [[cell.encode() for cell in column] for column in zip(*part, strict=True) if isinstance(column[0], str)]
        values = [1.0 if isinstance(row[-1], str) else float(row[-1]) for row in part]
        labels = [
            {"value": value, "query": hash(row[0]), "text": hash(row[1])}
            for row, value in zip(part, values, strict=True)
        ]
        batch = pa.RecordBatch.from_pydict(
            {**{f"text{index}": cells for index, cells in enumerate(texts)}, "label": labels}
        )
        name, counts = ShardWriter(start.open_task(), objective, False).write([batch], run.attempt)
        shards.append(Shards([(run.attempt / name, counts["rows"])]))
    return TrainingSpec(run, start, objective, *shards, loop)


def trained_folder(spec):
    """Returns the folder of a finished run's model, as it would be logged."""
    folder = spec.run.path / spec.run.state().best
    spec.model.copy_supporting_files(folder)
    return folder
