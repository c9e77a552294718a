"""A work folder on a mount that lacks what a disk has, as a Volume or a bucket under FUSE does."""

import errno
from pathlib import Path

import pytest

import sparkhf
from tests.helpers.spark.tables import assert_in_step
from tests.helpers.training import base_model, examples


@pytest.fixture(params=[["chmod"], ["chmod", "replace"]], ids="+".join)
def mount(request, tmp_path, monkeypatch):
    """Returns a folder in which the driver finds these operations refused."""

    def refuse_in_mount(name):
        operation = getattr(Path, name)

        def checked(path, *arguments, **options):
            if path.is_relative_to(tmp_path / "mount"):
                raise OSError(errno.ENOTSUP, "Operation not supported")
            return operation(path, *arguments, **options)

        monkeypatch.setattr(Path, name, checked)

    for name in request.param:
        refuse_in_mount(name)
    return tmp_path / "mount"


@pytest.mark.usefixtures("rank_in_this_process", "mlflow")
def test_training_and_csv_files(spark, tiny, mount, tmp_path):
    rows = spark.createDataFrame(examples(40), "text string, label string")
    settings = {"input": rows, "validation": rows, "epochs": 2, "workers": 1, "checkpoint_steps": 2}
    on_disk = sparkhf.train(base_model(tiny), **settings, work_dir=tmp_path / "disk")
    assert sparkhf.train(base_model(tiny), **settings, work_dir=mount).metrics == pytest.approx(on_disk.metrics)

    (tmp_path / "mails.csv").write_text("text\ni hated it\n")
    sparkhf.score_table(tiny.make(), input=tmp_path / "mails.csv", output=tmp_path / "out", work_dir=mount)
    assert_in_step(spark, tiny.make(), spark.sql("SELECT 'i hated it' AS text"), tmp_path / "out")
    assert not list(mount.iterdir())
