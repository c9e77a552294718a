"""The trainable task of docs/adding-a-task.md works with no other change than its three files and its line in TASKS."""

import json
import re
import shutil
import sys

import pytest
import torch
import transformers

from tests.helpers.reference import ROOT
from tests.helpers.spark.commands import run
from tests.helpers.training import base_model

pytestmark = pytest.mark.examples

PROGRAM = """
import json, sys
import mlflow, sparkhf

spark = sparkhf.spark_session({"spark.master": "local[2]"})
rows = [(" ".join(["good"] * count + [str(number)]), count) for count in (1, 6) for number in range(20)]
posts = spark.createDataFrame(rows, "text string, count int")
run = sparkhf.train(sys.argv[1], task="count-prediction", input=posts, validation=posts, epochs=8, learning_rate=0.01)
results = posts.select("text", sparkhf.predict_udf(run.model_uri)("text")["count"], "count").collect()
folder = mlflow.artifacts.download_artifacts(run.model_uri, dst_path="model")
print(json.dumps([run.metrics, results, folder]))
"""


def test_trainable_task_from_the_page(tiny, tmp_path):
    shutil.copytree(ROOT / "sparkhf", tmp_path / "sparkhf")
    for path, code in re.findall(
        r"```python\n# (\S+)\n(.*?)```", (ROOT / "docs/adding-a-task.md").read_text(), re.DOTALL
    ):
        (tmp_path / path).write_text(code)
    registry = tmp_path / "sparkhf/tasks/__init__.py"
    with_task = registry.read_text().replace("    AnyPipeline,\n)", "    AnyPipeline,\n    CountPrediction,\n)")
    task_import = "from sparkhf.tasks.builtin.count_prediction import CountPrediction\n"
    registry.write_text(task_import + with_task)

    finished = run([sys.executable, "-c", PROGRAM, base_model(tiny)], tmp_path, PYTHONPATH=str(tmp_path))
    metrics, results, folder = json.loads(finished.stdout.splitlines()[-1])
    (config,) = (tmp_path / folder).rglob("config.json")
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.parent)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(config.parent)
    with torch.no_grad():
        expected = [float(model(**tokenizer(text, return_tensors="pt")).logits.exp()) for text, _, _ in results]
    assert [predicted for _, predicted, _ in results] == pytest.approx(expected, rel=1e-3)
    errors = [abs(predicted - count) for _, predicted, count in results]
    assert metrics == {"count_error": pytest.approx(sum(errors) / len(errors), abs=1e-4)}
    # No constant answer has an error below 2.5.
    assert metrics["count_error"] < 1.5
