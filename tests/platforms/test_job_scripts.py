"""The chain of training commands in the README, each with a Spark of its own, on a tiny model."""

import sys

import pytest

from tests.helpers.reference import ROOT
from tests.helpers.spark.commands import SUBMIT, as_flags, run, summary
from tests.helpers.spark.tables import read
from tests.helpers.training import MOODS, base_model, examples


def test_prepare_train_promote_infer_and_evaluate(spark, tiny, tmp_path):
    def submit(job, *flags):
        return summary(run([*SUBMIT, f"jobs/{job}.py", *flags], tmp_path))

    lines = [f"{text},{MOODS.index(label)}" for text, label in examples(400)]
    (tmp_path / "moods.csv").write_text("\n".join(["text,label", *lines]))
    tables = submit("prepare", "--input", "moods.csv", "--output", "./moods", "--label-names", *MOODS)["tables"]

    settings = {"model": base_model(tiny), "input": tables["train"], "validation": tables["validation"]}
    settings |= {"epochs": 6, "learning_rate": 3e-3, "workers": 2, "register": "moods", "promote": "champion"}
    trained = submit("train", *as_flags(settings))
    assert (trained["model_uri"], trained["labels"]) == ("models:/moods/1", MOODS)

    champion = ["--model", "models:/moods@champion", "--input", tables["validation"]]
    assert submit("infer", *champion, "--output", "./out")["model"] == "models:/moods/1"
    scored = read(spark, tmp_path / "out").collect()
    right = sum(row.prediction.label == MOODS[row.label] for row in scored)
    assert right / len(scored) == pytest.approx(trained["metrics"]["accuracy"])
    assert submit("evaluate", *champion)["metrics"] == pytest.approx(trained["metrics"], abs=1e-6)

    promote = [sys.executable, ROOT / "jobs/promote.py", "--model", "moods", "--alias", "b"]
    assert summary(run(promote, tmp_path))["promoted"]
