"""Shows a job's progress on stderr: as a redrawn line in a terminal or a notebook, and as whole lines in a log."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from sparkhf.log import is_interactive

SECONDS_BETWEEN_REDRAWS = 1
SECONDS_BETWEEN_LOG_LINES = 15
BAR_FORMAT = (
    "{desc}: {percentage:3.0f}% {n:,}/{total:,} rows, {rate_noinv_fmt}{postfix}, {elapsed} so far, {remaining} left"
)


class _LogLineWriter:
    """A file for tqdm that prints each update as a new line, because a log cannot be redrawn."""

    def write(self, text: str) -> None:
        if line := text.strip():
            print(line, file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


@contextmanager
def progress(
    title: str,
    total: int,
    rows_done: Callable[[], int],
    postfix: Callable[[], str] = str,
    excludes_startup: bool = False,
) -> Iterator[None]:
    """Shows the rows done, the rate and the time left while the block runs. A background thread polls for them.

    Args:
        title: The word that starts the line, such as "Scoring".
        total: The number of rows to do. If it is 0, nothing is shown.
        rows_done: A function that returns the number of rows done so far.
        postfix: A function that returns a text to show after the rate, such as the loss.
        excludes_startup: Whether the clock starts with the first rows done, so that start-up does not skew the time
            left.
    """
    interactive = is_interactive()
    poll_seconds = SECONDS_BETWEEN_REDRAWS if interactive else SECONDS_BETWEEN_LOG_LINES
    stop = threading.Event()
    awaits_first_rows = excludes_startup
    with tqdm(
        desc=title,
        total=total,
        unit=" rows",
        bar_format=BAR_FORMAT,
        smoothing=0,
        initial=rows_done(),
        file=sys.stderr if interactive else _LogLineWriter(),
        disable=not total,
    ) as bar:

        def update_bar() -> None:
            """Brings the bar's numbers up to date, without drawing it."""
            nonlocal awaits_first_rows
            bar.n = min(rows_done(), total)
            if awaits_first_rows and bar.initial < bar.n < total:
                awaits_first_rows = False
                bar.initial = bar.n
                bar.start_t = time.time()
            bar.set_postfix_str(postfix(), refresh=False)

        def poll_until_stopped() -> None:
            while not stop.wait(poll_seconds):
                update_bar()
                # A log gets its last line when the bar closes, and should not have it twice.
                if interactive or bar.n < total:
                    bar.refresh()

        polling_thread = threading.Thread(target=poll_until_stopped, daemon=True)
        polling_thread.start()
        try:
            yield
        finally:
            stop.set()
            polling_thread.join()
            update_bar()
