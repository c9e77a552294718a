"""Spark's GPU scheduling. No GPU is needed."""

import json
import sys

from tests.helpers.reference import ROOT
from tests.helpers.spark.commands import run, summary

FIND_GPUS = ROOT / "conf/spark/find-gpus.sh"
ON_SCHEDULED_GPUS = """
import json, sys, sparkhf
from sparkhf.spark.cluster.resources import gpu_share, task_gpu, task_slots
spark = sparkhf.spark_session()
slots = task_slots(spark)
tasks = spark.sparkContext.parallelize(range(slots), slots)
addresses = tasks.barrier().mapPartitions(lambda _: [task_gpu()]).collect()
try:
    sparkhf.predict_udf(sys.argv[1], device="cuda")
except sparkhf.UsageError as error:
    print(json.dumps([slots, gpu_share(spark), sorted(addresses), str(error)]))
"""
# The task finds one GPU, and stops once it has chosen its share of that.
ON_AN_UNSCHEDULED_GPU = """
import json, sys, sparkhf
from sparkhf.settings.model import ModelSettings
from sparkhf.spark.udf.predict import deploy_model
spark = sparkhf.spark_session({"spark.master": "local[12]", "spark.task.cpus": "3"})
predictor = deploy_model(spark, ModelSettings(model=sys.argv[1]), {}).predictor

def find_share(_):
    from unittest.mock import patch
    from sparkhf.engine.runtime import devices
    from sparkhf.spark.udf import worker
    with (
        patch.object(devices, "visible_gpus", return_value=[devices.Gpu("T4", "", 7, 16 << 30)]),
        patch.object(worker, "_load_model", side_effect=InterruptedError) as load,
    ):
        try:
            predictor.load_scorer()
        except InterruptedError:
            return load.call_args.args[2].share

print(json.dumps(spark.sparkContext.parallelize([0], 1).map(find_share).collect()))
"""


def test_share_of_an_unscheduled_gpu_follows_the_task_slots(tiny, tmp_path):
    finished = run([sys.executable, "-c", ON_AN_UNSCHEDULED_GPU, tiny.make()], tmp_path)
    assert summary(finished) == [0.25]


def test_gpu_profile_on_a_cluster_whose_gpus_are_not_there(tiny, tmp_path):
    (tmp_path / "job.py").write_text(ON_SCHEDULED_GPUS)
    settings = {"worker.resource.gpu.amount": 1, "worker.resource.gpu.discoveryScript": FIND_GPUS, "task.cpus": 1}
    settings |= {"executor.memory": "1g", "driver.memory": "1g", "executorEnv.SPARKHF_CACHE_DIR": tmp_path / "node"}
    command = ["spark-submit", "--master", "local-cluster[1,8,1024]"]
    command += ["--properties-file", ROOT / "conf/spark/gpu-cluster.conf"]
    command += [part for name, value in settings.items() for part in ("--conf", f"spark.{name}={value}")]
    finished = run([*command, "job.py", tiny.make()], tmp_path, CUDA_VISIBLE_DEVICES="77")
    slots, share, addresses, error = json.loads(finished.stdout.splitlines()[-1])
    assert (slots, share, addresses) == (2, 0.5, ["77", "77"])
    assert error.startswith("Spark gave this task GPU 77, but torch sees no GPU")
