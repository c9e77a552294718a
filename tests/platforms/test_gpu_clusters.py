"""Spark's GPU scheduling, and the GPU tests and benchmark on a machine with few packages. No GPU is needed."""

import json
import sys

from tests.helpers.reference import ROOT
from tests.helpers.spark.commands import run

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


def test_gpu_tests_and_benchmark_need_only_torch_and_transformers(tmp_path):
    absent = ["pydantic", "pyspark", "pyarrow", "pandas", "hypothesis", "mlflow", "deepspeed", "psutil", "sklearn"]
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent}))")
    bare = {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert "needs a GPU" in run(["pytest", "-m", "gpu"], ROOT, CUDA_VISIBLE_DEVICES="", **bare).stdout
    table = run([sys.executable, "-m", "benchmarks.gpu", "--rehearse", "--seconds", "0.1"], ROOT, **bare).stdout
    *rows, generated, _, trained = [line.split("|") for line in table.splitlines() if "| packed |" in line]
    assert (generated[1].strip(), trained[2].strip()) == ("GPT-2", "training, batch 256")
    assert [(row[2].strip(), float(row[-2]) < 1e-4) for row in rows] == [("short", True), ("long", True)]
