import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.tiny import TinyModels

SCRATCH = Path(tempfile.mkdtemp(prefix="sparkhf-tests-"))
# Set before anything reads them, and inherited by Spark and its workers.
os.environ.update(
    SPARK_LOCAL_IP="127.0.0.1",
    SPARKHF_CACHE_DIR=str(SCRATCH / "node"),
    HF_MODULES_CACHE=str(SCRATCH / "modules"),
    HF_HUB_DISABLE_TELEMETRY="1",
    PYSPARK_PYTHON=sys.executable,
)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_unconfigure():
    shutil.rmtree(SCRATCH, ignore_errors=True)


@pytest.fixture(scope="session")
def tiny():
    return TinyModels(SCRATCH / "models")


@pytest.fixture(scope="session")
def spark():
    import sparkhf

    session = sparkhf.spark_session(
        {
            "spark.master": "local[2]",
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            "spark.sql.shuffle.partitions": "2",
            "spark.databricks.delta.snapshotPartitions": "1",
            "spark.sql.warehouse.dir": str(SCRATCH / "warehouse"),
        }
    )
    yield session
    session.stop()


@pytest.fixture
def witness(tiny, tmp_path):
    return tiny.witness(tmp_path / "witness")
