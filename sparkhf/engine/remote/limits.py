"""Decides when a request may start: within a concurrency, two rates, and a budget of tokens."""

import math
import threading
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    # Workers import this module too, and have no use for pydantic.
    from sparkhf.settings.remote import RemoteSettings

# A request that waits for another to finish asks again after this many seconds.
POLL_SECONDS = 0.02
# Requests are spread evenly. Those that are late may catch up by this many seconds, which each minute makes room for.
CATCH_UP_SECONDS = 0.25
PACED_MINUTE = 60 + CATCH_UP_SECONDS
# A request's tokens are only predicted when it starts, so their minute has more room.
PACED_TOKEN_MINUTE = 61
# `try_start` returns this instead of a time to wait, if the budget will never allow the request.
OUT_OF_TOKENS = -1.0


@dataclass(frozen=True)
class Limits:
    """The limits on the requests of a job, or of one of its tasks. Infinity stands for no limit."""

    concurrency: float = math.inf
    requests_per_minute: float = math.inf
    tokens_per_minute: float = math.inf
    tokens_to_spend: float = math.inf

    @staticmethod
    def of_settings(settings: "RemoteSettings") -> "Limits":
        """Returns the limits that the settings give. A node's own server has none by default."""
        return Limits(
            concurrency=settings.concurrency or math.inf,
            requests_per_minute=settings.requests_per_minute or math.inf,
            tokens_per_minute=settings.tokens_per_minute or math.inf,
        )

    def share(self, index: int, count: int) -> "Limits":
        """Returns the part of the limits for one of `count` tasks that cannot talk to each other."""
        concurrency = self.concurrency
        if concurrency < math.inf:
            concurrency = max(1, concurrency // count + (index % count < concurrency % count))
        return replace(
            self,
            concurrency=concurrency,
            requests_per_minute=self.requests_per_minute / count,
            tokens_per_minute=self.tokens_per_minute / count,
            tokens_to_spend=self.tokens_to_spend / count,
        )


class Permits(Protocol):
    """What a request asks before it starts, and tells when it has ended."""

    def try_start(self, estimated_tokens: int) -> float:
        """Returns 0 if the request may start now, the seconds after which to ask again, or OUT_OF_TOKENS."""

    def finish(self, estimated_tokens: int, used_tokens: int, pause_seconds: float) -> None:
        """Ends a request that has started. No other starts for `pause_seconds`, which the server has asked for."""

    def close(self) -> None:
        """Says that the task will send no more requests."""


class Limiter:
    """The `Permits` for some limits. Any number of threads may use it.

    A request's tokens are known only from its reply. Until then the budget holds its whole estimate back, and the
    rate is charged what earlier requests have used for an estimate of that size.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.spent_tokens = 0
        self._lock = threading.Lock()
        self._reserved_tokens = 0
        self._estimates_of_spent = 0
        # For each request in flight, these are the tokens that the rate was charged.
        self._charges: list[float] = []
        self._next_request_time = self._next_token_time = self._paused_until = time.monotonic()

    def try_start(self, estimated_tokens: int) -> float:
        limits = self.limits
        with self._lock:
            if self.spent_tokens + self._reserved_tokens + estimated_tokens > limits.tokens_to_spend:
                return POLL_SECONDS if self._charges else OUT_OF_TOKENS
            if len(self._charges) >= limits.concurrency:
                return POLL_SECONDS
            now = time.monotonic()
            wait = max(self._next_request_time, self._next_token_time, self._paused_until) - now
            if wait > 0:
                return wait
            usual_share = self.spent_tokens / self._estimates_of_spent if self._estimates_of_spent else 1
            charge = estimated_tokens * usual_share
            earliest = now - CATCH_UP_SECONDS
            self._next_request_time = max(self._next_request_time, earliest) + PACED_MINUTE / limits.requests_per_minute
            self._next_token_time = max(self._next_token_time, earliest) + self._seconds_for(charge)
            self._reserved_tokens += estimated_tokens
            self._charges.append(charge)
            return 0

    def finish(self, estimated_tokens: int, used_tokens: int, pause_seconds: float) -> None:
        with self._lock:
            # Only the sum of the corrections matters, so it need not be this request's own charge.
            self._next_token_time += self._seconds_for(used_tokens - self._charges.pop(0))
            self._reserved_tokens -= estimated_tokens
            self.spent_tokens += used_tokens
            if used_tokens:
                self._estimates_of_spent += estimated_tokens
            self._paused_until = max(self._paused_until, time.monotonic() + pause_seconds)

    def close(self) -> None:
        """Does nothing, since a limiter holds no connection."""

    def _seconds_for(self, tokens: float) -> float:
        return tokens * PACED_TOKEN_MINUTE / self.limits.tokens_per_minute
