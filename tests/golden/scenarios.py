"""The jobs that a release ran to make its stores, and that the tests run again on them. `stores` is their folder."""

import os

import mlflow
import pandas as pd

from sparkhf.engine.specify import build_spec
from sparkhf.models import ResolvedModel
from sparkhf.models.resolved import fingerprint_folder
from sparkhf.settings.model import ModelSettings
from sparkhf.tasks.inputs import files
from sparkhf.tasks.options import split_settings
from tests.helpers import reference

SERVED_TEXTS = ["it was zq , and a dull plot", "the film is good"]


def keyed_job(stores):
    return {"model": stores / "models/classifier", "input": stores / "reviews", "output": stores / "keyed", "key": "id"}


def flattened_job(stores):
    return {**keyed_job(stores), "output": stores / "flattened", "key": [], "flatten": True, "output_column": "mood"}


def staged_job(stores):
    return {**keyed_job(stores), "output": stores / "staged"}


def ranks_job(stores):
    """The output's name is part of the name of the ranks' folder, so it is no path."""
    return {**keyed_job(stores), "output": "golden_ranks", "launcher": "single", "work_dir": stores / "ranks"}


def shared_jobs(stores):
    """Returns the two jobs that made the output of format 2."""
    tables = {"input": stores / "reviews", "output": stores / "shared", "key": "id", "run_log": stores / "runs"}
    predictions = {"mood": {"template": "{id}: {text}"}, "echo": {"column": "mood.label", "flatten": True}}
    first_job = {**tables, "model": stores / "models/classifier", "predictions": predictions}
    return first_job, {**tables, "model": stores / "models/tagger", "output_column": "names", "redact": True}


def documents_job(stores):
    tables = {"input": stores / "files", "output": stores / "index", "key": "id", "parse": True}
    model = {"model": stores / "models/encoder", "task": "feature-extraction"}
    return {**tables, **model, "chunk_tokens": 40, "chunk_overlap": 6}


def training_job(stores):
    tables = {"input": stores / "moods/train", "validation": stores / "moods/test"}
    loop = {"epochs": 2, "batch_size": 8, "learning_rate": 2e-2, "dropout": 0, "precision": "fp32"}
    return {
        "model": stores / "models/encoder",
        **tables,
        **loop,
        "checkpoint_steps": 2,
        "work_dir": stores / "training",
    }


def search_job(stores):
    job = {**training_job(stores), "work_dir": stores / "search", "parallel": 1, "halving": 1}
    del job["learning_rate"]
    return {**job, "search": {"learning_rate": [1e-4, 2e-2]}}


def input_cases(stores):
    """Returns, for each kind of input, a query that gives such rows and the job's settings."""
    classifier, tagger, vit, gpt2, chat = (
        {"model": stores / "models" / name} for name in ("classifier", "tagger", "image-classifier", "gpt2", "chat")
    )
    short = {"generation": {"max_new_tokens": 1}, "backend": "packed"}
    sampled = {**short, "generation": {"max_new_tokens": 1, "do_sample": True}}
    image = "named_struct('height', 1, 'width', 1, 'nChannels', 3, 'mode', 16, 'data', X'010203')"
    twice = "SELECT id, 'good' AS text, timestamp_micros(id) AS seen FROM range(2)"
    return {
        "text": ("SELECT explode(array('', 'Naïve 😀 ')) AS text", classifier),
        "pair": ("SELECT 'a' AS one, 'bc' AS other", {**classifier, "column": ["one", "other"]}),
        "words": ("SELECT array('a', 'film') AS tokens", {**tagger, "column": "tokens"}),
        "bytes": ("SELECT X'00FF' AS image", vit),
        "file struct": ("SELECT named_struct('bytes', X'00FF', 'path', 'a.png') AS image", vit),
        "image struct": (f"SELECT {image} AS image", vit),
        "path": ("SELECT '/nonexistent/a.png' AS image", vit),
        "template": ("SELECT 4.5 AS stars, 'a' AS text", {**gpt2, **short, "template": "{text} {stars}"}),
        "messages": ("SELECT array(named_struct('role', 'user', 'content', 'é')) AS messages", {**chat, **short}),
        "sampled with a key": (twice, {**gpt2, **sampled, "key": ["id", "seen"]}),
        "sampled with a seed": (twice, {**gpt2, **sampled, "seed": 1}),
        "sampled with neither": (twice, {**gpt2, **sampled}),
    }


def file_stamp(stores):
    """Returns what a file adds to the hash of its path."""
    file = stores / "dated.png"
    file.write_bytes(b"image")
    os.utime(file, (10**9, 10**9))
    return files.file_stamp(str(file))


def spec_of(stores, model, settings):
    folder = stores / "models" / model
    if model != "pipeline":
        return reference.spec_of(folder, **settings)
    # Only a pipeline object resolves to this task, so its stand-in files become a resolved model by hand.
    job, options = split_settings(ModelSettings, {"model": folder, **settings})
    return build_spec(ResolvedModel(model, folder, fingerprint_folder(folder), 0, {"task": "pipeline"}), job, options)[
        0
    ]


def served(stores, flavor):
    """Returns what MLflow's own loader makes of a logged model."""
    model = mlflow.pyfunc.load_model(str(stores / "logged" / flavor))
    texts = SERVED_TEXTS if flavor == "transformers" else pd.DataFrame({"text": SERVED_TEXTS})
    return model.predict(texts).dropna(axis="columns").to_dict("list")
