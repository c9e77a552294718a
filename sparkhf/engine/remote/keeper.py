"""Runs a node's server, and ends it with the Spark application: `python keeper.py FOLDER OWNER_PID COMMAND...`.

It is a process of its own, since Spark's Python workers come and go, and may be killed. It leads a process group that
holds all processes of the server, and it ends that group when:

- the server has ended, or the owner has, which is the process that starts the application's Python workers;
- no task has used the server for IDLE_SECONDS, or none uses it and another model needs its memory.
"""

import fcntl
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

# Each task that uses the server holds a shared lock on this file in the server's folder.
USERS_FILE = "users"
# A check for users locks that file too. Checks take turns by this one, so that none takes another for a user.
CHECKS_FILE = "checks"
# This file asks the keeper to end the server if no task uses it.
YIELD_FILE = "yield"
IDLE_SECONDS = 600
POLL_SECONDS = 0.2
# The server gets this long to end by itself.
GRACE_SECONDS = 5


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def is_in_use(folder: Path) -> bool:
    """Returns whether a task holds its lock on the server."""
    with (folder / CHECKS_FILE).open("a") as checks, (folder / USERS_FILE).open("a") as users:
        fcntl.flock(checks, fcntl.LOCK_EX)
        try:
            fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _watch(folder: Path, owner: psutil.Process, server: subprocess.Popen[bytes]) -> None:
    last_used = time.monotonic()
    while server.poll() is None and is_alive(owner):
        if is_in_use(folder):
            last_used = time.monotonic()
        elif (folder / YIELD_FILE).exists() or time.monotonic() - last_used > IDLE_SECONDS:
            return
        time.sleep(POLL_SECONDS)


def main() -> None:
    folder, owner_pid, *command = sys.argv[1:]
    owner = psutil.Process(int(owner_pid))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    server = subprocess.Popen(command)
    try:
        _watch(Path(folder), owner, server)
    finally:
        if server.returncode is not None:
            print(f"The server ended with the exit code {server.returncode}.", flush=True)
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(GRACE_SECONDS)
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
