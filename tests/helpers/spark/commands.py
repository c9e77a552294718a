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
    """Returns a new Python that sees this one's packages, but not the hook that finds an editable sparkhf."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "others.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin/python"


def as_flags(settings):
    return [str(part) for name, value in settings.items() for part in (f"--{name.replace('_', '-')}", value)]


def users_environment(**changes):
    """Returns the environment for a command, without the tests' MLflow store and PYSPARK_PYTHON."""
    ours = {name: value for name, value in os.environ.items() if name.startswith("MLFLOW_") and "TELEMETRY" not in name}
    environment = {name: value for name, value in os.environ.items() if name not in (*ours, "PYSPARK_PYTHON")}
    return {**environment, "PATH": f"{BIN}:{os.environ['PATH']}", "SPARK_SUBMIT_OPTS": QUICK_OPTIONS, **changes}


def run(command, folder, expect=0, timeout=900, **environment):
    """Runs a command in a folder, asserts that its exit code is `expect`, and returns the finished process."""
    environment = users_environment(**environment)
    finished = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=timeout)
    assert finished.returncode == expect, finished.stdout + finished.stderr
    return finished


def install(python, *arguments):
    """Installs packages for a Python with uv, from the index that pip is set to."""
    configured = subprocess.run(
        [sys.executable, "-m", "pip", "config", "get", "global.index-url"], capture_output=True, text=True
    )
    index = os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("PIP_INDEX_URL") or configured.stdout.strip()
    run(
        [BIN / "uv", "pip", "install", "--python", python, *arguments],
        ROOT,
        **({"UV_DEFAULT_INDEX": index} if index else {}),
    )


def summary(finished):
    """Returns the JSON summary that a job printed as its last line."""
    return json.loads(finished.stdout.splitlines()[-1])


def command_of(process):
    """Returns a process's command line, or "" if it has ended, as the shell of spark-class soon does."""
    with suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline())
    return ""


def assert_all_end(pids):
    """Asserts that all the processes end within a minute."""

    def is_running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 60
    while alive := list(filter(is_running, pids)):
        assert time.monotonic() < deadline, [psutil.Process(pid).cmdline() for pid in alive]
        time.sleep(0.2)
