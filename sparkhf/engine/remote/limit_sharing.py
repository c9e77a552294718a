"""Makes limits hold over all tasks of a job: the driver keeps the one `Limiter`, and the tasks ask it over TCP.

A message is a line of JSON. A task's first one is the limiter's name, which is random and so serves as its password.
No message holds a row or a key.
"""

import json
import secrets
import socket
import socketserver
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from sparkhf.engine.remote.limits import Limiter, Limits, Permits

CONNECT_SECONDS = 5
REPLY_SECONDS = 120
MAX_MESSAGE_BYTES = 256

# These are the driver's limiters, by name. A UDF may be run at any later time, so they stay.
_limiters: dict[str, Limiter] = {}


@dataclass(frozen=True)
class SharedLimits:
    """How a task gets its permits. It is pickled with the UDF.

    Attributes:
        limits: The limits of the whole job.
        tasks: How many tasks may run at once. Each keeps to an equal share of the limits if it cannot ask the driver.
        address: The driver's host and port, unless the driver is a Spark Connect client, which tasks cannot reach.
        name: The name of the limiter on the driver.
    """

    limits: Limits
    tasks: int
    address: tuple[str, int] | None = None
    name: str = field(default="", repr=False)

    def open(self, task_index: int) -> tuple[Permits, list[str]]:
        """Returns a task's permits, and any warnings about them."""
        warnings = []
        if self.address:
            try:
                return _DriverPermits(self.address, self.name), []
            except OSError:
                warnings.append("A task cannot reach the driver, and so keeps to a fixed share of the request limits.")
        if self.tasks > self.limits.concurrency:
            warnings.append(f'Up to {self.tasks} tasks send a request each, which is more than "max_concurrency".')
        return Limiter(self.limits.share(task_index, self.tasks)), warnings


def share_from_driver(limiter: Limiter, tasks: int, host: str, bind_address: str) -> SharedLimits:
    """Lets tasks ask this limiter. They reach this process at `host`, and it listens on `bind_address`."""
    name = secrets.token_hex(16)
    _limiters[name] = limiter
    return SharedLimits(limiter.limits, tasks, (host, _listen(bind_address)), name)


@cache
def _listen(bind_address: str) -> int:
    """Starts this process's server, and returns its port."""

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in bind_address else socket.AF_INET
        daemon_threads = True
        request_queue_size = socket.SOMAXCONN

    server = Server((bind_address, 0), _TaskHandler)
    threading.Thread(target=server.serve_forever, name="sparkhf-limits", daemon=True).start()
    return server.server_address[1]


class _TaskHandler(socketserver.StreamRequestHandler):
    """Answers one task. If the task dies, its connection closes, and its requests count as finished and paid for."""

    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(OSError, ValueError, TypeError, KeyError):
            limiter = _limiters[self._receive()]
            estimates_in_flight: list[int] = []
            try:
                self._answer(limiter, estimates_in_flight)
            finally:
                for estimate in estimates_in_flight:
                    limiter.finish(estimate, estimate, 0)

    def _answer(self, limiter: Limiter, estimates_in_flight: list[int]) -> None:
        self._send(True)
        while True:
            action, estimate, *outcome = self._receive()
            if action == "finish":
                estimates_in_flight.remove(estimate)
                limiter.finish(estimate, *outcome)
                continue
            wait = limiter.try_start(estimate)
            if wait == 0:
                estimates_in_flight.append(estimate)
            self._send(wait)

    def _receive(self) -> Any:
        return json.loads(self.rfile.readline(MAX_MESSAGE_BYTES))

    def _send(self, value: Any) -> None:
        self.wfile.write(json.dumps(value).encode() + b"\n")


class _DriverPermits:
    """The `Permits` of a task that asks the driver. Its methods raise OSError if the driver is gone."""

    def __init__(self, address: tuple[str, int], name: str) -> None:
        self._socket = socket.create_connection(address, CONNECT_SECONDS)
        self._socket.settimeout(REPLY_SECONDS)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._replies = self._socket.makefile("rb")
        self._lock = threading.Lock()
        self._ask(name)

    def try_start(self, estimated_tokens: int) -> float:
        return self._ask(["start", estimated_tokens])

    def finish(self, estimated_tokens: int, used_tokens: int, pause_seconds: float) -> None:
        with self._lock:
            self._send(["finish", estimated_tokens, used_tokens, pause_seconds])

    def close(self) -> None:
        self._replies.close()
        self._socket.close()

    def _ask(self, message: Any) -> Any:
        with self._lock:
            self._send(message)
            reply = self._replies.readline(MAX_MESSAGE_BYTES)
        if not reply:
            raise ConnectionError("The driver no longer gives out permits for requests.")
        return json.loads(reply)

    def _send(self, message: Any) -> None:
        self._socket.sendall(json.dumps(message).encode() + b"\n")
