"""Sends a request through the `openai` client, and tries it again for as long as its failure may pass."""

from __future__ import annotations

import json
import random
import re
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any, Protocol
from urllib.parse import urlsplit

from sparkhf.engine.remote.gate import Gate
from sparkhf.errors import RunStopped, UsageError
from sparkhf.tasks.remote.base import Json, Refusal, Request
from sparkhf.tasks.remote.replies import read_usage

CONNECT_SECONDS = 10
FIRST_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 10
# A request that fails is tried at least this often, and for at least this many seconds.
MIN_ATTEMPTS = 3
PATIENCE_SECONDS = 30
# A server that says that it is busy is waited for until it has answered no request for this many seconds.
BUSY_PATIENCE_SECONDS = 600
MAX_QUOTED_CHARACTERS = 400
LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
# The client refuses to start without a key, although many servers need none.
NO_KEY = "none"
# Servers have no common code for these two causes, so they are told by the words of the refusal.
TOO_LONG = re.compile(
    r"context.(length|size|window)|max.model.len|too (long|large|many tokens)|maximum.*length|takes at most", re.I
)
FILTERED = re.compile(r"content.(filter|policy|management)|guardrail|moderation", re.I)


class Target(Protocol):
    """The server that requests go to.

    Attributes:
        title: What messages call it.
        api_key: What it is sent as the bearer token, if anything.
        warnings: What the user should know about it.
    """

    @property
    def title(self) -> str: ...

    @property
    def api_key(self) -> str | None: ...

    @property
    def warnings(self) -> Sequence[str]: ...

    def locate(self) -> tuple[str, str]:
        """Returns its base URL and its name for the model. It is called again whenever a connection fails."""

    def close(self) -> None:
        """Says that the task needs it no longer."""


@dataclass(frozen=True)
class Endpoint:
    """A `Target` that someone else runs."""

    url: str
    model: str
    api_key: str | None = field(default=None, repr=False)
    warnings: Sequence[str] = ()

    @property
    def title(self) -> str:
        return f"The endpoint {self.url}"

    def locate(self) -> tuple[str, str]:
        return self.url, self.model

    def close(self) -> None:
        """Does nothing, since the server is not sparkhf's."""


@dataclass
class _Failure(Exception):
    """A failure of one attempt, which may pass.

    Attributes:
        cause: What happened, in words that follow "The server".
        status: The HTTP status, or None if no reply came.
        retry_after: The seconds that the server asked to be left alone for, if it did.
        is_unreachable: Whether no connection could be made, or it broke.
    """

    cause: str
    status: int | None = None
    detail: str = ""
    retry_after: float | None = None
    is_unreachable: bool = False

    @property
    def is_busy(self) -> bool:
        return self.status == 429 or self.retry_after is not None


