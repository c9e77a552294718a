"""Runs a rank as a child process and reports how it ended. Every launcher starts a supervisor for each rank.

So under any launcher, the first failure stops all ranks at once, and the driver learns of that failure and not of the
broken connections that follow from it.

A rank's events are messages in the assignment's folder, in files named rank-<rank>.<event>:

    here: The supervisor has started, and can see the folder.
    worked: The rank has done its work, and waits for the others.
    done: The rank's process has exited without an error.
    failed: The rank has failed. The message holds the error.
    output: The message holds the end of a failed rank's stdout and stderr.
"""

from __future__ import annotations

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Any

from sparkhf.distributed.messages import read_message, write_message
from sparkhf.distributed.rank_info import RankInfo
from sparkhf.distributed.shared_paths import SharedPath, list_folder
from sparkhf.errors import RankError, UsageError
from sparkhf.log import logger

if TYPE_CHECKING:
    from sparkhf.distributed.process_groups import ProcessGroup

# Every supervisor must have reported "here" within this time. Launchers start all ranks together, so the time only
# allows for a network file system's cached listings.
STARTUP_TIMEOUT_SECONDS = 120
LOG_TAIL_BYTES = 4000


@dataclass(frozen=True)
class Assignment:
    """What the driver tells all ranks of a launch.

    Attributes:
        work: The function that each rank calls with its process group.
        folder: The shared folder for the ranks' messages. Removing it stops the ranks.
        size: The number of ranks.
        threads: The number of CPU threads that each rank computes with.
        device: The setting "device".
        gpu_share: The fraction of a GPU that Spark assigns to a task.
        interfaces: The network interfaces that the ranks must use, if the user named any.
        environment: The driver's environment variables that the ranks get too.
    """

    work: Callable[[ProcessGroup], None]
    folder: SharedPath
    size: int
    threads: int
    device: str = "auto"
    gpu_share: float = 1.0
    interfaces: Sequence[str] = ()
    environment: Mapping[str, str] = field(default_factory=dict)

    def message_path(self, rank: int | str, event: str) -> SharedPath:
        """Returns the path of the message in which a rank reports an event."""
        return self.folder / f"rank-{rank}.{event}"

    def message_paths(self, event: str) -> list[SharedPath]:
        """Returns the path of a message for each rank that has reported the event."""
        pattern = self.message_path("*", event).name
        return list_folder(self.folder, pattern)

    def report_failure(self, rank: int, message: str, is_usage_error: bool = False, was_killed: bool = False) -> None:
        """Records a rank's failure, which makes every supervisor stop its rank. Does nothing if the folder is gone."""
        # Nodes' clocks differ, so failures are ordered by how many came before. A rank that a signal killed goes first,
        # since it is the cause of the others' failures.
        order = -1 if was_killed else len(self.message_paths("failed"))
        failure = {"rank": rank, "order": order, "message": message, "usage": is_usage_error}
        with suppress(FileNotFoundError):
            write_message(self.message_path(rank, "failed"), failure)

    def raise_failure(self) -> None:
        """Raises the first failure of the ranks, as a RankError or a UsageError. Returns only if all ranks finished."""
        if not self.folder.exists():
            raise UsageError("Another run with the same data and settings took this one over, or its folder is gone.")
        failures = [read_message(path) for path in self.message_paths("failed")]
        if failures:
            first: dict[str, Any] = min(failures, key=lambda failure: failure["order"])
            output = (read_message(self.message_path(first["rank"], "output")) or "").strip()
            if not first["usage"]:
                raise RankError(first["message"], output=output)
            if output:
                logger.info(f"The last output of rank {first['rank']}:\n{output}")
            raise UsageError(first["message"])
        if len(self.message_paths("done")) < self.size:
            raise UsageError(self.describe_missing_ranks())

    def describe_missing_ranks(self) -> str:
        """Returns the error for ranks that never reported "here", because their nodes cannot see the folder."""
        missing = ", ".join(str(rank) for rank in range(self.size) if not self.message_path(rank, "here").exists())
        return f'The node of rank {missing or "?"} cannot see {self.folder}. "work_dir" must be shared by all nodes.'


