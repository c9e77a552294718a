"""The training commands that users type, each with a Spark of its own."""

import subprocess
import sys
import time

import psutil
import pytest
from safetensors.torch import load_file

import sparkhf
from tests.helpers.commands import assert_all_end, command_of, run, summary, users_environment
from tests.helpers.reference import ROOT
from tests.helpers.training import MOODS, assert_same_weights, base_model, examples

SUBMIT = [ROOT / "spark-submit.sh", "--properties-file", "conf/spark/local.conf", "--master", "local[2]"]


def kill_after_a_checkpoint(command, folder):
    """Kills the driver's Python alone, and waits for all that it started to end by itself."""
    with (folder / "log").open("w") as log:
        job = psutil.Popen(command, cwd=folder, env=users_environment(), stdout=log, stderr=subprocess.STDOUT)
    while not list(folder.glob("sparkhf-work/*/state.json")):
        assert job.poll() is None, (folder / "log").read_text()
        time.sleep(0.05)
    started = [process.pid for process in job.children(recursive=True)]
    (driver,) = (process for process in job.children() if "train.py" in command_of(process))
    driver.kill()
    job.wait(60)
    assert_all_end(started)


def test_prepare_train_through_a_kill_promote_infer_and_evaluate(spark, tiny, mlflow, tmp_path):
    lines = [f"{text},{MOODS.index(label)}" for text, label in examples(400)]
    (tmp_path / "moods.csv").write_text("\n".join(["text,label", *lines]))
    prepare = ["jobs/prepare.py", "--input", "moods.csv", "--output", "./moods", "--label-names", *MOODS]
    tables = summary(run([*SUBMIT, *prepare], tmp_path))["tables"]

    settings = {"model": base_model(tiny), "epochs": 6, "learning_rate": 3e-3, "workers": 2, "precision": "fp32"}
    settings.update(input=tmp_path / tables["train"], validation=tmp_path / tables["validation"])
    flags = [str(part) for name, value in settings.items() for part in (f"--{name.replace('_', '-')}", value)]
    train = [
        *SUBMIT,
        "jobs/train.py",
        *flags,
        "--checkpoint-steps",
        "10",
        "--register",
        "moods",
        "--promote",
        "champion",
    ]
    kill_after_a_checkpoint(train, tmp_path)
    finished = run(train, tmp_path)
    trained = summary(finished)
    assert (trained["model_uri"], trained["launcher"], trained["labels"]) == ("models:/moods/1", "horovod", MOODS)
    assert 0 < trained["resumed_from"] < trained["steps"]
    assert trained["metrics"]["matthews"] > 0.9
    assert "rows/s, loss" in finished.stdout and "takes 8 of a step's 16 rows" in finished.stdout
    assert not (tmp_path / "sparkhf-work").exists()
    runs = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db").search_runs(["0"])
    assert [each.info.status for each in runs] == ["FINISHED", "KILLED"]

    whole = sparkhf.train(**settings, launcher="torch", work_dir=tmp_path / "work")
    expected = load_file(mlflow.artifacts.download_artifacts(whole.model_uri) + "/model/model.safetensors")
    (weights,) = tmp_path.glob("mlruns/**/model.safetensors")
    assert_same_weights(load_file(weights), expected)

    champion = ["--model", "models:/moods@champion", "--input", tables["validation"]]
    assert (
        summary(run([*SUBMIT, "jobs/infer.py", *champion, "--output", "./out"], tmp_path))["model"] == "models:/moods/1"
    )
    scored = spark.read.format("delta").load(str(tmp_path / "out")).collect()
    right = sum(row.prediction.label == MOODS[row.label] for row in scored)
    assert right / len(scored) == pytest.approx(trained["metrics"]["accuracy"])
    evaluated = summary(run([*SUBMIT, "jobs/evaluate.py", *champion], tmp_path))
    assert evaluated["metrics"] == pytest.approx(trained["metrics"], abs=1e-6)
    assert summary(run([sys.executable, ROOT / "jobs/promote.py", "--model", "moods", "--alias", "b"], tmp_path))[
        "promoted"
    ]
