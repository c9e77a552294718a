"""Separate executors, a Hive catalog, and a Spark that lacks Delta. Each test starts a Spark of its own."""

import re
import sys
from pathlib import Path

import pyspark
import pytest

from tests.helpers.reference import MINILM, ROOT
from tests.helpers.spark.commands import run, summary
from tests.helpers.tiny import numbered
from tests.helpers.training import base_model, examples


@pytest.fixture
def folder(spark, tmp_path):
    """Returns a working directory with the Delta table ./in."""
    numbered(spark, 1000, 1).write.format("delta").save(str(tmp_path / "in"))
    return tmp_path


@pytest.fixture
def spark_without_delta(tmp_path):
    """Returns a SPARK_HOME that lacks the JARs of Delta."""
    home = tmp_path / "spark"
    real = Path(pyspark.__file__).parent
    (home / "jars").mkdir(parents=True)
    (home / "conf").mkdir()
    # spark-defaults.conf is left out, since it puts the real folder of JARs on the class path.
    conf_files = [real / "conf/spark-env.sh", real / "conf/log4j2.properties"]
    for path in [*real.glob("jars/*.jar"), real / "bin", real / "python", *conf_files]:
        if not path.name.startswith(("delta-", "unitycatalog-")):
            (home / path.relative_to(real)).symlink_to(path)
    return str(home)


def on_two_executors(folder, cores, task_cpus, *arguments):
    """Runs the job on executor JVMs that have no hub, an empty hub cache and an empty node cache."""
    theirs = {"HF_HUB_OFFLINE": 1, "HF_HOME": folder / "empty", "SPARKHF_CACHE_DIR": folder / "node"}
    theirs["HF_HUB_CACHE"] = folder / "empty"
    settings = {f"spark.executorEnv.{name}": value for name, value in theirs.items()}
    settings["spark.task.cpus"] = task_cpus
    settings.update({"spark.scheduler.minRegisteredResourcesRatio": 1, "spark.cores.max": 2 * cores})
    command = [ROOT / "spark-submit.sh", "--master", f"local-cluster[2,{cores},1024]"]
    command += [part for name, value in settings.items() for part in ("--conf", f"{name}={value}")]
    return summary(run([*command, "jobs/infer.py", "--input", "./in", "--output", "./out", *arguments], folder))


def test_executors_stage_the_broadcast_once_a_node_and_load_once_a_worker(folder, witness):
    assert on_two_executors(folder, 2, 2, "--model", witness.folder, "--trust-remote-code")["scored"] == 1000
    (staged,) = (path for path in (folder / "node").glob("files-*") if path.is_dir())
    loads = witness.entries("load")
    assert [(load["folder"], load["hub"]) for load in loads] == [(str(staged), "1")] * 2
    assert len({load["daemon"] for load in loads}) == 2
    assert witness.numbers_seen() == list(range(1000))
    assert {row["threads"] for row in witness.entries("row")} == {2}


def test_hub_model_runs_on_executors_without_the_hub(spark, folder):
    ran = on_two_executors(folder, 1, 1, "--config", "conf/embeddings.yaml")
    assert (ran["scored"], ran["backend"]) == (1000, "packed")
    assert re.fullmatch(f"{MINILM}@[0-9a-f]{{40}}", ran["model"])
    assert spark.read.format("delta").load(str(folder / "out")).where("size(vector.embedding) = 384").count() == 1000
    assert not list(folder.glob("empty/**/*.safetensors"))


def test_plain_spark_submit_writes_a_catalog_table_and_a_command_that_must_fetch_delta_reads_it(
    folder, tiny, spark_without_delta
):
    model = ["--model", tiny.make()]
    submit = ["spark-submit", "--properties-file", ROOT / "conf/spark/local.conf", ROOT / "jobs/infer.py"]
    assert summary(run([*submit, *model, "--input", "./in", "--output", "scored"], folder))["rows"] == 1000
    command = ["sparkhf", "infer", *model, "--input", "scored", "--output", "./out", "--output-column", "p"]
    again = run(command, folder, SPARK_HOME=spark_without_delta)
    assert len(again.stdout.splitlines()) == 1
    assert summary(again)["rows"] == 1000
    assert "1,000/1,000 rows" in again.stderr


def test_spark_submit_without_delta_names_the_flag(tmp_path, tiny, spark_without_delta):
    job = ["--model", tiny.make(), "--input", "./in", "--output", "./out"]
    refused = run(["spark-submit", ROOT / "jobs/infer.py", *job], tmp_path, expect=2, SPARK_HOME=spark_without_delta)
    shown = refused.stdout + refused.stderr
    assert "--packages io.delta:delta-spark_" in shown
    assert "Traceback" not in shown and "\tat " not in shown


def test_separate_executors_need_a_work_dir_and_share_nothing_else(tiny, tmp_path):
    code = f"""
import dataclasses, json, sparkhf
spark = sparkhf.spark_session({{
    "spark.master": "local-cluster[2,1,1024]",
    "spark.executorEnv.HF_HUB_OFFLINE": "1",
    "spark.executorEnv.MLFLOW_TRACKING_URI": "nowhere://",
}})
rows = spark.createDataFrame({examples(40)!r}, "text string, label string")
for work_dir in (None, "/proc/self/cwd/work", "work"):
    try:
        run = sparkhf.train(
            {str(base_model(tiny))!r}, input=rows, validation=rows, epochs=1, deepspeed="zero2", work_dir=work_dir
        )
        print(json.dumps(dataclasses.asdict(run)))
    except sparkhf.UsageError as error:
        print(error)
"""
    finished = run([sys.executable, "-c", code], tmp_path)
    assert '"work_dir" is required' in finished.stdout and "cannot see or write" in finished.stdout
    assert [summary(finished)[name] for name in ("launcher", "workers", "steps")] == ["horovod", 2, 3]


def test_cluster_that_may_grow_to_10000_executors_is_planned_for_as_it_is(tiny, tmp_path):
    code = f"""
import json, sparkhf
from sparkhf.spark.cluster.resources import present_slots, task_slots
spark = sparkhf.spark_session({{
    "spark.master": "local-cluster[2,1,1024]",
    "spark.executor.cores": "1",
    "spark.dynamicAllocation.enabled": "true",
    "spark.dynamicAllocation.minExecutors": "2",
    "spark.dynamicAllocation.maxExecutors": "10000",
}})
rows = spark.range(3000).selectExpr("concat('film ', id) AS text")
scored = sparkhf.score_table({str(tiny.make())!r}, input=rows, output="./out").scored
tracker = spark.sparkContext.statusTracker()
most_tasks = max(stage.numTasks for stage in map(tracker.getStageInfo, range(1000)) if stage)
print(json.dumps([scored, present_slots(spark), task_slots(spark), most_tasks]))
"""
    scored, present_slots, planned_slots, most_tasks = summary(run([sys.executable, "-c", code], tmp_path))
    assert (scored, present_slots, planned_slots) == (3000, 2, 8)
    assert most_tasks <= 50
