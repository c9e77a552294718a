"""The errors that a user can act on, and helpers for wording them."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec


class UsageError(ValueError):
    """A mistake in what was asked for. The message names the cause and, where there is one, the cure."""


class RunStopped(RuntimeError):
    """A job stopped before it published anything, at a limit that it was given or because another run came first.

    `distill` raises it too, if the labels that it has paid for cannot prove the agreement.
    """


class RowError(ValueError):
    """One row cannot be scored. The message never holds the row's text."""


class RankError(RuntimeError):
    """A rank of a distributed run failed or died. The message holds that rank's own error, and its last output."""

    def __init__(self, *args: object, output: str = "") -> None:
        super().__init__(*args)
        self.output = output

    def __str__(self) -> str:
        error = super().__str__()
        return f"{error.rstrip()}\nIts last output:\n{self.output}" if self.output else error


@contextmanager
def prefixed_errors(prefix: str) -> Iterator[None]:
    """Puts the prefix before the message of a UsageError that the block raises."""
    try:
        yield
    except UsageError as error:
        error.args = (f"{prefix}{error}",)
        raise


def require(package: str, purpose: str, extra: str | None = None) -> None:
    """Raises UsageError if the package is missing. `purpose` starts the message, and `extra` is the one that has it."""
    if find_spec(package) is None:
        install = f'pip install "sparkhf[{extra or package}]"'
        raise UsageError(f"{purpose} needs the package {package}. Install it: {install}")


def without_password(text: str) -> str:
    """Returns the text with the user name and password of each URL in it replaced by ***."""
    # A password may hold "/" or "@". Digits between ":" and "/" are a port, and an "@" after that is part of the path.
    return re.sub(r"://[^/:\s]*:(?!\d{2,5}/)[^@\s]*@(?:[^/@\s]*@)*", "://***@", text)


def quote_names(names: Iterable[str], most: int = 8) -> str:
    """Returns the first `most` names in quotes, and how many more there are, for a message."""
    quoted = [f'"{name[:60]}"' for name in names]
    if len(quoted) <= most + 1:  # "and 1 more" would be no shorter than that name.
        return ", ".join(quoted)
    return f"{', '.join(quoted[:most])} and {len(quoted) - most:,} more"


some = quote_names  # Its name in sparkhf 0.1.0.


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Returns a sentence, with a leading space, that offers the known name nearest to `name`; or "" if none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    near = difflib.get_close_matches(name.lower(), by_lower_case)
    # difflib rates two swapped letters low, so a name with the very same letters comes first.
    near.sort(key=lambda candidate: sorted(candidate) != sorted(name.lower()))
    return f' Did you mean "{by_lower_case[near[0]]}"?' if near else ""


def first_line(error: BaseException) -> str:
    """Returns the first line of another library's error, to quote in one of ours."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