def supervise(assignment: Assignment, rank_info: RankInfo, environment: Mapping[str, str]) -> None:
    """Runs one rank in a child process until it ends or must be stopped, and reports the outcome in messages.

    A rank's failure is not raised here. The driver raises it, with `Assignment.raise_failure`.
    """
    if not assignment.folder.exists():
        return
    rank = rank_info.rank
    write_message(assignment.message_path(rank, "here"), socket.gethostname())
    rank_environment = _build_rank_environment(assignment, environment)
    command = [sys.executable, "-m", "sparkhf.distributed.rank"]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, env=rank_environment, stdin=subprocess.PIPE, stdout=log, stderr=log) as child,
    ):
        try:
            assert child.stdin
            with suppress(BrokenPipeError):
                pickle.dump((assignment, rank_info), child.stdin)
                child.stdin.flush()
            exit_code = _wait_for_exit(child, assignment, rank)
        finally:
            child.kill()
        _report_outcome(assignment, rank, exit_code, log)


def _build_rank_environment(assignment: Assignment, launcher_environment: Mapping[str, str]) -> dict[str, str]:
    environment = {**launcher_environment, **assignment.environment}
    # Spark puts the files of --py-files on the path of its own workers only.
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    # What a rank has printed must be in its log even if it is killed.
    environment["PYTHONUNBUFFERED"] = "1"
    if assignment.interfaces:
        interface_list = ",".join(assignment.interfaces)
        # Without the "=", NCCL takes each name for a prefix.
        environment["NCCL_SOCKET_IFNAME"] = f"={interface_list}"
        environment["GLOO_SOCKET_IFNAME"] = interface_list
        # Horovod's Gloo takes only one interface.
        environment["HOROVOD_GLOO_IFACE"] = assignment.interfaces[0]
    return environment


def _wait_for_exit(child: subprocess.Popen[bytes], assignment: Assignment, rank: int) -> int | None:
    """Returns the child's exit code, or None if it must be stopped because a rank failed or the folder is gone."""
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while assignment.folder.exists() and not assignment.message_paths("failed"):
        with suppress(subprocess.TimeoutExpired):
            return child.wait(timeout=1)
        if time.monotonic() > deadline and len(assignment.message_paths("here")) < assignment.size:
            assignment.report_failure(rank, assignment.describe_missing_ranks(), is_usage_error=True)
    return child.poll()


def _report_outcome(assignment: Assignment, rank: int, exit_code: int | None, log: IO[bytes]) -> None:
    """Writes the messages that say how a rank ended. `exit_code` is None if the supervisor stopped it."""
    if exit_code == 0:
        write_message(assignment.message_path(rank, "done"), True)
        return
    has_reported = assignment.message_path(rank, "failed").exists()
    if exit_code is not None and not has_reported:
        assignment.report_failure(rank, _describe_exit(rank, exit_code), was_killed=exit_code < 0)
    if exit_code is not None or has_reported:
        _report_output(assignment, rank, log)


def _describe_exit(rank: int, exit_code: int) -> str:
    """Returns the error for a rank that ended without reporting an error itself."""
    ending = f"was ended by {signal.Signals(-exit_code).name}" if exit_code < 0 else f"exited with code {exit_code}"
    hint = " A lack of memory does that." if exit_code == -signal.SIGKILL else ""
    return f"Rank {rank} on {socket.gethostname()} {ending}.{hint}"


def _report_output(assignment: Assignment, rank: int, log: IO[bytes]) -> None:
    """Passes the end of what a failed rank wrote to stdout and stderr on to the driver."""
    size = log.seek(0, os.SEEK_END)
    log.seek(max(0, size - LOG_TAIL_BYTES))
    with suppress(FileNotFoundError):  # Another run has taken this one over, and removed its folder.
        write_message(assignment.message_path(rank, "output"), log.read().decode(errors="replace"))
