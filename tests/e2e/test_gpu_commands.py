"""The GPU guide's two commands run on a machine with few packages. No GPU is needed."""

import sys

import pytest

from tests.helpers.reference import ROOT
from tests.helpers.spark.commands import run

pytestmark = pytest.mark.examples


def test_gpu_tests_and_benchmark_need_only_torch_and_transformers(tmp_path):
    absent = ["pydantic", "pyspark", "pyarrow", "pandas", "hypothesis", "mlflow", "deepspeed", "psutil", "sklearn"]
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent}))")
    bare = {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert "needs a GPU" in run(["pytest", "-m", "gpu"], ROOT, CUDA_VISIBLE_DEVICES="", **bare).stdout
    table = run([sys.executable, "-m", "benchmarks.gpu", "--rehearse", "--seconds", "0.1"], ROOT, **bare).stdout
    *rows, generated, _, trained = [line.split("|") for line in table.splitlines() if "| packed |" in line]
    assert (generated[1].strip(), trained[2].strip()) == ("GPT-2", "training, batch 256")
    assert [(row[2].strip(), float(row[-2]) < 1e-4) for row in rows] == [("short", True), ("long", True)]
