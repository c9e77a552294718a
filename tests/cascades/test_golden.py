"""A cascade and a table of its teacher's labels, as they were first written, are used as they are."""

import json
import tarfile

import pytest

from tests.golden.generate_cascade import answers, distill
from tests.helpers.reference import ROOT


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("golden")
    with tarfile.open(ROOT / "tests/golden/cascade/stores.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "cascade"


def test_logged_cascade_gives_its_answers_under_the_same_fingerprint(spark, mlflow, stores, tmp_path):
    client = mlflow.MlflowClient()
    client.create_model_version(client.create_registered_model("golden-cascade").name, str(stores / "model"))
    expected = json.loads((stores / "expected.json").read_text())["answers"]
    assert answers(spark, "models:/golden-cascade/1", tmp_path / "scored") == expected
    assert {who for *_, who in expected} == {"student", "teacher"}


def test_same_rows_are_drawn_and_no_label_is_paid_for_again(spark, mlflow, stores):
    models = stores / "model/data/cascade"
    run = distill(spark, models / "teacher", models / "student", stores / "labels")
    assert (run.paid_rows, run.threshold) == (
        0,
        pytest.approx(json.loads((stores / "expected.json").read_text())["threshold"]),
    )
