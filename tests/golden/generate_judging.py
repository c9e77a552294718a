"""Writes three trained models and two tables of "rows_output" into tests/golden/judging. That folder never changes.

The starting model is one of tests/golden/0.1.0: python -m tests.golden.generate_judging
"""

import json
import shutil
import tarfile

import mlflow

import sparkhf
from tests.golden.generate_format_2 import GOLDEN, STORES
from tests.helpers.pairs import graded, pairs
from tests.helpers.reference import open_scorer, singles
from tests.helpers.training import examples

TEXTS = singles(text for text, _ in examples(12, seed=3))
ROWS = {"thresholded": TEXTS, "embedder": TEXTS[:2], "reranker": pairs(3)}


def answers(uri, rows):
    """Returns each row's label, embedding or score, whichever the model gives."""
    results = open_scorer(uri).score(rows)
    return [
        result["embedding"].tolist() if "embedding" in result else result.get("label", result["score"])
        for result in results
    ]


def main():
    with tarfile.open(GOLDEN / "0.1.0/stores.tar.xz") as archive:
        archive.extractall(STORES, filter="data")
    spark = sparkhf.spark_session()
    mlflow.set_tracking_uri(f"sqlite:///{STORES}/mlflow.db")
    mlflow.set_experiment(experiment_id=mlflow.create_experiment("golden", str(STORES / "artifacts")))
    moods = spark.createDataFrame(
        [(text, "bad" if mood == "bad" else "fine") for text, mood in examples(60)], ["text", "label"]
    )
    jobs = {
        "thresholded": {"input": moods, "positive_label": "bad", "threshold": "best_f1"},
        "embedder": {
            "input": spark.createDataFrame(pairs(40), ["query", "text"]),
            "task": "feature-extraction",
            "prefix": "a ",
        },
        "reranker": {"input": spark.createDataFrame(graded(20), ["query", "text", "label"]), "task": "text-ranking"},
    }
    kept = STORES / "judging"
    expected = {}
    for name, job in jobs.items():
        run = sparkhf.train(STORES / "models/encoder", validation=job["input"], epochs=1, work_dir=STORES / "w", **job)
        expected[name] = answers(run.model_uri, ROWS[name])
        # sparkhf never runs the copy of its own code that a pyfunc has.
        shutil.copytree(
            mlflow.artifacts.download_artifacts(run.model_uri), kept / name, ignore=shutil.ignore_patterns("code")
        )
    model = kept / "thresholded/model"
    tokenizer = {"tokenizer": STORES / "models/encoder"}
    sparkhf.evaluate(model, input=moods, rows_output=kept / "judged", **tokenizer)
    sparkhf.compare(
        model, input=moods, candidate_settings={"threshold": 0.99}, rows_output=kept / "differences", **tokenizer
    )
    (kept / "expected.json").write_text(json.dumps(expected))
    (GOLDEN / "judging").mkdir()
    with tarfile.open(GOLDEN / "judging/stores.tar.xz", "w:xz") as archive:
        archive.add(kept, "judging")
    shutil.rmtree(STORES)


if __name__ == "__main__":
    main()
