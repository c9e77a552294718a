"""Lets the threads of one task wait their turn for a permit, and turns them away once the task is to stop."""

import math
import threading
import time

from sparkhf.engine.remote.limits import OUT_OF_TOKENS, Permits

# A thread that waits looks this often at whether the task is to stop.
MAX_WAIT_SECONDS = 0.25


class NotSent(Exception):
    """A row was not answered, since the task has stopped sending. A later task or run takes it up."""


class Gate:
    """Stands between a task's threads and its permits. Only the first thread in line asks for one.

    Attributes:
        deadline: Until when new rows may start, by `time.monotonic()`. A row that has started goes on to its end.
        stopped: It is set once no request may be sent any more.
        is_out_of_tokens: Whether a request was turned away for the budget of tokens.
    """

    def __init__(self, permits: Permits) -> None:
        self.permits = permits
        self.deadline = math.inf
        self.stopped = threading.Event()
        self.is_out_of_tokens = False
        self._line = threading.Lock()
        self._request_ended = threading.Event()

    @property
    def takes_new_rows(self) -> bool:
        return not (self.stopped.is_set() or self.is_out_of_tokens) and time.monotonic() < self.deadline

    def enter(self, estimated_tokens: int, is_new_row: bool) -> None:
        """Waits until the request may start. Raises NotSent if it never may."""
        with self._line:
            while self.takes_new_rows if is_new_row else not self.stopped.is_set():
                self._request_ended.clear()
                wait = self.permits.try_start(estimated_tokens)
                if wait == 0:
                    return
                if wait == OUT_OF_TOKENS:
                    self.is_out_of_tokens = True
                    break
                self._request_ended.wait(min(wait, MAX_WAIT_SECONDS))
        raise NotSent

    def leave(self, estimated_tokens: int, used_tokens: int, pause_seconds: float) -> None:
        self.permits.finish(estimated_tokens, used_tokens, pause_seconds)
        self._request_ended.set()

    def sleep(self, seconds: float) -> None:
        """Waits before a request is tried again. Raises NotSent if the task stops meanwhile."""
        if self.stopped.wait(seconds):
            raise NotSent
