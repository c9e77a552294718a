"""Starts servers on loopback, and runs a file of tests in a process of its own."""

import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil

from tests.helpers.reference import ROOT
from tests.helpers.spark.commands import run

# scripts/setup-platforms.sh installs the S3 server here, and the JARs that Spark lacks.
INSTALLED = ROOT / ".venv-platforms"
START_SECONDS = 180


def installed(name):
    """Returns the path of something that scripts/setup-platforms.sh installs."""
    assert (INSTALLED / name).exists(), f"{INSTALLED / name} is missing. Run scripts/setup-platforms.sh."
    return INSTALLED / name


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def kill_tree(process):
    """Kills a process that the caller has started, and all that descend from it."""
    with suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait(60)


@contextmanager
def running(command, folder, environment, port=None):
    """Yields the process of a command, once it listens on `port`. It runs in `folder`, and logs to "log" there."""
    folder.mkdir(parents=True, exist_ok=True)
    log_file = folder / "log"
    with log_file.open("a") as log:
        process = psutil.Popen(
            list(map(str, command)), cwd=folder, env=environment, stdout=log, stderr=subprocess.STDOUT
        )
    try:
        deadline = time.monotonic() + START_SECONDS
        while port and not _is_listening(process, port):
            assert process.poll() is None and time.monotonic() < deadline, log_file.read_text()
            time.sleep(0.2)
        yield process
    finally:
        kill_tree(process)


def _is_listening(process, port):
    """Returns whether the process or a child of it has the port, which another program may have taken meanwhile."""
    with suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        return any(each.laddr.port == port for member in family for each in member.net_connections())
    return False


def run_tests(file, folder, **environment):
    """Runs a file of tests/platforms, for tests that need a session of their own. Returns all that they printed."""
    command = [sys.executable, "-m", "pytest", "-q", "-s", "--tb=short", f"--basetemp={folder}"]
    finished = run([*command, f"tests/platforms/{file}"], ROOT, timeout=3600, **environment)
    assert re.match(r"\d+ passed(, \d+ warnings?)? in", finished.stdout.splitlines()[-1]), finished.stdout
    return finished.stdout + finished.stderr
