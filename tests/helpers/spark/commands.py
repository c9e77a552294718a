"""Runs commands as a user's shell would."""

import json
import os
import subprocess
import sys
import sysconfig
import time
import venv
from contextlib import suppress
from pathlib import Path

import psutil

from tests.helpers.reference import ROOT
from tests.helpers.spark.jvm import QUICK_JVM, QUICK_SPARK

BIN = Path(sys.executable).parent
SUBMIT = [ROOT / "spark-submit.sh", "--properties-file", "conf/spark/local.conf", "--master", "local[2]"]
QUICK_OPTIONS = " ".join([QUICK_JVM, *(f'"-D{name}={value}"' for name, value in QUICK_SPARK.items())])


def python_without_sparkhf(folder):
    """It sees this one's packages, but not the hook by which an editable sparkhf is found."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "others.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin/python"


def as_flags(settings):
    return [str(part) for name, value in settings.items() for part in (f"--{name.replace('_', '-')}", value)]


def users_environment(**changes):
    ours = {name: value for name, value in os.environ.items() if name.startswith("MLFLOW_") and "TELEMETRY" not in name}
    environment = {name: value for name, value in os.environ.items() if name not in (*ours, "PYSPARK_PYTHON")}
    return {**environment, "PATH": f"{BIN}:{os.environ['PATH']}", "SPARK_SUBMIT_OPTS": QUICK_OPTIONS, **changes}


def run(command, folder, expect=0, **environment):
    environment = users_environment(**environment)
    finished = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
    assert finished.returncode == expect, finished.stdout + finished.stderr
    return finished


def summary(finished):
    return json.loads(finished.stdout.splitlines()[-1])


def command_of(process):
    """Empty for one that has ended, such as the shell in which spark-class built the JVM's command."""
    with suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline())
    return ""


def assert_all_end(pids):
    def is_running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 60
    while alive := list(filter(is_running, pids)):
        assert time.monotonic() < deadline, [psutil.Process(pid).cmdline() for pid in alive]
        time.sleep(0.2)
