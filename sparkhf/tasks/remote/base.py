"""What the scorer of a remote model asks of a task, and the requests and refusals that pass between the two."""

import json
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from sparkhf.errors import RowError, UsageError
from sparkhf.tasks.base import Prepared, Result, Row, Task

# No tokenizer is at hand, so tokens are estimated from bytes. Both numbers err on the high side for most texts.
BYTES_PER_TOKEN = 3
CHAT_TEMPLATE_TOKENS = 30
# With these statuses, a server says that something in the request's body is wrong.
BAD_REQUEST_STATUSES = (400, 422)

Json = dict[str, Any]


@dataclass(frozen=True)
class Request:
    """A call of the OpenAI API.

    Attributes:
        path: Its path below the base URL, such as "chat/completions".
        body: Its JSON, without the model's name.
        max_output_tokens: The most tokens that the reply may have.
    """

    path: str
    body: Json
    max_output_tokens: int = 0

    @property
    def estimated_tokens(self) -> int:
        """An estimate of the most tokens that it can cost, in and out together."""
        prompt = [self.body.get(name) or "" for name in ("messages", "prompt", "input", "tools")]
        prompt_bytes = len(json.dumps(prompt, ensure_ascii=False).encode())
        template_tokens = CHAT_TEMPLATE_TOKENS if "messages" in self.body else 0
        return prompt_bytes // BYTES_PER_TOKEN + template_tokens + self.max_output_tokens


class Refusal(RowError):
    """The server has refused a request, or keeps failing on it. The fault may be the row's, or that of all rows.

    Attributes:
        status: The HTTP status, or None if no usable reply came.
        detail: The server's own words. They may quote the row, so they stay out of the message.
    """

    def __init__(self, message: str, status: int | None = None, detail: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.detail = detail

    @property
    def is_about_body(self) -> bool:
        return self.status in BAD_REQUEST_STATUSES


# It sends a request, and returns the reply's JSON or raises Refusal. It waits for the limits, and tries again.
Send = Callable[[Request], Json]


class Fallbacks:
    """Sets of optional fields for a request, the most useful first. It learns which is the first that a server takes.

    A refused request costs nothing, and no server says beforehand what it supports.
    """

    def __init__(self, *field_sets: Json) -> None:
        self.field_sets = field_sets
        self.accepted: int | None = None

    def send(self, send: Send, make_request: Callable[[Json], Request]) -> Json:
        """Sends the request that is made with the accepted fields or, until those are known, with each set in turn."""
        index = self.accepted or 0
        while True:
            try:
                reply = send(make_request(self.field_sets[index]))
            except Refusal as refusal:
                is_last = index in (self.accepted, len(self.field_sets) - 1)
                if is_last or not refusal.is_about_body:
                    raise
                index += 1
            else:
                self.accepted = index
                return reply


class RemoteTask(Task):
    """A task whose model is in a server. The driver builds it, and pickles it for the workers.

    A subclass defines `answer`, which many threads call at once.
    """

    # How many rows, and about how many bytes of them, `answer` gets at once.
    max_rows: ClassVar[int] = 1
    max_bytes: ClassVar[int] = 0

    @abstractmethod
    def __init__(self, options: Any) -> None:
        """Sets the task up. Raises UsageError for options that a server cannot follow."""

    @abstractmethod
    def answer(self, rows: Sequence[Row], send: Send) -> list[Result]:
        """Returns the result of each row. Raises RowError if there is none, and Refusal if that is up to the server."""

    def probe(self, number: int, text: str, other: str) -> Row:
        return (text,) * self.columns.filled.least

    def refuse_options(self, options: Any, *names: str) -> None:
        for name in names:
            if getattr(options, name) is not None:
                raise UsageError(f'"{name}" does not apply to {self.name} in a server.')

    def prepare(self, rows: Sequence[Row]) -> Iterator[Prepared | RowError]:
        raise TypeError("A server tokenizes for itself. Call `answer`.")

    def decode(self, inputs: Sequence[Prepared], values: Sequence[Any]) -> list[Result]:
        raise TypeError("A server gives no logits to decode. Call `answer`.")
