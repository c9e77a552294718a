"""Runs a rank as a child process and reports how it ended. Every launcher starts one of these for each rank.

So under any launcher, the first failure stops all ranks at once, and the driver learns that failure and not the
broken connections that follow from it.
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
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from sparkhf.distributed.messages import read_message, write_message
from sparkhf.distributed.rank_info import RankInfo
from sparkhf.errors import RankError, UsageError
from sparkhf.log import logger

if TYPE_CHECKING:
    from sparkhf.distributed.process_groups import ProcessGroup

# Launchers start all ranks together. The time allows for a network file system's cached listings.
ROLL_CALL_SECONDS = 120
LOG_TAIL_BYTES = 4000


@dataclass(frozen=True)
class Assignment:
    """What all ranks are told. Removing `folder` calls them off."""

    work: Callable[[ProcessGroup], None]
    folder: Path
    size: int
    threads: int
    device: str = "auto"
    gpu_share: float = 1.0
    interfaces: Sequence[str] = ()
    environment: Mapping[str, str] = field(default_factory=dict)  # from the driver

    def message_path(self, rank: int | str, event: str) -> Path:
        return self.folder / f"rank-{rank}.{event}"

    def message_paths(self, event: str) -> list[Path]:
        return sorted(self.folder.glob(self.message_path("*", event).name))

    def report_failure(self, rank: int, message: str, usage: bool = False, sudden: bool = False) -> None:
        # Nodes' clocks differ, so failures are ordered by how many came before. One with no last words is the cause.
        order = -1 if sudden else len(self.message_paths("failed"))
        with suppress(FileNotFoundError):
            write_message(
                self.message_path(rank, "failed"), {"rank": rank, "order": order, "message": message, "usage": usage}
            )

    def raise_failure(self) -> None:
        """Returns only if all ranks finished."""
        if not self.folder.exists():
            raise UsageError("Another run with the same data and settings took this one over, or its folder is gone.")
        if failures := [read_message(path) for path in self.message_paths("failed")]:
            first: dict[str, Any] = min(failures, key=lambda failure: failure["order"])
            output = (read_message(self.message_path(first["rank"], "output")) or "").strip()
            if not first["usage"]:
                raise RankError(first["message"], output=output)
            if output:
                logger.info(f"The last output of rank {first['rank']}:\n{output}")
            raise UsageError(first["message"])
        if len(self.message_paths("done")) < self.size:
            raise UsageError(self.why_unseen())

    def why_unseen(self) -> str:
        absent = ", ".join(str(rank) for rank in range(self.size) if not self.message_path(rank, "here").exists())
        return f'The node of rank {absent or "?"} cannot see {self.folder}. "work_dir" must be shared by all nodes.'


def supervise(assignment: Assignment, rank_info: RankInfo, environment: Mapping[str, str]) -> None:
    if not assignment.folder.exists():
        return
    write_message(assignment.message_path(rank_info.rank, "here"), socket.gethostname())
    # Spark puts the files of --py-files on the path of its own workers only.
    environment = {**environment, **assignment.environment, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    # What a rank has printed must be in its log even if it is killed.
    environment["PYTHONUNBUFFERED"] = "1"
    if names := assignment.interfaces:
        # NCCL takes a name for a prefix unless "=" leads. Horovod's Gloo takes one interface.
        listed = ",".join(names)
        environment |= {
            "NCCL_SOCKET_IFNAME": f"={listed}",
            "GLOO_SOCKET_IFNAME": listed,
            "HOROVOD_GLOO_IFACE": names[0],
        }
    command = [sys.executable, "-m", "sparkhf.distributed.rank"]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log) as child,
    ):
        try:
            assert child.stdin
            with suppress(BrokenPipeError):
                pickle.dump((assignment, rank_info), child.stdin)
                child.stdin.flush()
            code = _wait(child, assignment, rank_info.rank)
        finally:
            child.kill()
        if code == 0:
            write_message(assignment.message_path(rank_info.rank, "done"), True)
            return
        has_reported = assignment.message_path(rank_info.rank, "failed").exists()
        if code is not None and not has_reported:
            assignment.report_failure(rank_info.rank, _describe_exit(rank_info.rank, code), sudden=code < 0)
        if code is not None or has_reported:
            _leave_output(assignment, rank_info.rank, log)


def _describe_exit(rank: int, code: int) -> str:
    """Returns the error for a rank that ended without reporting one of its own."""
    how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    hint = " A lack of memory does that." if code == -signal.SIGKILL else ""
    return f"Rank {rank} on {socket.gethostname()} {how}.{hint}"


def _leave_output(assignment: Assignment, rank: int, log: IO[bytes]) -> None:
    """Passes the end of what a failed rank wrote to stdout and stderr on to the driver."""
    size = log.seek(0, os.SEEK_END)
    log.seek(max(0, size - LOG_TAIL_BYTES))
    with suppress(FileNotFoundError):  # Another run has taken this one over, and removed its folder.
        write_message(assignment.message_path(rank, "output"), log.read().decode(errors="replace"))


def _wait(child: subprocess.Popen[bytes], assignment: Assignment, rank: int) -> int | None:
    """The child's exit code, or None if it is to be stopped."""
    deadline = time.monotonic() + ROLL_CALL_SECONDS
    while assignment.folder.exists() and not assignment.message_paths("failed"):
        with suppress(subprocess.TimeoutExpired):
            return child.wait(1)
        if time.monotonic() > deadline and len(assignment.message_paths("here")) < assignment.size:
            assignment.report_failure(rank, assignment.why_unseen(), usage=True)
    return child.poll()
