"""The hyperparameter search as a job."""

import json

import pytest

import sparkhf
from sparkhf.compat import INT8_STATISTICS
from sparkhf.models import resolve_model
from sparkhf.settings.model import ModelChoice
from sparkhf.spark.jobs import tune
from sparkhf.tuning.search import Search
from tests.helpers.training import base_model, examples


@pytest.mark.long
def test_stopped_search_goes_on_and_registers_the_best_trial(spark, tiny, mlflow, tmp_path, monkeypatch):
    job = {"input": spark.createDataFrame(examples(300), "text string, label string"), "work_dir": tmp_path}
    job.update(search={"learning_rate": [5e-3, 1e30, 1e-7]}, epochs=4, warmup_ratio=0, qat=True, register="tuned")
    judge = Search.judge
    fits = []
    fit = tune.TrialRunner._fit

    def judge_until_the_second_epoch(search, trial, state):
        judge(search, trial, state)
        if len(trial.scores) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), monkeypatch.context() as patch:
        patch.setattr(Search, "judge", judge_until_the_second_epoch)
        sparkhf.tune(base_model(tiny), **job)
    (record,) = tmp_path.glob("run-*/state.json")
    assert len(json.loads(record.read_text())["trials"][0]["scores"]) == 2
    monkeypatch.setattr(tune.TrialRunner, "_fit", lambda *own: (fits.append(own[1].run.state().step), fit(*own)))
    found = sparkhf.tune(base_model(tiny), **job)

    assert [(one.status, one.epochs) for one in found.trials] == [("finished", 4), ("failed", 0), ("stopped", 1)]
    assert found.steps // 2 in fits and "not finite" in found.trials[1].error
    assert (found.best, found.model_uri) == ({"learning_rate": 5e-3}, "models:/tuned/1")
    assert found.metrics["accuracy"] > 0.9
    assert found.metrics["loss"] == pytest.approx(found.trials[0].score, rel=0.01)
    with resolve_model(ModelChoice(model=found.model_uri)) as resolved:
        assert INT8_STATISTICS in resolved.files
    assert not list(tmp_path.iterdir())

    client = mlflow.MlflowClient()
    parent = mlflow.get_run(found.run_id)
    runs = [mlflow.get_run(one.run_id) for one in found.trials]
    assert {run.data.tags["mlflow.parentRunId"] for run in runs} == {found.run_id}
    assert [run.info.status for run in runs] == ["FINISHED", "FAILED", "FINISHED"]
    assert [run.data.params["learning_rate"] for run in (parent, *runs)] == ["0.005", "0.005", "1e+30", "1e-07"]
    assert len(client.get_metric_history(found.trials[0].run_id, "validation_loss")) == 4
    assert mlflow.load_table("trials.json", [found.run_id])["epochs run"].tolist() == [4, 0, 1]
    assert mlflow.artifacts.load_image(f"{parent.info.artifact_uri}/trials.png").size > (300, 300)
