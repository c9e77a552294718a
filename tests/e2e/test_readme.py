"""The README's examples, each with a Spark of its own."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from sparkhf import cli
from sparkhf.settings.base import parse_settings
from tests.helpers.reference import ROOT
from tests.helpers.spark.commands import run, summary
from tests.helpers.spark.jvm import QUICK_JVM

SPARKS_DEFAULTS = {"SPARK_SUBMIT_OPTS": QUICK_JVM}


def test_with_no_arguments_the_script_scores_its_sample(tmp_path):
    finished = run([ROOT / "spark-submit.sh"], tmp_path, **SPARKS_DEFAULTS)
    assert re.search(r"wonderful last scene\.\|POSITIVE", finished.stdout)
    assert [summary(finished)[name] for name in ("rows", "scored", "truncated", "backend")] == [8, 7, 1, "packed"]


@pytest.mark.examples
def test_readme_examples(tmp_path):
    (tmp_path / "spark-submit.sh").symlink_to(ROOT / "spark-submit.sh")
    blocks = re.findall(r"```(python|bash)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    # The first block is the two commands: one has a test of its own, and the other runs the tests.
    assert [line.split("#")[0].strip() for line in blocks[0][1].splitlines()] == ["./spark-submit.sh", "make test"]
    (_, python), (_, shell), (_, training) = blocks[1:]
    assert "POSITIVE" in run([sys.executable, "-c", python], tmp_path, **SPARKS_DEFAULTS).stdout
    assert summary(run(["bash", "-ec", shell], tmp_path, **SPARKS_DEFAULTS))["rows"] == 2
    # Training a real model takes too long here; tests/platforms runs that chain on a tiny one.
    for line in training.replace("\\\n", "").splitlines():
        _, script, *flags = shlex.split(line, comments=True)
        job, settings = cli._parse([Path(script).stem, *flags])
        assert parse_settings(job.settings, settings).model_fields_set


@pytest.mark.parametrize(
    ("options", "source"),
    [(["--properties-file", "conf/spark/local.conf"], "shared objects file"), (["--driver-class-path", "."], "file:")],
    ids=["as set up", "with a class path of the user's"],
)
def test_spark_starts_from_the_class_archive_or_quietly_without_it(tmp_path, options, source):
    (tmp_path / "job.py").write_text("print('started')")
    jvm_options = f"{QUICK_JVM} -Xlog:class+load:file=classes.log"
    finished = run([ROOT / "spark-submit.sh", *options, "job.py"], tmp_path, SPARK_SUBMIT_OPTS=jvm_options)
    assert finished.stdout == "started\n"
    assert f" org.apache.spark.deploy.SparkSubmit source: {source}" in (tmp_path / "classes.log").read_text()
