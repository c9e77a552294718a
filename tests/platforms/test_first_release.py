"""Release 0.1.0 itself, from the repository's history, refuses a table that has been brought to format 2."""

import subprocess
import sys

from sparkhf import score_table
from tests.helpers.reference import ROOT
from tests.helpers.spark.commands import run
from tests.helpers.spark.tables import edit, history, reviews, save

RELEASE_COMMIT = "04a171a"


def test_release_refuses_its_own_table_once_that_is_migrated(spark, tiny, tmp_path):
    archive = subprocess.run(["git", "archive", RELEASE_COMMIT], cwd=ROOT, capture_output=True, check=True).stdout
    (release := tmp_path / "release").mkdir()
    subprocess.run(["tar", "-x"], input=archive, cwd=release, check=True)
    job = {
        "model": tiny.make(),
        "input": save(reviews(spark), tmp_path / "in"),
        "output": tmp_path / "out",
        "key": "id",
    }
    command = [sys.executable, release / "jobs/infer.py", *(f"--{name}={value}" for name, value in job.items())]
    run(command, tmp_path, PYTHONPATH=str(release))
    assert '"format": 1' in history(spark, job["output"])[0].userMetadata

    migrated = score_table(**job)
    assert (migrated.scored, migrated.written) == (0, 0)
    edit(spark, job["input"], "DELETE FROM {t} WHERE id = 1")
    commits = history(spark, job["output"])
    refused = run([*command, "--overwrite"], tmp_path, expect=2, PYTHONPATH=str(release))
    assert "has format 2, from a newer sparkhf" in refused.stderr
    assert history(spark, job["output"]) == commits
