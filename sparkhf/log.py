"""The logger "sparkhf", through which every message of a job goes.

Its messages show on stderr without any setup. To see warnings only:

    logging.getLogger("sparkhf").setLevel(logging.WARNING)
"""

import logging
import sys
from collections.abc import Iterable

from tqdm import tqdm

logger = logging.getLogger("sparkhf")


def log_warnings(warnings: Iterable[str]) -> list[str]:
    """Logs each distinct warning once, and returns those warnings for the job's summary."""
    distinct = list(dict.fromkeys(warnings))
    for warning in distinct:
        logger.warning(warning)
    return distinct


def is_interactive() -> bool:
    """Returns whether stderr is a terminal or a notebook's cell, where a progress bar can be redrawn."""
    return sys.stderr.isatty() or "ipykernel" in sys.modules


class _DefaultHandler(logging.Handler):
    """Writes a message to stderr, unless a handler of the application already puts it on the console."""

    def emit(self, record: logging.LogRecord) -> None:
        if _reaches_console(record):
            return
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        text = prefix + self.format(record)
        if is_interactive():
            tqdm.write(text, file=sys.stderr)  # This keeps the message above a progress bar.
        else:
            print(text, file=sys.stderr, flush=True)


def _reaches_console(record: logging.LogRecord) -> bool:
    """Returns whether the application has set up a handler that writes this record to stderr or stdout."""
    root_handlers = logging.getLogger().handlers if logger.propagate else []
    return any(
        getattr(handler, "stream", None) in (sys.stderr, sys.stdout) and record.levelno >= handler.level
        for handler in (*logger.handlers, *root_handlers)
    )


logger.addHandler(_DefaultHandler())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
