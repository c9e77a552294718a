"""Models and tables, as they were first written, are used as they are."""

import json
import tarfile

import numpy as np
import pytest

from sparkhf.spark.io.output import Output
from sparkhf.spark.io.tables import Input
from tests.golden.generate_judging import ROWS, answers
from tests.helpers.reference import ROOT


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("golden")
    with tarfile.open(ROOT / "tests/golden/judging/stores.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "judging"


@pytest.mark.parametrize("name", ROWS)
def test_logged_model_gives_its_answers(mlflow, stores, name):
    client = mlflow.MlflowClient()
    client.create_model_version(client.create_registered_model(f"golden-{name}").name, str(stores / name))
    expected = json.loads((stores / "expected.json").read_text())[name]
    found = answers(f"models:/golden-{name}/1", ROWS[name])
    if name == "thresholded":
        assert found == expected and set(found) == {"bad", "fine"}
    else:
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(("table", "job"), [("judged", "evaluate"), ("differences", "compare")])
def test_job_may_replace_its_own_rows(spark, stores, table, job):
    output = Output(spark, str(stores / table))
    output.check(Input(spark.range(1), "rows"), overwrite=False, job=job)
    assert output.is_written_by(job)
