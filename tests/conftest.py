"""The environment that all tests run in, and their shared fixtures."""

import gc
import os
import shutil
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.helpers.spark.jvm import LONG_LIVED_JVM, QUICK_SPARK, UNOPTIMIZED_SPARK
from tests.helpers.tiny import TinyModels

HELPERS_THAT_ASSERT = [
    "cascades",
    "documents",
    "generating",
    "images",
    "platforms.processes",
    "rank_work",
    "reference",
    "saved.sentence",
    "spark.cascades",
    "spark.commands",
    "spark.document_index",
    "spark.judging",
    "spark.tables",
    "text_tasks",
    "training",
]
pytest.register_assert_rewrite(*(f"tests.helpers.{name}" for name in HELPERS_THAT_ASSERT))

gc.set_threshold(50_000)
SCRATCH = Path(tempfile.mkdtemp(prefix="sparkhf-tests-"))
# Set before anything reads them, and inherited by Spark and its workers.
os.environ.update(
    SPARK_LOCAL_IP="127.0.0.1",
    SPARKHF_CACHE_DIR=str(SCRATCH / "node"),
    HF_MODULES_CACHE=str(SCRATCH / "modules"),
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_DATASETS_CACHE=str(SCRATCH / "datasets"),
    MLFLOW_DISABLE_TELEMETRY="true",
    SPARK_SUBMIT_OPTS=LONG_LIVED_JVM,
    GLOO_SOCKET_IFNAME="lo",
    PYSPARK_PYTHON=sys.executable,
)
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # more would spin on the core that the other process needs
for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID"):
    os.environ.pop(name, None)
# `pytest -m gpu` runs without it.
if find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
    settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """Collects only tests/gpu for `-m gpu`, since the others import packages that a GPU machine may lack."""
    is_other_folder = collection_path.parent == Path(__file__).parent and collection_path.name != "gpu"
    return (config.option.markexpr == "gpu" and is_other_folder) or None


def pytest_unconfigure():
    shutil.rmtree(SCRATCH, ignore_errors=True)


@pytest.fixture(scope="session")
def tiny():
    """Returns the maker of tiny random models, which builds each once for all tests."""
    return TinyModels(SCRATCH / "models")


@pytest.fixture(scope="session")
def spark():
    import sparkhf

    session = sparkhf.spark_session(
        {
            **QUICK_SPARK,
            **UNOPTIMIZED_SPARK,
            "spark.master": "local[2]",
            "spark.sql.warehouse.dir": str(SCRATCH / "warehouse"),
            "spark.python.daemon.module": "tests.helpers.spark.warm_daemon",
            "spark.sql.artifact.isolation.enabled": "false",
        }
    )
    yield session
    session.stop()


@pytest.fixture(scope="session")
def mlflow():
    """Returns the mlflow module, set to one SQLite store for all tests, since making one takes seconds."""
    import mlflow

    mlflow.set_tracking_uri(f"sqlite:///{SCRATCH}/mlflow.db")
    mlflow.set_experiment(experiment_id=mlflow.create_experiment("tests", str(SCRATCH / "artifacts")))
    return mlflow


@pytest.fixture
def witness(tiny, tmp_path):
    """Returns a tiny model that records each load and each row that it scores."""
    return tiny.witness(tmp_path / "witness")


@pytest.fixture
def rank_in_this_process(monkeypatch):
    """Trains on one worker without a new process, whose imports take longer than a tiny model's training."""
    from sparkhf.spark.launchers import LAUNCHERS
    from tests.helpers.training import launch_in_this_process

    monkeypatch.setitem(LAUNCHERS, "single", launch_in_this_process)
