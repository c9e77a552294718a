"""A training job under spark-submit whose driver is killed, and which is then run again."""

import subprocess
import time

import psutil
import pytest
from safetensors.torch import load_file

import sparkhf
from tests.helpers.spark.commands import SUBMIT, as_flags, assert_all_end, command_of, run, summary, users_environment
from tests.helpers.spark.tables import save
from tests.helpers.training import MOODS, assert_same_weights, base_model, examples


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


@pytest.mark.long
def test_killed_run_goes_on_to_the_weights_of_a_whole_one(spark, tiny, mlflow, tmp_path):
    settings = {"model": base_model(tiny), "epochs": 6, "learning_rate": 3e-3, "workers": 2, "precision": "fp32"}
    for name, rows in {"input": examples(360), "validation": examples(40, seed=1)}.items():
        settings[name] = save(spark.createDataFrame(rows, "text string, label string"), tmp_path / name)
    train = [*SUBMIT, "jobs/train.py", *as_flags({**settings, "checkpoint_steps": 10, "register": "moods"})]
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
