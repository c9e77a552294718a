"""Starts one server for a model on each node or GPU, which the node's tasks share. `keeper.py` ends it.

A server has a folder in the node's cache, with its log and with `state.json`, which has its port and its keeper.
"""

import fcntl
import hashlib
import http.client
import ipaddress
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from importlib.resources import files
from pathlib import Path

import psutil
from filelock import FileLock

from sparkhf.engine.remote import keeper
from sparkhf.engine.remote.server_commands import HOST, ServerCommand
from sparkhf.engine.runtime.node_cache import MAX_UNUSED_SECONDS, cache_root
from sparkhf.errors import UsageError

# A large model may take many minutes to load and compile.
START_SECONDS = 1800
# A task that sees its server die more often than this gives up.
MAX_RESTARTS = 3
# The other tasks of a node report a failed start for this long, and do not each repeat it.
FAILURE_SECONDS = 10
LOG_TAIL_BYTES = 4000


@dataclass(frozen=True)
class _State:
    """A server that was started. Its keeper is known by its id and by its start time, since ids are used again."""

    port: int
    keeper_pid: int
    keeper_started: float

    def find_keeper(self) -> psutil.Process | None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(self.keeper_pid)
            if abs(process.create_time() - self.keeper_started) < 2 and keeper.is_alive(process):
                return process
        return None


def _servers_root() -> Path:
    return cache_root() / "servers"


def _read_state(folder: Path) -> _State | None:
    with suppress(FileNotFoundError, ValueError):
        return _State(**json.loads((folder / "state.json").read_bytes()))
    return None


