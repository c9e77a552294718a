"""The Databricks asset bundle and the notebooks, as far as they run on the tests' own Spark and MLflow."""

import json
import re
import runpy
import sys
from importlib.metadata import entry_points
from types import SimpleNamespace

import pytest
import yaml

from sparkhf.settings.base import parse_settings
from sparkhf.settings.model import ModelSettings
from sparkhf.spark.cluster.file_systems import ConnectFileSystem
from tests.helpers.reference import ROOT, assert_same_scores, plain_scores, singles
from tests.helpers.spark.commands import run
from tests.helpers.training import base_model, examples

BUNDLE = (ROOT / "databricks.yml").read_text()


def jobs_of(target, **given):
    """Returns the jobs of a target, with the variables filled in as `databricks bundle deploy` does it."""
    resolved = yaml.safe_load(BUNDLE)
    values = {name: variable["default"] for name, variable in resolved["variables"].items()}
    values |= {**resolved["targets"][target].get("variables", {}), **given}
    text = json.dumps(resolved["resources"]["jobs"])
    while "${var." in text:
        text = re.sub(r"\$\{var\.(\w+)\}", lambda found: str(values[found[1]]), text)
    return json.loads(text)


@pytest.mark.parametrize("target", ["dev", "prod"])
def test_jobs_fit_databricks_own_classes(target):
    from databricks.bundles.jobs import Job

    for described in jobs_of(target).values():
        job = Job.from_dict(described)
        clusters = [one.job_cluster_key for one in job.job_clusters]
        keys = [task.task_key for task in job.tasks]
        assert all(task.job_cluster_key in clusters and task.max_retries and task.libraries for task in job.tasks)
        assert [[one.task_key for one in task.depends_on] for task in job.tasks] == [[], *([key] for key in keys[:-1])]
    with pytest.raises(ValueError, match="shedule"):
        Job.from_dict({**described, "shedule": {}})


@pytest.fixture(scope="module")
def volume(spark, mlflow, tmp_path_factory):
    """Returns a folder of labelled files that stands in for a Unity Catalog volume."""
    (labelled := tmp_path_factory.mktemp("volume") / "labelled").mkdir()
    (labelled / "moods.csv").write_text("\n".join(["text,label", *map(",".join, examples(80))]))
    spark.sql("CREATE SCHEMA bundled")
    return labelled.parent


def task_summary(task, monkeypatch, capsys):
    """Runs a wheel task as Databricks does, with its parameters in sys.argv, and returns the job's summary."""
    wheel = task["python_wheel_task"]
    (entry,) = (one for one in entry_points(name=wheel["entry_point"]) if one.dist.name == wheel["package_name"])
    monkeypatch.setattr(sys, "argv", [wheel["package_name"], *wheel["parameters"]])
    entry.load()()
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def test_every_task_runs_with_its_own_entry_point_and_parameters(spark, tiny, volume, monkeypatch, capsys):
    local = {"catalog": "spark_catalog", "schema": "bundled", "volume": volume, "experiment": "tests"}
    jobs = jobs_of("prod", **local, base_model=base_model(tiny))
    (nightly,) = jobs["score"]["tasks"]
    with pytest.raises(SystemExit, match="2"):
        task_summary(nightly, monkeypatch, capsys)
    texts = spark.createDataFrame([(1, "good"), (2, "bad")], "id int, text string")
    texts.write.format("delta").saveAsTable("bundled.texts")
    _, trained, promoted, scored = (task_summary(task, monkeypatch, capsys) for task in jobs["retrain"]["tasks"])
    assert trained["model_uri"] == scored["model"] == "models:/spark_catalog.bundled.classifier/1"
    assert (promoted["promoted"], scored["scored"]) == (True, 2)
    assert nightly["python_wheel_task"] == jobs["retrain"]["tasks"][-1]["python_wheel_task"]
    assert spark.table("bundled.texts_scored").count() == 2  # and so the session still lives


def test_enrich_task_runs_with_its_config_file(spark, volume, monkeypatch, capsys):
    (task,) = jobs_of("prod", catalog="spark_catalog", schema="bundled")["enrich"]["tasks"]
    wheel = task["python_wheel_task"]
    wheel["parameters"] = [each.replace("${workspace.file_path}", str(ROOT)) for each in wheel["parameters"]]
    tickets = [(1, "Thank you", "Maria Lopez solved it at once. Wonderful!")]
    spark.createDataFrame(tickets, "id int, subject string, body string").write.saveAsTable("bundled.tickets", "delta")
    summary = task_summary(task, monkeypatch, capsys)
    row = spark.table("bundled.tickets_enriched").first()
    assert (row.sentiment.label, row.people.redacted) == ("POSITIVE", "[PER] solved it at once. Wonderful!")
    logged = spark.table("bundled.sparkhf_runs").select("prediction", "scored").collect()
    assert dict(logged) == dict.fromkeys(summary["predictions"], 1)


def test_notebooks_run_in_order(spark, tiny, mlflow, volume):
    spark.sql("CREATE SCHEMA noted")
    values = {"schema": "spark_catalog.noted", "files": volume / "labelled", "work_dir": volume / "work", "workers": 2}
    values |= {"base_model": base_model(tiny), "model": "models:/spark_catalog.noted.classifier/1"}
    widgets = SimpleNamespace(text=lambda name, *_: values[name], get=lambda name: str(values[name]))
    shown = []
    ends = []
    given = {
        "spark": spark,
        "dbutils": SimpleNamespace(widgets=widgets),
        "display": lambda df: shown.append(df.collect()),
    }
    for path in sorted(ROOT.glob("notebooks/*.py")):
        assert path.read_text().startswith("# Databricks notebook source\n")
        ends.append(runpy.run_path(str(path), given))
    assert [(end["run"].version, end["run"].launcher) for end in ends[1:3]] == [(1, "horovod"), (2, "horovod")]
    assert [(end["summary"].backend, end["summary"].workers) for end in ends[3:5]] == [("packed", 2), ("deepspeed", 2)]
    assert len(shown) == 5
    plain = mlflow.transformers.load_model(values["model"])
    for rows in shown[1:]:
        assert_same_scores([row.asDict() for row in rows], plain_scores(plain, singles(row.text for row in rows)))


def test_paths_of_dbfs_and_volumes_reach_python_and_spark_each_in_its_own_spelling(monkeypatch):
    settings = parse_settings(ModelSettings, {"model": "dbfs:/models/a", "work_dir": "dbfs:/Volumes/c/s/v"})
    assert (settings.model, settings.work_dir) == ("/dbfs/models/a", "/Volumes/c/s/v")
    monkeypatch.setenv("DATABRICKS_RUNTIME_VERSION", "17.3")
    paths = ["/dbfs/tables/a", "dbfs:/tables/a", "/Volumes/c/s/v/a"]
    assert list(map(ConnectFileSystem(None).qualify, paths)) == ["dbfs:/tables/a", "dbfs:/tables/a", "/Volumes/c/s/v/a"]


def test_init_script_asks_pip_for_ninja_deepspeed_and_horovods_wheel(tmp_path):
    (tmp_path / "horovod-1.whl").touch()
    script = ROOT / re.search(r"file_path}/(scripts/[\w.-]+)", BUNDLE)[1]
    asked = run([script], tmp_path, SPARKHF_PYTHON="echo", SPARKHF_HOROVOD_WHEELS=str(tmp_path)).stdout.split()
    assert {"ninja", "deepspeed>=0.14", f"{tmp_path}/horovod-1.whl"} <= set(asked)