class Connection:
    """Sends the requests of one task's threads.

    Attributes:
        counts: The "requests" that were answered, their "input_tokens" and "output_tokens", and the "microseconds"
            that they took. "estimated_requests" are those whose reply did not tell its tokens. "busy_replies" are
            the attempts that were told to wait.
        answered_at: When a request was last answered, by `time.monotonic()`; or None if none has been.
    """

    def __init__(self, target: Target, gate: Gate, timeout: float) -> None:
        import openai

        self.target = target
        self.gate = gate
        self.timeout = timeout
        self.counts = Counter[str]()
        self.answered_at: float | None = None
        self._lock = threading.Lock()
        self._url, self._model = target.locate()
        # A redirect would take rows to a server that the user has not named, and so would a proxy for loopback.
        is_loopback = urlsplit(self._url).hostname in LOOPBACK_HOSTS
        self._http_client = openai.DefaultHttpxClient(
            follow_redirects=False,
            trust_env=not is_loopback,
            limits=type(openai.DEFAULT_CONNECTION_LIMITS)(max_connections=None, max_keepalive_connections=None),
        )
        self._client = openai.OpenAI(
            base_url=self._url,
            api_key=target.api_key or NO_KEY,
            timeout=openai.Timeout(timeout, connect=CONNECT_SECONDS),
            max_retries=0,
            http_client=self._http_client,
        )

    def close(self) -> None:
        self._client.close()

    def send(self, request: Request, is_new_row: bool, is_patient: bool = True) -> Json:
        """Returns the reply. Unless it `is_patient`, it makes only MIN_ATTEMPTS at a server that fails.

        Raises Refusal if this request gets none, UsageError or RunStopped if no request will, and NotSent if the task
        has stopped sending.
        """
        attempts = 0
        failing_since = None
        while True:
            try:
                return self._attempt(request, is_new_row and not attempts)
            except _Failure as failure:
                attempts += 1
                with self._lock:
                    self.counts["busy_replies"] += failure.is_busy
                if failure.is_unreachable and self._has_moved():
                    attempts = 1
                    failing_since = None
                failing_since = failing_since or time.monotonic()
                self._give_up_if_hopeless(failure, attempts, failing_since, is_patient)
                backoff = min(FIRST_BACKOFF_SECONDS * 2 ** min(attempts - 1, 10), MAX_BACKOFF_SECONDS)
                self.gate.sleep(max(failure.retry_after or 0, backoff * random.uniform(0.5, 1)))

    def _has_moved(self) -> bool:
        """Has the target start its server again if it can, and returns whether that has a new address."""
        old_url = self._url
        self._url, self._model = self.target.locate()
        return self._url != old_url

    def _give_up_if_hopeless(self, failure: _Failure, attempts: int, failing_since: float, is_patient: bool) -> None:
        now = time.monotonic()
        if failure.is_busy:
            silent_seconds = now - max(failing_since, self.answered_at or 0)
            if silent_seconds + (failure.retry_after or 0) > BUSY_PATIENCE_SECONDS:
                raise RunStopped(
                    f"{self.target.title} {failure.cause}, and takes no request for over {BUSY_PATIENCE_SECONDS} s. "
                    f"It says: {self.quote(failure.detail)}"
                )
        elif attempts >= MIN_ATTEMPTS and (now - failing_since >= PATIENCE_SECONDS or not is_patient):
            raise Refusal(f"The server {failure.cause}, each time that it was tried.", failure.status, failure.detail)

    def _attempt(self, request: Request, is_new_row: bool) -> Json:
        estimated_tokens = request.estimated_tokens
        used_tokens = 0
        pause_seconds = 0.0
        self.gate.enter(estimated_tokens, is_new_row)
        try:
            started = time.monotonic()
            reply = self._post(request)
            used_tokens = self._count(request, reply, seconds=time.monotonic() - started)
            return reply
        except _Failure as failure:
            pause_seconds = min(failure.retry_after or 0, BUSY_PATIENCE_SECONDS)
            raise
        finally:
            self.gate.leave(estimated_tokens, used_tokens, pause_seconds)

    def _post(self, request: Request) -> Json:
        import openai

        base_url, question_mark, query = self._url.partition("?")
        url = f"{base_url.rstrip('/')}/{request.path}{question_mark}{query}"
        try:
            # The client's typed methods take several times the CPU time, to convert the body and the reply.
            content = self._client.post(url, body={"model": self._model, **request.body}, cast_to=bytes)
        except openai.APIStatusError as error:
            raise self._explain_status(error.status_code, error.response, request) from None
        except openai.APIConnectionError as error:
            cause = type(error.__cause__).__name__
            if isinstance(error, openai.APITimeoutError) and cause != "ConnectTimeout":
                raise _Failure(f"gave no reply within {self.timeout:g} s") from None
            detail = str(error.__cause__)
            raise _Failure(f"could not be reached ({cause})", detail=detail, is_unreachable=True) from None
        with suppress(ValueError):
            reply = json.loads(content)
            if isinstance(reply, dict):
                return reply
        raise Refusal("The server's reply is no JSON object.", detail=content[:1000].decode(errors="replace"))

    def _explain_status(self, status: int, response: Any, request: Request) -> Exception:
        """Returns the error for a reply that has this status."""
        title = self.target.title
        detail = response.text
        if status == 401:
            # The server's words are left out, since some repeat a part of the key.
            problem = "refuses the key" if self.target.api_key else "needs a key"
            return UsageError(f'{title} {problem} (401). Check "api_key" or, without it, OPENAI_API_KEY on the driver.')
        if status == 402 or (status == 429 and "insufficient_quota" in detail):
            return RunStopped(f"{title} has no credit left for this key ({status}).")
        if status in (404, 405, 501):
            return UsageError(
                f'{title} has no model "{self._model}", or no /{request.path} for it ({status}). Check "model" and '
                f'"task", and that the URL ends as in "/v1". It says: {self.quote(detail)}'
            )
        if 300 <= status < 400:
            return UsageError(f"{title} redirects ({status}). Rows and the key go only to the URL that you name.")
        if status == 413 or (status != 429 and TOO_LONG.search(detail)):
            return Refusal("The server refused the row as too long for the model.", status, detail)
        if status in (408, 409, 429) or status >= 500:
            return _Failure(f"failed with the status {status}", status, detail, _read_retry_after(response.headers))
        cause = "for its content" if FILTERED.search(detail) else f"with the status {status}"
        return Refusal(f"The server refused the row {cause}.", status, detail)

    def _count(self, request: Request, reply: Json, seconds: float) -> int:
        """Adds a reply to the counts, and returns its tokens. One that tells none counts as its whole estimate."""
        usage = read_usage(reply)
        tokens_in, tokens_out = usage or (
            request.estimated_tokens - request.max_output_tokens,
            request.max_output_tokens,
        )
        with self._lock:
            self.answered_at = time.monotonic()
            self.counts.update(
                requests=1,
                estimated_requests=int(usage is None),
                input_tokens=tokens_in,
                output_tokens=tokens_out,
                microseconds=round(seconds * 1e6),
            )
        return tokens_in + tokens_out

    def quote(self, detail: str) -> str:
        """Returns the start of the server's words on one line, without the key, and with a full stop."""
        api_key = self.target.api_key
        without_key = detail.replace(api_key, "***") if api_key else detail
        words = " ".join(without_key.split())[:MAX_QUOTED_CHARACTERS] or "nothing"
        return words.removesuffix(".") + "."


def _read_retry_after(headers: Any) -> float | None:
    """Returns the seconds that the header Retry-After asks for, as a number or a date; or None if it asks for none."""
    value = headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return None