def _short_hash(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def end_idle_servers(gpus: Sequence[str], except_for: Path | None = None) -> None:
    """Ends the servers on these GPUs that no task uses, and waits until their memory is free."""
    for folder in _servers_root().glob(f"{_short_hash(*gpus)}-*"):
        state = _read_state(folder)
        process = state.find_keeper() if state else None
        if folder == except_for:
            continue
        if process:
            (folder / keeper.YIELD_FILE).touch()
            while keeper.is_alive(process) and not keeper.is_in_use(folder):
                time.sleep(keeper.POLL_SECONDS)
            (folder / keeper.YIELD_FILE).unlink(missing_ok=True)
        elif time.time() - folder.stat().st_mtime > MAX_UNUSED_SECONDS:
            shutil.rmtree(folder, ignore_errors=True)


class NodeServer:
    """The `Target` for the setting "server". While a task has it open, the server stays.

    Args:
        command: How to start the server.
        fetch_files: Returns the folder with the model's files on this node.
        identity: What the tasks that may share the server have in common: their application and their model.
        gpus: The addresses of the GPUs that Spark gave the task.
        owner_pid: The process with which the server is to end.
    """

    api_key = None

    def __init__(
        self,
        command: ServerCommand,
        fetch_files: Callable[[], Path],
        identity: str,
        gpus: Sequence[str],
        owner_pid: int,
    ) -> None:
        self.command = command
        self.fetch_files = fetch_files
        self.gpus = gpus
        self.owner_pid = owner_pid
        self.title = f"The server on {socket.gethostname()}"
        self.warnings: list[str] = []
        self.folder = _servers_root() / f"{_short_hash(*gpus)}-{_short_hash(identity, command)}"
        self.folder.mkdir(parents=True, exist_ok=True)
        self._users = (self.folder / keeper.USERS_FILE).open("a")
        fcntl.flock(self._users, fcntl.LOCK_SH)
        self._lock = threading.Lock()
        self._seen_states: set[_State] = set()

    def close(self) -> None:
        self._users.close()

    def locate(self) -> tuple[str, str]:
        """Returns the base URL and the model's name once the server answers. Starts it unless it runs.

        Raises UsageError, with the end of the server's log, if it does not start or keeps dying.
        """
        with self._lock, FileLock(self.folder / "start.lock"):
            model_folder = self.fetch_files()
            state = _read_state(self.folder)
            if state is None or not self._wait_until_ready(state):
                state = self._start(model_folder)
            self._seen_states.add(state)
            if len(self._seen_states) > 1:
                self.warnings = [f"{self.title} died, and was started again. Its log is in {self.folder}."]
            return f"http://{HOST}:{state.port}/v1", str(model_folder)

    def _start(self, model_folder: Path) -> _State:
        failure_file = self.folder / "failure"
        if failure_file.exists() and time.time() - failure_file.stat().st_mtime < FAILURE_SECONDS:
            raise UsageError(failure_file.read_text(encoding="utf-8"))
        try:
            if len(self._seen_states) > MAX_RESTARTS:
                raise self._failure(f"has died {len(self._seen_states)} times")
            self.command.has_gpu(self.gpus)
            end_idle_servers(self.gpus, except_for=self.folder)
            state = self._launch(model_folder)
            if not self._wait_until_ready(state):
                raise self._failure("ended before it answered")
            self._check_is_on_loopback(state)
        except UsageError as error:
            failure_file.write_text(str(error), encoding="utf-8")
            raise
        return state

    def _launch(self, model_folder: Path) -> _State:
        with socket.create_server((HOST, 0)) as listener:
            port = listener.getsockname()[1]
        arguments = self.command.arguments(model_folder, port)
        # sparkhf may have come in a zip file, which Python cannot run a script from.
        script = self.folder / "keeper.py"
        script.write_bytes(files(__package__).joinpath("keeper.py").read_bytes())
        with (self.folder / "log").open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, script, self.folder, str(self.owner_pid), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self.command.environment(self.gpus),
                start_new_session=True,
            )
        state = _State(port, process.pid, psutil.Process(process.pid).create_time())
        (self.folder / "state.json").write_text(json.dumps(asdict(state)))
        threading.Thread(target=_clean_up_after, args=[process], daemon=True).start()
        return state

    def _wait_until_ready(self, state: _State) -> bool:
        """Returns True once the server answers, or False once it has ended."""
        deadline = time.monotonic() + START_SECONDS
        while process := state.find_keeper():
            if _is_ready(state.port):
                return True
            if time.monotonic() > deadline:
                process.terminate()
                raise self._failure(f"has not answered on its port within {START_SECONDS} s")
            time.sleep(keeper.POLL_SECONDS)
        return False

    def _check_is_on_loopback(self, state: _State) -> None:
        process = state.find_keeper()
        if process and (addresses := open_addresses(process.children(recursive=True), state.port)):
            process.terminate()
            raise UsageError(
                f"{self.title} listens on {addresses[0]}, where anyone could use it, and was ended. "
                f'Add "--host {HOST}" or the like to its command.'
            )

    def _failure(self, problem: str) -> UsageError:
        with (self.folder / "log").open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
            tail = log.read().decode(errors="replace").strip()
        return UsageError(f"{self.title} {problem}. This is the end of its log, {self.folder / 'log'}:\n{tail}")


def _clean_up_after(keeper_process: subprocess.Popen[bytes]) -> None:
    """Waits for a keeper, and ends what is left of its process group, as the server is if the keeper was killed."""
    keeper_process.wait()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(keeper_process.pid, signal.SIGKILL)


def _is_ready(port: int) -> bool:
    """Returns whether a server answers. One that is still loading refuses the connection, or says 503."""
    connection = http.client.HTTPConnection(HOST, port, timeout=10)
    with suppress(OSError, http.client.HTTPException), closing(connection):
        connection.request("GET", "/health")
        return connection.getresponse().status < 500
    return False


def open_addresses(processes: Sequence[psutil.Process], port: int) -> list[str]:
    """Returns the addresses besides loopback at which the processes listen on the port."""
    addresses = []
    for process in processes:
        with suppress(psutil.Error):
            # The method is called "connections" before psutil 6.
            list_connections = getattr(process, "net_connections", None) or process.connections
            listening = [each.laddr for each in list_connections() if each.status == psutil.CONN_LISTEN]
            addresses += [address.ip for address in listening if address.port == port]
    return [address for address in addresses if not ipaddress.ip_address(address).is_loopback]
