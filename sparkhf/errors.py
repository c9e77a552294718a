"""The errors that a user can act on."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """A mistake in what was asked for. The message names the cause and, where there is one, the cure."""


class RowError(ValueError):
    """One row cannot be scored. The message never holds the row's text."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to `name`, with a leading space; empty if none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f' Did you mean "{by_lower_case[nearest[0]]}"?' if nearest else ""


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote in one of ours."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
