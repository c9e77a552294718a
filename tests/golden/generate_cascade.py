"""Writes a logged cascade and its teacher's labels into tests/golden/cascade. That folder never changes.

python -m tests.golden.generate_cascade
"""

import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import mlflow

import sparkhf
from tests.golden.generate_format_2 import GOLDEN
from tests.helpers.cascades import imitate, make_texts
from tests.helpers.tiny import TinyModels

TEXTS = make_texts(100)


def distill(spark, teacher, student, labels):
    table = spark.createDataFrame([(text,) for text in TEXTS], "text string")
    return sparkhf.distill(teacher, input=table, student=student, epochs=0, rows=100, teacher_labels=labels)


def answers(spark, uri, output):
    """Returns the prediction key, the label and who gave it, for each text."""
    sparkhf.score_table(uri, input=spark.createDataFrame(list(enumerate(TEXTS)), "id long, text string"), output=output)
    rows = spark.read.format("delta").load(str(output)).orderBy("id")
    return [list(row) for row in rows.select("prediction_key", "prediction.label", "prediction.answered_by").collect()]


def main():
    scratch = Path(tempfile.mkdtemp())
    spark = sparkhf.spark_session()
    mlflow.set_tracking_uri(f"sqlite:///{scratch}/mlflow.db")
    mlflow.set_experiment(experiment_id=mlflow.create_experiment("golden", str(scratch / "artifacts")))
    teacher = TinyModels(scratch / "models").make(hidden_size=16, intermediate_size=16, num_hidden_layers=1)
    kept = scratch / "cascade"
    run = distill(spark, teacher, imitate(teacher, scratch / "student"), kept / "labels")
    # sparkhf never runs the copy of its own code that a pyfunc has.
    logged = mlflow.artifacts.download_artifacts(run.model_uri)
    shutil.copytree(logged, kept / "model", ignore=shutil.ignore_patterns("code"))
    expected = {"threshold": run.threshold, "answers": answers(spark, run.model_uri, scratch / "scored")}
    (kept / "expected.json").write_text(json.dumps(expected))
    (GOLDEN / "cascade").mkdir()
    with tarfile.open(GOLDEN / "cascade/stores.tar.xz", "w:xz") as archive:
        archive.add(kept, "cascade")
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
